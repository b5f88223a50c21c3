//! A guest that is a few pages in memory, saved and restored through the real vault.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::attempt::{Attempt, Source};
use super::images::Images;
use super::process::Process;
use crate::catalog::{Departure, Ownership, SnapshotKind, SnapshotReason, SnapshotRecord, Term};
use crate::failure::{Code, Failure};
use crate::ids::SnapshotId;
use crate::store::{Image, RootId, Snapshot};
use crate::template::DEFAULT_SHAPE;
use crate::vault::{Author, Contents, blocking};
use crate::vmm::Fingerprint;

/// What the referee sees of a guest.
pub struct Presence {
    pub process: Arc<Process>,
    pub owner: Ownership,
    pub term: Term,
    /// It stands still while its owner is letting go.
    pub running: AtomicBool,
    /// A VM reads memory from the root that it began with, and builds on the latest.
    pub restored: Arc<Snapshot>,
    pub base: Mutex<Arc<Snapshot>>,
}

pub struct Guest {
    presence: Arc<Presence>,
    images: Images,
    /// What its base holds, and the root that it first held it in.
    stored: (Images, RootId),
    /// The same, for the snapshot that it was restored from.
    restored: (Images, RootId),
    /// What its earlier bases held.
    past: Vec<Images>,
    /// Its head, if that is what its base holds.
    head: Option<SnapshotId>,
}

pub struct Saving {
    pub reason: SnapshotReason,
    pub kind: SnapshotKind,
    pub departure: Option<Departure>,
}

impl Saving {
    pub fn new(reason: SnapshotReason, kind: SnapshotKind) -> Self {
        let departure = None;
        Self {
            reason,
            kind,
            departure,
        }
    }
}

impl Guest {
    pub async fn restore(
        process: &Arc<Process>,
        owner: Ownership,
        term: &Term,
        head: Option<SnapshotId>,
    ) -> Result<Self, Failure> {
        let (vault, world) = (&process.vault, &process.world);
        let (release, template) = &world.founding.template;
        let (base, images) = match head {
            Some(head) => (
                vault.open_snapshot(head).await?,
                world.referee.contents(head),
            ),
            None => (vault.open_root(release.root).await?, template.clone()),
        };
        let stored = (images.clone(), base.root());
        let presence = Arc::new(Presence {
            process: process.clone(),
            owner,
            term: term.clone(),
            running: AtomicBool::new(true),
            restored: base.clone(),
            base: Mutex::new(base),
        });
        world.referee.watch_guest(&presence);
        let guest = Self {
            presence,
            images,
            restored: stored.clone(),
            stored,
            past: Vec::new(),
            head,
        };
        guest.read().await?;
        world.saw_many("a sandbox woke", head.is_some().into());
        Ok(guest)
    }

    pub fn owner(&self) -> Ownership {
        self.presence.owner
    }

    /// Does whatever a guest and its node do between operations.
    pub async fn work(&mut self) -> Result<(), Failure> {
        let process = self.presence.process.clone();
        let dice = &process.world.dice;
        process.sleep(200..600);
        if !dice.one_in(6) {
            self.images.scribble(dice);
            if let Some(earlier) = dice.pick(&self.past).filter(|_| !dice.one_in(3)) {
                self.images.recall(dice, &earlier);
            }
        }
        match dice.within(0..12) {
            0..=6 => self
                .save(Saving::new(SnapshotReason::Rolling, SnapshotKind::Full))
                .await
                .map(drop),
            7 => {
                let spilled = process
                    .vault
                    .write_interim(&self.author(), self.contents())
                    .await?;
                self.rebase(spilled.snapshot, None);
                Ok(())
            }
            8..=10 => self.read().await,
            _ => Ok(()),
        }
    }

    async fn read(&self) -> Result<(), Failure> {
        let world = &self.presence.process.world;
        let (base, (images, first_root)) = match world.dice.one_in(3) {
            true => (self.base(), self.stored.clone()),
            false => (self.presence.restored.clone(), self.restored.clone()),
        };
        world.saw_many(
            "a guest read from a replacement",
            (base.root() != first_root).into(),
        );
        if !blocking(move || base.prefetch_hot().and_then(|()| images.are_in(&base))).await? {
            world
                .scheduler
                .fail("a guest read other pages than it wrote".into());
            return Err(Code::Internal.because("wrong pages"));
        }
        Ok(())
    }

