//! Real guests at work on three nodes, under faults drawn from a seed.
//!
//! The seed fixes the faults and each worker's choices, but not how they interleave.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use reqwest::Method;
use serde_json::{Value, json};

use super::witness::{Client, Failed, Witness};
use super::{StopOnDrop, clear_out, mortal, start_three};
use crate::harness::postgres::Shutdown;
use crate::harness::{Cut, Fleet, Json, Launch, Node, wait_for};

const WORKERS: u64 = 3;
/// Of each worker. An older one is woken, checked and deleted.
const CHECKPOINTS_KEPT: usize = 4;

fn options(launch: Launch) -> Launch {
    mortal(launch)
        .flag("checkpoint-interval", "5s")
        .flag("checkpoint-retention", "all:15s")
        .flag("gc-interval", "10s")
        .flag("gc-grace", "0s")
        // Small, so that a wake must find its pages in the bucket.
        .flag("cache-size", "128MiB")
}

fn setting(variable: &str) -> u64 {
    let value = std::env::var(variable).expect("run this test with scripts/soak");
    value.parse().unwrap()
}

#[derive(Default)]
struct Tally(Mutex<BTreeMap<String, usize>>);

impl Tally {
    fn add(&self, what: &str, count: usize) {
        *self.0.lock().entry(what.into()).or_default() += count;
    }

    /// Counts an operation under `what`, or as failed.
    fn outcome(&self, what: &str, outcome: Result<Value, Value>) -> Option<Value> {
        match outcome {
            Ok(result) => {
                self.add(what, 1);
                Some(result)
            }
            Err(error) => {
                let said = error.to_string();
                println!("one of the {what} failed: {said}");
                // No fault here damages anything, or excuses a bug.
                for word in ["\"internal\"", "corrupt", "missing", "truncated"] {
                    assert!(!said.contains(word), "{said}");
                }
                self.add(&format!("{what} that failed"), 1);
                None
            }
        }
    }
}

#[test]
#[ignore = "scripts/soak runs it"]
fn no_fault_loses_a_checkpoint_makes_two_live_copies_or_leaks() {
    let (minutes, seed) = (
        setting("THAWBOX_SOAK_MINUTES"),
        setting("THAWBOX_SOAK_SEED"),
    );
    let fleet = Fleet::cluster();
    let mut nodes = start_three(&fleet, |_, launch| options(launch));
    let (client, tally) = (&Client::new(&nodes), &Tally::default());
    let over = &AtomicBool::new(false);

    thread::scope(|scope| {
        let _over = StopOnDrop(over);
        let work = |number| {
            let worker = Worker {
                client,
                tally,
                random: StdRng::seed_from_u64(seed.wrapping_add(number)),
                kept: VecDeque::new(),
            };
            scope.spawn(move || worker.work(over))
        };
        let workers: Vec<_> = (1..=WORKERS).map(work).collect();
        let mut random = StdRng::seed_from_u64(seed);
        let end = Instant::now() + Duration::from_mins(minutes);
        while Instant::now() < end && !workers.iter().any(|worker| worker.is_finished()) {
            thread::sleep(Duration::from_secs(random.random_range(5..20)));
            strike(&fleet, &mut nodes, &mut random, tally);
        }
    });

    let verdict = nodes[0].api.post("/v1/admin/verify", json!({})).json(200);
    assert!(verdict.items("damage").is_empty(), "{verdict}");
    clear_out(&fleet, &nodes);

    let is_deletion = |head: &&String| head.starts_with("delete ") || head.contains("?delete");
    let heads = fleet.proxy().heads();
    tally.add(
        "deletions in the bucket",
        heads.iter().filter(is_deletion).count(),
    );
    let tally = tally.0.lock();
    println!("seed {seed}, {minutes} minutes: {tally:#?}");
    for (what, least_in_ten_minutes) in [
        ("writes", 100),
        ("checkpoints", 10),
        ("checkpoints woken and checked", 10),
        ("migrations", 3),
        ("forks", 3),
        ("faults", 10),
        ("deletions in the bucket", 10),
    ] {
        let done = tally.get(what).copied().unwrap_or(0) as u64;
        assert!(
            done * 10 >= least_in_ten_minutes * minutes,
            "too few {what}"
        );
    }
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill(usize),
    Freeze(usize),
    Cut(usize, Cut),
    Database(Shutdown),
    Bucket,
}

impl Fault {
    fn draw(random: &mut StdRng) -> Self {
        let node = random.random_range(0..3);
        match random.random_range(0..12) {
            0..3 => Self::Kill(node),
            3..5 => Self::Freeze(node),
            5 => Self::Cut(node, Cut::Everything),
            6 => Self::Cut(node, Cut::Database),
            7 => Self::Cut(node, Cut::Bucket),
            8 => Self::Cut(node, Cut::Peers),
            9 => Self::Database(Shutdown::Fast),
            10 => Self::Database(Shutdown::Immediate),
            _ => Self::Bucket,
        }
    }

    /// What it strikes, and its name. The services sort first.
    fn target(self) -> (usize, &'static str) {
        match self {
            Self::Database(_) => (0, "restarts of the database"),
            Self::Bucket => (1, "restarts of the bucket"),
            Self::Kill(node) => (2 + node, "SIGKILL"),
            Self::Freeze(node) => (2 + node, "SIGSTOP"),
            Self::Cut(node, _) => (2 + node, "partitions"),
        }
    }
}

