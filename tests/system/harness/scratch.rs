//! A test's folder, and the removal of whatever still runs or is mounted in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use nix::mount::{MntFlags, umount2};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

const LOG_TAIL_LINES: usize = 40;

pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(
            tempfile::Builder::new()
                .prefix("")
                .tempdir_in(run_dir())
                .unwrap(),
        )
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    fn keep_logs(&self, dir: &Path) {
        let dir = dir.join(std::thread::current().name().unwrap_or_default());
        let _ = fs::create_dir_all(&dir);
        for entry in fs::read_dir(self.path()).into_iter().flatten().flatten() {
            let name = entry.file_name();
            if name.to_string_lossy().contains(".log") {
                let _ = fs::copy(entry.path(), dir.join(name));
            }
        }
    }

    fn show_logs(&self) {
        for entry in fs::read_dir(self.path()).into_iter().flatten().flatten() {
            let path = entry.path();
            if path.extension().is_some_and(|kind| kind == "log") {
                let log = fs::read_to_string(&path).unwrap_or_default();
                let lines: Vec<_> = log.lines().collect();
                let tail = &lines[lines.len().saturating_sub(LOG_TAIL_LINES)..];
                eprintln!("--- {}\n{}", entry.file_name().display(), tail.join("\n"));
            }
        }
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.show_logs();
            if let Some(dir) = std::env::var_os("THAWBOX_TEST_LOGS") {
                self.keep_logs(dir.as_ref());
            }
        }
        sweep(self.path());
    }
}

/// Holds every test's folder, on one file system so that they can share hard links.
pub fn run_dir() -> &'static Path {
    static DIR: OnceLock<PathBuf> = OnceLock::new();
    extern "C" fn remove() {
        if let Some(dir) = DIR.get() {
            let _ = fs::remove_dir_all(dir);
        }
    }
    DIR.get_or_init(|| {
        // SAFETY: `remove` neither unwinds nor exits. A static is never dropped, hence the hook.
        unsafe { libc::atexit(remove) };
        let dir = TempDir::with_prefix("thawbox-").unwrap().keep();
        dir.canonicalize().unwrap()
    })
}

/// Ends the VMs and detaches the mounts under `dir`.
pub fn sweep(dir: &Path) {
    for vm in vms_under(dir) {
        let _ = kill(vm, Signal::SIGKILL);
    }
    for mount in mounts_under(dir).iter().rev() {
        // Forcing aborts a FUSE connection, which frees any process stuck in a read.
        let _ = umount2(mount, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH);
    }
}

/// The live hypervisors whose folder is under `dir`. A jail has that folder as its source.
pub fn vms_under(dir: &Path) -> Vec<Pid> {
    let is_jailed_here = |process: &Path| {
        let mounts = fs::read_to_string(process.join("mounts")).unwrap_or_default();
        let mut roots = mounts
            .lines()
            .filter_map(|line| line.split_once(" / tmpfs "));
        roots.any(|(source, _)| Path::new(source).starts_with(dir))
    };
    let processes = fs::read_dir("/proc").unwrap().flatten();
    processes
        .filter(|process| is_jailed_here(&process.path()))
        .filter_map(|process| process.file_name().to_str()?.parse().ok())
        .map(Pid::from_raw)
        .collect()
}

/// Whether a signal has stopped the process.
pub fn is_stopped(process: Pid) -> bool {
    let status = fs::read_to_string(format!("/proc/{process}/status"));
    status.is_ok_and(|status| status.contains("\nState:\tT"))
}

/// Mount points at or under `dir`, oldest first.
pub fn mounts_under(dir: &Path) -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/self/mounts").unwrap();
    table
        .lines()
        .filter_map(|line| line.split(' ').nth(1))
        .map(PathBuf::from)
        .filter(|point| point.starts_with(dir))
        .collect()
}
