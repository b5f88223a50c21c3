//! A hypervisor's process, which dies with the value that owns it.
//!
//! The ends of its console and error output are kept in memory, so a guest can
//! neither fill the node's disk nor be stopped by a full one.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::process::Stdio;
use std::time::Duration;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::{Child, Command};
use tokio::sync::watch;

use super::pidfd::PidFd;
use super::{VmError, VmSpec, leftovers};

const TAIL_BYTES: usize = 4096;
/// A killed process lingers for as long as one of its disk requests is stalled.
const EXIT_WAIT: Duration = Duration::from_secs(10);

pub struct Process {
    pid: Pid,
    handle: PidFd,
    ending: watch::Receiver<Option<String>>,
}

impl Process {
    /// Starts `command` in the VM's network namespace. Its standard output is
    /// the guest's console, and it gets `inherited` under their present numbers.
    pub fn spawn(
        mut command: Command,
        spec: &VmSpec,
        inherited: &[BorrowedFd<'_>],
    ) -> Result<Self, VmError> {
        let namespace = spec.network.handle().as_raw_fd();
        let inherited: Vec<_> = inherited.iter().map(AsRawFd::as_raw_fd).collect();
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C must reach only the node, which then saves its guests.
            .process_group(0)
            .kill_on_drop(true);
        // SAFETY: between fork and exec the closure only makes system calls. The
        // descriptors are borrowed by this function, which outlasts the fork.
        unsafe {
            command.pre_exec(move || {
                setns(BorrowedFd::borrow_raw(namespace), CloneFlags::CLONE_NEWNET)?;
                for fd in &inherited {
                    let keep_open = FcntlArg::F_SETFD(FdFlag::empty());
                    fcntl(BorrowedFd::borrow_raw(*fd), keep_open)?;
                }
                Ok(())
            });
        }
        let child = command.spawn().map_err(VmError::host("start a VM"))?;
        let pid = child.id().expect("nothing has waited for the child yet");
        let pid = Pid::from_raw(pid.cast_signed());
        leftovers::record(&spec.run_dir, pid).map_err(VmError::host("write a VM's pid file"))?;
        let handle = PidFd::open(pid).map_err(VmError::host("watch a VM's process"))?;
        let (announce, ending) = watch::channel(None);
        tokio::spawn(async move { announce.send_replace(Some(watch_over(child).await)) });
        Ok(Self {
            pid,
            handle,
            ending,
        })
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    pub fn signal(&self, signal: Signal) {
        if let Err(error) = self.handle.signal(signal) {
            tracing::error!(%error, %signal, pid = %self.pid, "cannot signal a hypervisor");
        }
    }

    pub async fn ended(&self) -> String {
        let mut ending = self.ending.clone();
        let announced = ending.wait_for(Option::is_some).await.ok();
        let how = announced.and_then(|how| how.clone());
        how.unwrap_or_else(|| "the node is shutting down".into())
    }

    /// Says how the process ended, unless it outlasts the wait.
    pub async fn kill(&self) -> Option<String> {
        self.signal(Signal::SIGKILL);
        tokio::time::timeout(EXIT_WAIT, self.ended()).await.ok()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

async fn watch_over(mut child: Child) -> String {
    let (console, errors) = (child.stdout.take(), child.stderr.take());
    let (status, console, errors) = tokio::join!(child.wait(), tail(console), tail(errors));
    let mut report = match status {
        Ok(status) if status.success() => "the guest shut down, rebooted or panicked".into(),
        Ok(status) => format!("the hypervisor ended ({status})"),
        Err(error) => format!("the hypervisor was lost: {error}"),
    };
    for (source, text) in [("hypervisor", errors), ("console", console)] {
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            report += &format!("\n  {source}: {line}");
        }
    }
    report
}

/// Reads to the end and keeps the last bytes, made safe to print.
async fn tail(output: Option<impl AsyncRead + Unpin>) -> String {
    let mut kept = Vec::new();
    if let Some(mut output) = output {
        let mut chunk = vec![0; TAIL_BYTES];
        while let Ok(length @ 1..) = output.read(&mut chunk).await {
            kept.extend_from_slice(&chunk[..length]);
            kept.drain(..kept.len().saturating_sub(TAIL_BYTES));
        }
    }
    String::from_utf8_lossy(&kept).replace(|c: char| c.is_control() && c != '\n', "")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::net::Namespace;

    async fn shell(script: &str, run_dir: &Path) -> Process {
        let spec = VmSpec {
            vcpu: 1,
            memory_mib: 128,
            disk: "unused".into(),
            network: Namespace::create().await.unwrap(),
            run_dir: run_dir.to_owned(),
        };
        let mut command = Command::new("sh");
        command.args(["-c", script]);
        Process::spawn(command, &spec, &[]).unwrap()
    }

    #[tokio::test]
    async fn an_ending_shows_the_last_output_without_control_characters() {
        let run_dir = tempfile::tempdir().unwrap();
        let script = r"seq 100000; printf '\033panic\r\n'; echo broken >&2; exit 3";
        let report = shell(script, run_dir.path()).await.ended().await;
        assert!(report.starts_with("the hypervisor ended (exit status: 3)\n  hypervisor: broken"));
        assert!(report.ends_with("console: 100000\n  console: panic"));
        assert!(report.len() < 4 * TAIL_BYTES);
    }

    #[tokio::test]
    async fn dropping_kills_even_a_stopped_process() {
        let run_dir = tempfile::tempdir().unwrap();
        let process = shell("exec sleep 600", run_dir.path()).await;
        process.signal(Signal::SIGSTOP);
        let mut ending = process.ending.clone();
        drop(process);
        let how = ending.wait_for(Option::is_some).await.unwrap();
        assert!(how.as_ref().unwrap().contains("SIGKILL"));
    }
}
