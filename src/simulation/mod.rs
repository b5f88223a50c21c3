//! A seeded simulation of a fleet, for what real processes would need years to run into.
//!
//! Three nodes run the real vault, catalog, store and collector over one SQLite file and a bucket
//! in memory, while they crash, freeze and lose messages. The seed decides all of it, down to the
//! order of single requests. `referee` has what must hold.
//!
//! `THAWBOX_TEST_SEEDS` picks the seeds, as in `7` or `1000..5000`. One alone prints every step.

#![allow(clippy::unwrap_used)]

mod attempt;
mod dice;
mod driver;
mod guest;
mod images;
mod link;
mod process;
mod referee;
mod scheduler;
mod tenant;
mod world;

use std::ops::Range;
use std::thread;

use parking_lot::Mutex;

pub use dice::seeded_name;

use dice::Dice;
use world::{Tally, World};

const VARIABLE: &str = "THAWBOX_TEST_SEEDS";
const USUAL_SEEDS: Range<u64> = 0..200;

/// If the usual seeds no longer get to one of these, they prove less than they seem to.
const MUST_HAPPEN: [&str; 21] = [
    "a commit landed late",
    "a commit needed a condemned pack",
    "a guest read from a replacement",
    "a node came back after its write-off",
    "a node crashed",
    "a node froze",
    "a pack was deleted",
    "a pass broke off",
    "a reply was lost",
    "a request to the bucket landed late",
    "a root was replaced",
    "a sandbox migrated",
    "a sandbox was forked",
    "a sandbox was lost with its node",
    "a sandbox was rolled back",
    "a sandbox was suspended",
    "a sandbox woke",
    "a snapshot was thinned",
    "a stale owner's commit was refused",
    "a write began again without collected packs",
    "an orphan was deleted",
];

struct Run {
    verdict: Result<(), String>,
    tally: Tally,
    steps: Vec<String>,
}

fn simulate(seed: u64) -> Run {
    let dice = Dice::new(seed);
    let naming = dice.clone();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .on_thread_start(move || naming.name_objects())
        .enable_time()
        .build()
        .unwrap();
    dice.name_objects();
    let world = runtime.block_on(World::new(dice));
    let verdict = world.run(runtime.handle());
    let (tally, steps) = (world.tally(), world.scheduler.end());
    // They and the world hold each other.
    world.processes.lock().clear();
    runtime.block_on(world.catalog.close());
    Run {
        verdict,
        tally,
        steps,
    }
}

fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var(VARIABLE).ok()?;
    let number = |text: &str| {
        text.parse::<u64>()
            .unwrap_or_else(|_| panic!("{VARIABLE} is not like 7 or 0..500"))
    };
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

#[test]
fn no_durable_snapshot_is_ever_unreadable_and_no_sandbox_has_two_owners() {
    let seeds = chosen_seeds().unwrap_or(USUAL_SEEDS);
    let (left, failures, seeds_with) = (
        Mutex::new(seeds.clone()),
        Mutex::new(Vec::new()),
        Mutex::new(Tally::new()),
    );
    let work = || {
        for seed in std::iter::from_fn(|| left.lock().next()) {
            let run = simulate(seed);
            if seeds.end - seeds.start == 1 {
                println!("{}", run.steps.join("\n"));
            }
            for (what, times) in run.tally {
                *seeds_with.lock().entry(what).or_default() += times.min(1);
            }
            failures
                .lock()
                .extend(run.verdict.err().map(|why| format!("seed {seed}: {why}")));
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let (failures, seeds_with) = (failures.into_inner(), seeds_with.into_inner());
    println!("of the seeds {seeds:?}, in how many each thing happened: {seeds_with:#?}");
    assert!(
        failures.is_empty(),
        "{} seeds failed; {VARIABLE}=SEED replays one\n{}",
        failures.len(),
        failures.join("\n")
    );
    for what in MUST_HAPPEN.iter().filter(|_| seeds == USUAL_SEEDS) {
        assert!(seeds_with.get(what) >= Some(&5), "too rarely true: {what}");
    }
}

#[test]
fn a_seed_replays_step_for_step() {
    for seed in 0..3 {
        let [first, second] = [(); 2].map(|()| simulate(seed).steps);
        let difference = first
            .iter()
            .zip(&second)
            .find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()));
    }
}
