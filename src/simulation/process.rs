//! One life of a node: its lease, its share of the queues, and its chores.
//!
//! Each duty is a loop like a real node's around the same calls, with no care for what the others
//! are doing. Unlike a real node it never stops a guest that it has lost, so every fence is tried.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use jiff::SignedDuration;
use parking_lot::Mutex;

use super::driver::Driver;
use super::link::Link;
use super::scheduler::{Owner, ProcessId};
use super::world::{self, NODES, World};
use crate::catalog::{CatalogError, Joined, Load, Registration, Term};
use crate::collector::{self, Nodes, Options, Report};
use crate::failure::{Code, Failure};
use crate::ids::SandboxId;
use crate::vault::Vault;

pub const LEASE: Duration = Duration::from_millis(1200);

pub const COLLECTOR: &str = "collector";

pub struct Process {
    pub id: ProcessId,
    pub node: &'static str,
    pub world: Arc<World>,
    pub link: Link,
    pub vault: Vault,
    alive: AtomicBool,
    /// The sandboxes that have a driver, and whether an operation has since been seen to wait for it.
    driving: Mutex<HashMap<(SandboxId, Term), bool>>,
}

pub fn registration(node: &str, process: ProcessId) -> Registration {
    Registration {
        name: node.into(),
        home: node.into(),
        holder: process.to_string(),
        url: String::new(),
        fingerprints: Vec::new(),
        lease: LEASE,
    }
}

/// Starts a node `after` a while, unless the storm is over by then.
pub fn start(world: &Arc<World>, node: &'static str, after: Duration) {
    let (scheduler, world) = (world.scheduler.clone(), world.clone());
    scheduler.spawn(format!("start {node}"), Owner::World, async move {
        world.scheduler.sleep(after);
        let process = Process::new(&world, node).await;
        if world.is_stormy() {
            process.spawn("lease", process.clone().keep_lease());
            process.spawn("queues", process.clone().serve_queues());
            process.spawn("chores", process.clone().do_chores());
            process.spawn(COLLECTOR, process.clone().collect_now_and_then());
        }
    });
}

/// Ends every node's term, and with it its pins, and collects.
pub async fn last_pass(world: Arc<World>) {
    let mut last = None;
    for node in NODES {
        let process = last.insert(Process::new(&world, node).await);
        process
            .vault
            .lease
            .join(&Load::default(), true)
            .await
            .unwrap();
    }
    last.unwrap().collect(Duration::ZERO, false).await.unwrap();
}

impl Process {
    async fn new(world: &Arc<World>, node: &'static str) -> Arc<Self> {
        let (link, founding) = (Link::new(world.clone()), &world.founding);
        let store = loop {
            if let Ok(store) = founding.stores.open(Arc::new(link.clone())).await {
                break store;
            }
        };
        let skew = SignedDuration::from_millis(world.dice.within(0..2000).cast_signed() - 1000);
        let clock = world::clock(&world.scheduler, skew);
        let catalog = world.catalog.simulated(clock, Some(Arc::new(link.clone())));
        let mut processes = world.processes.lock();
        let id = processes.len();
        let process = Arc::new(Self {
            id,
            node,
            world: world.clone(),
            link,
            vault: Vault::new(
                catalog,
                store,
                founding.platform_key,
                registration(node, id),
            ),
            alive: AtomicBool::new(true),
            driving: Mutex::default(),
        });
        processes.push(process.clone());
        process
    }

    pub fn is_alive(&self) -> bool {
        self.alive.load(Ordering::Relaxed)
    }

    /// Its tasks stay where they are for ever, and so clean nothing up.
    pub fn kill(&self) {
        self.alive.store(false, Ordering::Relaxed);
        self.world.scheduler.stop(self.id, Duration::MAX);
    }

    pub fn spawn(&self, duty: &str, work: impl Future<Output = ()> + Send + 'static) {
        let name = format!("{}{} {duty}", self.node, self.id);
        self.world
            .scheduler
            .spawn(name, Owner::Process(self.id), work);
    }

    pub fn sleep(&self, millis: std::ops::Range<u64>) {
        self.world.scheduler.sleep(self.world.dice.millis(millis));
    }

    pub fn take_bell(&self, sandbox: SandboxId, term: &Term) -> bool {
        self.driving.lock().insert((sandbox, term.clone()), false) == Some(true)
    }

