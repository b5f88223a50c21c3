//! What the snapshots of format version 1 expect of this driver. A change here strands them.

use serde_json::json;

use super::{guest_cpu, machine};
use crate::vmm::Limits;
use crate::vmm::host::Cpu;

#[test]
fn a_restore_names_the_devices_that_device_state_of_version_1_holds() {
    assert_eq!(machine::DISK, "/disk");
    let requests = machine::load(Limits::default());
    for device in ["PATCH /drives/disk", "PATCH /network-interfaces/net"] {
        assert!(requests.iter().any(|(line, _)| *line == device), "{device}");
    }
}

#[test]
fn a_cpu_has_the_name_that_stored_fingerprints_give_it() {
    let host = Cpu::parse("vendor_id: GenuineIntel\ncpu family: 6\nmodel: 143\nstepping: 8\n");
    assert_eq!(
        guest_cpu(&host, None),
        "GenuineIntel family 6 model 143 stepping 8"
    );
    let template = json!({ "cpuid_modifiers": [], "msr_modifiers": [] });
    assert_eq!(
        guest_cpu(&host, Some(&template)),
        "GenuineIntel with template 18d28d8d97d4bfa9"
    );
}
