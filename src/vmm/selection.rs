//! Finds the hypervisors that a node will run.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::qemu::Qemu;
use super::{Hypervisor, Limits, VmError};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Choice {
    /// The best that this host can run
    #[default]
    Auto,
    /// Firecracker, on KVM
    Firecracker,
    /// QEMU, on KVM where it works and otherwise emulating
    Qemu,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub choice: Choice,
    /// One for each version. If there is none, it is looked for on `PATH`.
    pub firecracker: Vec<PathBuf>,
    /// Matched to a Firecracker by version, as are any beside it or on `PATH`.
    pub jailer: Vec<PathBuf>,
    pub cpu_template: Option<PathBuf>,
    /// The first of the user and group ids that VMs run as.
    pub first_uid: u32,
    pub limits: Limits,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            choice: Choice::Auto,
            firecracker: Vec::new(),
            jailer: Vec::new(),
            cpu_template: None,
            // Above the ranges of accounts, subordinate ids and systemd's containers.
            first_uid: 1_900_000_000,
            limits: Limits::default(),
        }
    }
}

/// Never empty.
pub struct Hypervisors(Vec<Arc<dyn Hypervisor>>);

impl Hypervisors {
    /// The one that boots templates: the newest Firecracker, or else QEMU.
    pub fn preferred(&self) -> &Arc<dyn Hypervisor> {
        &self.0[0]
    }

    /// The preferred one, and then those that are kept for their snapshots.
    pub fn all(&self) -> &[Arc<dyn Hypervisor>] {
        &self.0
    }
}

pub async fn select(options: &Options) -> Result<Hypervisors, VmError> {
    match options.choice {
        Choice::Firecracker => Err(VmError::NoFirecracker),
        Choice::Auto | Choice::Qemu => Ok(Hypervisors(vec![Arc::new(Qemu::detect().await?)])),
    }
}