/// Brings about one fault, or at times two, for less or more than a lease, and then undoes them.
fn strike(fleet: &Fleet, nodes: &mut [Node; 3], random: &mut StdRng, tally: &Tally) {
    let count = if random.random_ratio(1, 3) { 2 } else { 1 };
    let mut faults: Vec<_> = (0..count).map(|_| Fault::draw(random)).collect();
    // A node cannot start until the services are back.
    faults.sort_by_key(|fault| fault.target().0);
    faults.dedup_by_key(|fault| fault.target().0);
    let length = Duration::from_millis(random.random_range(500..20_000));
    println!("{}: {faults:?} for {length:?}", jiff::Timestamp::now());

    for &fault in &faults {
        tally.add("faults", 1);
        tally.add(&format!("faults: {}", fault.target().1), 1);
        match fault {
            Fault::Kill(node) => drop(nodes[node].end(Signal::SIGKILL)),
            Fault::Freeze(node) => nodes[node].freeze(),
            Fault::Cut(node, from) => fleet.cut(&nodes[node], from),
            Fault::Database(how) => fleet.postgres().stop(how),
            Fault::Bucket => fleet.minio().stop(),
        }
    }
    thread::sleep(length);
    for fault in faults {
        match fault {
            Fault::Kill(node) => nodes[node] = options(fleet.node(&nodes[node].name)).start(),
            Fault::Freeze(node) => nodes[node].thaw(),
            Fault::Cut(node, _) => fleet.mend(&nodes[node]),
            Fault::Database(_) => fleet.postgres().start_again(),
            Fault::Bucket => fleet.minio().start_again(),
        }
    }
}

/// Drives one sandbox at a time.
struct Worker<'a> {
    client: &'a Client,
    tally: &'a Tally,
    random: StdRng,
    /// Acknowledged checkpoints, and what each must hold.
    kept: VecDeque<(String, Witness<'a>)>,
}

impl<'a> Worker<'a> {
    fn work(mut self, over: &AtomicBool) {
        let mut sandbox = self.begin();
        while !over.load(Ordering::Relaxed) {
            match self.random.random_range(0..12) {
                0..3 => self.checkpoint(&mut sandbox),
                3..5 => drop(self.act("migrations", &sandbox, "migrate")),
                5 => self.fork(&mut sandbox),
                6 => drop(self.act("suspends", &sandbox, "suspend")),
                _ => thread::sleep(Duration::from_millis(500)),
            }
            self.write(&mut sandbox);
        }
        sandbox.audit();
        sandbox.delete();
        while !self.kept.is_empty() {
            self.check_oldest();
        }
    }

    /// A new sandbox that has a word and a checkpoint, and so can never fail.
    fn begin(&self) -> Witness<'a> {
        wait_for("a sandbox that lasts", || {
            let id = self.create(&json!({"template": "base"}));
            let mut sandbox = Witness::of_new(self.client, &id);
            match sandbox.write() {
                Ok(_) if sandbox.act("checkpoint", &json!({})).is_ok() => return Some(sandbox),
                Ok(_) | Err(Failed) => sandbox.delete(),
            }
            None
        })
    }

    fn create(&self, request: &Value) -> String {
        wait_for(&format!("a create of {request}"), || {
            let created = self.client.operate(Method::POST, "/v1/sandboxes", request);
            let created = self.tally.outcome("creates", created)?;
            Some(created.text("sandbox_id").into())
        })
    }

    fn act(&self, what: &str, sandbox: &Witness, action: &str) -> Option<Value> {
        self.tally.outcome(what, sandbox.act(action, &json!({})))
    }

    fn write(&self, sandbox: &mut Witness) {
        let lost = sandbox.write().unwrap();
        self.tally.add("writes", 1);
        self.tally
            .add("writes that a failover lost, and said so", lost);
    }

    /// The sandbox as its newest snapshot has it, if that was taken since its last write.
    ///
    /// A failover just before may have lost some words, so only the next write
    /// tells. One just after can lose none: then the snapshot has too many.
    fn as_saved(&self, sandbox: &mut Witness<'a>) -> Witness<'a> {
        self.write(sandbox);
        let mut saved = sandbox.clone();
        saved.rewind(sandbox.words() - 1);
        saved
    }

    fn checkpoint(&mut self, sandbox: &mut Witness<'a>) {
        if let Some(result) = self.act("checkpoints", sandbox, "checkpoint") {
            let saved = self.as_saved(sandbox);
            self.kept
                .push_back((result.text("snapshot_id").into(), saved));
        }
        if self.kept.len() > CHECKPOINTS_KEPT {
            self.check_oldest();
        }
    }

    /// Goes on with the copy, which must outlast its parent's deletion.
    fn fork(&self, parent: &mut Witness<'a>) {
        if let Some(result) = self.act("forks", parent, "fork") {
            let id = result.items("sandbox_ids")[0].as_str().unwrap();
            let child = self.as_saved(parent).of_copy(id);
            parent.delete();
            self.tally.add("deletes", 1);
            child.audit();
            *parent = child;
        }
    }

    fn check_oldest(&mut self) {
        let (snapshot, saved) = self.kept.pop_front().unwrap();
        let copy = saved.of_copy(&self.create(&json!({"snapshot": snapshot})));
        copy.audit();
        copy.delete();
        self.tally.add("deletes", 1);
        self.tally.add("checkpoints woken and checked", 1);
        let path = format!("/v1/snapshots/{snapshot}");
        let (status, body) = self.client.insist(Method::DELETE, &path, &Value::Null);
        // The answer to an earlier try may have been lost, or a suspended sandbox may need it.
        assert!(matches!(status, 204 | 404 | 409), "{status}: {body}");
    }
}
