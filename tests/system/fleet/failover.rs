//! A node dies, freezes or is cut off, and its sandboxes and operations go on without it.

use std::time::Duration;

use jiff::Timestamp;
use nix::sys::signal::Signal;
use reqwest::Method;
use serde_json::{Value, json};

use super::{SHORT_LEASE, a_is_mortal, clear_out, lapses, listed, pack_uploads, start_three};
use super::{order, vms_on, wait_for_status, wait_to_leave};
use crate::harness::{Cut, Fleet, Json, Keeper, Link, MIB, Node, Reply, Sandbox};
use crate::harness::{failure, is_stopped, output, succeeded, wait_until};

fn time(record: &Value, field: &str) -> Timestamp {
    record.text(field).parse().unwrap()
}

#[track_caller]
fn wait_to_begin(node: &Node, accepted: &Reply) {
    let path = format!("/v1/operations/{}", accepted.json(202).text("operation_id"));
    wait_until("the operation to begin", || {
        node.api.get(&path).json(200)["state"] != "queued"
    });
}

#[test]
fn a_dead_nodes_sandboxes_go_on_from_their_checkpoints_and_say_what_was_lost() {
    let fleet = Fleet::cluster();
    let [mut a, b, c] = start_three(&fleet, a_is_mortal);
    let [saved, paused, unsaved] = [(); 3].map(|()| a.create().via(&b));
    let bystander = b.create();
    paused.sh("echo kept > /dev/shm/note");
    paused.act("pause");
    paused.act("checkpoint");
    let keeper = Keeper::start(&saved);
    saved.upload_noise("durable", MIB);
    let before_checkpoint = Timestamp::now();
    let snapshot = saved.act("checkpoint")["snapshot_id"].take();
    let after_checkpoint = Timestamp::now();
    keeper.clone().note(&saved, "lost");
    saved.sh("touch lost; sync");
    assert_eq!(saved.info()["last_failover"], Value::Null);

    let death = Timestamp::now();
    a.end(Signal::SIGKILL);
    let info = wait_to_leave(&saved, &a);
    let failover = &info["last_failover"];
    assert_eq!(failover["node"], "a");
    assert_eq!(failover["snapshot_id"], snapshot);
    assert_eq!(failover["restored_to"], info["last_durable_at"]);
    let (restored_to, at) = (time(failover, "restored_to"), time(failover, "at"));
    assert!((before_checkpoint..after_checkpoint).contains(&restored_to));
    assert!((death..Timestamp::now()).contains(&at));
    let since_checkpoint = |moment: Timestamp| moment.duration_since(restored_to).as_secs_f64();
    let bounds = since_checkpoint(death)..since_checkpoint(at) + 1.0;
    let lost = failover["lost_seconds"].as_f64().unwrap();
    assert!(bounds.contains(&lost), "{failover}");

    keeper.assert_alive_in(&saved.via(&c));
    saved.drop_caches();
    saved.assert_noise("durable", MIB);
    assert!(!saved.sh("ls").contains("lost"));
    assert_eq!(paused.condition(), ["suspended", "node_lost"]);
    // Its tenant had stopped it, so no use wakes it.
    let used = paused.post(":exec", json!({"command": ["true"]}));
    used.error(409, "failed_precondition");
    paused.act("wake");
    assert_eq!(paused.sh("cat /dev/shm/note"), "kept");
    assert_eq!(unsaved.info()["state"], "failed");
    assert_eq!(bystander.info()["last_failover"], Value::Null);
    let gone = listed(&c, "a");
    assert_eq!((gone.text("status"), gone.number("sandboxes")), ("down", 0));

    let a = fleet.start("a");
    assert_eq!(saved.info()["node"], info["node"]);
    keeper.assert_alive_in(&saved.via(&a));
    clear_out(&fleet, [&a, &b, &c]);
}

#[test]
fn operations_outlive_the_node_that_took_or_began_them() {
    let fleet = Fleet::cluster();
    let [mut a, b, c] = start_three(&fleet, a_is_mortal);
    let [busy, unwanted] = [(); 2].map(|()| a.create());
    let [distant, sleeper] = [(); 2].map(|()| b.create());
    busy.sh("echo durable > note");
    busy.act("checkpoint");
    busy.sh("echo lost > note");
    unwanted.act("checkpoint");
    sleeper.sh("echo slept > note");
    let slept = sleeper.act("suspend")["snapshot_id"].take();

    // An operation that named its node would not go to another.
    for other in ["b", "c"] {
        order(&a, other, "cordon");
    }
    // Nothing that needs the bucket can end on a, nor any upload elsewhere.
    fleet.cut(&a, Cut::Bucket);
    fleet.proxy().set(Link::HoldingWrites);
    let taken = distant.via(&a).post(":suspend", json!({}));
    let saving = busy.post(":checkpoint", json!({}));
    let blocking = unwanted.post(":suspend", json!({}));
    let waking = sleeper.via(&a).post(":wake", json!({}));
    let creating = (a.api).post("/v1/sandboxes", json!({"snapshot": slept}));
    let pausing = busy.post(":pause", json!({}));
    let deleting = a.api.delete(&unwanted.path(""));
    for begun in [&taken, &saving, &blocking, &waking, &creating] {
        wait_to_begin(&c, begun);
    }
    a.end(Signal::SIGKILL);
    for other in ["b", "c"] {
        order(&c, other, "uncordon");
    }
    fleet.proxy().set(Link::Up);

    for accepted in [&taken, &waking, &pausing, &deleting] {
        succeeded(c.api.finish(accepted));
    }
    let created = succeeded(c.api.finish(&creating));
    for id in [created.text("sandbox_id"), &sleeper.id] {
        assert_eq!(Sandbox::new(&c.api, id).sh("cat note"), "slept");
    }
    assert_eq!(distant.info()["state"], "suspended");
    unwanted.via(&c).get("").error(404, "not_found");
    // To save the state of an earlier moment in their place would be to lie.
    for accepted in [&saving, &blocking] {
        let (_, error) = failure(c.api.finish(accepted));
        assert!(error.contains("lost"), "{error}");
    }
    let busy = busy.via(&c);
    assert_eq!(busy.info()["state"], "paused");
    busy.act("wake");
    assert_eq!(busy.sh("cat note"), "durable");
}

