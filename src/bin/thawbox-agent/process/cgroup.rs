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

use crate::error::{Context, Result};
use crate::sys;

const ROOT: &str = "/sys/fs/cgroup";
const WORKLOADS: &str = "/sys/fs/cgroup/workloads";
/// For the agent's journals and threads, and the kernel's network buffers.
const MEMORY_RESERVE: u64 = 32 << 20;

pub struct Workloads {
    tasks_each: u64,
    made: AtomicU64,
}

impl Workloads {
    pub fn new() -> Result<Self> {
        let memory = read_number("/proc/meminfo", "MemAvailable:")? << 10;
        let tasks = read_number("/proc/sys/kernel/threads-max", "")?
            .min(read_number("/proc/sys/kernel/pid_max", "")?);
        let set = |name, value: String| sys::set(Path::new(WORKLOADS).join(name), value);

        // With `cpu`, a thousand busy tasks get one share between them.
        let controllers = Path::new(ROOT).join("cgroup.subtree_control");
        sys::set(controllers, "+cpu +memory +pids")?;
        fs::create_dir(WORKLOADS).context("make", WORKLOADS)?;
        let reserve = MEMORY_RESERVE.min(memory / 4);
        set("memory.max", (memory - reserve).to_string())?;
        set("pids.max", (tasks / 8 * 7).to_string())?;
        // Not `memory`: such a cgroup lingers for as long as its cached pages do.
        set("cgroup.subtree_control", "+cpu +pids".to_owned())?;
        Ok(Self {
            // Less than all, so that a command can still start beside a fork bomb.
            tasks_each: tasks / 4 * 3,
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
        let path = self.path.join("cgroup.events");
        let events = File::open(&path).context("open", path.display())?;
        Ok(Occupancy(events))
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

pub struct Occupancy(File);

impl Occupancy {
    pub fn is_empty(&self) -> bool {
        const POPULATED: &[u8] = b"populated 1";
        let mut events = [0; POPULATED.len()];
        self.0.read_exact_at(&mut events, 0).is_err() || events != POPULATED
    }

    /// Ready when the answer of [`Self::is_empty`] may have changed since it was asked.
    pub fn changed(&self) -> PollFd<'_> {
        PollFd::new(self.0.as_fd(), PollFlags::POLLPRI)
    }
}

fn read_number(path: &str, label: &str) -> Result<u64> {
    let text = fs::read_to_string(path).context("read", path)?;
    text.lines()
        .find_map(|line| line.strip_prefix(label)?.split_whitespace().next())
        .and_then(|number| number.parse().ok())
        .ok_or(std::io::ErrorKind::InvalidData)
        .context("understand", path)
}
