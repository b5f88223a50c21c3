//! Forking: one snapshot, and a new sandbox created from it for each copy.
//!
//! A fork makes all its copies or none: the catalog deletes those of one that fails. Once they
//! are submitted, any node can see it to its end.

use std::time::Duration;

use super::saving::Saving;
use super::state::ForkPoint;
use super::steps::{Progress, outcome};
use super::task::Task;
use crate::catalog::{Operation, Outcome, Replica, Run, Sandbox, SnapshotReason, SnapshotRecord};
use crate::failure::{Code, Failure};
use crate::ids::OperationId;

/// The parent's other operations wait meanwhile, so a copy that hangs must not hold them for ever.
const COPY_DEADLINE: Duration = Duration::from_secs(300);

impl Task {
    pub async fn fork(
        &mut self,
        parent: &Sandbox,
        operation: &Operation,
        from: ForkPoint,
        copies: &[Replica],
        wanted: Option<&str>,
    ) -> Result<Progress, Failure> {
        let (snapshot, creates) = self
            .submit_copies(parent, operation, from, copies, wanted)
            .await?;
        for copy in copies {
            self.node.surroundings.call_on(&copy.node);
        }
        let waiting = self.await_copies(creates);
        let Some(started) = self.node.draining.run_until_cancelled(waiting).await else {
            let leaving = Code::ServiceUnavailable.because("its node is shutting down");
            self.catalog().pass_on(Run::of(operation), &leaving).await?;
            return Ok(Progress::Requeued);
        };
        started?;
        Ok(Progress::Done(Outcome {
            forks: copies.iter().map(|copy| copy.id).collect(),
            ..outcome(parent.state, Some(&snapshot))
        }))
    }

    async fn submit_copies(
        &mut self,
        parent: &Sandbox,
        operation: &Operation,
        from: ForkPoint,
        copies: &[Replica],
        wanted: Option<&str>,
    ) -> Result<(SnapshotRecord, Vec<OperationId>), Failure> {
        let catalog = &self.catalog().clone();
        let submitted = || catalog.insist(|| catalog.copies_of(operation.id));
        if let Some((snapshot, creates)) = submitted().await? {
            return Ok((self.stored(snapshot).await?, creates));
        }
        let snapshot = match from {
            ForkPoint::Now => {
                let saving = Saving {
                    // Each copy would otherwise write the same files, into memory and disk of its own.
                    sync: copies.len() > 1,
                    ..Saving::new(SnapshotReason::Fork)
                };
                self.save(parent, saving).await?
            }
            ForkPoint::Head => self.head(parent).await?,
            ForkPoint::Snapshot(id) => SnapshotRecord {
                added_bytes: 0,
                ..self.stored(id).await?
            },
        };
        catalog
            .insist(|| catalog.submit_copies(operation, snapshot.id, copies, wanted))
            .await?;
        let creates = submitted().await?.map(|(_, creates)| creates);
        Ok((snapshot, creates.unwrap_or_default()))
    }

    async fn await_copies(&self, creates: Vec<OperationId>) -> Result<(), Failure> {
        for create in creates {
            let late = || Err(Code::ServiceUnavailable.because("a copy did not start in time"));
            let ended = self
                .catalog()
                .await_operation(create, COPY_DEADLINE)
                .await?;
            ended
                .and_then(|create| create.outcome)
                .unwrap_or_else(late)?;
        }
        Ok(())
    }
}
