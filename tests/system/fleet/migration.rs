//! A sandbox moves while it runs, and whatever goes wrong leaves exactly one live copy.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{a_is_mortal, clear_out, mortal, order, pack_uploads, refusal, room_for};
use super::{as_usual, start_three, vms_on, wait_for_status, wait_to_leave};
use crate::harness::{Cut, Fleet, Json, Keeper, Link, MIB, Node, Reply, Sandbox};
use crate::harness::{output, succeeded, vms_under, wait_for, wait_until};

/// Waits until the sandbox is in `state` and the fleet has one VM, its node's. Returns that node's name.
#[track_caller]
fn one_copy(fleet: &Fleet, sandbox: &Sandbox, state: &str) -> String {
    wait_for("exactly one copy", || {
        let info = sandbox.info();
        assert_ne!(info["state"], "failed", "{info}");
        let node = info["node"].as_str().filter(|_| info["state"] == state)?;
        let vms = vms_under(fleet.dir());
        (vms.len() == 1 && vms == vms_under(&fleet.data_dir(node))).then(|| node.into())
    })
}

fn migrate(sandbox: &Sandbox, node: &str) -> Reply {
    sandbox.post(":migrate", json!({"node": node}))
}

#[test]
fn a_sandbox_moves_running_or_paused_with_its_memory_its_disk_and_its_stream() {
    const COUNTER: &str = "n=0; until [ -e stop ]; do echo $n; n=$((n + 1)); sleep 0.1; done";
    let fleet = Fleet::cluster();
    let nodes = start_three(&fleet, as_usual);
    let sandbox = nodes[0].create();
    let mut keeper = Keeper::start(&sandbox);
    sandbox.upload_noise("data", 4 * MIB);
    let counter = sandbox.command(json!({"command": ["sh", "-c", COUNTER]}));
    let mut stream = counter.events(&sandbox.api, None);
    let mut heard = stream.until("stdout");

    for node in ["b", "c", "a"] {
        keeper.note(&sandbox, node);
        let operation = sandbox.api.finish(&migrate(&sandbox, node));
        assert_eq!(operation["kind"], "migrate_sandbox");
        succeeded(operation);
        assert_eq!(sandbox.info()["node"], node);
        assert_eq!(one_copy(&fleet, &sandbox, "running"), node);
    }
    sandbox.sh("touch stop");
    heard.extend(stream.until("closed"));
    assert!(heard.iter().all(|it| it.kind() != "error"), "{heard:?}");
    let said = String::from_utf8(output(&heard, "stdout")).unwrap();
    let expected: String = (0..said.lines().count())
        .map(|n| format!("{n}\n"))
        .collect();
    assert_eq!(said, expected);

    sandbox.act("pause");
    sandbox.act("migrate");
    assert_ne!(one_copy(&fleet, &sandbox, "paused"), "a");
    sandbox.act("wake");
    keeper.assert_alive_in(&sandbox);
    sandbox.drop_caches();
    sandbox.assert_noise("data", 4 * MIB);
    assert_eq!(sandbox.info()["last_failover"], Value::Null);
    clear_out(&fleet, &nodes);
}

#[test]
fn a_migration_that_cannot_be_made_leaves_the_sandbox_in_its_vm() {
    let fleet = Fleet::cluster();
    let [mut a, b, c] = start_three(&fleet, |name, it| room_for(1, a_is_mortal(name, it)));
    let sandbox = b.create();
    let mut keeper = Keeper::start(&sandbox);
    let vms = vms_on(&fleet, &b);
    let refused = |request| {
        let code = refusal(&sandbox, &sandbox.post(":migrate", request));
        assert_eq!(sandbox.condition(), ["running", "running"]);
        assert_eq!(vms_on(&fleet, &b), vms);
        code
    };

    assert_eq!(refused(json!({"node": "nowhere"})), "not_found");
    a.end(Signal::SIGKILL);
    assert_eq!(refused(json!({"node": "a"})), "service_unavailable");
    wait_for_status(&b, "a", "down");
    assert_eq!(refused(json!({"node": "a"})), "service_unavailable");

    order(&b, "c", "cordon");
    refused(json!({"node": "c"}));
    refused(json!({}));
    order(&b, "c", "uncordon");

    let tenant = c.create();
    assert_eq!(refused(json!({"node": "c"})), "capacity_unavailable");
    assert_eq!(refused(json!({})), "capacity_unavailable");
    tenant.delete();

    keeper.note(&sandbox, "refused");
    fleet.proxy().set(Link::Down);
    assert_eq!(refused(json!({"node": "c"})), "service_unavailable");
    fleet.proxy().set(Link::Up);

    // None of those has kept the target's only room.
    keeper.note(&sandbox, "again");
    succeeded(b.api.finish(&migrate(&sandbox, "c")));
    assert_eq!(one_copy(&fleet, &sandbox, "running"), "c");
    keeper.assert_alive_in(&sandbox);
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    FirstUpload,
    Prefetch,
    LastUpload,
    Restore,
}

