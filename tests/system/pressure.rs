//! A node that runs short of disk gives way in steps, and no guest sees an I/O error.

use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{
    Fleet, Json, Keeper, Link, MIB, Node, Sandbox, SmallDisk, failure, output, wait_until,
};

const MIN_FREE: u64 = 128 * MIB;

fn start(fleet: &Fleet, disk: &SmallDisk) -> Node {
    (fleet.node("a"))
        .flag("data-dir", disk.data_dir())
        .flag("min-free-space", MIN_FREE.to_string())
        .start()
}

fn cached(node: &Node) -> u64 {
    node.api.metric("thawbox_cache_bytes", &[])
}

/// Leaves `free` bytes, of which the node can win none back from its cache.
fn squeeze(node: &Node, disk: &SmallDisk, free: u64) {
    wait_until("the node to have no more space to free", || {
        let empty = cached(node) == 0;
        disk.leave(free);
        empty && node.api.metric("thawbox_disk_free_bytes", &[]) <= free
    });
}

#[track_caller]
fn assert_no_io_error(sandbox: &Sandbox) {
    let log = sandbox.sh("sudo dmesg");
    assert!(
        !log.contains("I/O error") && !log.contains("EXT4-fs error"),
        "{log}"
    );
}

#[test]
fn a_node_evicts_its_cache_before_it_refuses_new_sandboxes() {
    let fleet = Fleet::new();
    let disk = SmallDisk::mount(&fleet, 512 * MIB);
    let node = start(&fleet, &disk);
    let (running, asleep) = (node.create(), node.create());
    asleep.act("suspend");
    running.sh("cat /usr/bin/* > /dev/null 2>&1 || true");
    let before = cached(&node);
    assert!(before > 12 * MIB, "only {before} bytes are cached");

    disk.leave(MIN_FREE - 4 * MIB);
    wait_until("eviction to make room", || {
        disk.free() >= MIN_FREE && cached(&node) < before
    });
    node.create().delete();

    squeeze(&node, &disk, MIN_FREE * 3 / 4);
    for (path, request) in [
        ("/v1/sandboxes".into(), json!({"template": "base"})),
        (asleep.path(":wake"), json!({})),
        (running.path(":fork"), json!({"count": 2})),
    ] {
        assert_eq!(node.api.unavailable(&path, request), "capacity_unavailable");
    }
    assert_eq!(asleep.info()["state"], "suspended");
    assert_eq!(node.api.metric("thawbox_sandboxes", &[]), 1);
    assert_eq!(running.sh("python3 -S -c 'print(6 * 7)'"), "42");
    assert_eq!(node.api.metric("thawbox_pressure_pauses_total", &[]), 0);

    disk.release();
    wait_until("the node to see the space", || {
        node.api.metric("thawbox_disk_free_bytes", &[]) > MIN_FREE
    });
    asleep.act("wake");
    assert_no_io_error(&running);
}

#[test]
fn the_heaviest_writer_is_paused_and_still_writes_more_than_the_node_holds() {
    let fleet = Fleet::on_s3();
    let disk = SmallDisk::mount(&fleet, 192 * MIB);
    let node = start(&fleet, &disk);
    let (writer, bystander) = (node.create(), node.create());
    bystander.upload_noise("small", MIB);
    bystander.sh("sync");
    writer.upload_noise("piece", 8 * MIB);

    // With the bucket holding back, the pause lasts long enough to be seen.
    fleet.proxy().set(Link::HoldingWrites);
    let script = "echo; for i in $(seq 26); do dd if=piece of=copy-$i bs=1M oflag=direct; done";
    let writing = writer.spawn(script);
    assert_eq!(writer.wait_for_reason("disk_pressure"), "paused");
    wait_until("the writes to count", || {
        node.api.metric("thawbox_unsaved_bytes", &[]) > 64 * MIB
    });
    assert_eq!(bystander.condition(), ["running", "running"]);
    bystander.assert_noise("small", MIB);

    fleet.proxy().set(Link::Up);
    wait_until("the writer to finish", || {
        let process = writer.get(&format!("/processes/{}", writing.process_id));
        // It may be paused again.
        process.status == 200 && !process.json(200)["exit_code"].is_null()
    });
    disk.grow(512 * MIB);
    writer.wait_for_reason("running");
    assert!(node.api.metric("thawbox_pressure_pauses_total", &[]) > 0);
    writer.sh("for i in $(seq 26); do cmp piece copy-$i; done");
    assert_no_io_error(&writer);
}

#[test]
fn writes_wait_while_the_disk_is_nearly_full() {
    let fleet = Fleet::new();
    let disk = SmallDisk::mount(&fleet, 512 * MIB);
    let node = start(&fleet, &disk);
    let sandbox = node.create();
    sandbox.upload_noise("/dev/shm/data", 32 * MIB);
    // A first, calm run leaves the program in the guest's memory.
    let script = "dd if=/dev/shm/data of=/dev/null bs=1M; echo ready; read go
        dd if=/dev/shm/data of=data bs=1M oflag=direct && cmp /dev/shm/data data && echo whole";
    let session = sandbox.command(json!({"command": ["sh", "-c", script], "stdin": true}));
    let mut socket = session.socket(&node.api);
    socket.until_printed("ready");

    // Less room than the write needs.
    let free = MIN_FREE * 3 / 16;
    squeeze(&node, &disk, free);
    socket.input(1, "go\n");
    // Nothing marks a write that is not made, so watch for a while.
    let watch_ends = Instant::now() + Duration::from_secs(5);
    while Instant::now() < watch_ends {
        assert!(disk.free() > MIN_FREE / 16, "the guest filled the disk");
        thread::sleep(Duration::from_millis(20));
    }

    disk.release();
    let events = socket.until("process_exited");
    assert_eq!(output(&events, "stdout"), b"whole\n", "{events:?}");
    assert_no_io_error(&sandbox);
}

