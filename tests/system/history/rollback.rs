//! Going back to a snapshot, full or of the disk alone.

use serde_json::{Value, json};

use super::{assert_blames, checkpoint, patch, route};
use crate::harness::{Fleet, Json, Keeper, MIB, Sandbox};

/// Returns the checkpoint that undoes it.
#[track_caller]
fn roll_back(sandbox: &Sandbox, snapshot: &str) -> String {
    let done = sandbox.act_with("rollback", json!({"snapshot": snapshot}));
    assert_eq!(done["state"], "running");
    done.text("snapshot_id").into()
}

#[test]
fn a_rollback_restores_memory_and_files_and_can_itself_be_undone() {
    let fleet = Fleet::new();
    let (a, b) = (fleet.start("a"), fleet.start("b"));
    let sandbox = a.create_with(json!({"template": "base", "node": "a"}));
    let mut early = Keeper::start(&sandbox);
    early.note(&sandbox, "early");
    sandbox.sh("echo early > story");
    let first = checkpoint(&sandbox, "full");
    let mut late = early.clone();
    late.note(&sandbox, "late");
    sandbox.sh("echo late > story; touch sequel");
    let expect = |keeper: &Keeper, files: &str| {
        keeper.assert_alive_in(&sandbox);
        sandbox.drop_caches();
        assert_eq!(sandbox.sh("echo $(cat story) $(ls -d s*)"), files);
    };

    let undo = roll_back(&sandbox.via(&b), &first);
    expect(&early, "early story");
    assert_eq!(a.api.get(&route(&undo)).json(200)["reason"], "rollback");
    assert_eq!(sandbox.info()["snapshot_id"], first);
    roll_back(&sandbox, &undo);
    expect(&late, "late sequel story");

    late.note(&sandbox, "asleep");
    sandbox.act("suspend");
    let undo = roll_back(&sandbox.via(&b), &first);
    expect(&early, "early story");
    roll_back(&sandbox, &undo);
    expect(&late, "late sequel story");

    // What comes after a rollback builds on the snapshot that it went back to.
    sandbox.act("pause");
    roll_back(&sandbox, &first);
    early.note(&sandbox, "anew");
    sandbox.act("suspend");
    sandbox.act_with("wake", json!({"node": "b"}));
    expect(&early, "early story");
}

#[test]
fn a_disk_snapshot_is_smaller_has_unsynced_files_and_boots_wherever_it_is_used() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let sandbox = node.create();
    let mut keeper = Keeper::start(&sandbox);
    let head = checkpoint(&sandbox, "full");
    sandbox.upload_noise("/dev/shm/held", 8 * MIB);
    sandbox.upload_noise("unsynced", MIB);
    let disk = checkpoint(&sandbox, "disk");
    assert_eq!(sandbox.info()["snapshot_id"], head);
    let shown = node.api.get(&route(&disk)).json(200);
    assert_eq!(
        [&shown["kind"], &shown["expires_at"]],
        [&json!("disk"), &Value::Null]
    );
    assert!(
        (MIB..4 * MIB).contains(&shown.number("added_bytes")),
        "{shown}"
    );
    let memory = node.api.get(&format!("{}/images/memory", route(&disk)));
    let refusal = memory.error(409, "failed_precondition");
    assert!(refusal.text("message").contains("no memory"));

    let assert_booted = |each: &Sandbox| {
        each.assert_noise("unsynced", MIB);
        assert_eq!(
            each.sh("ls /dev/shm; ls later || true; pgrep python3 || true"),
            ""
        );
    };
    keeper.note(&sandbox, "later");
    sandbox.sh("touch later");
    let heir = node.api.post("/v1/sandboxes", json!({"snapshot": disk}));
    assert_booted(&sandbox.fork(json!({"snapshot": disk}))[0]);
    node.api.finish(&heir);
    assert_booted(&Sandbox::new(&node.api, heir.json(202).text("sandbox_id")));

    let undo = roll_back(&sandbox, &disk);
    assert_booted(&sandbox);
    let full = node.api.get(&route(&undo)).json(200);
    assert!(full.number("logical_bytes") > shown.number("logical_bytes") + 8 * MIB);
    // The next full snapshot has the memory that the disk snapshot passed over.
    roll_back(&sandbox, &undo);
    keeper.assert_alive_in(&sandbox);
    sandbox.assert_noise("/dev/shm/held", 8 * MIB);

    sandbox.act("suspend");
    roll_back(&sandbox, &disk);
    let keeper = {
        assert_booted(&sandbox);
        sandbox.sh("rm keeper.*");
        Keeper::start(&sandbox)
    };
    sandbox.act("suspend");
    sandbox.act("wake");
    keeper.assert_alive_in(&sandbox);
}

#[test]
fn bad_input_is_refused_by_name_and_changes_nothing() {
    let fleet = Fleet::new();
    let node = fleet.start("a");
    let (sandbox, other) = (node.create(), node.create());
    let keeper = Keeper::start(&sandbox);
    let [deleted, kept] = [(); 2].map(|()| checkpoint(&sandbox, "full"));
    let foreign = checkpoint(&other, "full");
    assert_eq!(node.api.delete(&route(&deleted)).status, 204);
    let state = || ["/v1/sandboxes", "/v1/snapshots"].map(|list| node.api.list(list));
    let before = state();

    let rollback = |body| sandbox.post(":rollback", body);
    rollback(json!({"snapshot": deleted})).error(404, "not_found");
    assert_blames(&rollback(json!({"snapshot": foreign})), 400, "snapshot");
    assert_blames(&rollback(json!({})), 422, "snapshot");
    assert_blames(&rollback(json!({"snapshot": "latest"})), 422, "snapshot");
    assert_blames(
        &sandbox.post(":checkpoint", json!({"kind": "memory"})),
        400,
        "kind",
    );
    assert_blames(&sandbox.get("/snapshots?reason=whim"), 400, "reason");

    for (field, value) in [
        ("checkpoint_interval", "0.5s"),
        ("checkpoint_interval", "60"),
        ("idle_timeout", "-1m"),
        ("idle_timeout", "soon"),
        ("idle_action", "pause"),
    ] {
        let reply = node
            .api
            .post("/v1/sandboxes", json!({"template": "base", field: value}));
        assert_blames(&reply, 400, field);
    }

    patch(&node.api, &deleted, json!({"label": "back"})).error(404, "not_found");
    assert_blames(&patch(&node.api, &kept, json!({})), 422, "label");
    for label in ["a\0".into(), "a".repeat(257)] {
        assert_blames(
            &patch(&node.api, &kept, json!({"label": label})),
            400,
            "label",
        );
    }
    assert_eq!(state(), before);
    keeper.assert_alive_in(&sandbox);
}
