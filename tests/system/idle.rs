//! A sandbox that nobody uses leaves its node, and comes back when somebody does.

use std::thread;

use reqwest::Method;
use serde_json::json;

use crate::harness::{Call, Fleet, Json, Keeper, MIB, Node, Sandbox, vms_under, wait_until};

#[track_caller]
fn wait_until_asleep(sandbox: &Sandbox) {
    wait_until("an idle sandbox to be suspended", || {
        sandbox.condition() == ["suspended", "idle"]
    });
}

/// Returns once a sandbox that is made now has been idle for longer than the others may be.
fn outlast_the_timeout(node: &Node) {
    let request = json!({"template": "base", "idle_timeout": "4s", "idle_action": "delete"});
    let witness = node.create_with(request);
    wait_until("an idle sandbox to be deleted", || {
        witness.get("").status == 404
    });
}

#[test]
fn an_idle_sandbox_suspends_and_wakes_on_use_through_any_node() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create_with(json!({"template": "base", "node": "a", "idle_timeout": "2s"}));
    // Unlike a command, a process that one left behind does not keep a sandbox up.
    sandbox.sh("head -c 64 /dev/urandom > /dev/shm/secret; sleep 600 > /dev/null 2>&1 &");
    let memory = "cksum /dev/shm/secret; pgrep -x sleep";
    let remembered = sandbox.sh(memory);

    // This reads its record all the while, which is no use of it.
    wait_until_asleep(&sandbox);
    assert!(!sandbox.info()["last_durable_at"].is_null());
    wait_until("the VM to end", || vms_under(fleet.dir()).is_empty());
    let elsewhere = sandbox.via(&b);
    assert_eq!(elsewhere.sh(memory), remembered);

    // These calls come as soon as it begins to suspend.
    sandbox.wait_for_reason("idle");
    thread::scope(|scope| {
        for through in [&sandbox, &elsewhere].repeat(3) {
            scope.spawn(|| assert_eq!(through.sh(memory), remembered));
        }
        scope.spawn(|| elsewhere.upload("note", "written in its sleep"));
    });
    assert_eq!(sandbox.sh("cat note"), "written in its sleep");

    // Its owner's word outweighs its idleness, even if it was asleep already.
    wait_until_asleep(&sandbox);
    sandbox.act("suspend");
    let refused = elsewhere.post(":exec", json!({"command": ["true"]}));
    assert!(
        refused
            .error(409, "failed_precondition")
            .text("message")
            .contains("wake")
    );
    assert_eq!(sandbox.condition(), ["suspended", "suspended"]);
    sandbox.act("wake");
    assert_eq!(sandbox.sh(memory), remembered);
}

#[test]
fn a_running_command_or_an_open_stream_keeps_a_sandbox_up_until_it_ends() {
    let fleet = Fleet::new();
    let a = fleet.node("a").flag("idle-timeout", "2s").start();
    let b = fleet.start("b");
    let create = || a.create_with(json!({"template": "base", "node": "a"}));
    let exempt = a.create_with(json!({"template": "base", "idle_timeout": "0s"}));
    let busy = create();
    let keeper = Keeper::start(&busy);
    let streaming = create().via(&b);
    // Far more than the sockets on the way can hold.
    streaming.sh("truncate -s 1G large");
    let download = streaming.file(Method::GET, "", "large").send().unwrap();
    let snapshots = |id: &str| a.api.list(&format!("/v1/sandboxes/{id}/snapshots"));
    let before = [&exempt, &busy, &streaming].map(|each| (each, snapshots(&each.id)));

    outlast_the_timeout(&a);
    for (each, earlier) in before {
        assert_eq!(each.condition(), ["running", "running"]);
        assert_eq!(snapshots(&each.id), earlier);
    }

    drop(download);
    busy.post(&format!("/processes/{}:kill", keeper.process_id), json!({}))
        .json(200);
    for each in [&busy, &streaming] {
        wait_until_asleep(each);
    }
    let large = streaming
        .file(Method::GET, ":stat", "large")
        .reply()
        .json(200);
    assert_eq!(large["size"], 1024 * MIB);
}

#[test]
fn idle_action_delete_takes_a_sandbox_and_its_forks_and_leaves_their_checkpoints() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let request = json!({"template": "base", "idle_timeout": "3s", "idle_action": "delete"});
    let sandbox = node.create_with(request);
    let kept = sandbox.act("checkpoint");
    sandbox.fork(json!({}));
    wait_until("both to be deleted", || {
        node.api.list("/v1/sandboxes").is_empty()
    });
    wait_until("their VMs to end", || vms_under(fleet.dir()).is_empty());
    sandbox
        .post(":exec", json!({"command": ["true"]}))
        .error(404, "not_found");
    let left = node.api.list("/v1/snapshots");
    let left: Vec<_> = left.iter().map(|each| each.text("id")).collect();
    assert_eq!(left, [kept.text("snapshot_id")]);
}
