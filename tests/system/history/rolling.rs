//! Checkpoints that nobody asks for, and their thinning.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{checkpoint, patch, route};
use crate::harness::{Fleet, Json, Keeper, Link, MIB, Sandbox, wait_for, wait_until};

/// Newest first.
fn rolling(sandbox: &Sandbox) -> Vec<Value> {
    sandbox.api.list(&sandbox.path("/snapshots?reason=rolling"))
}

#[track_caller]
fn time(object: &Value, field: &str) -> Timestamp {
    object.text(field).parse().unwrap()
}

/// Waits for a durable snapshot that holds all that the sandbox has done so far, and returns its id.
#[track_caller]
fn next_durable(sandbox: &Sandbox) -> String {
    durable_after(sandbox, Timestamp::now())
}

#[track_caller]
fn durable_after(sandbox: &Sandbox, moment: Timestamp) -> String {
    wait_for("a rolling checkpoint", || {
        let info = sandbox.info();
        let fresh = !info["last_durable_at"].is_null() && time(&info, "last_durable_at") > moment;
        fresh.then(|| info.text("snapshot_id").into())
    })
}

#[test]
fn rolling_checkpoints_come_unasked_and_are_thinned_but_for_explicit_and_labelled_ones() {
    let fleet = Fleet::new();
    let launch = fleet.node("a").flag("checkpoint-interval", "1s");
    let node = launch.flag("checkpoint-retention", "all:2s,1d:7d").start();
    let exempt = node.create_with(json!({"template": "base", "checkpoint_interval": "0s"}));
    let (sandbox, metronome) = (node.create(), node.create());
    assert_eq!(sandbox.info()["checkpoint_interval"], "1s");
    let mut keeper = Keeper::start(&sandbox);
    next_durable(&sandbox);
    let explicit = checkpoint(&sandbox, "full");
    keeper.note(&sandbox, "kept");

    // One more checkpoint holds what it did before the pause, and is the last.
    let head = &durable_after(&sandbox, time(&sandbox.attempt("pause"), "started_at"));
    next_durable(&metronome);
    next_durable(&metronome);
    let shown = node.api.get(&route(head)).json(200);
    assert_eq!(rolling(&sandbox)[0], shown);
    assert_eq!(shown["kind"], "full");
    assert!(time(&shown, "expires_at") > time(&shown, "created_at"));
    let labelled = patch(&node.api, head, json!({"label": "good"})).json(200);
    assert_eq!(labelled["label"], "good");
    assert_eq!(labelled["expires_at"], Value::Null);

    sandbox.act("wake");
    keeper.clone().note(&sandbox, "later");
    let later = [(); 3].map(|()| next_durable(&sandbox));
    let is_gone = |id: &&String| node.api.get(&route(id)).status == 404;
    // One of them may be the first of a new day.
    wait_until("thinning", || later.iter().filter(is_gone).count() >= 2);
    let days = |each: &Value| {
        let life = time(each, "expires_at").duration_since(time(each, "created_at"));
        life.as_hours() / 24
    };
    assert_eq!(rolling(&sandbox).last().map(days), Some(7));

    let forks = sandbox.fork(json!({"snapshot": head}));
    keeper.assert_alive_in(&forks[0]);
    assert_eq!(forks[0].info()["checkpoint_interval"], "1s");
    for each in [&forks[0], &metronome, &sandbox] {
        each.delete();
    }
    let left = node.api.list("/v1/snapshots");
    let left: Vec<_> = left.iter().map(|each| each.text("id")).collect();
    assert_eq!(left, [head, &explicit]);
    let heir = node.create_with(json!({"snapshot": head, "checkpoint_interval": "0s"}));
    keeper.assert_alive_in(&heir);
    assert_eq!(heir.info()["checkpoint_interval"], "0s");
    assert_eq!(exempt.info()["last_durable_at"], Value::Null);
}

#[test]
fn checkpoints_that_fall_due_while_the_bucket_is_away_merge_into_one() {
    let fleet = Fleet::on_s3();
    let node = fleet.start("a");
    let sandbox = node.create_with(json!({"template": "base", "checkpoint_interval": "1s"}));
    sandbox.upload_noise("before", MIB);
    next_durable(&sandbox);

    fleet.proxy().set(Link::HoldingWrites);
    wait_until("a write to be held", || fleet.proxy().hindered() > 0);
    let (durable, earlier) = (sandbox.info()["last_durable_at"].take(), rolling(&sandbox));
    sandbox.upload_noise("meanwhile", MIB);
    // The guest runs on through six intervals.
    sandbox.sh("sleep 6");
    assert_eq!(sandbox.info()["last_durable_at"], durable);

    fleet.proxy().set(Link::Up);
    let back = Timestamp::now();
    let caught_up = next_durable(&sandbox);
    let mut overdue = rolling(&sandbox);
    overdue.retain(|each| time(each, "created_at") < back && !earlier.contains(each));
    assert!(overdue.len() <= 1, "{overdue:?}");

    let heir = node.create_with(json!({"snapshot": caught_up}));
    heir.drop_caches();
    heir.assert_noise("before", MIB);
    heir.assert_noise("meanwhile", MIB);
}
