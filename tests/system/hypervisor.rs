//! A run says something about a hypervisor only if its guests ran on that one.

use std::fs;

use crate::harness::{Fleet, Hypervisor, vms_under};

/// `scripts/test-firecracker` names this test.
#[test]
fn guests_run_on_the_hypervisor_under_test() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let vms = vms_under(fleet.dir());
    assert_eq!(vms.len(), 1);
    let hypervisor = Hypervisor::under_test();
    assert_eq!(Hypervisor::of(vms[0]), Some(hypervisor));

    // Each hypervisor signs the ACPI tables that it gives its guest.
    let maker = sandbox.sh("sudo head -c 16 /sys/firmware/acpi/tables/DSDT | tail -c 6");
    match hypervisor {
        Hypervisor::Qemu => assert_eq!(maker.trim(), "BOCHS"),
        Hypervisor::Firecracker => {
            assert_eq!(maker, "FIRECK");
            let running = fs::read(format!("/proc/{}/exe", vms[0])).unwrap();
            let named = fs::read(std::env::var_os("THAWBOX_FIRECRACKER").unwrap()).unwrap();
            assert!(running == named, "this is not THAWBOX_FIRECRACKER");
        }
    }
}