    pub async fn save(&mut self, saving: Saving) -> Result<SnapshotId, Failure> {
        self.presence
            .running
            .store(saving.departure.is_none(), Ordering::Relaxed);
        let saved = self.store(&saving).await;
        self.presence
            .running
            .fetch_or(saved.is_err(), Ordering::Relaxed);
        saved
    }

    async fn store(&mut self, saving: &Saving) -> Result<SnapshotId, Failure> {
        let process = self.presence.process.clone();
        let (vault, world) = (&process.vault, &process.world);
        let (record, full) = (self.record(saving), saving.kind == SnapshotKind::Full);
        let held = if full {
            self.images.clone()
        } else {
            self.images.without_memory()
        };
        world.referee.expect(record.id, held);
        let tried = Mutex::new(Vec::new());
        let attempt = |source: Source| {
            if let Source::Upload(upload) = &source {
                let mut tried = tried.lock();
                let again = !tried.is_empty() && !tried.contains(&upload.id);
                world.saw_many("a write began again without collected packs", again.into());
                tried.push(upload.id);
            }
            let attempt = Attempt {
                process: process.clone(),
                owner: self.presence.owner,
                record: record.clone(),
                source,
                departure: saving.departure.clone(),
            };
            attempt.send()
        };
        match self.head.filter(|_| full && self.images == self.stored.0) {
            Some(head) => {
                vault.catalog.insist(|| attempt(Source::Same(head))).await?;
                self.head = Some(record.id);
            }
            None => {
                let mut contents = self.contents();
                contents.gather_hot = saving.departure.is_some();
                contents.without.extend((!full).then_some(Image::Memory));
                contents
                    .images
                    .retain(|(image, ..)| full || *image != Image::Memory);
                let commit = |upload| attempt(Source::Upload(upload));
                let written = vault.write(&self.author(), contents, commit).await?;
                if full {
                    self.rebase(written.snapshot, Some(record.id));
                } else {
                    // This one may be the head now.
                    self.head = None;
                }
            }
        }
        world.referee.acknowledge(&record);
        Ok(record.id)
    }

    fn base(&self) -> Arc<Snapshot> {
        self.presence.base.lock().clone()
    }

    fn rebase(&mut self, base: Arc<Snapshot>, head: Option<SnapshotId>) {
        self.past.push(self.images.clone());
        (self.stored, self.head) = ((self.images.clone(), base.root()), head);
        *self.presence.base.lock() = base;
    }

    fn author(&self) -> Author {
        let (world, owner) = (&self.presence.process.world, self.owner());
        Author {
            key: world.founding.key,
            tenant: "tenant".into(),
            // Its id depends on the real time, and would change the size of a root.
            sandbox: world.referee.number(owner.sandbox).to_string(),
            generation: owner.generation,
        }
    }

    fn contents(&self) -> Contents {
        Contents {
            base: Some(self.base()),
            images: self.images.changes(&self.stored.0),
            hot: Images::hot(&self.presence.process.world.dice),
            ..Contents::default()
        }
    }

    fn record(&self, saving: &Saving) -> SnapshotRecord {
        let process = &self.presence.process;
        let (world, now) = (&process.world, process.vault.catalog.clock().now());
        let thinned = saving.reason != SnapshotReason::Checkpoint;
        SnapshotRecord {
            id: SnapshotId::generate(),
            tenant: world.founding.tenant,
            sandbox: self.owner().sandbox,
            shape: DEFAULT_SHAPE,
            kind: saving.kind,
            reason: saving.reason,
            label: None,
            fingerprint: Fingerprint {
                hypervisor: "none".into(),
                version: String::new(),
                accelerator: String::new(),
                cpu: String::new(),
            },
            node: process.node.into(),
            logical_bytes: 0,
            added_bytes: 0,
            created_at: now,
            expires_at: thinned.then(|| now + world.dice.millis(0..500)),
            deleted: false,
        }
    }
}
