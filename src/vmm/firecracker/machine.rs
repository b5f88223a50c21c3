//! The machine that a guest sees, as calls to Firecracker's API.
//!
//! A snapshot remembers its devices and their paths in the jail, so the paths can
//! never change.

use serde_json::{Value, json};

use super::api::Request;
use crate::net::{TAP, guest_mac};
use crate::vmm::{KERNEL_LINE, Limits, VmSpec};

/// Raised by any change to how a guest boots, so that templates boot again.
pub const REVISION: u32 = 1;

pub const KERNEL: &str = "/kernel";
pub const INITRAMFS: &str = "/initramfs";
pub const DISK: &str = "/disk";
pub const MEMORY: &str = "/memory";
pub const LOADED_STATE: &str = "/loaded-state";
pub const SAVED_STATE: &str = "/saved-state";
pub const DIFF: &str = "/diff";

/// Firecracker exits when the keyboard controller is told to reset, and emulates
/// little else of it. It logs each probe of a second serial port.
///
/// `init_on_free` must stay off. It would make the guest's driver refuse to report free
/// pages, and rightly: Firecracker zeroes them without marking them dirty, so a restored
/// guest finds old bytes there. That is harmless only to a kernel that expects nothing of
/// a free page.
const OWN_KERNEL_LINE: &str =
    "reboot=k 8250.nr_uarts=1 i8042.noaux i8042.nomux i8042.dumbkbd swiotlb=noforce init_on_free=0";

const ENTROPY_BYTES_PER_SECOND: u64 = 1 << 20;

pub fn boot(spec: &VmSpec, limits: Limits, cpu_template: Option<&Value>) -> Vec<Request> {
    let shape = json!({
        "vcpu_count": spec.vcpu,
        "mem_size_mib": spec.memory_mib,
        "track_dirty_pages": true,
    });
    let kernel = json!({
        "kernel_image_path": KERNEL,
        "initrd_path": INITRAMFS,
        "boot_args": format!("{KERNEL_LINE} {OWN_KERNEL_LINE}"),
    });
    // The default cache type offers no flush, which would gain nothing: only snapshots outlive the node.
    let mut disk = disk_limits(limits);
    (disk["path_on_host"], disk["is_root_device"]) = (DISK.into(), false.into());
    let mut network = network_limits(limits);
    (network["host_dev_name"], network["guest_mac"]) = (TAP.into(), guest_mac().into());
    let entropy = json!({ "rate_limiter": { "bandwidth": bucket(ENTROPY_BYTES_PER_SECOND) } });
    // The balloon never inflates. It is there to be told of free pages.
    let balloon = json!({ "amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true });

    let mut requests = vec![
        ("PUT /machine-config", shape),
        ("PUT /boot-source", kernel),
        ("PUT /drives/disk", disk),
        ("PUT /network-interfaces/net", network),
        ("PUT /entropy", entropy),
        ("PUT /balloon", balloon),
    ];
    requests.extend(cpu_template.map(|template| ("PUT /cpu-config", template.clone())));
    requests.push(("PUT /actions", json!({ "action_type": "InstanceStart" })));
    requests
}

/// The snapshot has the rate limits of the node that saved it, so they are set anew.
pub fn load(limits: Limits) -> Vec<Request> {
    let snapshot = json!({
        "snapshot_path": LOADED_STATE,
        "mem_backend": { "backend_type": "File", "backend_path": MEMORY },
        "track_dirty_pages": true,
        "resume_vm": false,
    });
    vec![
        ("PUT /snapshot/load", snapshot),
        ("PATCH /drives/disk", disk_limits(limits)),
        ("PATCH /network-interfaces/net", network_limits(limits)),
        // A load leaves only the vCPUs paused. This stops the devices too.
        pause(),
    ]
}

pub fn pause() -> Request {
    ("PATCH /vm", json!({ "state": "Paused" }))
}

pub fn resume() -> Request {
    ("PATCH /vm", json!({ "state": "Resumed" }))
}

pub fn save() -> Request {
    let files = json!({
        "snapshot_type": "Diff",
        "snapshot_path": SAVED_STATE,
        "mem_file_path": DIFF,
    });
    ("PUT /snapshot/create", files)
}

fn disk_limits(limits: Limits) -> Value {
    json!({
        "drive_id": "disk",
        "rate_limiter": {
            "bandwidth": bucket(limits.disk_bytes_per_second),
            "ops": bucket(limits.disk_operations_per_second),
        },
    })
}

fn network_limits(limits: Limits) -> Value {
    let limiter = json!({ "bandwidth": bucket(limits.network_bytes_per_second) });
    json!({ "iface_id": "net", "rx_rate_limiter": limiter, "tx_rate_limiter": limiter })
}

/// A bucket of size zero lifts the limit, whereas leaving it out would keep the snapshot's.
fn bucket(per_second: u64) -> Value {
    json!({ "size": per_second, "refill_time": 1000 })
}