    /// While a node holds its lease, nothing may fail on it but for a lost message.
    pub fn excuse(&self, term: &Term, doing: &str, failure: &Failure) {
        let lost_message = failure.code == Code::ServiceUnavailable
            && failure.message.contains("timed out")
            || failure.message.contains("it does not answer");
        if !lost_message && self.is_alive() && self.vault.lease.holds(term) {
            self.world
                .scheduler
                .fail(format!("node {} cannot {doing}: {failure}", self.node));
        }
    }

    async fn keep_lease(self: Arc<Self>) {
        let (lease, load, mut starting) = (&self.vault.lease, Load::default(), true);
        loop {
            if let Err(CatalogError::WrittenOff) = lease.renew(&load).await
                && let Ok(Joined::Yes { .. }) = lease.join(&load, starting).await
            {
                self.world
                    .saw_many("a node came back after its write-off", (!starting).into());
                starting = false;
            }
            self.sleep(400..700);
        }
    }

    async fn serve_queues(self: Arc<Self>) {
        let catalog = &self.vault.catalog;
        loop {
            self.sleep(200..700);
            let Ok(term) = self.vault.lease.term() else {
                continue;
            };
            for sandbox in catalog.due_on(self.node).await.unwrap_or_default() {
                if self
                    .driving
                    .lock()
                    .insert((sandbox, term.clone()), true)
                    .is_none()
                {
                    let (process, term) = (self.clone(), term.clone());
                    let name = format!(
                        "{}{} sandbox {}",
                        self.node,
                        self.id,
                        self.world.referee.number(sandbox)
                    );
                    self.world
                        .scheduler
                        .spawn(name, Owner::Reader(self.id), async move {
                            Driver::new(process.clone(), sandbox, term.clone())
                                .run()
                                .await;
                            process.driving.lock().remove(&(sandbox, term));
                        });
                }
            }
        }
    }

    async fn do_chores(self: Arc<Self>) {
        let (catalog, dice) = (&self.vault.catalog, &self.world.dice);
        loop {
            self.sleep(400..800);
            for (_, lost) in self.vault.lease.watch_others().await.unwrap_or_default() {
                self.world
                    .saw_many("a sandbox was lost with its node", lost.len() as u64);
            }
            match dice.within(0..3) {
                0 => self.tidy().await,
                1 => {
                    for operation in catalog.claim_unplaced(4).await.unwrap_or_default() {
                        let _ = catalog.place(&operation, Ok(self.node)).await;
                    }
                }
                _ => {}
            }
        }
    }

    /// It may fail for a replacement that has itself been replaced and collected, and goes on later.
    async fn tidy(&self) {
        let _ = self.vault.tidy().await;
    }

    async fn collect_now_and_then(self: Arc<Self>) {
        let (world, dice) = (&self.world, &self.world.dice);
        loop {
            self.sleep(800..4500);
            let Ok(term) = self.vault.lease.term() else {
                continue;
            };
            // So that there is garbage to race over.
            let thinned = self.vault.catalog.thin().await.unwrap_or(0);
            world.saw_many("a snapshot was thinned", thinned);
            let grace = Duration::from_secs(dice.one_in(8).into());
            match self.collect(grace, dice.one_in(12)).await {
                Ok(report) if report.dry_run => {}
                Ok(report) => {
                    world.saw_many("a pack was deleted", report.packs.count);
                    world.saw_many("an orphan was deleted", report.orphans.count);
                    world.saw_many("a root was replaced", report.compaction.roots);
                }
                Err(failure) => {
                    world.saw("a pass broke off");
                    self.excuse(&term, "collect", &failure);
                }
            }
        }
    }

    async fn collect(&self, grace: Duration, dry_run: bool) -> Result<Report, Failure> {
        let options = Options {
            dry_run,
            grace,
            thorough: !self.world.dice.one_in(5),
        };
        collector::collect(&self.vault, self, options).await
    }
}

#[async_trait::async_trait]
impl Nodes for Process {
    /// Waits for the others a short while, and never knows whether they were in time.
    async fn tidy_all(&self) {
        for process in self
            .world
            .alive()
            .into_iter()
            .filter(|other| other.id != self.id)
        {
            process
                .clone()
                .spawn("tidy", async move { process.tidy().await });
        }
        self.tidy().await;
        self.sleep(0..100);
    }
}
