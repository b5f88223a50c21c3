//! Runs the programs of a build.
//!
//! Each gets mount and PID namespaces of its own and dies with this process, so
//! even SIGKILL leaves neither a mount nor a process on the host.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, io};

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};

/// Includes the `sbin` folders, which a caller's `PATH` may not.
pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const TAIL_LINES: usize = 20;

/// Runs `program` in `folder`. A failure shows the end of what it printed.
///
/// It holds `lock` too, so that the next build waits for a dying one's last write.
pub fn run(program: &str, arguments: &[&str], folder: &Path, lock: &File) -> io::Result<()> {
    let log_path = folder.join(format!("{program}.log"));
    let log = File::create(&log_path)?;
    let proxies = env::vars_os().filter(|(name, _)| {
        let name = name.to_ascii_lowercase();
        name == "http_proxy" || name == "https_proxy" || name == "no_proxy"
    });
    let mut command = Command::new("unshare");
    command
        .args(["--mount", "--pid", "--mount-proc", "--kill-child", program])
        .args(arguments)
        .current_dir(folder)
        .env_clear()
        .env("PATH", PATH)
        .envs(proxies)
        .stdin(lock.try_clone()?)
        .stdout(log.try_clone()?)
        .stderr(log);
    // SAFETY: between fork and exec the closure makes two system calls and
    // neither allocates nor locks.
    unsafe {
        command.pre_exec(|| {
            umask(Mode::from_bits_truncate(0o022));
            // Tied to the spawning thread, which waits below.
            Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
        });
    }
    let status = command.status()?;
    if status.success() {
        return Ok(());
    }
    let printed = fs::read(log_path)?;
    let printed = String::from_utf8_lossy(&printed);
    let lines: Vec<_> = printed.lines().collect();
    let tail = lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n  ");
    Err(io::Error::other(format!(
        "{program} failed ({status}):\n  {tail}"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_shows_its_last_lines_and_leaves_no_mount() {
        let folder = tempfile::tempdir().unwrap();
        let script = "mkdir m && mount -t tmpfs none m && touch m/inside && seq 100; exit 3";
        let lock = tempfile::tempfile().unwrap();
        let error = run("sh", &["-c", script], folder.path(), &lock).unwrap_err();
        let message = error.to_string();
        assert!(message.starts_with("sh failed (exit status: 3):\n  81\n"));
        assert!(message.ends_with("100"));
        assert!(!folder.path().join("m/inside").exists());
    }
}
