//! One QEMU process, and the commands that the driver gives it.
//!
//! No wait is endless, and when QEMU has gone the error says why it went.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::machine::{self, Accelerator, Start};
use super::memory::Region;
use super::qmp::Qmp;
use crate::vmm::process::Process;
use crate::vmm::{VmError, VmSpec};

/// The guest's users wait through a pause, so it gives up early.
const PAUSE_DEADLINE: Duration = Duration::from_secs(20);
/// Anything else may touch memory that is still in the bucket.
const DEADLINE: Duration = Duration::from_secs(120);
const EXIT_GRACE: Duration = Duration::from_secs(5);

pub struct Instance {
    pub process: Process,
    qmp: Qmp,
    /// Where QEMU saves device state. It is in memory, so a full disk cannot fail it.
    saved: OwnedFd,
}

impl Instance {
    /// Starts a paused VM.
    pub fn spawn(
        accelerator: Accelerator,
        spec: &VmSpec,
        start: &Start<'_>,
        incoming: Option<BorrowedFd<'_>>,
    ) -> Result<Self, VmError> {
        let (ours, monitor) = socket_pair()?;
        let saved = memfd_create("device-state", MFdFlags::MFD_CLOEXEC)
            .map_err(VmError::host("create a file in memory"))?;
        let command = machine::command(accelerator, spec, start, monitor.as_fd());
        let mut inherited = vec![monitor.as_fd(), saved.as_fd(), spec.network.tap()];
        inherited.extend(incoming);
        Ok(Self {
            process: Process::spawn(command, spec, &inherited)?,
            qmp: Qmp::new(ours),
            saved,
        })
    }

    /// Starts a paused VM whose devices are as `stream` has them.
    pub async fn load(
        accelerator: Accelerator,
        spec: &VmSpec,
        start: &Start<'_>,
        stream: &[u8],
    ) -> Result<Self, VmError> {
        let (mut ours, incoming) = socket_pair()?;
        let instance = Self::spawn(accelerator, spec, start, Some(incoming.as_fd()))?;
        let source = json!({ "uri": format!("fd:{}", incoming.as_raw_fd()) });
        drop(incoming);
        let command = "migrate-incoming";
        let loading = async {
            instance.call(command, source).await?;
            if ours.write_all(stream).await.is_err() {
                return Err(instance.gone().await);
            }
            // A stream that is cut short must end, not wait for more.
            drop(ours);
            // QEMU exits if it cannot load the stream.
            while instance.call("query-status", json!({})).await?["status"] == "inmigrate" {
                sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        within(DEADLINE, command, loading).await?;
        Ok(instance)
    }

    pub async fn pause(&self) -> Result<(), VmError> {
        let mut undo = ResumeOnDrop(Some(&self.qmp));
        within(PAUSE_DEADLINE, "stop", self.call("stop", json!({}))).await?;
        undo.0 = None;
        Ok(())
    }

    pub async fn resume(&self) -> Result<(), VmError> {
        self.call("cont", json!({})).await.map(drop)
    }

    pub async fn save_devices(&self) -> Result<Vec<u8>, VmError> {
        // The descriptor has the same number in both processes. With `live`, QEMU
        // would give up the disk, as at the end of a migration.
        let path = format!("/proc/self/fd/{}", self.saved.as_raw_fd());
        let arguments = json!({ "filename": path, "live": false });
        self.call("xen-save-devices-state", arguments).await?;
        fs::read(path).map_err(VmError::host("read a VM's device state"))
    }

    /// Where QEMU keeps the guest's memory that starts at `guest_address`.
    pub async fn locate(&self, guest_address: u64, bytes: usize) -> Result<Region, VmError> {
        let line = json!({ "command-line": format!("gpa2hva {guest_address:#x}") });
        let answer = self.call("human-monitor-command", line).await?;
        let answer = answer.as_str().unwrap_or_default().trim();
        let address = answer
            .rsplit_once(" is 0x")
            .and_then(|(_, digits)| usize::from_str_radix(digits, 16).ok())
            .ok_or_else(|| VmError::Refused {
                command: "gpa2hva",
                reason: answer.to_owned(),
            })?;
        Ok(Region {
            pid: self.process.pid(),
            address,
            bytes,
        })
    }

    async fn call(&self, command: &'static str, arguments: Value) -> Result<Value, VmError> {
        within(DEADLINE, command, async {
            match self.qmp.send(command, arguments).await {
                Ok(outcome) => outcome.map_err(|reason| VmError::Refused { command, reason }),
                Err(_) => Err(self.gone().await),
            }
        })
        .await
    }

    /// QEMU closes its sockets a moment before it exits and says why.
    async fn gone(&self) -> VmError {
        let how = match timeout(EXIT_GRACE, self.process.ended()).await {
            Ok(how) => Some(how),
            Err(_) => self.process.kill().await,
        };
        VmError::Ended(how.unwrap_or_else(|| "the hypervisor closed its monitor".into()))
    }
}

/// A `stop` that was given up on still takes effect when the stall clears. This
/// queues a `cont` behind it.
struct ResumeOnDrop<'a>(Option<&'a Qmp>);

impl Drop for ResumeOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(qmp) = self.0 {
            drop(qmp.send("cont", json!({})));
        }
    }
}

async fn within<T>(
    waited: Duration,
    command: &'static str,
    work: impl Future<Output = Result<T, VmError>>,
) -> Result<T, VmError> {
    let stalled = VmError::Stalled { command, waited };
    timeout(waited, work).await.unwrap_or(Err(stalled))
}

/// Our end and QEMU's. Unlike a socket with a path, a pair has no limit on the
/// length of `run_dir` and nobody else can connect to it.
fn socket_pair() -> Result<(UnixStream, UnixStream), VmError> {
    UnixStream::pair().map_err(VmError::host("create a socket pair"))
}
