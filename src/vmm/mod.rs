//! Hypervisors, behind one small trait.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::net::Namespace;
use crate::store::{Page, PageIndex};

#[derive(Debug, thiserror::Error)]
pub enum VmError {
    #[error("cannot keep the guest's memory on this node: {0}")]
    Sink(io::Error),
}

/// What a snapshot's device state depends on. It restores only where this is equal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub hypervisor: String,
    pub version: String,
    pub accelerator: String,
    pub cpu: String,
}

pub struct VmSpec {
    pub vcpu: u32,
    pub memory_mib: u32,
    pub disk: PathBuf,
    pub network: Arc<Namespace>,
    /// An empty folder for the VM's sockets, pid file and console log.
    pub run_dir: PathBuf,
}

/// Takes the memory pages of a capture.
pub trait PageSink: Send + Sync {
    /// `pages` are consecutive, from `first` on.
    fn put(&self, first: PageIndex, pages: &[Page]) -> io::Result<()>;
}

#[async_trait]
pub trait Hypervisor: Send + Sync {
    fn fingerprint(&self) -> &Fingerprint;

    /// Whether guests run without hardware isolation.
    fn emulated(&self) -> bool;

    /// Starts a kernel in zeroed memory.
    async fn boot(
        &self,
        spec: VmSpec,
        kernel: &Path,
        initramfs: &Path,
    ) -> Result<Box<dyn Vm>, VmError>;

    /// Loads a snapshot, mapping `memory` privately, and leaves it paused.
    async fn restore(
        &self,
        spec: VmSpec,
        memory: &Path,
        device_state: &[u8],
    ) -> Result<Box<dyn Vm>, VmError>;
}

/// A live VM. Dropping it kills it.
#[async_trait]
pub trait Vm: Send + Sync {
    /// Stops the guest and drains its devices. After an error the guest runs on.
    async fn pause(&self) -> Result<(), VmError>;

    async fn resume(&self) -> Result<(), VmError>;

    /// Gives `sink` every page of a paused guest that has changed since `sink`
    /// last accepted it, or since the VM started, and returns the device state.
    async fn capture(&self, sink: Arc<dyn PageSink>) -> Result<Vec<u8>, VmError>;

    /// Stops or continues the hypervisor's process, which unlike `pause` cannot
    /// hang behind a stalled disk.
    fn set_frozen(&self, frozen: bool);

    /// Waits until the hypervisor has ended, and says how. Cancel-safe.
    async fn ended(&self) -> String;

    /// Kills the hypervisor and waits, for a bounded time, until it is gone.
    async fn kill(&self);
}
