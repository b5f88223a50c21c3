//! The database or the bucket goes away, and no sandbox is the worse for it.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::unistd::Pid;
use serde_json::{Value, json};

use super::{SHORT_LEASE, as_usual, lapses, mortal, start_three, wait_for_status};
use crate::harness::postgres::Shutdown;
use crate::harness::{Fleet, Json, Keeper, Launch, Node, Sandbox};
use crate::harness::{is_stopped, vms_under, wait_until};

const FIVE_MINUTES: Duration = Duration::from_secs(300);
type Options = fn(&str, Launch) -> Launch;

/// Prints how long each of its short sleeps really took.
const TICKER: &str = r#"
import time
while True:
    before = time.monotonic()
    time.sleep(0.2)
    print(time.monotonic() - before, flush=True)
"#;

#[test]
fn a_database_restart_within_the_lease_pauses_no_guest() {
    the_database_restarts(Duration::from_secs(10));
}

#[test]
#[ignore = "scripts/test-outages runs it"]
fn a_database_failover_of_thirty_seconds_pauses_no_guest() {
    the_database_restarts(Duration::from_secs(30));
}

#[test]
fn a_database_outage_of_several_leases_rolls_nothing_back() {
    the_database_is_away(3 * SHORT_LEASE, |_, launch| mortal(launch));
}

#[test]
#[ignore = "scripts/test-outages runs it"]
fn a_database_outage_of_five_minutes_rolls_nothing_back() {
    the_database_is_away(FIVE_MINUTES, as_usual);
}

#[test]
fn a_bucket_outage_of_several_leases_rolls_nothing_back() {
    the_bucket_is_away(3 * SHORT_LEASE, |_, launch| mortal(launch));
}

#[test]
#[ignore = "scripts/test-outages runs it"]
fn a_bucket_outage_of_five_minutes_rolls_nothing_back() {
    the_bucket_is_away(FIVE_MINUTES, as_usual);
}

/// Calls `look` again and again for the length of an outage.
fn throughout(outage: Duration, mut look: impl FnMut()) {
    let end = Instant::now() + outage;
    while Instant::now() < end {
        look();
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn wait_to_serve(nodes: &[Node]) {
    for node in nodes {
        wait_until("the node to be back", || {
            ["/readyz", "/v1/sandboxes"].map(|path| node.api.get(path).status) == [200; 2]
        });
    }
    for node in nodes {
        wait_for_status(&nodes[0], &node.name, "up");
    }
}

fn the_database_restarts(outage: Duration) {
    let fleet = Fleet::cluster();
    let nodes = start_three(&fleet, as_usual);
    let sandbox = nodes[0].create_with(json!({"template": "base", "checkpoint_interval": "4s"}));
    let sandbox = sandbox.via(&nodes[1]);
    sandbox.spawn(&format!("python3 -S -c '{TICKER}' | tee ticks"));
    let echo = sandbox.command(json!({"command": ["cat"], "stdin": true}));
    let mut echo = echo.socket(&sandbox.api);
    echo.input(1, "here");
    echo.until_printed("here");
    let vm = vms_under(fleet.dir())[0];

    fleet.postgres().stop(Shutdown::Immediate);
    let stopped = Instant::now();
    // A stream that is in use needs no catalog, even through another node.
    echo.input(2, "still here");
    echo.until_printed("still here");
    throughout(outage.saturating_sub(stopped.elapsed()), || {
        assert!(!is_stopped(vm));
    });
    fleet.postgres().start_again();

    wait_to_serve(&nodes);
    sandbox.act("checkpoint");
    let ticks = sandbox.sh("cat ticks");
    let ticks: Vec<f64> = ticks.lines().map(|line| line.parse().unwrap()).collect();
    let longest = ticks.iter().copied().fold(0.0, f64::max);
    println!("in an outage of {outage:?}, the guest's longest sleep of 0.2 s took {longest:.2} s");
    assert!(ticks.iter().sum::<f64>() > outage.as_secs_f64() / 2.0);
    assert!(longest < outage.as_secs_f64() / 2.0);
    assert_eq!(nodes.each_ref().map(lapses), [0; 3]);
    assert_eq!(vms_under(fleet.dir()), [vm]);
}

/// A sandbox on each node, with something in its memory that no checkpoint holds.
struct Residents {
    each: [(Sandbox, Keeper); 3],
    vms: Vec<Pid>,
}

impl Residents {
    /// The first has rolling checkpoints, the second an old checkpoint, and the third none.
    fn settle(fleet: &Fleet, nodes: &[Node; 3]) -> Self {
        let rolling = json!({"template": "base", "checkpoint_interval": "3s"});
        let sandboxes = [
            nodes[0].create_with(rolling),
            nodes[1].create(),
            nodes[2].create(),
        ];
        let mut each = sandboxes.map(|sandbox| {
            let keeper = Keeper::start(&sandbox);
            (sandbox, keeper)
        });
        for (sandbox, _) in &each[..2] {
            sandbox.act("checkpoint");
        }
        for (sandbox, keeper) in &mut each {
            keeper.note(sandbox, "unsaved");
        }
        let vms = vms_under(fleet.dir());
        Self { each, vms }
    }

    fn last_durable_at(&self) -> Timestamp {
        let info = self.each[0].0.info();
        info.text("last_durable_at").parse().unwrap()
    }

    /// They are in the same VMs with all that they had, and can still be saved and moved.
    fn assert_whole(mut self, fleet: &Fleet, nodes: &[Node; 3]) {
        let back = Timestamp::now();
        wait_to_serve(nodes);
        wait_until("a rolling checkpoint", || self.last_durable_at() > back);
        for (sandbox, keeper) in &mut self.each {
            keeper.note(sandbox, "after");
        }
        assert_eq!(vms_under(fleet.dir()), self.vms);
        for ((sandbox, keeper), next) in self.each.iter().zip(nodes.iter().cycle().skip(1)) {
            sandbox.act("suspend");
            keeper.assert_alive_in(&sandbox.wake_on(next));
            assert_eq!(sandbox.info()["last_failover"], Value::Null);
        }
    }
}

fn the_database_is_away(outage: Duration, options: Options) {
    let fleet = Fleet::cluster();
    let nodes = start_three(&fleet, options);
    let residents = Residents::settle(&fleet, &nodes);

    fleet.postgres().stop(Shutdown::Fast);
    throughout(outage, || ());
    // No node can know that it has not been written off.
    wait_until("every guest to be stopped", || {
        residents.vms.iter().copied().all(is_stopped)
    });
    let reply = nodes[0].api.get("/v1/sandboxes");
    assert_eq!(reply.error(503, "service_unavailable")["retryable"], true);
    fleet.postgres().start_again();
    residents.assert_whole(&fleet, &nodes);
}

fn the_bucket_is_away(outage: Duration, options: Options) {
    let fleet = Fleet::cluster();
    let nodes = start_three(&fleet, options);
    let residents = Residents::settle(&fleet, &nodes);

    fleet.minio().stop();
    let stopped = Timestamp::now();
    throughout(outage, || ());
    assert!(residents.last_durable_at() < stopped);
    for (sandbox, _) in &residents.each {
        assert_eq!(sandbox.condition(), ["running", "running"]);
    }
    fleet.minio().start_again();
    residents.assert_whole(&fleet, &nodes);
}
