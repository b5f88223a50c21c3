//! A live VM with its network and volumes, and how it becomes a snapshot.
//!
//! Captured memory and disk writes are kept until a commit holds them, so a save
//! that fails at any point leaves the machine whole.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::timeout;

use super::causes::local;
use super::host::{Author, Contents, Host, blocking};
use crate::catalog::{Shape, Upload};
use crate::failure::{Code, Failure};
use crate::guest::protocol::AGENT_PORT;
use crate::guest::{Agent, AgentError};
use crate::net::Namespace;
use crate::store::{Image, Page, PageIndex, Snapshot, Written};
use crate::units::MIB;
use crate::vmm::{PageSink, Vm, VmSpec};
use crate::volume::{Claim, Disk, Frozen, PageFile, Volume};

/// Covers an emulated boot on a busy host.
const START_DEADLINE: Duration = Duration::from_secs(180);
const CLOCK_DEADLINE: Duration = Duration::from_secs(10);
/// Less than this frees too little to be worth a root in the bucket.
pub const WORTH_SPILLING: u64 = MIB;

/// What a snapshot is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It will probably never wake, so it should add as little as it can.
    Keep,
    /// It will wake, perhaps far from its cache, so its hot pages are stored together.
    Wake,
}

/// What only this node has.
pub struct Unsaved {
    disk: Arc<Disk>,
    memory: Arc<PageFile>,
}

impl Unsaved {
    pub fn bytes(&self) -> u64 {
        self.disk.unsaved_bytes() + self.memory.bytes()
    }
}

impl PageSink for Unsaved {
    fn put(&self, first: PageIndex, pages: &[Page]) -> io::Result<()> {
        self.memory.put(first, pages)
    }
}

/// The device state and the disk of one pause. Its memory is in [`Unsaved`].
pub struct Capture {
    device_state: Vec<u8>,
    disk: Frozen,
}

/// All that a VM stands on.
struct Footing {
    host: Arc<Host>,
    shape: Shape,
    network: Arc<Namespace>,
    unsaved: Arc<Unsaved>,
    disk: Volume,
    /// Absent after a cold boot.
    memory: Option<Arc<Volume>>,
    run_dir: PathBuf,
}

pub struct Machine {
    vm: Box<dyn Vm>,
    on: Footing,
    author: Author,
    roots_written: u64,
    spilled_bytes: u64,
}

impl Machine {
    /// Boots `kernel` over the disk of `release`.
    pub async fn boot(
        host: &Arc<Host>,
        author: Author,
        shape: Shape,
        release: Arc<Snapshot>,
        kernel: &Path,
        initramfs: &Path,
    ) -> Result<Self, Failure> {
        let on = Footing::new(host, shape, release, None).await?;
        let vm = on
            .within_deadline(async {
                Ok(host.hypervisor.boot(on.spec(), kernel, initramfs).await?)
            })
            .await?;
        Self::greet(vm, on, author).await
    }

    /// Runs `snapshot`, fetching only the pages that it touches.
    pub async fn restore(
        host: &Arc<Host>,
        author: Author,
        shape: Shape,
        snapshot: Arc<Snapshot>,
    ) -> Result<Self, Failure> {
        let hot = snapshot.clone();
        blocking(move || hot.prefetch_hot()).await?;
        let memory = host.volumes.memory(&snapshot);
        let on = Footing::new(host, shape, snapshot.clone(), Some(memory.clone())).await?;
        let loading = async {
            let vm = host
                .hypervisor
                .restore(on.spec(), memory.path(), snapshot.device_state())
                .await?;
            vm.resume().await?;
            Ok(vm)
        };
        let vm = on.within_deadline(loading).await?;
        Self::greet(vm, on, author).await
    }

    async fn greet(vm: Box<dyn Vm>, on: Footing, author: Author) -> Result<Self, Failure> {
        let machine = Self {
            vm,
            on,
            author,
            roots_written: 0,
            spilled_bytes: 0,
        };
        let greeting = async {
            tokio::select! {
                greeted = machine.hand_over() => greeted,
                how = machine.vm.ended() => Err(Code::OperationFailed.because(how)),
            }
        };
        match machine.on.within_deadline(greeting).await {
            Ok(()) => Ok(machine),
            Err(failure) => {
                machine.stop().await;
                Err(failure)
            }
        }
    }

