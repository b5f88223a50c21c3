//! A template's start command, whose processes every new sandbox has.

use std::thread;

use serde_json::json;

use super::{Building, build, collect, create, stored_bytes, tags};
use crate::cli::{Run, at};
use crate::harness::{Fleet, Json, MIB, Node, Sandbox, vms_under, wait_until};
use crate::pools::{pooling_node, set_pool};
use crate::tenants::new_tenant;

/// Answers each line on one pipe with a word that it chose when it began, on another.
const SERVER: &str = "word=$(cat /proc/sys/kernel/random/uuid); sleep 1; mkfifo in out; \
    while read -r _ < in; do echo $word $(id -un) $PWD $COLOUR > out; done";

fn build_server(node: &Node) {
    let line = "server --from base --env COLOUR=green --workdir /tmp --user user --start";
    let mut command = build(node, line);
    command.args([SERVER, "--ready", "test -p out"]).built();
}

#[track_caller]
fn ask(sandbox: &Sandbox) -> String {
    let answer = sandbox.sh("test -p in; echo > in; cat out");
    assert!(answer.ends_with(" user /tmp green"), "{answer}");
    answer
}

#[test]
fn the_start_commands_process_is_in_each_new_sandbox_and_outlives_its_template() {
    let fleet = Fleet::new();
    let a = pooling_node(&fleet);
    set_pool(&a, 0, 0);
    collect(&a);
    let empty = stored_bytes(&fleet);
    build_server(&a);
    let running = create(&a, "server");
    let word = ask(&running);

    at(&a, "admin pool set server --tenant default --min 1 --max 1").exits(0);
    wait_until("a warm VM", || {
        let pools = a.api.list("/v1/admin/pools");
        pools
            .iter()
            .any(|pool| pool["template"] == "server:latest" && pool["depth"] == 1)
    });
    // Not even a warm VM is for another tenant.
    let stranger = new_tenant(&a, "stranger", json!({})).1.at(&a);
    let request = json!({"template": "server"});
    stranger
        .post("/v1/sandboxes", request)
        .error(404, "not_found");
    assert_eq!(stranger.list("/v1/templates").len(), 1);
    let suspended = a.create_with(json!({"template": "server", "idle_timeout": "3s"}));
    assert_eq!(a.api.metric("thawbox_pool_hits_total", &[]), 1);
    assert_eq!(ask(&suspended), word);
    wait_until("it to be idle in spite of its start command", || {
        suspended.condition() == ["suspended", "idle"]
    });

    at(&a, "template rm server").exits(0);
    at(&a, "template prune").exits(0);
    assert_eq!(at(&a, "template ls --quiet").prints(), "base");
    at(&a, "create --template server")
        .exits(1)
        .complains("server");
    wait_until("the pool to empty", || vms_under(fleet.dir()).len() == 1);
    collect(&a);
    running.drop_caches();
    assert_eq!(ask(&running), word);
    // Its cache is empty, so all that it reads is still in the bucket.
    let b = fleet.start("b");
    let woken = suspended.wake_on(&b);
    assert_eq!(ask(&woken), word);
    at(&b, "admin verify").exits(0);

    running.delete();
    woken.delete();
    wait_until("the template's storage to be freed", || {
        collect(&a);
        stored_bytes(&fleet) <= empty
    });
}

#[test]
fn another_shape_and_a_derived_template_each_start_it_anew() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    build_server(&node);
    let word = ask(&create(&node, "server"));
    let larger = json!({"template": "server", "resources": {"memory_mib": 768}});
    let larger = node.create_with(larger);
    assert_ne!(ask(&larger), word);

    build(&node, "child --from server --memory 256MiB")
        .run_step("touch made")
        .built();
    let child = create(&node, "child");
    assert_ne!(ask(&child), word);
    assert_eq!(child.info()["resources"]["memory_mib"], 256);
    assert_eq!(child.sh("stat -c %U /tmp/made"), "user");

    build(&node, "quiet --from server --start=").built();
    create(&node, "quiet").sh("test ! -e in");
}

#[test]
fn another_shape_that_cannot_start_is_booted_once_for_all_who_wait() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let check = "sleep 5; test $(nproc) = 1 || exit 7; touch /tmp/ready";
    build(&node, "narrow --from base --start")
        .args([check, "--ready", "test -e /tmp/ready"])
        .built();
    let boots = || node.log().matches("booting a template").count();
    let before = boots();
    let wide = json!({"template": "narrow", "resources": {"vcpu": 2}});
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let failed = node.api.operate("/v1/sandboxes", wide.clone());
                assert!(failed.to_string().contains("exited with 7"), "{failed}");
            });
        }
    });
    assert_eq!(boots(), before + 1);
}

#[test]
fn a_snapshot_becomes_a_template_that_outlives_it() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let source = node.create();
    source.upload_noise("/home/user/noise", MIB);
    let snapshot = source.act("checkpoint").text("snapshot_id").to_owned();
    let line = format!("team/saved:v1 --tag latest --snapshot {snapshot}");
    let digest = &build(&node, &line).built()["digest"];
    let both = json!({"latest": digest, "v1": digest});
    assert_eq!(tags(&node.api, "team%2Fsaved"), both);

    source.delete();
    let deleted = node.api.delete(&format!("/v1/snapshots/{snapshot}"));
    assert_eq!(deleted.status, 204);
    assert!(node.api.list("/v1/snapshots").is_empty());
    collect(&node);
    let other = fleet.start("b");
    let sandbox = create(&other, "team/saved");
    sandbox.assert_noise("/home/user/noise", MIB);
    assert_eq!(sandbox.sh("id -un; pwd"), "user\n/home/user");
}
