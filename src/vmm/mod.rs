//! Hypervisors, behind one small trait.
//!
//! A driver hands the paths of a VM's disk and memory to its hypervisor and never
//! opens them itself. This process serves those files, and one that is killed
//! while it waits for its own answer can never exit.

mod confine;
mod fingerprint;
mod firecracker;
mod host;
mod leftovers;
mod limits;
mod pidfd;
mod process;
mod qemu;
mod selection;
mod tail;
mod waiting;

use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;

use crate::net::Namespace;
use crate::store::{Page, PageIndex};
pub use fingerprint::Fingerprint;
pub use host::check_kvm;
pub use leftovers::clear_leftovers;
pub use limits::{Limits, memory_overhead_mib};
pub use selection::{Choice, Hypervisors, Options, select};

/// What every guest's kernel is told. The watchdog would dirty an idle guest's pages,
/// and one huge page would fetch and dirty 2 MiB for the sake of a byte. A CPU's list of free pages
/// has a fixed length: one that tunes itself grows under load, and shrinks page by page when idle.
const KERNEL_LINE: &str = "console=ttyS0 quiet panic=-1 nowatchdog transparent_hugepage=madvise \
    sysctl.vm.percpu_pagelist_high_fraction=512";

#[derive(Debug, thiserror::Error)]
pub enum VmError {
    #[error("Firecracker needs KVM, but {0}: use a host that has it, or pass --vmm qemu")]
    NoKvm(String),
    #[error("there is no `firecracker` on PATH: install 1.16.1 or later, or pass --firecracker")]
    NoFirecracker,
    #[error("{path} is Firecracker {version}, but 1.16.1 or later is needed")]
    OldFirecracker { path: PathBuf, version: String },
    #[error(
        "there is no jailer of version {version} for {path}: put one beside it, or pass --jailer"
    )]
    NoJailer { path: PathBuf, version: String },
    #[error("cannot use {path} as {name}: {reason}")]
    Unusable {
        path: PathBuf,
        name: &'static str,
        reason: String,
    },
    #[error("cannot read the CPU template {path}, which must be a JSON object: {cause}")]
    CpuTemplate { path: PathBuf, cause: io::Error },
    #[error("--first-vm-uid must be from {} to {}", .0.start(), .0.end())]
    FirstUid(RangeInclusive<u32>),
    #[error(
        "cannot limit VMs with cgroups: {0}; run as root, under systemd with Delegate=yes and KillMode=mixed, \
         and in a container with /sys/fs/cgroup writable"
    )]
    Cgroups(io::Error),
    #[error("cannot run {program}: {cause}; install the package {package}")]
    NotInstalled {
        program: &'static str,
        package: &'static str,
        cause: io::Error,
    },
    #[error("QEMU 7.2 or later is needed, but the installed one says {0:?}")]
    Version(String),
    #[error("cannot {action}: {cause}")]
    Host {
        action: &'static str,
        cause: io::Error,
    },
    /// Holds what [`Vm::ended`] says.
    #[error("{0}")]
    Ended(String),
    #[error("the hypervisor refused `{command}`: {reason}")]
    Refused {
        command: &'static str,
        reason: String,
    },
    #[error(
        "the hypervisor did not finish `{command}` within {} s: the guest may be waiting \
         for the bucket or for free disk space",
        .waited.as_secs()
    )]
    Stalled {
        command: &'static str,
        waited: Duration,
    },
    #[error("the snapshot's device state was not written by this hypervisor")]
    ForeignState,
    #[error("cannot keep the guest's memory on this node: {0}")]
    Sink(io::Error),
}

impl VmError {
    fn host<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::Host {
            action,
            cause: cause.into(),
        }
    }
}

pub struct VmSpec {
    pub vcpu: u32,
    pub memory_mib: u32,
    pub disk: PathBuf,
    pub network: Arc<Namespace>,
    /// An empty folder for the records by which [`clear_leftovers`] finds the VM.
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

    /// All that a boot bakes into its snapshot beyond the fingerprint. A template
    /// is booted again when this changes.
    fn boot_settings(&self) -> String;

    /// What each of its VMs needs beyond [`memory_overhead_mib`].
    fn extra_memory_mib(&self) -> u32 {
        0
    }

    /// Whether guests run without hardware isolation.
    fn emulated(&self) -> bool;

    /// The binaries that it runs.
    fn programs(&self) -> Vec<&Path>;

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
