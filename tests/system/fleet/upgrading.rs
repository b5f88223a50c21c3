//! Nodes are replaced one by one across a change of the schema, and their users lose nothing.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use serde_json::{Value, json};

use super::witness::{Client, Witness};
use super::{StopOnDrop, clear_out, lapses, start_three};
use crate::harness::postgres::psql;
use crate::harness::{Fleet, Json, Launch, wait_until};

/// Names a build that has [`LATER_MIGRATION`], as `scripts/test-upgrade` makes one.
const NEW_BUILD: &str = "THAWBOX_TEST_NEW_BUILD";
const LATER_MIGRATION: &str = include_str!("later_migration.sql");

fn options(launch: Launch) -> Launch {
    launch.flag("checkpoint-interval", "5s")
}

fn has_migrated(fleet: &Fleet) -> bool {
    psql(&fleet.catalog_url(), "SELECT later FROM sandboxes").is_ok()
}

#[test]
fn three_nodes_under_load_are_replaced_across_a_migration_and_nothing_is_lost() {
    let new_build = std::env::var_os(NEW_BUILD);
    let fleet = Fleet::cluster();
    let mut nodes = start_three(&fleet, |_, launch| options(launch));
    let client = &Client::new(&nodes);
    let users = nodes.each_ref().map(|node| {
        let sandbox = Witness::of_new(client, &node.create().id);
        (sandbox, AtomicUsize::new(0))
    });
    let over = &AtomicBool::new(false);

    thread::scope(|scope| {
        let _over = StopOnDrop(over);
        let working = users
            .each_ref()
            .map(|(sandbox, rounds)| scope.spawn(move || work(sandbox.clone(), rounds, over)));
        let let_each_work = || {
            let before = users.each_ref().map(|(_, it)| it.load(Ordering::Relaxed));
            for (((_, rounds), before), thread) in users.iter().zip(before).zip(&working) {
                wait_until("a whole round of work", || {
                    assert!(!thread.is_finished());
                    rounds.load(Ordering::Relaxed) >= before + 2
                });
            }
        };
        let_each_work();
        assert!(!has_migrated(&fleet));
        for node in &mut nodes {
            assert_eq!(lapses(node), 0);
            assert_eq!(node.stop().code(), Some(0), "{}", node.log());
            let mut successor = options(fleet.node(&node.name));
            match &new_build {
                Some(binary) => successor = successor.binary(binary),
                None if has_migrated(&fleet) => {}
                None => migrate_as_a_later_build_would(&fleet),
            }
            *node = successor.start();
            assert!(has_migrated(&fleet));
            let_each_work();
        }
    });
    clear_out(&fleet, &nodes);
}

fn work(mut sandbox: Witness, rounds: &AtomicUsize, over: &AtomicBool) {
    let mut acknowledged = Vec::new();
    while !over.load(Ordering::Relaxed) {
        assert_eq!(sandbox.write().unwrap(), 0, "writes were lost");
        // A node that is leaving may hand a checkpoint back, but must say to try again.
        match sandbox.act("checkpoint", &json!({})) {
            Ok(mut result) => {
                acknowledged.push(result["snapshot_id"].take());
                rounds.fetch_add(1, Ordering::Relaxed);
            }
            Err(operation) => assert_eq!(
                operation["terminal_error_code"], "service_unavailable",
                "{operation}"
            ),
        }
        thread::sleep(std::time::Duration::from_millis(500));
    }
    sandbox.audit();
    assert_eq!(sandbox.info()["last_failover"], Value::Null);
    let listed = sandbox.snapshots();
    for id in acknowledged {
        assert!(listed.items("data").iter().any(|it| it["id"] == id), "{id}");
    }
}

fn migrate_as_a_later_build_would(fleet: &Fleet) {
    fleet.edit_catalog(&format!(
        "SELECT pg_advisory_xact_lock(hashtext('thawbox'), hashtext(current_schema()));
         {LATER_MIGRATION}
         UPDATE settings SET value = (value::int + 1)::text WHERE name = 'schema_version'"
    ));
}
