//! Finds and ends the hypervisor that a killed node left behind.
//!
//! Pids are reused, so a process is killed only if its start time and the
//! host's boot also match what was recorded.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use super::confine::Cgroup;
use super::pidfd::PidFd;

const RECORD: &str = "pid";
const EXIT_WAIT: Duration = Duration::from_secs(5);

pub(super) fn record(run_dir: &Path, pid: Pid) -> io::Result<()> {
    fs::write(run_dir.join(RECORD), identity(pid)?)
}

/// Kills the hypervisor recorded in a VM's folder, if it lives, and removes its cgroups and the folder.
pub fn clear_leftovers(run_dir: &Path) -> io::Result<()> {
    if let Some(process) = recorded_process(run_dir)? {
        process.signal(Signal::SIGKILL)?;
        if !process.ends_within(EXIT_WAIT)? {
            // It runs no more code, and goes when the dead mount that holds it does.
            tracing::warn!(folder = %run_dir.display(), "a killed hypervisor is slow to exit");
        }
    }
    drop(Cgroup::recorded(run_dir));
    unless_gone(fs::remove_dir_all(run_dir)).map(drop)
}

fn recorded_process(run_dir: &Path) -> io::Result<Option<PidFd>> {
    let recorded = unless_gone(fs::read(run_dir.join(RECORD)))?.unwrap_or_default();
    let recorded = String::from_utf8_lossy(&recorded);
    let Some(Ok(pid)) = recorded.split(' ').next().map(str::parse) else {
        return Ok(None);
    };
    let pid = Pid::from_raw(pid);
    // Opened before the check, so that the process checked is the one signalled.
    let opened = PidFd::open(pid);
    if unless_gone(identity(pid))?.is_none_or(|identity| identity != recorded) {
        return Ok(None);
    }
    opened.map(Some)
}

fn identity(pid: Pid) -> io::Result<String> {
    let stat = fs::read(format!("/proc/{pid}/stat"))?;
    let stat = String::from_utf8_lossy(&stat);
    // The start time is the 20th field after the name, which may hold anything.
    let started = stat
        .rsplit_once(") ")
        .and_then(|(_, fields)| fields.split(' ').nth(19))
        .ok_or(io::ErrorKind::InvalidData)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    Ok(format!("{pid} {started} {boot}"))
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Child, Command, Stdio};

    use nix::sys::signal::kill;

    use super::*;

    /// A process that exits with 0 once it is waited for.
    fn recorded_child(run_dir: &Path) -> (Child, Pid) {
        let child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let pid = Pid::from_raw(child.id().cast_signed());
        record(run_dir, pid).unwrap();
        (child, pid)
    }

    #[test]
    fn a_stopped_leftover_is_killed_and_its_folder_removed() {
        let run_dir = tempfile::tempdir().unwrap();
        let (mut child, pid) = recorded_child(run_dir.path());
        kill(pid, Signal::SIGSTOP).unwrap();
        clear_leftovers(run_dir.path()).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
        assert!(!run_dir.path().exists());
    }

    #[test]
    fn a_process_with_another_start_time_or_boot_is_spared() {
        for field in [1, 2] {
            let run_dir = tempfile::tempdir().unwrap();
            let (mut child, pid) = recorded_child(run_dir.path());
            let identity = identity(pid).unwrap();
            let mut fields: Vec<_> = identity.split(' ').collect();
            fields[field] = "1";
            fs::write(run_dir.path().join(RECORD), fields.join(" ")).unwrap();
            clear_leftovers(run_dir.path()).unwrap();
            assert!(child.wait().unwrap().success());
        }
    }

    #[test]
    fn a_missing_torn_or_outdated_record_is_no_error() {
        let parent = tempfile::tempdir().unwrap();
        let run_dir = parent.path().join("vm");
        clear_leftovers(&run_dir).unwrap();
        for contents in ["", "12", "-1 0 x", "4194305 7 x"] {
            fs::create_dir(&run_dir).unwrap();
            fs::write(run_dir.join(RECORD), contents).unwrap();
            clear_leftovers(&run_dir).unwrap();
            assert!(!run_dir.exists());
        }
    }
}
