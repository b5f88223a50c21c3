//! A sandbox's states, and the operations between them.

use std::thread;

use jiff::Timestamp;
use reqwest::Method;
use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::harness::{Call, Fleet, Json, Keeper, Reply, Sandbox, succeeded, vms_under, wait_until};

#[track_caller]
fn assert_takes_no_work(sandbox: &Sandbox) {
    for reply in [
        sandbox.post(":exec", json!({"command": ["true"]})),
        sandbox.post("/commands", json!({"command": ["true"]})),
        sandbox.get("/processes"),
        sandbox.file(Method::GET, ":stat", "/").reply(),
    ] {
        reply.error(409, "failed_precondition");
    }
}

#[test]
fn a_pause_keeps_the_vm_a_suspend_frees_it_and_a_wake_undoes_either() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let keeper = Keeper::start(&sandbox);
    let vms = vms_under(fleet.dir());
    assert_eq!(vms.len(), 1);
    // Asking again for the state that a sandbox has succeeds.
    let twice = |action, state| {
        for _ in 0..2 {
            assert_eq!(sandbox.act(action)["state"], state);
            assert_eq!(sandbox.condition(), [state, state]);
        }
    };

    twice("pause", "paused");
    assert_takes_no_work(&sandbox);
    sandbox.act("checkpoint");
    assert_eq!(sandbox.info()["state"], "paused");
    twice("wake", "running");
    assert_eq!(vms_under(fleet.dir()), vms);
    keeper.assert_alive_in(&sandbox);

    sandbox.act("pause");
    twice("suspend", "suspended");
    assert_takes_no_work(&sandbox);
    assert_eq!(vms_under(fleet.dir()), []);
    assert_eq!(node.api.list(&sandbox.path("/snapshots")).len(), 2);
    twice("wake", "running");
    keeper.assert_alive_in(&sandbox);

    sandbox.delete();
    sandbox.get("").error(404, "not_found");
    sandbox.post(":wake", json!({})).error(404, "not_found");
    assert!(node.api.list("/v1/sandboxes").is_empty());
    assert_eq!(vms_under(fleet.dir()), []);
    wait_until("the sandbox's files to go", || {
        let mut files = WalkDir::new(fleet.data_dir("a").join("vms"))
            .min_depth(1)
            .into_iter();
        files.next().is_none() && node.api.metric("thawbox_unsaved_bytes", &[]) == 0
    });
}

#[test]
fn operations_run_one_at_a_time_in_order() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let actions = [":checkpoint", ":pause", ":suspend", ":wake", ":pause"];
    let accepted = actions.map(|action| sandbox.post(action, json!({})));

    let operations = accepted.map(|reply| node.api.finish(&reply));
    let time = |operation: &Value, field| operation.text(field).parse::<Timestamp>().unwrap();
    for pair in operations.windows(2) {
        assert!(
            time(&pair[0], "completed_at") <= time(&pair[1], "started_at"),
            "{pair:?}"
        );
    }
    let states = operations.map(|operation| succeeded(operation)["state"].take());
    assert_eq!(
        states,
        ["running", "paused", "suspended", "running", "paused"]
    );
}

#[test]
fn two_nodes_that_race_to_wake_a_sandbox_start_one_vm() {
    let fleet = Fleet::new();
    let nodes = [fleet.start("a"), fleet.start("b")];
    let sandbox = nodes[0].create();
    for round in 0..3 {
        sandbox.sh(&format!("echo {round} >> rounds"));
        sandbox.act("suspend");
        thread::scope(|scope| {
            for node in &nodes {
                scope.spawn(|| sandbox.via(node).act("wake"));
            }
        });
        assert_eq!(vms_under(fleet.dir()).len(), 1);
    }
    assert_eq!(sandbox.sh("cat rounds"), "0\n1\n2");
}

#[test]
fn a_repeat_with_the_same_idempotency_key_does_nothing_twice() {
    let fleet = Fleet::new();
    let nodes = [fleet.start("a"), fleet.start("b")];
    // Sends a call to both nodes at once, as an impatient client might.
    let repeat = |method: Method, path: &str, key: &str, body: Value| -> [Reply; 2] {
        thread::scope(|scope| {
            let calls = nodes.each_ref().map(|node| {
                let request = node.api.request(method.clone(), path);
                let request = request.header("idempotency-key", key).json(&body);
                scope.spawn(|| request.reply())
            });
            calls.map(|call| call.join().unwrap())
        })
    };
    let operate = |method, path: &str, key, body| {
        let [first, second] = repeat(method, path, key, body);
        assert_eq!(first.json(202), second.json(202));
        succeeded(nodes[0].api.finish(&first))
    };

    let created = operate(
        Method::POST,
        "/v1/sandboxes",
        "create",
        json!({"template": "base"}),
    );
    let sandbox = Sandbox::new(&nodes[0].api, created.text("sandbox_id"));
    assert_eq!(sandbox.api.list("/v1/sandboxes").len(), 1);
    operate(
        Method::POST,
        &sandbox.path(":checkpoint"),
        "checkpoint",
        json!({}),
    );
    assert_eq!(sandbox.api.list("/v1/snapshots").len(), 1);

    let append = json!({"command": ["sh", "-c", "echo run >> runs; cat runs"]});
    for _ in 0..2 {
        for reply in repeat(Method::POST, &sandbox.path(":exec"), "exec", append.clone()) {
            assert_eq!(reply.json(200).decoded("stdout_base64"), b"run\n");
        }
    }
    let [first, second] = repeat(Method::POST, &sandbox.path("/commands"), "command", append);
    assert_eq!(
        first.json(201)["process_id"],
        second.json(201)["process_id"]
    );

    for (path, key, body) in [
        (
            "/v1/sandboxes".into(),
            "create",
            json!({"template": "base", "name": "other"}),
        ),
        (sandbox.path(":pause"), "checkpoint", json!({})),
        (sandbox.path(":exec"), "exec", json!({"command": ["true"]})),
    ] {
        for reply in repeat(Method::POST, &path, key, body) {
            reply.error(409, "idempotency_conflict");
        }
    }

    // The second time, the sandbox is gone and the key still answers.
    let deletions =
        [(); 2].map(|()| operate(Method::DELETE, &sandbox.path(""), "delete", json!({})));
    assert_eq!(deletions[0], deletions[1]);
}

#[test]
fn a_guest_that_dies_is_reported_and_wakes_from_its_newest_snapshot() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let (saved, unsaved) = (node.create(), node.create());
    saved.sh("echo saved > file");
    saved.act("checkpoint");
    saved.sh("echo lost > file");

    for (sandbox, state) in [(&saved, "suspended"), (&unsaved, "failed")] {
        let crash =
            json!({"command": ["sh", "-c", "echo c > /proc/sysrq-trigger"], "user": "root"});
        let reply = sandbox.post(":exec", crash);
        assert!(reply.status >= 400, "{}", reply.text());
        assert_eq!(sandbox.wait_for_reason("runtime_lost"), state);
    }
    assert_eq!(unsaved.info()["failure_code"], "runtime_failure");
    assert_eq!(vms_under(fleet.dir()), []);

    assert_takes_no_work(&unsaved);
    unsaved.delete();
    saved.act("wake");
    assert_eq!(saved.sh("cat file"), "saved");
}