const STEPS: [Step; 4] = [
    Step::FirstUpload,
    Step::Prefetch,
    Step::LastUpload,
    Step::Restore,
];

/// Begins a migration, and holds it at `step` by what that step needs of the bucket.
fn migrate_until(fleet: &Fleet, sandbox: &Sandbox, target: &Node, step: Step) -> Reply {
    let proxy = fleet.proxy();
    let head = || sandbox.info()["snapshot_id"].take();
    let mut uploads = pack_uploads(fleet);
    proxy.set(Link::HoldingWrites);
    let accepted = migrate(sandbox, &target.name);
    let operation = format!("/v1/operations/{}", accepted.json(202).text("operation_id"));
    // In each round the source uploads, and then the target fetches.
    loop {
        wait_until("an upload", || pack_uploads(fleet) > uploads);
        let progress = sandbox.api.get(&operation).json(200);
        let (upload, fetch) = match progress.text("progress_message") {
            last if last.contains("handing over") => (Step::LastUpload, Step::Restore),
            _ => (Step::FirstUpload, Step::Prefetch),
        };
        if step == upload {
            return accepted;
        }
        let before = head();
        fleet.cut(target, Cut::Bucket);
        proxy.set(Link::Up);
        wait_until("its commit", || head() != before);
        if fetch == Step::Restore {
            assert_eq!(sandbox.info()["state"], "restoring");
            wait_until("the restore", || sandbox.info()["node"] == target.name);
        }
        if step == fetch {
            return accepted;
        }
        uploads = pack_uploads(fleet);
        proxy.set(Link::HoldingWrites);
        fleet.mend(target);
    }
}

#[test]
fn the_death_of_the_source_at_any_step_leaves_one_copy_at_its_newest_checkpoint() {
    let fleet = Fleet::cluster();
    let [mut source, target, c] = start_three(&fleet, as_usual);
    for step in STEPS {
        println!("{step:?}");
        let sandbox = source.create().via(&c);
        let mut keeper = Keeper::start(&sandbox);
        sandbox.act("checkpoint");
        let earlier = keeper.clone();
        keeper.note(&sandbox, "moving");

        let accepted = migrate_until(&fleet, &sandbox, &target, step);
        source.end(Signal::SIGKILL);
        fleet.proxy().set(Link::Up);
        fleet.mend(&target);
        source = fleet.start("a");

        succeeded(c.api.finish(&accepted));
        assert_eq!(one_copy(&fleet, &sandbox, "running"), "b");
        match step {
            Step::FirstUpload => earlier.assert_alive_in(&sandbox),
            _ => keeper.assert_alive_in(&sandbox),
        }
        // Once the last change is committed, the source has nothing to lose.
        let failover = sandbox.info()["last_failover"].take();
        assert_eq!(failover.is_null(), step == Step::Restore, "{failover}");
        sandbox.delete();
    }
    clear_out(&fleet, [&source, &target, &c]);
}

#[test]
fn the_death_of_the_target_at_any_step_leaves_one_copy_that_has_lost_nothing() {
    let fleet = Fleet::cluster();
    let [mut target, source, c] = start_three(&fleet, a_is_mortal);
    for step in STEPS {
        println!("{step:?}");
        let sandbox = source.create().via(&c);
        let mut keeper = Keeper::start(&sandbox);
        keeper.note(&sandbox, "moving");

        let accepted = migrate_until(&fleet, &sandbox, &target, step);
        target.end(Signal::SIGKILL);
        fleet.proxy().set(Link::Up);
        fleet.mend(&target);

        // It may fail or end elsewhere, but it must not need the target to come back.
        c.api.finish(&accepted);
        wait_to_leave(&sandbox, &target);
        keeper.note(&sandbox, "survived");
        target = mortal(fleet.node("a")).start();
        assert_ne!(one_copy(&fleet, &sandbox, "running"), "a");
        keeper.assert_alive_in(&sandbox.via(&target));
        sandbox.delete();
    }
    clear_out(&fleet, [&target, &source, &c]);
}
