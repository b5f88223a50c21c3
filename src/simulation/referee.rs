//! Knows what was promised, and checks it between steps, when nothing else runs.
//!
//! - Every snapshot that is acknowledged and not deleted, or is a head, reads back from an empty cache.
//! - A guest whose node holds its lease can read its base.
//! - No sandbox has two such guests, and no commit comes from an owner that has been replaced.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::TryStreamExt;
use object_store::ObjectStore;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::dice::Dice;
use super::guest::Presence;
use super::images::Images;
use super::scheduler::TaskId;
use super::world::World;
use crate::catalog::{Ownership, SnapshotReason, SnapshotRecord};
use crate::ids::{SandboxId, SnapshotId};
use crate::store::{PackId, RootId, Snapshot};

/// What is lost stays lost, so the bucket need not be searched after every step.
const AUDIT_EVERY: Duration = Duration::from_millis(700);

/// A commit that a task's next step sends to the catalog.
pub struct Commit {
    pub owner: Ownership,
    pub snapshot: SnapshotId,
    pub needs: Vec<PackId>,
}

#[derive(Default)]
pub struct Referee(Mutex<Book>);

#[derive(Default)]
struct Book {
    sandboxes: Vec<SandboxId>,
    guests: Vec<Weak<Presence>>,
    commits: BTreeMap<TaskId, Commit>,
    contents: BTreeMap<SnapshotId, Images>,
    acknowledged: Vec<SnapshotId>,
    /// The checkpoints that nobody has asked to delete. Nothing else may.
    promised: Vec<SnapshotId>,
    /// The objects of each root that has been read back. They never change, so it is enough that they stay.
    read_back: BTreeMap<(SnapshotId, RootId), Vec<String>>,
    audited_at: Duration,
}

impl Referee {
    /// A name for the sandbox that is the same in every run of a seed.
    pub fn number(&self, sandbox: SandboxId) -> usize {
        let known = &mut self.0.lock().sandboxes;
        known
            .iter()
            .position(|id| *id == sandbox)
            .unwrap_or_else(|| {
                known.push(sandbox);
                known.len() - 1
            })
    }

    pub fn watch_guest(&self, guest: &Arc<Presence>) {
        self.0.lock().guests.push(Arc::downgrade(guest));
    }

    pub fn watch_commit(&self, world: &World, commit: Commit) {
        let task = world.scheduler.running();
        self.0
            .lock()
            .commits
            .extend(task.map(|task| (task, commit)));
    }

    /// Says what a snapshot holds, before it can be committed.
    pub fn expect(&self, snapshot: SnapshotId, images: Images) {
        self.0.lock().contents.insert(snapshot, images);
    }

    pub fn contents(&self, snapshot: SnapshotId) -> Images {
        self.0.lock().contents[&snapshot].clone()
    }

    pub fn acknowledge(&self, snapshot: &SnapshotRecord) {
        let mut book = self.0.lock();
        book.acknowledged.push(snapshot.id);
        if snapshot.reason == SnapshotReason::Checkpoint {
            book.promised.push(snapshot.id);
        }
    }

    pub fn recent_snapshot(&self, dice: &Dice) -> Option<SnapshotId> {
        dice.pick(self.0.lock().acknowledged.rchunks(6).next()?)
    }

    pub fn give_up_a_checkpoint(&self, dice: &Dice) -> Option<SnapshotId> {
        let promised = &mut self.0.lock().promised;
        let checkpoint = dice.pick(promised)?;
        promised.retain(|other| *other != checkpoint);
        Some(checkpoint)
    }

    /// Has `task` take a step, and checks what it did.
    pub fn step(&self, world: &World, runtime: &Handle, task: TaskId) -> Result<(), String> {
        let commit = self.0.lock().commits.remove(&task);
        match commit {
            Some(commit) => runtime.block_on(self.step_of_commit(world, task, commit))?,
            None => world.scheduler.step(task)?,
        }
        let mut owned = BTreeSet::new();
        let mut running = self.rightful_guests();
        running.retain(|guest| guest.running.load(Ordering::Relaxed));
        if let Some(twin) = running
            .iter()
            .find(|guest| !owned.insert(guest.owner.sandbox))
        {
            return Err(format!(
                "sandbox {} has two owners",
                self.number(twin.owner.sandbox)
            ));
        }
        if world.scheduler.now() > self.0.lock().audited_at + AUDIT_EVERY {
            runtime.block_on(self.audit(world))?;
        }
        Ok(())
    }

