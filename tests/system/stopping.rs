//! A node that is stopped saves its sandboxes, and one that is killed clears up at its next start.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::{Fleet, Keeper, Link, MIB, mounts_under, succeeded, vms_under, wait_until};

#[test]
fn sigterm_suspends_every_sandbox_of_a_lone_node_and_another_node_wakes_them() {
    let fleet = Fleet::new();
    let mut a = fleet.start("a");
    let (running, paused) = (a.create(), a.create());
    let keeper = Keeper::start(&running);
    paused.upload_noise("data", MIB);
    paused.act("pause");
    // An open stream must not hold the node up.
    let mut stream = running.attach(&keeper.process_id).events(&a.api, None);
    stream.until("stdout");

    assert_eq!(a.stop().code(), Some(0));
    assert_eq!(stream.until("error").pop().unwrap().data["retryable"], true);
    assert_eq!(vms_under(fleet.dir()), []);
    assert!(mounts_under(&fleet.data_dir("a")).is_empty());
    fs::remove_dir_all(fleet.data_dir("a")).unwrap();

    let b = fleet.start("b");
    for sandbox in [&running, &paused] {
        assert_eq!(sandbox.via(&b).condition(), ["suspended", "node_stopped"]);
    }
    keeper.assert_alive_in(&running.via(&b));
    paused.wake_on(&b).assert_noise("data", MIB);
}

#[test]
fn a_node_names_what_it_could_not_save_within_its_shutdown_timeout() {
    let fleet = Fleet::on_s3();
    let mut node = fleet.node("a").flag("shutdown-timeout", "3s").start();
    let (unsaved, saved) = (node.create(), node.create());
    saved.act("suspend");
    let logged_before = node.log().len();

    // The upload neither ends nor fails, so only the timeout can end the wait.
    fleet.proxy().set(Link::HoldingWrites);
    assert_eq!(node.end(Signal::SIGINT).code(), Some(1));
    let last_words = node.log().split_off(logged_before);
    assert!(last_words.contains(&unsaved.id), "{last_words}");
    assert!(!last_words.contains(&saved.id), "{last_words}");
    assert_eq!(vms_under(fleet.dir()), []);

    fleet.proxy().set(Link::Up);
    let node = fleet.start("a");
    assert_eq!(unsaved.via(&node).condition(), ["failed", "node_lost"]);
    assert_eq!(saved.wake_on(&node).sh("echo awake"), "awake");
}

#[test]
fn after_sigkill_the_next_start_clears_leftovers_and_durable_snapshots_wake() {
    let fleet = Fleet::new();
    let (mut a, b) = (fleet.start("a"), fleet.start("b"));
    let [saved, unsaved, unwanted] = [(); 3].map(|()| a.create());
    let keeper = Keeper::start(&saved);
    saved.upload_noise("durable", MIB);
    let snapshot = saved.act("checkpoint")["snapshot_id"].take();
    keeper.clone().note(&saved, "lost");
    saved.sh("touch lost; sync");
    let data_dir = fleet.data_dir("a");
    let orphans = vms_under(&data_dir);
    assert_eq!(orphans.len(), 3);

    a.end(Signal::SIGKILL);
    let away = saved.via(&b).post(":exec", json!({"command": ["true"]}));
    assert_eq!(away.error(503, "service_unavailable")["retryable"], true);
    away.header("retry-after").parse::<u32>().unwrap();
    let deleting = b.api.delete(&unwanted.path(""));
    keeper.assert_alive_in(&b.create_with(json!({"snapshot": snapshot})));

    // Its lease is far from over, but a node knows its own last run to be dead. It has no room, and so stays empty.
    let a = fleet.node("a").flag("guest-memory", "1MiB").start();
    succeeded(b.api.finish(&deleting));
    wait_until("the orphaned VMs to end", || {
        // A process that has ended, reaped or not, has no program.
        orphans
            .iter()
            .all(|vm| fs::read_link(format!("/proc/{vm}/exe")).is_err())
    });
    assert_eq!(mounts_under(&data_dir), [data_dir.join("mnt")]);
    for folder in ["vms", "volumes"] {
        let left: Vec<_> = fs::read_dir(data_dir.join(folder))
            .into_iter()
            .flatten()
            .collect();
        assert!(left.is_empty(), "{left:?}");
    }

    unwanted.via(&a).get("").error(404, "not_found");
    assert_eq!(unsaved.via(&a).condition(), ["failed", "node_lost"]);
    let saved = saved.via(&a);
    saved.wait_for_reason("running");
    assert_eq!(saved.info()["last_failover"]["snapshot_id"], snapshot);
    keeper.assert_alive_in(&saved);
    saved.assert_noise("durable", MIB);
    assert!(!saved.sh("ls").contains("lost"));
}

#[test]
fn a_node_killed_in_the_middle_of_a_suspend_leaves_the_snapshot_before() {
    let fleet = Fleet::on_s3();
    let mut node = fleet.start("a");
    let sandbox = node.create();
    sandbox.sh("echo durable > file");
    let durable = sandbox.act("checkpoint")["snapshot_id"].take();
    sandbox.sh("echo lost > file");

    fleet.proxy().set(Link::HoldingWrites);
    let suspending = sandbox.post(":suspend", json!({}));
    wait_until("the upload to begin", || fleet.proxy().hindered() > 0);
    node.end(Signal::SIGKILL);
    fleet.proxy().set(Link::Up);

    let node = fleet.start("a");
    assert_ne!(node.api.finish(&suspending)["state"], "succeeded");
    assert_eq!(sandbox.via(&node).info()["snapshot_id"], durable);
    assert_eq!(sandbox.wake_on(&node).sh("cat file"), "durable");
}
