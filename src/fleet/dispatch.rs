//! Gets queued work going: what falls to this node, and what has no node.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::task::JoinSet;

use super::Fleet;
use crate::catalog::{Action, Operation, Sandbox, State};
use crate::failure::Failure;
use crate::ids::SandboxId;
use crate::sandbox::{Step, decide};

/// Another node's call makes this one look sooner.
const LOOK_FOR_WORK_EVERY: Duration = Duration::from_secs(1);
/// How much of a dead node's work one node takes on at a look.
const BATCH: u32 = 32;
const CREATE_WAITS_FOR: Duration = Duration::from_secs(20);
const WAKE_AGAIN_AFTER: Duration = Duration::from_secs(5);

impl Fleet {
    pub(super) async fn dispatch(self: Arc<Self>) -> Infallible {
        // Finding a node means waiting for others, which this node's own work must not.
        let mut placing = JoinSet::new();
        let mut again = false;
        loop {
            match self.catalog().due_on(self.node()).await {
                Ok(due) => due
                    .into_iter()
                    .for_each(|sandbox| self.sandboxes.nudge(sandbox)),
                Err(error) => tracing::warn!(%error, "cannot look for work"),
            }
            if placing.is_empty() {
                placing.spawn(self.clone().place_strays());
            } else {
                again = true;
            }
            let rung = tokio::time::timeout(LOOK_FOR_WORK_EVERY, self.peers.bell.notified());
            tokio::pin!(rung);
            loop {
                tokio::select! {
                    _ = &mut rung => break,
                    Some(_) = placing.join_next() => if std::mem::take(&mut again) {
                        placing.spawn(self.clone().place_strays());
                    },
                }
            }
        }
    }

    async fn place_strays(self: Arc<Self>) {
        let placing = async {
            let operations = self.catalog().claim_unplaced(BATCH).await?;
            let sleepers = self
                .catalog()
                .claim_sleepers(BATCH, WAKE_AGAIN_AFTER)
                .await?;
            let warn = |placed: Result<(), Failure>| {
                if let Err(failure) = placed {
                    tracing::warn!(error = %failure, "cannot find a sandbox a node yet");
                }
            };
            let fleet = &*self;
            futures::stream::iter(operations)
                .for_each_concurrent(None, |operation| async move {
                    warn(fleet.place_operation(operation).await)
                })
                .await;
            futures::stream::iter(sleepers)
                .for_each_concurrent(None, |sandbox| async move {
                    warn(fleet.wake_sleeper(sandbox).await)
                })
                .await;
            Ok::<_, Failure>(())
        };
        if let Err(failure) = placing.await {
            tracing::warn!(error = %failure, "cannot look for work that has no node");
        }
    }

    async fn place_operation(&self, operation: Operation) -> Result<(), Failure> {
        let (id, action) = (operation.sandbox, &operation.action);
        let Some(sandbox) = self.catalog().sandbox(id).await? else {
            return Ok(());
        };
        let starts = match decide(&sandbox, action) {
            Ok(Step::Start { cold_boot }) => Some(cold_boot),
            _ => None,
        };
        let node = match starts {
            Some(cold_boot) => {
                let mut need = self.need(&sandbox, action.wanted_node(), cold_boot).await?;
                need.shunned.clone_from(&operation.passed_by);
                self.placement.place(&need).await
            }
            None => Ok(self.node().into()),
        };
        // Any other start can be asked for again, but a create that fails takes its sandbox with it.
        if let (Err(refusal), Action::Create { node: None, .. }) = (&node, action)
            && refusal.code.is_retryable()
            && self.catalog().clock().now() < operation.updated_at + CREATE_WAITS_FOR
        {
            return Err(refusal.clone());
        }
        let placed = self
            .catalog()
            .place(&operation, node.as_deref().map_err(Failure::clone))
            .await;
        match (node, placed) {
            (Ok(node), Ok(true)) => self.peers.call_on(&node),
            // Another node has placed it. If that was on the same one, the start reserves again.
            (Ok(node), Ok(false)) => self.placement.unplace(&node, id).await,
            (_, placed) => drop(placed?),
        }
        Ok(())
    }

    /// Wakes a sandbox that lost its node or its way, and that no operation has woken since.
    async fn wake_sleeper(&self, id: SandboxId) -> Result<(), Failure> {
        let waits = |sandbox: &Sandbox| sandbox.state == State::Suspended && sandbox.is_moving();
        let Some(sandbox) = self.catalog().sandbox(id).await?.filter(waits) else {
            return Ok(());
        };
        if self.catalog().open_operation(id).await?.is_some() {
            return Ok(());
        }
        let node = self
            .placement
            .place(&self.need(&sandbox, None, false).await?)
            .await?;
        match self
            .catalog()
            .submit_unasked(id, &Action::Recover, Some(&node), waits)
            .await?
        {
            Some(_) => self.peers.call_on(&node),
            None => self.placement.unplace(&node, id).await,
        }
        Ok(())
    }
}