    async fn hand_over(&self) -> Result<(), Failure> {
        let hostname = self.author.sandbox.replace('_', "-");
        loop {
            // A new attempt is quicker than TCP's own back-off to notice that the guest is up.
            if let Ok(Ok(mut agent)) = timeout(Duration::from_millis(500), self.agent()).await {
                match agent.hand_over(hostname.clone()).await {
                    Err(AgentError::Lost(_)) => {}
                    answer => return Ok(answer?),
                }
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    pub async fn agent(&self) -> Result<Agent, AgentError> {
        Ok(Agent::new(Box::new(
            self.on.network.connect(AGENT_PORT).await?,
        )))
    }

    pub fn network(&self) -> Arc<Namespace> {
        self.on.network.clone()
    }

    pub fn unsaved(&self) -> Arc<Unsaved> {
        self.on.unsaved.clone()
    }

    /// The pages that it needed first.
    pub fn hot_pages(&self) -> Vec<(Image, PageIndex)> {
        self.on.volumes().flat_map(Volume::first_reads).collect()
    }

    pub async fn pause(&self) -> Result<(), Failure> {
        self.vm
            .pause()
            .await
            .map_err(|error| self.on.explain(error.into()))
    }

    pub async fn resume(&self) -> Result<(), Failure> {
        self.vm.resume().await?;
        // A guest that does not answer runs all the same, only late.
        let setting = timeout(CLOCK_DEADLINE, async {
            self.agent().await?.set_clock().await
        });
        if !matches!(setting.await, Ok(Ok(()))) {
            tracing::warn!("the guest did not take the time after a pause");
        }
        Ok(())
    }

    pub fn set_frozen(&self, frozen: bool) {
        self.vm.set_frozen(frozen);
    }

    /// Takes the state of a paused guest. What does not fit on the disk at once goes to the bucket in parts.
    pub async fn capture(&mut self) -> Result<Capture, Failure> {
        loop {
            self.make_room_to_capture().await?;
            match self
                .vm
                .capture(self.on.unsaved.clone())
                .await
                .map_err(Failure::from)
            {
                Ok(device_state) => {
                    return Ok(Capture {
                        device_state,
                        disk: self.on.unsaved.disk.freeze(),
                    });
                }
                Err(full)
                    if full.code == Code::CapacityUnavailable
                        && self.on.unsaved.bytes() >= WORTH_SPILLING =>
                {
                    self.spill().await?;
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Worth calling before a pause too, which would hang behind a write that waits for room.
    pub async fn make_room_to_capture(&mut self) -> Result<(), Failure> {
        if self.on.host.make_room(Claim::DiskWrite).is_err()
            && self.on.unsaved.bytes() >= WORTH_SPILLING
        {
            self.spill().await?;
        }
        Ok(self.on.host.make_room(Claim::Capture)?)
    }

    /// Writes a capture to the bucket. Once that is committed, pass it to [`Self::committed`].
    pub async fn upload(
        &mut self,
        capture: Capture,
        purpose: Purpose,
        attributes: serde_json::Value,
    ) -> Result<(Written, Upload), Failure> {
        let contents = Contents {
            device_state: capture.device_state,
            hot: self.hot_pages(),
            gather_hot: purpose == Purpose::Wake,
            attributes,
            ..self.changes(capture.disk)
        };
        let (mut written, upload) = self.on.host.write(&self.author, contents).await?;
        written.added_bytes += self.spilled_bytes;
        Ok((written, upload))
    }

    /// Lets go of what `snapshot` now holds.
    pub fn committed(&mut self, snapshot: Arc<Snapshot>) {
        // Freeing a large file takes a while.
        tokio::task::block_in_place(|| {
            self.on.unsaved.disk.rebase(snapshot);
            self.on.unsaved.memory.clear();
        });
        self.spilled_bytes = 0;
    }

    /// Frees the node's disk of what is unsaved, with no need for a pause or for room.
    /// The root that takes it has no device state: it can never wake, but the next snapshot builds on it.
    pub async fn spill(&mut self) -> Result<(), Failure> {
        let disk = self.on.unsaved.disk.freeze();
        let contents = Contents {
            attributes: json!({ "kind": "spill" }),
            ..self.changes(disk)
        };
        let (written, upload) = self.on.host.write(&self.author, contents).await?;
        self.on.host.catalog.commit_upload(&upload).await?;
        let spilled_bytes = self.spilled_bytes + written.added_bytes;
        self.committed(written.snapshot);
        self.spilled_bytes = spilled_bytes;
        Ok(())
    }

    fn changes(&mut self, disk: Frozen) -> Contents {
        self.roots_written += 1;
        let unsaved = &self.on.unsaved;
        Contents {
            base: Some(unsaved.disk.base()),
            images: vec![
                (
                    Image::Memory,
                    u64::from(self.on.shape.memory_mib) * MIB,
                    unsaved.memory.clone(),
                ),
                (Image::Disk, unsaved.disk.len(), Arc::new(disk)),
            ],
            sequence: self.roots_written,
            ..Contents::default()
        }
    }

    /// Waits for the VM to die, and says why it did. Cancel-safe.
    pub async fn ended(&self) -> String {
        self.on
            .explain(Code::OperationFailed.because(self.vm.ended().await))
            .message
    }

    pub async fn stop(self) {
        // The guest must be past noticing before its waiting requests fail.
        self.vm.set_frozen(true);
        self.on.disk.close();
        self.vm.kill().await;
    }
}

impl Footing {
    async fn new(
        host: &Arc<Host>,
        shape: Shape,
        base: Arc<Snapshot>,
        memory: Option<Arc<Volume>>,
    ) -> Result<Self, Failure> {
        let network = Namespace::create().await?;
        let space = host.volumes.space();
        let disk = Arc::new(Disk::new(
            base,
            u64::from(shape.disk_mib) * MIB,
            space.clone(),
        ));
        let captured = Arc::new(PageFile::new(space.clone(), Claim::Capture));
        let run_dir = host.vms_dir.join(uuid::Uuid::now_v7().to_string());
        std::fs::create_dir(&run_dir).map_err(|error| local("make the VM's folder", &error))?;
        Ok(Self {
            host: host.clone(),
            shape,
            network,
            disk: host.volumes.disk(disk.clone()),
            unsaved: Arc::new(Unsaved {
                disk,
                memory: captured,
            }),
            memory,
            run_dir,
        })
    }

    fn spec(&self) -> VmSpec {
        VmSpec {
            vcpu: self.shape.vcpu,
            memory_mib: self.shape.memory_mib,
            disk: self.disk.path().into(),
            network: self.network.clone(),
            run_dir: self.run_dir.clone(),
        }
    }

    fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.memory.as_deref().into_iter().chain([&self.disk])
    }

    async fn within_deadline<T>(
        &self,
        starting: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let late = || {
            Code::OperationFailed.because(format!(
                "the guest did not answer in {} s",
                START_DEADLINE.as_secs()
            ))
        };
        timeout(START_DEADLINE, starting)
            .await
            .unwrap_or_else(|_| Err(late()))
            .map_err(|failure| self.explain(failure))
    }

    /// A hypervisor sees only that a read failed or hangs. The volume knows why.
    fn explain(&self, symptom: Failure) -> Failure {
        match self.volumes().find_map(Volume::trouble) {
            Some(trouble) => {
                let cause = Failure::from(&*trouble);
                cause.code.because(format!("{cause}; then {symptom}"))
            }
            None => symptom,
        }
    }
}

impl Drop for Footing {
    fn drop(&mut self) {
        self.network.sever();
        if let Err(error) = std::fs::remove_dir_all(&self.run_dir)
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%error, "cannot remove a VM's folder");
        }
    }
}
