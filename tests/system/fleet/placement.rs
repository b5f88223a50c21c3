//! Where a sandbox goes when no node is named, and what a full fleet answers.

use std::sync::Barrier;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};

use super::{clear_out, lapses, listed, room_for, start_three, vms_on};
use crate::harness::{Fleet, Json, Node, Reply, Sandbox, succeeded, vms_under, wait_until};
use crate::pools::{set_pool, wait_for_depth};

fn anywhere() -> Value {
    json!({"template": "base", "node": null})
}

#[track_caller]
fn assert_told_when_to_retry(reply: &Reply) {
    assert_eq!(reply.json(503)["retryable"], true, "{}", reply.text());
    assert!(reply.header("retry-after").parse::<u32>().unwrap() > 0);
}

/// Waits for what `asked` knows of each node's memory to be true.
fn wait_for_news(asked: &Node, nodes: &[Node]) {
    for node in nodes {
        wait_until("the node's memory to be known", || {
            let reserved = node.api.metric("thawbox_memory_reserved_bytes", &[]) >> 20;
            listed(asked, &node.name)["memory_reserved_mib"] == reserved
        });
    }
}

#[test]
fn creates_through_one_node_fill_the_whole_fleet_and_then_are_told_when_to_retry() {
    let fleet = Fleet::cluster();
    let nodes = start_three(&fleet, |name, launch| {
        room_for(if name == "c" { 3 } else { 1 }, launch)
    });
    let [a, b, _] = &nodes;
    let first = a.create();
    let mut placed: Vec<_> = (0..4).map(|_| a.create_with(anywhere())).collect();
    assert_eq!(
        nodes.each_ref().map(|it| vms_on(&fleet, it).len()),
        [1, 1, 3]
    );
    for node in &nodes {
        let reply = node.api.post("/v1/sandboxes", anywhere());
        reply.error(503, "capacity_unavailable");
        assert_told_when_to_retry(&reply);
    }
    assert_eq!(a.api.list("/v1/sandboxes").len(), 5);

    // A wake leaves the node that has its pages when only another has room.
    first.act("suspend");
    a.create();
    assert_told_when_to_retry(&first.post(":wake", json!({})));
    placed.retain(|sandbox| sandbox.info()["node"] == b.name);
    placed[0].delete();
    wait_for_news(a, &nodes);
    first.act("wake");
    assert_eq!(first.info()["node"], "b");
}

#[test]
fn among_equal_nodes_a_create_goes_to_a_warm_vm_and_a_wake_to_its_cached_pages() {
    let fleet = Fleet::cluster();
    let nodes = start_three(&fleet, |name, launch| match name {
        "c" => room_for(16, launch).without("pool-limit"),
        _ => room_for(16, launch),
    });
    let [a, b, c] = &nodes;
    set_pool(c, 1, 1);
    wait_for_depth(c, 1);
    // What a node has is told with its renewals. The first may have been under way.
    for _ in 0..2 {
        let seen = || listed(a, "c")["last_seen_at"].take();
        let before = seen();
        wait_until("a renewal", || seen() != before);
    }
    assert_eq!(a.create_with(anywhere()).info()["node"], "c");
    assert_eq!(c.api.metric("thawbox_pool_hits_total", &[]), 1);

    let sandbox = b.create().via(a);
    sandbox.act("suspend");
    wait_for_news(a, &nodes);
    sandbox.act("wake");
    assert_eq!(sandbox.info()["node"], "b");
}

#[test]
fn of_a_thousand_creates_at_once_each_succeeds_or_is_told_when_to_retry() {
    const CREATES: usize = 1000;
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let fleet = Fleet::cluster();
    // A third of the usual lease, so that renewals have less slack than they would.
    let nodes = start_three(&fleet, |_, launch| room_for(2, launch).flag("lease", "15s"));
    let api = &nodes[0].api;

    let together = Barrier::new(CREATES);
    let create = || {
        together.wait();
        api.post("/v1/sandboxes", anywhere())
    };
    let replies: Vec<_> = std::thread::scope(|scope| {
        let calls: Vec<_> = (0..CREATES).map(|_| scope.spawn(create)).collect();
        calls.into_iter().map(|call| call.join().unwrap()).collect()
    });
    let (accepted, refused): (Vec<_>, Vec<_>) =
        replies.iter().partition(|reply| reply.status == 202);
    refused.into_iter().for_each(assert_told_when_to_retry);
    for reply in &accepted {
        let sandbox = Sandbox::new(api, succeeded(api.finish(reply)).text("sandbox_id"));
        assert_eq!(sandbox.sh("echo alive"), "alive");
    }
    assert_eq!(accepted.len(), 6);
    assert_eq!(api.list("/v1/sandboxes").len(), 6);
    assert_eq!(vms_under(fleet.dir()).len(), 6);
    assert_eq!(nodes.each_ref().map(lapses), [0; 3]);
    clear_out(&fleet, &nodes);
}
