//! One Firecracker process under its jailer, and the requests that the driver makes of it.
//!
//! No wait is endless, and when Firecracker has gone the error says why it went.

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};

use super::api::{Api, Request};
use super::install::Release;
use super::machine::{self, DIFF, DISK, INITRAMFS, KERNEL, LOADED_STATE, MEMORY, SAVED_STATE};
use super::relay::Relay;
use super::{diff, vcpus};
use crate::units::MIB;
use crate::vmm::confine::{Access, Confinement, Jail, Launch, OWN_UID};
use crate::vmm::process::Process;
use crate::vmm::waiting::{DEADLINE, PAUSE_DEADLINE, blocking, within};
use crate::vmm::{PageSink, VmError, VmSpec};

/// Each jail is a file system of its own, so they need no different ids.
const ID: &str = "thawbox";
const SOCKET: &str = "/api.socket";

pub enum Start {
    Boot { kernel: Vec<u8>, initramfs: Vec<u8> },
    Restore { memory: PathBuf, state: Vec<u8> },
}

pub struct Instance {
    pub process: Process,
    api: Api,
    jail: Jail,
    relay: Arc<Relay>,
}

impl Instance {
    /// Starts Firecracker with the files of `start` in its jail, and makes `requests` of it.
    pub async fn start(
        release: &Release,
        confinement: &Confinement,
        spec: &VmSpec,
        start: Start,
        requests: Vec<Request>,
    ) -> Result<Self, VmError> {
        let mut launch = confinement.launch(spec, 0)?;
        // Where the jailer will look for it.
        let name = release.firecracker.file_name().unwrap_or_default();
        let root = Path::new(name).join(ID).join("root");
        let (run_dir, disk) = (spec.run_dir.clone(), spec.disk.clone());
        let (launch, jail, diff_device) = blocking(move || {
            let furnished = Jail::new(&mut launch, &run_dir, &root).and_then(|jail| {
                let device = furnish(&jail, &mut launch, &disk, start)?;
                Ok((launch, jail, device))
            });
            furnished.map_err(VmError::host("make a VM's jail"))
        })
        .await?;

        let arguments = jailer_arguments(release, &jail);
        let process = Process::spawn(launch, &release.jailer, &arguments, &spec.run_dir)?;
        let socket = within(DEADLINE, "start", connect(&process, &jail)).await?;
        let relay = Arc::new(Relay::new(u64::from(spec.memory_mib) * MIB));
        diff::serve(diff_device, relay.clone()).map_err(VmError::host("start a thread"))?;
        let instance = Self {
            process,
            api: Api::new(socket),
            jail,
            relay,
        };
        for request in requests {
            within(DEADLINE, request.0, instance.call(request)).await?;
        }
        for read in [KERNEL, INITRAMFS, LOADED_STATE] {
            instance.jail.discard(read);
        }
        Ok(instance)
    }

    pub async fn pause(&self) -> Result<(), VmError> {
        within(PAUSE_DEADLINE, "pause", async {
            vcpus::unstuck(self.process.pid()).await;
            let mut undo = ResumeOnDrop(Some(self));
            self.call(machine::pause()).await?;
            undo.0 = None;
            Ok(())
        })
        .await
    }

    pub async fn resume(&self) -> Result<(), VmError> {
        self.relay.end_pause();
        within(DEADLINE, "resume", self.call(machine::resume())).await
    }

    /// Gives `sink` the dirty pages, and returns the state of the devices.
    pub async fn save(&self, sink: Arc<dyn PageSink>) -> Result<Vec<u8>, VmError> {
        let attached = self.relay.attach(sink);
        let request = machine::save();
        let command = request.0;
        let mut saving = std::pin::pin!(self.call(request));
        // A large guest takes as long as it takes. Only standing still is a stall.
        let saved = loop {
            let writes = self.relay.writes();
            match timeout(DEADLINE, &mut saving).await {
                Ok(saved) => break saved,
                Err(_) if self.relay.writes() > writes => {}
                Err(_) => {
                    return Err(VmError::Stalled {
                        command,
                        waited: DEADLINE,
                    });
                }
            }
        };
        if let Err(error) = saved {
            return Err(attached.refusal().map_or(error, VmError::Sink));
        }
        let state = self.jail.read(SAVED_STATE);
        state.map_err(VmError::host("read a VM's device state"))
    }

    async fn call(&self, request: Request) -> Result<(), VmError> {
        let command = request.0;
        match self.api.send(request).await {
            Ok(outcome) => outcome.map_err(|reason| VmError::Refused { command, reason }),
            Err(_) => Err(self.process.gone().await),
        }
    }
}

/// Returns the FUSE device behind the diff file.
fn furnish(jail: &Jail, launch: &mut Launch, disk: &Path, start: Start) -> io::Result<OwnedFd> {
    jail.bind_file(launch, disk, DISK, Access::Write)?;
    match start {
        Start::Boot { kernel, initramfs } => {
            jail.put(KERNEL, &kernel, Access::Read)?;
            jail.put(INITRAMFS, &initramfs, Access::Read)?;
        }
        Start::Restore { memory, state } => {
            jail.bind_file(launch, &memory, MEMORY, Access::Read)?;
            jail.put(LOADED_STATE, &state, Access::Read)?;
        }
    }
    jail.fuse_file(launch, DIFF)
}

/// The jailer finds itself in the VM's cgroups and network already. It then becomes
/// Firecracker in the same process, which installs its default seccomp filters.
fn jailer_arguments(release: &Release, jail: &Jail) -> Vec<OsString> {
    let mut arguments = vec![
        "--exec-file".into(),
        release.firecracker.clone().into(),
        "--chroot-base-dir".into(),
        jail.mount_point().into(),
    ];
    arguments.extend(["--id", ID, "--uid", OWN_UID, "--gid", OWN_UID].map(OsString::from));
    arguments.extend(["--", "--api-sock", SOCKET, "--level", "Error"].map(OsString::from));
    arguments
}

/// This is the only connection, made before a guest has run that could replace the socket.
async fn connect(process: &Process, jail: &Jail) -> Result<UnixStream, VmError> {
    let connecting = async {
        loop {
            match UnixStream::connect(jail.path(SOCKET)).await {
                Ok(socket) => return socket,
                Err(_) => sleep(Duration::from_millis(1)).await,
            }
        }
    };
    tokio::select! {
        socket = connecting => Ok(socket),
        how = process.ended() => Err(VmError::Ended(how)),
    }
}

/// A pause that was given up on still takes effect when the stall clears. This
/// queues a resume behind it.
struct ResumeOnDrop<'a>(Option<&'a Instance>);

impl Drop for ResumeOnDrop<'_> {
    fn drop(&mut self) {
        if let Some(instance) = self.0 {
            instance.relay.end_pause();
            drop(instance.api.send(machine::resume()));
        }
    }
}
