//! A cgroup for each process, under one that bounds them all.
//!
//! Descendants cannot leave it by forking or by `setsid`, so it is what "the
//! whole tree" means. The agent stays outside, with what the bounds leave over.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use nix::poll::{PollFd, PollFlags};

use super::thrash;
use crate::error::{Context, Result};
use crate::sys;

const ROOT: &str = "/sys/fs/cgroup";
pub const WORKLOADS: &str = "/sys/fs/cgroup/workloads";
/// For the agent's journals and threads, and the kernel's network buffers.
const MEMORY_RESERVE: u64 = 32 << 20;
/// About twice what a forked shell costs. A fork bomb thus runs out of tasks
/// while other commands still have both tasks and memory.
const MEMORY_PER_TASK: u64 = 512 << 10;

pub struct Workloads {
    tasks_each: u64,
    made: AtomicU64,
}

impl Workloads {
    pub fn new() -> Result<Self> {
        let [available_kib] = read_numbers("/proc/meminfo", ["MemAvailable:"])?;
        let available = available_kib << 10;
        let memory = available - MEMORY_RESERVE.min(available / 4);
        let [threads] = read_numbers("/proc/sys/kernel/threads-max", [""])?;
        let [pids] = read_numbers("/proc/sys/kernel/pid_max", [""])?;
        let tasks = threads.min(pids);
        let set = |name, value: String| sys::set(Path::new(WORKLOADS).join(name), value);

        // With `cpu`, a thousand busy tasks get one share between them.
        let controllers = Path::new(ROOT).join("cgroup.subtree_control");
        sys::set(controllers, "+cpu +memory +pids")?;
        fs::create_dir(WORKLOADS).context("make", WORKLOADS)?;
        set("memory.max", memory.to_string())?;
        set("pids.max", (tasks / 8 * 7).to_string())?;
        // Not `memory`: such a cgroup lingers for as long as its cached pages do.
        set("cgroup.subtree_control", "+cpu +pids".to_owned())?;
        thrash::watch(memory)?;
        Ok(Self {
            tasks_each: (memory / MEMORY_PER_TASK).min(tasks / 2),
            made: AtomicU64::new(0),
        })
    }

    pub fn make_cgroup(&self) -> Result<Cgroup> {
        let number = self.made.fetch_add(1, Ordering::Relaxed);
        let path = Path::new(WORKLOADS).join(number.to_string());
        fs::create_dir(&path).context("make", path.display())?;
        let cgroup = Cgroup { path };
        sys::set(cgroup.path.join("pids.max"), self.tasks_each)?;
        Ok(cgroup)
    }
}

/// Removed when dropped, which works once it is empty.
pub struct Cgroup {
    path: PathBuf,
}

impl Cgroup {
    pub fn open(&self) -> Result<File> {
        File::open(&self.path).context("open", self.path.display())
    }

    pub fn kill(&self) -> Result<()> {
        sys::set(self.path.join("cgroup.kill"), 1)
    }

    pub fn watch(&self) -> Result<Occupancy> {
        Events::open(&self.path.join("cgroup.events")).map(Occupancy)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        remove(&self.path);
    }
}

/// A workload may have made cgroups of its own inside.
fn remove(path: &Path) {
    if fs::remove_dir(path).is_err() {
        for entry in fs::read_dir(path).into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                remove(&entry.path());
            }
        }
        let _ = fs::remove_dir(path);
    }
}

/// One of the files through which a cgroup announces changes.
pub struct Events(File);

impl Events {
    pub fn open(path: &Path) -> Result<Self> {
        File::open(path).map(Self).context("open", path.display())
    }

    /// Returns the start of the file, or zeros if the cgroup is gone.
    pub fn acknowledge(&self) -> [u8; 32] {
        let mut start = [0; 32];
        let _ = self.0.read_at(&mut start, 0);
        start
    }

    /// Ready once there has been a change since the last [`Self::acknowledge`].
    pub fn changed(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLPRI)
    }
}

pub struct Occupancy(Events);

impl Occupancy {
    pub fn is_empty(&self) -> bool {
        !self.0.acknowledge().starts_with(b"populated 1")
    }

    /// Ready when the answer of [`Self::is_empty`] may have changed since it was asked.
    pub fn changed(&self) -> PollFd<'_> {
        self.0.changed()
    }
}

/// For each label, the number that follows it at the start of a line.
pub fn read_numbers<const N: usize>(path: impl AsRef<Path>, labels: [&str; N]) -> Result<[u64; N]> {
    let path = path.as_ref();
    let text = fs::read_to_string(path).context("read", path.display())?;
    let mut numbers = [0; N];
    for (number, label) in numbers.iter_mut().zip(labels) {
        *number = text
            .lines()
            .find_map(|line| line.strip_prefix(label)?.split_whitespace().next())
            .and_then(|word| word.parse().ok())
            .ok_or(std::io::ErrorKind::InvalidData)
            .context("understand", path.display())?;
    }
    Ok(numbers)
}
