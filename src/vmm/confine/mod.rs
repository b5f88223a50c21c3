//! What keeps a hypervisor from the host, should its guest take it over.
//!
//! Each runs as a user of its own, in cgroups of its own, with a [`Jail`] as its
//! root. All of it is in place before the hypervisor runs its first instruction.

mod cgroup;
mod hierarchy;
mod jail;
mod launch;

use std::path::Path;

use super::{Limits, Options, VmError, VmSpec};
pub use cgroup::Cgroup;
use hierarchy::Hierarchy;
pub use jail::{Access, Jail};
pub use launch::{Launch, OWN_UID};

/// The most that `kernel.pid_max` can be.
const PIDS: u32 = 1 << 22;

/// What all of a node's VMs are held to.
pub struct Confinement {
    pub limits: Limits,
    first_uid: u32,
    cgroups: Result<Vec<Hierarchy>, VmError>,
}

impl Confinement {
    /// Emulation is no security boundary to begin with, so it may go without cgroups.
    pub fn prepare(options: &Options, emulated: bool) -> Result<Self, VmError> {
        let first_uid = options.first_uid;
        // Lower ids are those of accounts, and many programs take higher ones as negative.
        let allowed = 1 << 16..=i32::MAX.unsigned_abs() - PIDS;
        if !allowed.contains(&first_uid) {
            return Err(VmError::FirstUid(allowed));
        }
        let cgroups = match hierarchy::prepare().map_err(VmError::Cgroups) {
            Err(error) if !emulated => return Err(error),
            other => other,
        };
        Ok(Self {
            limits: options.limits,
            first_uid,
            cgroups,
        })
    }

    /// The folders in which VMs' cgroups are made, or why there are none.
    pub fn cgroup_homes(&self) -> Result<Vec<&Path>, &VmError> {
        let hierarchies = self.cgroups.as_ref()?;
        Ok(hierarchies.iter().map(|each| &*each.home).collect())
    }

    /// A launch that has joined the VM's cgroups and network. `extra_mib` is memory
    /// that the hypervisor needs beyond the usual overhead.
    pub fn launch(&self, spec: &VmSpec, extra_mib: u32) -> Result<Launch, VmError> {
        let hierarchies = self.cgroups.as_deref().unwrap_or_default();
        let cgroup = Cgroup::create(hierarchies, spec, extra_mib);
        let cgroup = cgroup.map_err(VmError::host("make a VM's cgroup"))?;
        Launch::new(cgroup, spec.network.handle(), self.first_uid)
            .map_err(VmError::host("prepare a VM's process"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_uid_that_could_reach_an_account_or_wrap_is_refused() {
        for first_uid in [0, 1000, u32::MAX - 5] {
            let options = Options {
                first_uid,
                ..Options::default()
            };
            let refused = Confinement::prepare(&options, true);
            assert!(matches!(refused, Err(VmError::FirstUid(_))));
        }
    }
}
