//! An operator, or SIGTERM, empties a node.

use std::process::Command;

use serde_json::{Value, json};

use super::{listed, refusal, room_for, start_three, vms_on};
use crate::harness::{API_KEY, BINARY, Fleet, Json, Keeper, Node, Sandbox, mounts_under};

/// What `thawbox admin node` prints, on both streams.
#[track_caller]
fn admin_node(asked: &Node, line: &str) -> [String; 2] {
    let mut command = Command::new(BINARY);
    command.env_clear().args(["admin", "node"]);
    command.env("THAWBOX_URL", &asked.api.url);
    command.env("THAWBOX_API_KEY", API_KEY);
    let ran = command.args(line.split(' ')).output().unwrap();
    let printed = [ran.stdout, ran.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(ran.status.success(), "{printed:?}");
    printed
}

/// Node `a` has room for three, and the others for one each.
fn uneven(fleet: &Fleet) -> [Node; 3] {
    start_three(fleet, |name, launch| {
        room_for(if name == "a" { 3 } else { 1 }, launch)
    })
}

fn fill(node: &Node, asked: &Node) -> [(Sandbox, Keeper); 3] {
    [(); 3].map(|()| {
        let sandbox = node.create().via(asked);
        let keeper = Keeper::start(&sandbox);
        (sandbox, keeper)
    })
}

/// Checks that two moved and one was suspended, and returns that one.
#[track_caller]
fn the_one_left_over(residents: &[(Sandbox, Keeper); 3]) -> &(Sandbox, Keeper) {
    let (moved, left): (Vec<_>, Vec<_>) =
        (residents.iter()).partition(|(sandbox, _)| sandbox.info()["state"] != "suspended");
    let mut homes = Vec::new();
    for (sandbox, keeper) in moved {
        keeper.assert_alive_in(sandbox);
        let info = sandbox.info();
        assert_eq!(info["last_failover"], Value::Null);
        homes.push(info.text("node").to_owned());
    }
    homes.sort();
    assert_eq!(homes, ["b", "c"]);
    assert_eq!(left[0].0.condition(), ["suspended", "node_stopped"]);
    left[0]
}

#[test]
fn a_cordon_keeps_sandboxes_off_a_node_a_drain_empties_it_and_an_uncordon_undoes_both() {
    let fleet = Fleet::cluster();
    let [a, b, _c] = uneven(&fleet);
    let row = |[table, _]: [String; 2]| {
        let row = table.lines().find(|line| line.starts_with("a ")).unwrap();
        row.split_whitespace().collect::<Vec<_>>()[1..4].join(" ")
    };
    let residents = fill(&a, &b);
    assert_eq!(row(admin_node(&b, "ls")), "up active 3");

    residents[0].0.act("suspend");
    assert_eq!(row(admin_node(&b, "cordon a")), "up cordoned 2");
    let newcomer = a.create_with(json!({"template": "base", "node": null}));
    assert_ne!(newcomer.info()["node"], "a");
    newcomer.delete();
    let (sleeper, _) = &residents[0];
    refusal(sleeper, &sleeper.post(":wake", json!({"node": "a"})));
    assert_eq!(vms_on(&fleet, &a).len(), 2);
    admin_node(&b, "uncordon a");
    sleeper.wake_on(&a);

    let drained = admin_node(&b, "drain a");
    assert!(drained[1].contains("left on a"), "{drained:?}");
    assert_eq!(row(drained), "up draining 0");
    let (sandbox, keeper) = the_one_left_over(&residents);
    assert_eq!(vms_on(&fleet, &a), []);
    let reply = sandbox.post(":exec", json!({"command": ["true"]}));
    reply.error(503, "capacity_unavailable");

    assert_eq!(row(admin_node(&b, "uncordon a")), "up active 0");
    keeper.assert_alive_in(sandbox);
    assert_eq!(sandbox.info()["node"], "a");
}

#[test]
fn sigterm_moves_what_fits_elsewhere_and_suspends_the_rest() {
    let fleet = Fleet::cluster();
    let [mut a, b, _c] = uneven(&fleet);
    let residents = fill(&a, &b);

    assert_eq!(a.stop().code(), Some(0), "{}", a.log());
    assert_eq!(vms_on(&fleet, &a), []);
    assert!(mounts_under(&fleet.data_dir("a")).is_empty());
    assert_eq!(listed(&b, "a")["status"], "down");
    let (sandbox, keeper) = the_one_left_over(&residents);

    // A node that left by a signal comes back ready for work.
    let _a = fleet.start("a");
    assert_eq!(listed(&b, "a")["mode"], "active");
    keeper.assert_alive_in(sandbox);
    assert_eq!(sandbox.info()["node"], "a");
}
