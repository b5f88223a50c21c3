//! What a snapshot costs, what it holds, and how long it lasts.

use std::io::Read;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Fleet, Hypervisor, Json, Keeper, MIB, Node, Sandbox, noise_bytes, skip};

/// Takes a checkpoint, and returns how much the store's folder grew.
#[track_caller]
fn checkpoint_cost(fleet: &Fleet, sandbox: &Sandbox) -> u64 {
    let size = || fleet.objects().values().sum::<u64>();
    let before = size();
    let reported = sandbox.act("checkpoint").number("added_bytes");
    assert_eq!(
        reported,
        size() - before,
        "`added_bytes` is not what was added"
    );
    reported
}

#[test]
fn a_checkpoint_of_an_idle_sandbox_adds_under_384_kib() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    Keeper::start(&sandbox);
    sandbox.sh("sync");
    checkpoint_cost(&fleet, &sandbox);

    // Idling is the workload here: timers tick and the journal commits.
    std::thread::sleep(Duration::from_secs(10));
    let added = checkpoint_cost(&fleet, &sandbox);
    println!("added by a checkpoint after 10 s idle: {added} bytes");
    assert!(added < 384 << 10);
}

#[test]
fn memory_that_the_guest_has_freed_is_not_stored() {
    if Hypervisor::under_test() == Hypervisor::Firecracker {
        return skip("Firecracker learns of freed memory late, and does not say when");
    }
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    sandbox.upload_noise("/dev/shm/freed", 16 * MIB);
    sandbox.sh("rm /dev/shm/freed");
    let added = checkpoint_cost(&fleet, &sandbox);
    println!("added after 16 MiB of noise was freed: {added} bytes");
    assert!(added < 2 * MIB);
}

#[test]
fn a_second_sandbox_with_the_same_64_mib_file_adds_under_a_tenth_of_it() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let [(_, first), (sandbox, second)] = [node.create(), node.create()].map(|sandbox| {
        sandbox.upload_noise("dataset", 64 * MIB);
        sandbox.sh("sync");
        let added = checkpoint_cost(&fleet, &sandbox);
        (sandbox, added)
    });
    println!("added for a 64 MiB file: {first} bytes, and {second} by a second sandbox");
    // The file is both on the disk and in the guest's page cache, and is stored once.
    assert!((64 * MIB..96 * MIB).contains(&first));
    assert!(second < 64 * MIB / 10);

    sandbox.act("suspend");
    sandbox.act("wake");
    sandbox.drop_caches();
    sandbox.assert_noise("dataset", 64 * MIB);
}

#[test]
fn a_checkpoint_outlives_its_sandbox_and_becomes_another() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let mut keeper = Keeper::start(&sandbox);
    keeper.note(&sandbox, "before");
    let saved = sandbox.act_with("checkpoint", json!({"label": "první", "kind": "full"}));
    let checkpoint = format!("/v1/snapshots/{}", saved.text("snapshot_id"));
    keeper.clone().note(&sandbox, "after");
    sandbox.sh("touch after");

    let shown = node.api.get(&checkpoint).json(200);
    assert_eq!(shown["sandbox_id"], sandbox.id);
    assert_eq!(shown["label"], "první");
    assert_eq!(shown["kind"], "full");
    assert_eq!(shown["resources"], sandbox.info()["resources"]);
    assert_eq!(shown["added_bytes"], saved["added_bytes"]);
    assert_eq!(shown["logical_bytes"], saved["logical_bytes"]);

    let suspended = sandbox.act("suspend");
    let listed = node.api.list(&sandbox.path("/snapshots"));
    let reasons: Vec<_> = listed.iter().map(|each| each.text("reason")).collect();
    assert_eq!(reasons, ["suspend", "checkpoint"]);
    assert_eq!(sandbox.info()["snapshot_id"], suspended["snapshot_id"]);
    let needed = format!("/v1/snapshots/{}", suspended.text("snapshot_id"));
    node.api.delete(&needed).error(409, "conflict");

    sandbox.delete();
    node.api.get(&needed).error(404, "not_found");
    assert_eq!(node.api.list("/v1/snapshots"), [shown]);

    let from_checkpoint = json!({"snapshot": saved["snapshot_id"]});
    let heir = node.create_with(from_checkpoint.clone());
    keeper.assert_alive_in(&heir);
    assert!(!heir.sh("ls").contains("after"));

    assert_eq!(node.api.delete(&checkpoint).status, 204);
    node.api.get(&checkpoint).error(404, "not_found");
    node.api
        .post("/v1/sandboxes", from_checkpoint)
        .error(404, "not_found");
    heir.act("suspend");
    heir.act("wake");
    keeper.assert_alive_in(&heir);
}

#[test]
fn another_shape_gets_its_cpus_memory_and_disk_and_its_snapshots_keep_them() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let shape = json!({"vcpu": 2, "memory_mib": 768, "disk_mib": 6144});
    let sandbox = node.create_with(json!({"template": "base", "resources": shape}));
    let copy = node.create_with(json!({"snapshot": sandbox.act("checkpoint")["snapshot_id"]}));

    for each in [sandbox, copy] {
        assert_eq!(each.info()["resources"], shape);
        let measure = |script| each.sh(script).trim().parse::<u64>().unwrap();
        assert_eq!(measure("nproc"), 2);
        let memory = measure("awk '/MemTotal/ { print int($2 / 1024) }' /proc/meminfo");
        assert!((640..=768).contains(&memory), "{memory} MiB of memory");
        let disk = measure("df --block-size=1M --output=size / | tail -1");
        assert!((5632..=6144).contains(&disk), "{disk} MiB of disk");
    }
}

#[test]
fn exported_images_hold_what_the_guest_wrote() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    sandbox.upload_noise("/dev/shm/held", PAGE as u64);
    sandbox.upload_noise("written", PAGE as u64);
    sandbox.sh("sync");
    let saved = sandbox.act("checkpoint");

    let memory = scan(&node, &saved, "memory", "/dev/shm/held");
    let disk = scan(&node, &saved, "disk", "written");
    assert_eq!((memory.length, memory.has_file), (512 * MIB, true));
    assert_eq!((disk.length, disk.has_file), (4096 * MIB, true));
    // A snapshot also holds the kernel and its modules, which are not exported.
    let exported = memory.not_zero + disk.not_zero;
    assert!((exported..exported + 32 * MIB).contains(&saved.number("logical_bytes")));
}

const PAGE: usize = 4096;

#[derive(Default)]
struct Image {
    length: u64,
    not_zero: u64,
    has_file: bool,
}

/// Reads an image page by page, looking for the noise that was uploaded to `path`.
fn scan(node: &Node, saved: &Value, image: &str, path: &str) -> Image {
    let route = format!("/v1/snapshots/{}/images/{image}", saved.text("snapshot_id"));
    let response = node.api.request(Method::GET, &route).send().unwrap();
    let mut raw = zstd::Decoder::new(response.error_for_status().unwrap()).unwrap();
    let file = noise_bytes(path, PAGE as u64);
    let (mut image, mut page) = (Image::default(), [0; PAGE]);
    while raw.read(&mut page[..1]).unwrap() == 1 {
        raw.read_exact(&mut page[1..]).unwrap();
        image.length += PAGE as u64;
        image.not_zero += if page == [0; PAGE] { 0 } else { PAGE as u64 };
        image.has_file |= page[..] == file[..];
    }
    image
}
