//! Finds the hypervisors that a node will run.
//!
//! What the operator named must work. What was merely found may be passed over, with
//! the reason in the log.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::confine::Confinement;
use super::firecracker::{self, Firecracker};
use super::host::Cpu;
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

pub struct Hypervisors {
    /// Never empty.
    all: Vec<Arc<dyn Hypervisor>>,
    confinement: Arc<Confinement>,
    passed_over: Option<VmError>,
}

impl Hypervisors {
    /// The one that boots templates: the newest Firecracker, or else QEMU.
    pub fn preferred(&self) -> &Arc<dyn Hypervisor> {
        &self.all[0]
    }

    /// The preferred one, and then those that are kept for their snapshots.
    pub fn all(&self) -> &[Arc<dyn Hypervisor>] {
        &self.all
    }

    /// Why `auto` found no Firecracker to use, on a host that could run it.
    pub fn passed_over(&self) -> Option<&VmError> {
        self.passed_over.as_ref()
    }

    /// The folders in which VMs' cgroups are made, or why an emulating node has none.
    pub fn cgroup_homes(&self) -> Result<Vec<&Path>, &VmError> {
        self.confinement.cgroup_homes()
    }
}

pub async fn select(options: &Options) -> Result<Hypervisors, VmError> {
    let cpu = Cpu::of_host().map_err(VmError::host("read /proc/cpuinfo"))?;
    let kvm = cpu.check_kvm();
    let cpu_template = options
        .cpu_template
        .as_deref()
        .map(firecracker::read_cpu_template)
        .transpose()?;
    let (releases, passed_over) = match (options.choice, &kvm) {
        (Choice::Firecracker, Err(why)) => return Err(VmError::NoKvm(why.clone())),
        (Choice::Qemu, _) | (Choice::Auto, Err(_)) => (Vec::new(), None),
        (choice, Ok(())) => match firecracker::find(options).await {
            Ok(releases) => (releases, None),
            Err(why)
                if choice == Choice::Auto
                    && options.firecracker.is_empty()
                    && options.jailer.is_empty() =>
            {
                (Vec::new(), Some(why))
            }
            Err(error) => return Err(error),
        },
    };

    let confinement = Arc::new(Confinement::prepare(options, kvm.is_err())?);
    let mut all = Vec::<Arc<dyn Hypervisor>>::new();
    for release in releases {
        all.push(Arc::new(Firecracker::new(
            release,
            confinement.clone(),
            &cpu,
            cpu_template.clone(),
        )));
    }
    if all.is_empty() && cpu_template.is_some() {
        tracing::warn!("the CPU template is not used, since it is for Firecracker");
    }
    if options.choice != Choice::Firecracker {
        match Qemu::detect(confinement.clone(), kvm.is_ok().then_some(&cpu)).await {
            Ok(qemu) => all.push(Arc::new(qemu)),
            Err(error) if all.is_empty() => return Err(passed_over.unwrap_or(error)),
            Err(error) => tracing::debug!(%error, "QEMU is not kept beside Firecracker"),
        }
    }

    if let Err(why) = &kvm {
        tracing::info!("KVM is not usable: {why}");
    }
    if let Some(why) = &passed_over {
        tracing::warn!("using QEMU on KVM, not Firecracker: {why}");
    }
    if let Err(why) = confinement.cgroup_homes() {
        tracing::warn!("going on without limits: {why}");
    }
    for hypervisor in &all {
        tracing::info!(hypervisor = %hypervisor.fingerprint(), "found a hypervisor");
    }
    Ok(Hypervisors {
        all,
        confinement,
        passed_over,
    })
}
