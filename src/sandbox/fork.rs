//! Forking: one snapshot, and a new sandbox created from it for each copy.
//!
//! A fork makes all its copies or none: the catalog deletes those of one that fails.

use std::time::Duration;

use super::memory::Reservation;
use super::state::ForkPoint;
use super::steps::outcome;
use super::task::Task;
use crate::catalog::{Operation, Outcome, Sandbox, SandboxSpec, SnapshotReason, Submission};
use crate::failure::{Code, Failure};
use crate::ids::{SandboxId, SnapshotId};

/// The parent's other operations wait meanwhile, so a node that has died must not hold them for ever.
const COPY_DEADLINE: Duration = Duration::from_secs(300);

impl Task {
    pub async fn fork(
        &mut self,
        parent: &Sandbox,
        operation: &Operation,
        from: ForkPoint,
        count: u32,
        node: Option<&str>,
    ) -> Result<Outcome, Failure> {
        let node = node.unwrap_or(&self.node.host.node).to_owned();
        let here = node == self.node.host.node;
        let memory = here
            .then(|| self.node.host.memory.reserve(parent.spec.shape, count))
            .transpose()?;
        let snapshot = match from {
            ForkPoint::Now => self.save(parent, SnapshotReason::Fork, None).await?,
            ForkPoint::Head => self.head(parent).await?,
            ForkPoint::Snapshot(id) => self.stored(id).await?,
        };
        let by = Submission {
            tenant: parent.tenant,
            request_id: &operation.request_id,
            node: &node,
            idempotency: None,
            part_of: Some(operation.id),
        };

        let copying = self.copy(parent, snapshot.id, count, memory, &by);
        let interrupted = || Err(Code::ServiceUnavailable.because("the node is shutting down"));
        let forks = self
            .node
            .draining
            .run_until_cancelled(copying)
            .await
            .unwrap_or_else(interrupted)?;
        Ok(Outcome {
            forks,
            ..outcome(parent.state, Some(&snapshot))
        })
    }

    async fn copy(
        &self,
        parent: &Sandbox,
        snapshot: SnapshotId,
        count: u32,
        mut memory: Option<Reservation>,
        by: &Submission<'_>,
    ) -> Result<Vec<SandboxId>, Failure> {
        let (mut forks, mut creates) = (Vec::new(), Vec::new());
        for _ in 0..count {
            let id = SandboxId::generate();
            let spec = SandboxSpec {
                name: id.to_string(),
                ..parent.spec.clone()
            };
            if let Some(memory) = &mut memory {
                self.node.host.memory.set_aside(id, memory.split_off());
            }
            creates.push(
                self.catalog()
                    .submit_create(id, &spec, Some(snapshot), false, by)
                    .await?,
            );
            forks.push(id);
        }
        self.node.surroundings.call_on(by.node);
        for create in creates {
            let late = || {
                Err(Code::ServiceUnavailable
                    .because(format!("node {} did not start a copy in time", by.node)))
            };
            let ended = self
                .catalog()
                .await_operation(create, COPY_DEADLINE)
                .await?;
            ended
                .and_then(|create| create.outcome)
                .unwrap_or_else(late)?;
        }
        Ok(forks)
    }
}