    /// Reads everything again, and checks that the bucket has nothing else.
    pub async fn conclude(&self, world: &World) -> Result<(), String> {
        self.0.lock().read_back.clear();
        let mut left = self.audit(world).await?;
        let store = world
            .founding
            .stores
            .open(world.objects.clone())
            .await
            .unwrap();
        let template = store.open_snapshot(world.founding.template.0.root);
        let template = objects_of(&*template.map_err(|error| error.to_string())?);
        for object in self.0.lock().read_back.values().flatten().chain(&template) {
            left.remove(object);
        }
        let garbage = left
            .iter()
            .filter(|path| path.starts_with("packs") || path.starts_with("roots"));
        garbage
            .min()
            .map_or(Ok(()), |path| Err(format!("the last pass left {path}")))
    }

    async fn step_of_commit(
        &self,
        world: &World,
        task: TaskId,
        commit: Commit,
    ) -> Result<(), String> {
        let (catalog, owner) = (&world.catalog, commit.owner);
        let is_there = async || catalog.snapshot(commit.snapshot).await.unwrap().is_some();
        let generation = catalog
            .sandbox(owner.sandbox)
            .await
            .unwrap()
            .unwrap()
            .generation;
        let condemned = catalog.condemned_packs().await.unwrap();
        let stale = generation != owner.generation;
        let reviving = commit.needs.iter().any(|pack| condemned.contains(pack));
        let of_interest = (stale || reviving) && !is_there().await;
        world.scheduler.step(task)?;
        if of_interest && is_there().await {
            if stale {
                let (sandbox, stale) = (self.number(owner.sandbox), owner.generation);
                return Err(format!(
                    "sandbox {sandbox} has two owners: generation {stale} committed in generation {generation}"
                ));
            }
            world.saw("a commit needed a condemned pack");
        }
        Ok(())
    }

    /// Those whose nodes hold the leases under which they took them.
    fn rightful_guests(&self) -> Vec<Arc<Presence>> {
        let guests = &mut self.0.lock().guests;
        guests.retain(|guest| guest.strong_count() > 0);
        (guests.iter().filter_map(Weak::upgrade))
            .filter(|guest| {
                guest.process.is_alive() && guest.process.vault.lease.holds(&guest.term)
            })
            .collect()
    }

    /// Returns the path of every object.
    async fn audit(&self, world: &World) -> Result<HashSet<String>, String> {
        let listing = world
            .objects
            .list(None)
            .map_ok(|object| object.location.to_string());
        let present: HashSet<_> = listing.try_collect().await.unwrap();
        let require = |objects: &[String], by: &str| match objects
            .iter()
            .find(|path| !present.contains(*path))
        {
            Some(missing) => Err(format!("{missing} is gone, but {by} needs it")),
            None => Ok(()),
        };
        for guest in self.rightful_guests() {
            require(&objects_of(&guest.restored), "a guest")?;
            require(&objects_of(&guest.base.lock()), "a guest")?;
        }

        let usable = world.catalog.usable_snapshots().await.unwrap();
        let store = world
            .founding
            .stores
            .open(world.objects.clone())
            .await
            .unwrap();
        let book = &mut *self.0.lock();
        book.audited_at = world.scheduler.now();
        if !book
            .promised
            .iter()
            .all(|promised| usable.iter().any(|(id, _)| id == promised))
        {
            return Err("the catalog has lost a checkpoint that it acknowledged".into());
        }
        for (id, root) in usable {
            if let Some(objects) = book.read_back.get(&(id, root)) {
                require(objects, "a durable snapshot")?;
                continue;
            }
            let unreadable = |error| format!("a durable snapshot is unreadable: {error}");
            let snapshot = store.open_snapshot(root).map_err(unreadable)?;
            if !book.contents[&id].are_in(&snapshot).map_err(unreadable)? {
                return Err(format!(
                    "roots/{root} has other pages than its snapshot was given"
                ));
            }
            book.read_back.insert((id, root), objects_of(&snapshot));
        }
        Ok(present)
    }
}

fn objects_of(snapshot: &Snapshot) -> Vec<String> {
    let packs = snapshot
        .packs()
        .into_iter()
        .map(|pack| format!("packs/{pack}"));
    packs
        .chain([format!("roots/{}", snapshot.root())])
        .collect()
}
