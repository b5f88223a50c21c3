//! Admission: a node promises only the memory that it has.

use serde_json::json;

use crate::harness::{Fleet, Json, MIB, Node, Reply, Sandbox, succeeded, vms_under, wait_until};
use crate::pools::{set_pool, wait_for_depth};

/// Room for two guests of 512 MiB with their hypervisors, and not for three.
const ROOM_FOR_TWO: u64 = 1700 * MIB;

fn create(node: &Node) -> Reply {
    node.api.post("/v1/sandboxes", json!({"template": "base"}))
}

#[track_caller]
fn assert_full(reply: &Reply) {
    assert_eq!(reply.error(503, "capacity_unavailable")["retryable"], true);
    assert!(reply.header("retry-after").parse::<u32>().unwrap() > 0);
}

fn reserved(node: &Node) -> u64 {
    node.api.metric("thawbox_memory_reserved_bytes", &[])
}

#[test]
fn a_burst_fills_a_node_exactly_and_its_guests_can_touch_all_their_memory() {
    let fleet = Fleet::new();
    let node = fleet
        .node("a")
        .flag("guest-memory", ROOM_FOR_TWO.to_string())
        .start();
    let replies = std::thread::scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(|| create(&node)))
            .map(|call| call.join().unwrap())
    });
    let (accepted, refused): (Vec<_>, Vec<_>) =
        replies.iter().partition(|reply| reply.status == 202);
    refused.into_iter().for_each(assert_full);
    let started = |reply| {
        Sandbox::new(
            &node.api,
            succeeded(node.api.finish(reply)).text("sandbox_id"),
        )
    };
    let sandboxes: Vec<_> = accepted.into_iter().map(started).collect();
    assert_eq!(sandboxes.len(), 2);
    assert_eq!(node.api.list("/v1/sandboxes").len(), 2);

    // The file stays in memory, and the writer goes on until the guest has none left.
    let fill = "sudo mount -o remount,size=1G /dev/shm; dd if=/dev/zero of=/dev/shm/fill bs=1M count=340; \
                dd if=/dev/zero of=cached bs=1M count=200";
    for sandbox in &sandboxes {
        sandbox.sh(fill);
    }
    let resident = vms_under(&fleet.data_dir("a")).into_iter().map(|vm| {
        let statm = std::fs::read_to_string(format!("/proc/{vm}/statm")).unwrap();
        statm.split(' ').nth(1).unwrap().parse::<u64>().unwrap() * 4096
    });
    let resident: u64 = resident.sum();
    assert!(
        (850 * MIB..=reserved(&node)).contains(&resident),
        "{resident}"
    );
    for sandbox in &sandboxes {
        sandbox.act("checkpoint");
        assert_eq!(
            sandbox.sh("stat -c %s /dev/shm/fill"),
            (340 * MIB).to_string()
        );
    }
}

#[test]
fn a_wake_or_a_fork_needs_room_too_and_what_leaves_gives_it_back() {
    let fleet = Fleet::new();
    let launch = fleet
        .node("a")
        .flag("guest-memory", (ROOM_FOR_TWO / 2).to_string());
    let node = launch.flag("memory-overcommit", "2").start();
    let (sleeper, parent) = (node.create(), node.create());
    parent.act("pause");
    assert_full(&create(&node));

    sleeper.act("suspend");
    assert_full(&parent.post(":fork", json!({"count": 2})));
    let forks = parent.fork(json!({}));
    assert_full(&sleeper.post(":wake", json!({})));
    assert_eq!(sleeper.condition(), ["suspended", "suspended"]);

    forks[0].delete();
    sleeper.act("wake");
    sleeper.delete();
    parent.delete();
    assert_eq!(reserved(&node), 0);
    assert_full(&node.api.post(
        "/v1/sandboxes",
        json!({"template": "base", "resources": {"memory_mib": 65536}}),
    ));
}

#[test]
fn a_pool_gives_way_to_sandboxes_and_comes_back() {
    let fleet = Fleet::new();
    let node = fleet
        .node("a")
        .without("pool-limit")
        .flag("guest-memory", ROOM_FOR_TWO.to_string())
        .start();
    set_pool(&node, 5, 5);
    wait_for_depth(&node, 2);
    let parent = node.create();
    let forks = parent.fork(json!({}));
    wait_for_depth(&node, 0);
    wait_until("the warm VMs to end", || {
        vms_under(&fleet.data_dir("a")).len() == 2
    });
    forks[0].delete();
    assert_eq!(wait_for_depth(&node, 1)["target"], 5);
}