#[test]
fn a_suspend_on_a_full_disk_leaves_the_sandbox_whole_and_a_later_one_works() {
    let fleet = Fleet::new();
    let disk = SmallDisk::mount(&fleet, 512 * MIB);
    let (a, b) = (start(&fleet, &disk), fleet.start("b"));
    let sandbox = a.create();
    let mut keeper = Keeper::start(&sandbox);
    keeper.note(&sandbox, "before");
    sandbox.upload_noise("/dev/shm/held", 24 * MIB);
    sandbox.upload_noise("written", MIB);

    squeeze(&a, &disk, 0);
    for action in ["suspend", "checkpoint"] {
        let (code, error) = failure(sandbox.attempt(action));
        assert_eq!(code, "capacity_unavailable", "{error}");
        assert!(error.contains("disk") || error.contains("space"), "{error}");
        assert_ne!(sandbox.info().text("state"), "suspended");
    }

    disk.release();
    sandbox.wait_for_reason("running");
    keeper.note(&sandbox, "after");
    sandbox.act("suspend");
    let sandbox = sandbox.wake_on(&b);
    keeper.assert_alive_in(&sandbox);
    sandbox.drop_caches();
    sandbox.assert_noise("/dev/shm/held", 24 * MIB);
    sandbox.assert_noise("written", MIB);
    assert_no_io_error(&sandbox);
}

#[test]
fn the_cache_stays_within_its_size() {
    const SIZE: u64 = 16 * MIB;
    let fleet = Fleet::new();
    let node = fleet.node("a").flag("cache-size", "16MiB").start();
    let sandbox = node.create();
    sandbox.upload_noise("data", 2 * SIZE);
    sandbox.act("suspend");
    sandbox.act("wake");
    sandbox.assert_noise("data", 2 * SIZE);

    assert!((1..=SIZE).contains(&cached(&node)));
    let files = walkdir::WalkDir::new(fleet.data_dir("a").join("cache")).into_iter();
    let blocks = files.filter_map(|file| Some(file.ok()?.metadata().ok()?.blocks()));
    let on_disk = blocks.sum::<u64>() * 512;
    assert!(on_disk < SIZE + SIZE / 4, "the cache takes {on_disk} bytes");
}

#[test]
fn a_guest_whose_writes_wait_for_room_can_still_be_suspended() {
    let fleet = Fleet::new();
    let disk = SmallDisk::mount(&fleet, 1024 * MIB);
    let node = (fleet.node("a"))
        .flag("data-dir", disk.data_dir())
        .flag("min-free-space", "512MiB")
        .start();
    let sandbox = node.create();
    sandbox.act("checkpoint");
    // Too little for disk writes, and enough for a capture.
    squeeze(&node, &disk, 120 * MIB);
    sandbox.sh("echo kept > note; sync note > /dev/null 2>&1 &");
    wait_until("the write to wait", || {
        node.log().contains("a guest's I/O is waiting")
    });
    sandbox.act("suspend");

    disk.release();
    sandbox.act("wake");
    assert_eq!(sandbox.sh("cat note"), "kept");
    assert_no_io_error(&sandbox);
}

#[test]
fn a_store_on_the_same_disk_is_not_filled_by_moving_writes_to_it() {
    let fleet = Fleet::new();
    let disk = SmallDisk::mount(&fleet, 512 * MIB);
    let store = disk.data_dir().with_file_name("store");
    let copied = std::process::Command::new("cp")
        .arg("-r")
        .arg(fleet.store_dir())
        .arg(&store)
        .status();
    assert!(copied.unwrap().success());
    let launch = fleet
        .node("a")
        .flag("store", format!("file://{}", store.display()));
    let node = launch
        .flag("data-dir", disk.data_dir())
        .flag("min-free-space", MIN_FREE.to_string())
        .start();
    let sandbox = node.create();
    sandbox.upload_noise("large", 80 * MIB);
    sandbox.sh("sync");
    squeeze(&node, &disk, 60 * MIB);
    sandbox.wait_for_reason("disk_pressure");
    let (_, error) = failure(sandbox.attempt("suspend"));
    assert!(error.contains("space"), "{error}");

    // The note of the new sandbox holds none of its writes.
    for kind in ["packs", "roots"] {
        let count = |store: &std::path::Path| std::fs::read_dir(store.join(kind)).unwrap().count();
        assert_eq!(count(&store), count(&fleet.store_dir()));
    }

    disk.release();
    sandbox.act("suspend");
    sandbox.act("wake");
    sandbox.assert_noise("large", 80 * MIB);
}
