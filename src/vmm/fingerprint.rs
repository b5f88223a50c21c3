//! Which hypervisors can restore a snapshot.
//!
//! A hypervisor checks little of this itself: Firecracker only logs a warning when
//! it loads one vendor's guest on another's processor.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What a snapshot's device state depends on. It restores only where this is equal.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub hypervisor: String,
    pub version: String,
    pub accelerator: String,
    /// The host's model, or its vendor and the template that hides the rest.
    pub cpu: String,
}

impl Fingerprint {
    /// Why a snapshot that was saved under `saved` cannot be restored here.
    pub fn misfit(&self, saved: &Self) -> Option<String> {
        let (was, is) = if saved.hypervisor != self.hypervisor {
            (format!("by {}", saved.release()), self.release())
        } else if saved.version != self.version {
            (format!("by {}", saved.release()), self.version.clone())
        } else if saved.accelerator != self.accelerator {
            (saved.engine().into(), self.engine().into())
        } else if saved.cpu != self.cpu {
            (format!("on the CPU {}", saved.cpu), self.cpu.clone())
        } else {
            return None;
        };
        Some(format!("it was saved {was}, not {is}"))
    }

    fn release(&self) -> String {
        let name = match self.hypervisor.as_str() {
            "firecracker" => "Firecracker",
            "qemu" => "QEMU",
            other => other,
        };
        format!("{name} {}", self.version)
    }

    fn engine(&self) -> &'static str {
        match self.accelerator.as_str() {
            "kvm" => "on KVM",
            _ => "under emulation",
        }
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            hypervisor,
            version,
            accelerator,
            cpu,
        } = self;
        write!(f, "{hypervisor} {version} ({accelerator}, {cpu})")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of([hypervisor, version, accelerator, cpu]: [&str; 4]) -> Fingerprint {
        Fingerprint {
            hypervisor: hypervisor.into(),
            version: version.into(),
            accelerator: accelerator.into(),
            cpu: cpu.into(),
        }
    }

    #[test]
    fn a_misfit_names_the_first_thing_that_differs() {
        let here = of(["firecracker", "1.17.0", "kvm", "B"]);
        assert_eq!(here.misfit(&here), None);
        for (saved, why) in [
            (
                ["qemu", "7.2", "tcg", "A"],
                "by QEMU 7.2, not Firecracker 1.17.0",
            ),
            (
                ["firecracker", "1.16.1", "kvm", "A"],
                "by Firecracker 1.16.1, not 1.17.0",
            ),
            (
                ["firecracker", "1.17.0", "tcg", "A"],
                "under emulation, not on KVM",
            ),
            (["firecracker", "1.17.0", "kvm", "A"], "on the CPU A, not B"),
        ] {
            assert_eq!(here.misfit(&of(saved)), Some(format!("it was saved {why}")));
        }
    }
}
