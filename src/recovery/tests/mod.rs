//! Notes and recoveries over a real catalog and store, and the planner's rules by themselves.

mod noting;
mod planning;

use crate::catalog::SnapshotReason;
use crate::vmm::Fingerprint;

const AUTOMATIC: SnapshotReason = SnapshotReason::Rolling;

fn fingerprint() -> Fingerprint {
    Fingerprint {
        hypervisor: "qemu".into(),
        version: "7.2".into(),
        accelerator: "tcg".into(),
        cpu: "any".into(),
    }
}