#[test]
fn a_frozen_node_that_returns_commits_nothing_and_passes_on_nothing() {
    a_lost_node_returns(None);
}

#[test]
fn a_node_that_was_cut_off_commits_nothing_and_passes_on_nothing() {
    a_lost_node_returns(Some(Cut::Everything));
}

/// Its upload ends and its peers can reach it, so only the catalog and its lease hold it back.
#[test]
fn a_node_that_lost_only_the_database_commits_nothing_and_passes_on_nothing() {
    a_lost_node_returns(Some(Cut::Database));
}

/// Without a cut, the node is frozen.
fn a_lost_node_returns(cut: Option<Cut>) {
    const CLOCK: &str = "while true; do date +%s; sleep 0.2; done";
    let fleet = Fleet::cluster();
    let [a, b, c] = start_three(&fleet, a_is_mortal);
    let stale = a.create();
    let sandbox = stale.via(&b);
    let mut keeper = Keeper::start(&sandbox);
    let durable = sandbox.act("checkpoint")["snapshot_id"].take();
    keeper.clone().note(&sandbox, "stale");
    // It is in no checkpoint, so whatever it says comes from the stale copy.
    let clock = stale.spawn(CLOCK);
    let mut streams = [&a, &c].map(|node| clock.events(&node.api, None));
    let heard = streams.each_mut().map(|stream| stream.until("stdout"));
    let stale_vm = vms_on(&fleet, &a)[0];

    fleet.proxy().set(Link::HoldingWrites);
    let uploads = pack_uploads(&fleet);
    let saving = sandbox.post(":checkpoint", json!({}));
    wait_until("the upload to begin", || pack_uploads(&fleet) > uploads);
    match cut {
        Some(cut) => fleet.cut(&a, cut),
        None => a.freeze(),
    }
    let lease_end = Timestamp::now() + SHORT_LEASE;
    fleet.proxy().set(Link::Up);

    let moved = wait_to_leave(&sandbox, &a);
    keeper.note(&sandbox, "current");
    if cut.is_some() {
        wait_until("the stale guest to be stopped", || is_stopped(stale_vm));
        assert_eq!(a.api.get("/readyz").status, 503);
    }
    std::thread::scope(|scope| {
        // A call that is already waiting when the node returns.
        let asking = scope.spawn(|| {
            let ask = "echo > keeper.in; cat keeper.out";
            stale.post(":exec", json!({"command": ["sh", "-c", ask]}))
        });
        // A guest's clock is never ahead, so it has had time to say something late.
        wait_until("the lease to be well over", || {
            Timestamp::now() > lease_end + Duration::from_secs(3)
        });
        match cut {
            Some(_) => fleet.mend(&a),
            None => a.thaw(),
        }
        let answer = asking.join().unwrap();
        if answer.status != 503 {
            let said = String::from_utf8(answer.json(200).decoded("stdout_base64")).unwrap();
            assert!(said.ends_with("current\n"), "{said}");
        }
    });

    wait_until("the stale VM to end", || vms_on(&fleet, &a).is_empty());
    for (stream, mut heard) in streams.into_iter().zip(heard) {
        heard.extend(stream);
        let said = String::from_utf8(output(&heard, "stdout")).unwrap();
        let last: i64 = said.lines().last().unwrap().parse().unwrap();
        assert!(
            last <= lease_end.as_second(),
            "heard {last} after {lease_end}"
        );
    }
    failure(b.api.finish(&saving));
    wait_for_status(&b, "a", "up");
    assert!(lapses(&a) > 0);
    let info = sandbox.info();
    assert_eq!(info["snapshot_id"], durable);
    assert_eq!(info["node"], moved["node"]);
    assert_eq!(b.api.list(&sandbox.path("/snapshots")).len(), 1);

    keeper.assert_alive_in(&stale);
    sandbox.act_with("migrate", json!({"node": "a"}));
    keeper.note(&sandbox, "home");
    clear_out(&fleet, [&a, &b, &c]);
}

#[test]
fn a_node_that_only_its_peers_cannot_reach_keeps_its_sandboxes_and_takes_their_operations() {
    let fleet = Fleet::cluster();
    let [a, b, _c] = start_three(&fleet, a_is_mortal);
    let near = a.create();
    let far = near.via(&b);
    let mut keeper = Keeper::start(&far);
    let vms = vms_on(&fleet, &a);

    fleet.cut(&a, Cut::Peers);
    let reply = far.file(Method::GET, ":stat", "/").send().unwrap();
    Reply::from(reply).error(503, "service_unavailable");
    keeper.note(&near, "apart");
    far.act("checkpoint");

    fleet.mend(&a);
    keeper.note(&far, "together");
    assert_eq!(vms_on(&fleet, &a), vms);
    assert_eq!(far.info()["last_failover"], Value::Null);
}
