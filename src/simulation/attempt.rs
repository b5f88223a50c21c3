//! One try at the commit of a snapshot, which may arrive after its sender has tried again.

use std::sync::Arc;

use super::link::unanswered;
use super::process::Process;
use super::referee::Commit;
use super::scheduler::Owner;
use crate::catalog::{CatalogError, Departure, NewSnapshot, Ownership, SnapshotRecord, Upload};
use crate::ids::SnapshotId;

pub enum Source {
    Upload(Upload),
    Same(SnapshotId),
}

pub struct Attempt {
    pub process: Arc<Process>,
    pub owner: Ownership,
    pub record: SnapshotRecord,
    pub source: Source,
    pub departure: Option<Departure>,
}

impl Attempt {
    /// Now and then it is given up on while it is still on its way.
    pub async fn send(self) -> Result<(), CatalogError> {
        let world = self.process.world.clone();
        if !world.dice.one_in(15) {
            return self.arrive().await;
        }
        world
            .clone()
            .scheduler
            .spawn("late commit".into(), Owner::World, async move {
                world.scheduler.sleep(world.dice.millis(0..5000));
                world.saw("a commit landed late");
                let _ = self.arrive().await;
            });
        Err(unanswered())
    }

    async fn arrive(self) -> Result<(), CatalogError> {
        let (process, owner) = (self.process, self.owner);
        let (contents, needs) = match &self.source {
            Source::Upload(upload) => (NewSnapshot::Uploaded(upload), upload.needs.clone()),
            Source::Same(other) => (NewSnapshot::Sharing(*other), Vec::new()),
        };
        let (world, snapshot) = (&process.world, self.record.id);
        world.referee.watch_commit(
            world,
            Commit {
                owner,
                snapshot,
                needs,
            },
        );
        let catalog = &process.vault.catalog;
        let outcome = catalog
            .commit_snapshot(owner, &self.record, contents, self.departure.as_ref())
            .await;
        let fenced = matches!(outcome, Err(CatalogError::StaleOwner(_)));
        world.saw_many("a stale owner's commit was refused", fenced.into());
        outcome
    }
}
