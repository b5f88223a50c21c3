//! Moves a sandbox to another node.
//!
//! ```text
//! source:  checkpoint ─► … ─► stop the guest ─► last snapshot, commit and let go
//! target:       prefetch ─┘                                  └─► restore
//! ```
//!
//! Before that commit, a failure leaves the guest running where it was. After it, the sandbox is whole
//! in the bucket and has no owner, and the fleet starts it on the target or, failing that, anywhere.

use std::time::Duration;

use super::saving::Saving;
use super::steps::{Progress, done};
use super::surroundings::Need;
use super::task::Task;
use crate::catalog::{
    Action, Departure, Operation, Run, Sandbox, Sequel, Setback, SetbackReason, SnapshotReason,
    State,
};
use crate::failure::{Code, Failure};
use crate::units::MIB;

const EVACUATION_TRIES: u32 = 3;
const EVACUATE_AGAIN_AFTER: Duration = Duration::from_secs(2);
const MOST_ROUNDS: u32 = 4;
/// A round that adds no more than this took so little time that the last change is small.
const SMALL_ROUND: u64 = 8 * MIB;
/// How long requests that are under way get to end.
const LAST_REQUESTS: Duration = Duration::from_secs(5);

impl Task {
    pub async fn migrate(
        &mut self,
        record: &Sandbox,
        operation: &Operation,
        wanted: Option<&str>,
    ) -> Result<Progress, Failure> {
        let need = self.need(record, wanted)?;
        let target = self.node.surroundings.place(&need).await?;
        self.move_to(record, operation, need, target).await
    }

    /// Migrates the sandbox or, if no node will have it after some tries, suspends it.
    pub async fn evacuate(
        &mut self,
        record: &Sandbox,
        operation: &Operation,
    ) -> Result<Progress, Failure> {
        let (mut need, mut tries) = (self.need(record, None)?, 0);
        let failure = loop {
            let failure = match self.node.surroundings.place(&need).await {
                Ok(target) => match self
                    .move_to(record, operation, need.clone(), target.clone())
                    .await
                {
                    Ok(moved) => return Ok(moved),
                    Err(failure) => {
                        need.shunned = Some(target);
                        failure
                    }
                },
                Err(refusal) => refusal,
            };
            tries += 1;
            let resting = self
                .node
                .draining
                .run_until_cancelled(tokio::time::sleep(EVACUATE_AGAIN_AFTER));
            if tries == EVACUATION_TRIES || resting.await.is_none() {
                break failure;
            }
        };
        let why = format!(
            "node {} was drained, and no other took it: {failure}",
            self.node.host.node
        );
        let snapshot = self
            .suspend(record, Some(Setback::new(SetbackReason::NodeStopped, why)))
            .await?;
        Ok(done(State::Suspended, Some(&snapshot)))
    }

    fn need(&mut self, record: &Sandbox, wanted: Option<&str>) -> Result<Need, Failure> {
        Ok(Need {
            saved: Some(self.live()?.machine.fingerprint().clone()),
            leaving: Some(self.node.host.node.clone()),
            ..Need::new(self.id, record.spec.shape, wanted)
        })
    }

    async fn move_to(
        &mut self,
        record: &Sandbox,
        operation: &Operation,
        need: Need,
        target: String,
    ) -> Result<Progress, Failure> {
        let node = self.node.clone();
        let moving = async {
            self.copy_ahead(record, operation, &target).await?;
            // The target may have died or been drained meanwhile, and what it set aside does not last.
            let still = Need {
                wanted: Some(target.clone()),
                ..need.clone()
            };
            node.surroundings.place(&still).await?;
            self.hand_over(record, operation, need.wanted, &target)
                .await
        };
        let moved = moving.await;
        if moved.is_err() {
            node.surroundings.unplace(&target, self.id).await;
        }
        moved.map(|()| Progress::Requeued)
    }

    /// Checkpoints for the target to fetch, until it has a round that is small or no smaller than the one before.
    async fn copy_ahead(
        &mut self,
        record: &Sandbox,
        operation: &Operation,
        target: &str,
    ) -> Result<(), Failure> {
        let (node, mut last_bytes) = (self.node.clone(), None);
        for round in 1..=MOST_ROUNDS {
            let progress = format!("copying to node {target}, round {round}");
            node.host
                .catalog
                .report_progress(operation.id, &progress)
                .await?;
            let snapshot = self
                .save(record, Saving::new(SnapshotReason::Migration))
                .await?;
            let fetching = node.surroundings.prefetch(target, snapshot.id);
            let fetched = node.draining.run_until_cancelled(fetching).await;
            let fetched = fetched
                .ok_or_else(|| Code::ServiceUnavailable.because("its node is shutting down"))??;
            let settled = fetched && is_settled(last_bytes, snapshot.added_bytes);
            if settled || record.state == State::Paused {
                break;
            }
            last_bytes = Some(snapshot.added_bytes);
        }
        Ok(())
    }

    async fn hand_over(
        &mut self,
        record: &Sandbox,
        operation: &Operation,
        wanted: Option<String>,
        target: &str,
    ) -> Result<(), Failure> {
        let progress = format!("handing over to node {target}");
        self.catalog()
            .report_progress(operation.id, &progress)
            .await?;
        let from = format!("it is moving from node {}", self.node.host.node);
        let live = self.live()?;
        live.door.set_open(false);
        let _ = tokio::time::timeout(LAST_REQUESTS, live.door.transients_gone()).await;
        let departure = Departure {
            setback: Some(Setback {
                paused: live.state == State::Paused,
                ..Setback::new(SetbackReason::Migrating, from)
            }),
            back_to: None,
            sequel: Some(Sequel {
                run: Run::of(operation),
                action: Action::Arrive { node: wanted },
                node: target.into(),
            }),
        };
        let saving = Saving {
            departure: Some(departure),
            ..Saving::new(SnapshotReason::Migration)
        };
        self.save(record, saving).await.map(drop)
    }
}

/// Whether a round that added `bytes` leaves nothing to gain by another. The first never does:
/// its fetch may be long, however little it added.
fn is_settled(before: Option<u64>, bytes: u64) -> bool {
    before.is_some_and(|before| bytes <= SMALL_ROUND || bytes >= before)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_go_on_while_they_are_large_and_shrinking() {
        assert!(!is_settled(None, 0));
        assert!(!is_settled(Some(100 * MIB), 99 * MIB));
        assert!(is_settled(Some(100 * MIB), 100 * MIB));
        assert!(is_settled(Some(100 * MIB), SMALL_ROUND));
    }
}
