//! The hypervisor under test.

use std::fs;
use std::path::PathBuf;

use nix::unistd::Pid;

const VARIABLE: &str = "THAWBOX_TEST_VMM";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hypervisor {
    Qemu,
    Firecracker,
}

impl Hypervisor {
    pub fn under_test() -> Self {
        match std::env::var(VARIABLE).ok().as_deref() {
            None | Some("qemu") => Self::Qemu,
            Some("firecracker") => Self::Firecracker,
            Some(other) => panic!("{VARIABLE} is {other:?}: choose `qemu` or `firecracker`"),
        }
    }

    /// Says so if the test must be skipped for want of Firecracker.
    pub fn firecracker_or_skip() -> bool {
        let is = Self::under_test() == Self::Firecracker;
        if !is {
            super::skip("it needs Firecracker");
        }
        is
    }

    /// The one that `process` runs, if any.
    pub fn of(process: Pid) -> Option<Self> {
        let program = fs::read_to_string(format!("/proc/{process}/comm")).ok()?;
        [Self::Qemu, Self::Firecracker]
            .into_iter()
            .find(|hypervisor| program.starts_with(hypervisor.name()))
    }

    /// As `--vmm` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Qemu => "qemu",
            Self::Firecracker => "firecracker",
        }
    }

    /// The variables by which a node finds its programs.
    pub fn variables(self) -> impl Iterator<Item = (&'static str, PathBuf)> {
        let names: &[_] = match self {
            Self::Qemu => &[],
            Self::Firecracker => &["THAWBOX_FIRECRACKER", "THAWBOX_JAILER"],
        };
        names.iter().map(|name| (*name, super::provided(name)))
    }
}
