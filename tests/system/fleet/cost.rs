//! What a node and a checkpoint ask of PostgreSQL and of the bucket. `docs/operations.md` scales it up.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::postgres::{Shutdown, psql};
use crate::harness::{Fleet, Node, wait_until};

const SANDBOXES: usize = 8;
const CHECKPOINTS: u64 = 100;

const MEASURES: [&str; 10] = [
    "statements",
    "transactions that write",
    "milliseconds of execution",
    "bytes of WAL",
    "bytes of tables and indexes",
    "PUT",
    "GET and HEAD",
    "POST and DELETE",
    "bytes uploaded",
    "checkpoints",
];

const STATISTICS: &str = "
    SELECT sum(calls), pg_snapshot_xmax(pg_current_snapshot()), sum(total_exec_time), sum(wal_bytes),
        (SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables)
    FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat%'";

fn checkpoints(node: &Node) -> u64 {
    let labels = [r#"reason="rolling""#, r#"state="succeeded""#];
    node.api.metric("thawbox_snapshots_total", &labels)
}

fn totals(fleet: &Fleet, node: &Node) -> Vec<f64> {
    let database = psql(&fleet.catalog_url(), STATISTICS).unwrap();
    let heads = fleet.proxy().heads();
    let requests = |methods: &[&str]| {
        let named = |head: &&String| methods.iter().any(|method| head.starts_with(method));
        heads.iter().filter(named).count() as u64
    };
    let rest = [
        requests(&["put"]),
        requests(&["get", "head"]),
        requests(&["post", "delete"]),
        node.api.metric("thawbox_store_uploaded_bytes_total", &[]),
        checkpoints(node),
    ];
    let database = database.split('|').map(|total| total.parse().unwrap());
    database.chain(rest.map(|total| total as f64)).collect()
}

/// What `work` added to each measure, and the seconds that it took.
fn during(fleet: &Fleet, node: &Node, work: impl FnOnce()) -> (Vec<f64>, f64) {
    let (before, began) = (totals(fleet, node), Instant::now());
    work();
    let added = totals(fleet, node).into_iter().zip(before);
    (
        added.map(|(after, before)| after - before).collect(),
        began.elapsed().as_secs_f64(),
    )
}

#[test]
#[ignore = "scripts/measure-fleet runs it"]
fn a_rolling_checkpoint_costs_about_two_puts() {
    let fleet = Fleet::cluster();
    let url = fleet.catalog_url();
    // Whole pages in the WAL would follow the server's checkpoints, not the node's work.
    for setting in [
        "shared_preload_libraries = pg_stat_statements",
        "full_page_writes = off",
    ] {
        psql(&url, &format!("ALTER SYSTEM SET {setting}")).unwrap();
    }
    fleet.postgres().stop(Shutdown::Fast);
    fleet.postgres().start_again();
    psql(&url, "CREATE EXTENSION pg_stat_statements").unwrap();
    let node = fleet
        .node("a")
        .flag("checkpoint-retention", "all:30s")
        .start();

    let (idle, idle_seconds) = during(&fleet, &node, || sleep(Duration::from_secs(60)));
    for _ in 0..SANDBOXES {
        node.create_with(json!({"template": "base", "checkpoint_interval": "10s"}));
    }
    // Each request for the count is itself a statement, so there are few.
    let until = |count| {
        wait_until("checkpoints", || {
            sleep(Duration::from_secs(5));
            checkpoints(&node) >= count
        });
    };
    // Until thinning has begun, and past each sandbox's first and largest checkpoint.
    until(4 * SANDBOXES as u64);
    let (busy, busy_seconds) = during(&fleet, &node, || until(checkpoints(&node) + CHECKPOINTS));

    let made = busy[MEASURES.len() - 1];
    let each = |n: usize| (busy[n] - idle[n] * busy_seconds / idle_seconds) / made;
    println!("{made} checkpoints of {SANDBOXES} idle guests in {busy_seconds:.0} s");
    println!("{:>30} {:>18} {:>12}", "", "node and second", "checkpoint");
    for (n, measure) in MEASURES.iter().enumerate().take(MEASURES.len() - 1) {
        println!(
            "{measure:>30} {:>18.2} {:>12.2}",
            idle[n] / idle_seconds,
            each(n)
        );
    }
    // The rest are notes of what was thinned, of which a whole fleet writes one every few seconds.
    let puts = each(
        MEASURES
            .iter()
            .position(|measure| *measure == "PUT")
            .unwrap(),
    );
    assert!((1.9..2.6).contains(&puts), "{puts}");
}
