//! One QEMU process, and the commands that the driver gives it.
//!
//! No wait is endless, and when QEMU has gone the error says why it went.

use std::os::fd::{AsFd, RawFd};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::sleep;

use super::machine::{self, INITRAMFS, KERNEL, SAVED_STATE, Start};
use super::memory::Region;
use super::qmp::Qmp;
use super::{Qemu, jail};
use crate::vmm::confine::{Jail, Launch};
use crate::vmm::process::Process;
use crate::vmm::waiting::{DEADLINE, PAUSE_DEADLINE, within};
use crate::vmm::{VmError, VmSpec};

pub struct Instance {
    pub process: Process,
    qmp: Qmp,
    jail: Jail,
}

impl Instance {
    /// Starts a paused VM that is about to run its kernel.
    pub async fn boot(qemu: &Qemu, spec: &VmSpec, start: &Start<'_>) -> Result<Self, VmError> {
        let instance = Self::spawn(qemu, qemu.launch(spec).await?, spec, start)?;
        // QEMU answers only once it has read them.
        instance.call("query-status", json!({})).await?;
        for read in [KERNEL, INITRAMFS] {
            instance.jail.discard(read);
        }
        Ok(instance)
    }

    /// Starts a paused VM whose devices are as `stream` has them.
    pub async fn load(
        qemu: &Qemu,
        spec: &VmSpec,
        start: &Start<'_>,
        stream: &[u8],
    ) -> Result<Self, VmError> {
        let mut launch = qemu.launch(spec).await?;
        let (mut ours, incoming) = socket_to(&mut launch)?;
        let instance = Self::spawn(qemu, launch, spec, start)?;
        let source = json!({ "uri": format!("fd:{incoming}") });
        let command = "migrate-incoming";
        let loading = async {
            instance.call(command, source).await?;
            if ours.write_all(stream).await.is_err() {
                return Err(instance.process.gone().await);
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

    fn spawn(
        qemu: &Qemu,
        mut launch: Launch,
        spec: &VmSpec,
        start: &Start<'_>,
    ) -> Result<Self, VmError> {
        let (ours, monitor) = socket_to(&mut launch)?;
        let jail = jail::furnish(qemu, &mut launch, spec, start)
            .map_err(VmError::host("make a VM's jail"))?;
        let arguments = machine::arguments(qemu, spec, start, monitor);
        Ok(Self {
            process: Process::spawn(launch, &qemu.program, &arguments, &spec.run_dir)?,
            qmp: Qmp::new(ours),
            jail,
        })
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
        // With `live`, QEMU would give up the disk, as at the end of a migration.
        let arguments = json!({ "filename": SAVED_STATE, "live": false });
        self.call("xen-save-devices-state", arguments).await?;
        self.jail
            .read(SAVED_STATE)
            .map_err(VmError::host("read a VM's device state"))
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
                Err(_) => Err(self.process.gone().await),
            }
        })
        .await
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

/// Our end of a new connection, and the number of QEMU's.
fn socket_to(launch: &mut Launch) -> Result<(UnixStream, RawFd), VmError> {
    let connected =
        UnixStream::pair().and_then(|(ours, theirs)| Ok((ours, launch.inherit(theirs.as_fd())?)));
    connected.map_err(VmError::host("create a socket pair"))
}
