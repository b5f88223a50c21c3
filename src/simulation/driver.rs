//! Carries out one sandbox's operations on one node, by the catalog calls that a real node makes.

use std::sync::Arc;

use super::guest::{Guest, Saving};
use super::process::Process;
use super::world::NODES;
use crate::catalog::{
    Action, Catalog, Departure, Operation, Outcome, Run, Sandbox, Sequel, Setback, SetbackReason,
    SnapshotKind, SnapshotReason, State, Term,
};
use crate::failure::{Code, Failure};
use crate::ids::{SandboxId, SnapshotId};

pub struct Driver {
    process: Arc<Process>,
    catalog: Catalog,
    sandbox: SandboxId,
    term: Term,
    guest: Option<Guest>,
}

/// What is left of an operation.
enum Rest {
    Nothing,
    /// It is back in its queue, as its sequel.
    Sequel,
}

impl Driver {
    pub fn new(process: Arc<Process>, sandbox: SandboxId, term: Term) -> Self {
        Self {
            catalog: process.vault.catalog.clone(),
            process,
            sandbox,
            term,
            guest: None,
        }
    }

    /// Returns when the sandbox has no guest here, and nothing to do.
    pub async fn run(mut self) {
        loop {
            let rung = self.process.take_bell(self.sandbox, &self.term) || self.guest.is_none();
            if rung
                && let Ok(Some(operation)) = self.catalog.start_next(self.sandbox, &self.term).await
            {
                let outcome = match self.perform(&operation).await {
                    Ok(Rest::Sequel) => continue,
                    Ok(Rest::Nothing) => Ok(Outcome {
                        state: State::Running,
                        snapshot: None,
                        logical_bytes: 0,
                        added_bytes: 0,
                        forks: Vec::new(),
                    }),
                    Err(failure) => Err(self.failed(operation.action.kind(), failure)),
                };
                let finish = || self.catalog.finish_operation(Run::of(&operation), &outcome);
                self.catalog.insist(finish).await.unwrap();
                continue;
            }
            let Some(guest) = &mut self.guest else { return };
            if let Err(failure) = guest.work().await {
                self.failed("run a guest", failure);
            }
        }
    }

    fn failed(&mut self, doing: &str, failure: Failure) -> Failure {
        if failure.code != Code::FailedPrecondition {
            self.process.excuse(&self.term, doing, &failure);
        }
        // It has been taken away, or the collector has taken its base since.
        self.guest
            .take_if(|_| !failure.code.is_retryable() && failure.code != Code::FailedPrecondition);
        failure
    }

    async fn perform(&mut self, operation: &Operation) -> Result<Rest, Failure> {
        let (catalog, run) = (self.catalog.clone(), Run::of(operation));
        let record = catalog
            .insist(|| catalog.sandbox(self.sandbox))
            .await?
            .unwrap();
        let (world, node) = (self.process.world.clone(), self.process.node);
        let moving_on = |action, node: &str| Departure {
            setback: Some(Setback::new(SetbackReason::Migrating, "")),
            back_to: None,
            sequel: Some(Sequel {
                run,
                action,
                node: node.into(),
            }),
        };
        match &operation.action {
            Action::Delete => {
                let unowned = record.owner.is_none().then(|| record.ownership());
                let owner = self.guest.take().map(|guest| guest.owner()).or(unowned);
                let owner = owner.ok_or_else(out_of_place)?;
                catalog.insist(|| catalog.delete_sandbox(owner)).await?;
            }
            Action::Checkpoint { kind, .. } => {
                self.guest()?
                    .save(Saving::new(SnapshotReason::Checkpoint, *kind))
                    .await?;
            }
            Action::Suspend => {
                self.depart(SnapshotReason::Suspend, Departure::default())
                    .await?;
                world.saw("a sandbox was suspended");
            }
            Action::Migrate { .. } => {
                let departure = moving_on(
                    Action::Arrive { node: None },
                    world.dice.pick(&NODES).unwrap(),
                );
                self.depart(SnapshotReason::Migration, departure).await?;
                world.saw("a sandbox migrated");
                return Ok(Rest::Sequel);
            }
            Action::Rollback { snapshot } => {
                let departure = Departure {
                    back_to: Some(*snapshot),
                    ..moving_on(Action::Recover, node)
                };
                self.depart(SnapshotReason::Rollback, departure).await?;
                world.saw("a sandbox was rolled back");
                return Ok(Rest::Sequel);
            }
            Action::Fork {
                snapshot, copies, ..
            } => {
                let from = match (snapshot, &mut self.guest) {
                    (Some(snapshot), _) => *snapshot,
                    (None, Some(guest)) => {
                        guest
                            .save(Saving::new(SnapshotReason::Fork, SnapshotKind::Full))
                            .await?
                    }
                    (None, None) => record.head.ok_or_else(out_of_place)?,
                };
                catalog
                    .insist(|| catalog.submit_copies(operation, from, copies, None))
                    .await?;
                world.saw("a sandbox was forked");
            }
            _ if self.guest.is_some() => {}
            _ => self.start(&record, run).await?,
        }
        Ok(Rest::Nothing)
    }

    fn guest(&mut self) -> Result<&mut Guest, Failure> {
        self.guest.as_mut().ok_or_else(out_of_place)
    }

    async fn depart(
        &mut self,
        reason: SnapshotReason,
        departure: Departure,
    ) -> Result<SnapshotId, Failure> {
        let saving = Saving {
            departure: Some(departure),
            ..Saving::new(reason, SnapshotKind::Full)
        };
        let saved = self.guest()?.save(saving).await?;
        self.guest = None;
        Ok(saved)
    }

    async fn start(&mut self, record: &Sandbox, run: Run) -> Result<(), Failure> {
        if !matches!(record.state, State::Creating | State::Suspended) {
            return Err(out_of_place());
        }
        let catalog = &self.catalog;
        let owner = catalog
            .insist(|| catalog.take(record.ownership(), run, true, false))
            .await?;
        let guest = loop {
            match Guest::restore(&self.process, owner, &self.term, record.head).await {
                Err(failure)
                    if failure.code.is_retryable()
                        && self.process.vault.lease.term()? == self.term => {}
                restored => break restored?,
            }
        };
        catalog
            .insist(|| catalog.set_state(owner, State::Running, None))
            .await?;
        self.guest = Some(guest);
        Ok(())
    }
}

/// Clients ask for anything at any time.
fn out_of_place() -> Failure {
    Code::FailedPrecondition.because("the sandbox is in no state for that")
}
