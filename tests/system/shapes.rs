//! Guests that are large, and guests that are held to a rate.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{Fleet, MIB};

/// Beyond 3 GiB a guest's memory is two regions, and Linux hands out the upper one first.
#[test]
fn a_guest_with_memory_on_both_sides_of_the_hole_wakes_whole() {
    let fleet = Fleet::new();
    let node = fleet.node("a").flag("guest-memory", "8GiB").start();
    let sandbox = node.create_with(json!({"template": "base", "resources": {"memory_mib": 4608}}));
    assert!(
        sandbox
            .sh("awk '/MemTotal/ { print $2 }' /proc/meminfo")
            .parse::<u64>()
            .unwrap()
            > 4 << 20
    );
    sandbox.upload_noise("/dev/shm/data", 8 * MIB);
    sandbox.act("suspend");
    sandbox.act("wake");
    sandbox.assert_noise("/dev/shm/data", 8 * MIB);
}

/// The bounds are from below, so no machine is too slow for them.
#[test]
fn a_sandbox_is_held_to_the_rates_of_the_node_that_wakes_it() {
    let fleet = Fleet::new();
    let a = fleet.start("a");
    let b = fleet
        .node("b")
        .flag("disk-rate-limit", "512KiB")
        .flag("network-rate-limit", "512KiB")
        .start();
    let sandbox = a.create();
    let write = "dd if=/dev/zero of=file bs=64k count=64 oflag=direct";
    sandbox.sh(write);
    sandbox.act("suspend");
    let sandbox = sandbox.wake_on(&b);

    let began = Instant::now();
    sandbox.sh(write);
    let written = Instant::now();
    sandbox.upload_noise("/dev/shm/file", 4 * MIB);
    for took in [written - began, written.elapsed()] {
        assert!(took > Duration::from_secs(5), "4 MiB took {took:?}");
    }
}
