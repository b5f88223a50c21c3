//! Carries out what the state machine decides.
//!
//! A step that fails leaves the sandbox as it found it.

use jiff::Timestamp;
use serde_json::json;

use super::machine::Purpose;
use super::state::{Step, decide};
use super::task::{Live, Task};
use crate::catalog::{Action, Operation, Outcome, Sandbox, SnapshotReason, SnapshotRecord, State};
use crate::failure::{Code, Failure};
use crate::ids::SnapshotId;

pub(super) fn outcome(state: State, snapshot: Option<&SnapshotRecord>) -> Outcome {
    Outcome {
        state,
        snapshot: snapshot.map(|snapshot| snapshot.id),
        logical_bytes: snapshot.map_or(0, |snapshot| snapshot.logical_bytes),
        added_bytes: snapshot.map_or(0, |snapshot| snapshot.added_bytes),
        forks: Vec::new(),
    }
}

impl Task {
    pub async fn perform(&mut self, operation: &Operation) -> Result<Outcome, Failure> {
        let memory = self.node.host.memory.collect(self.id);
        let record = self.record().await?;
        let step = decide(self.id, record.state, &operation.action)?;
        if let Action::Wake {
            node: Some(wanted), ..
        } = &operation.action
            && *wanted != self.node.host.node
        {
            let why = record.owner.map_or("that node is gone".into(), |owner| {
                format!("it is on {owner}; suspend it first")
            });
            return Err(Code::FailedPrecondition
                .because(format!("cannot wake {} on {wanted}: {why}", self.id)));
        }
        match step {
            Step::AlreadyDone if record.state == State::Suspended => {
                Ok(outcome(record.state, Some(&self.head(&record).await?)))
            }
            Step::AlreadyDone => Ok(outcome(record.state, None)),
            Step::Start { cold_boot } => self.start(&record, operation.id, cold_boot, memory).await,
            Step::Pause => {
                self.live()?.machine.pause().await?;
                self.enter(State::Paused).await
            }
            Step::Resume => {
                self.live()?.machine.resume().await?;
                self.enter(State::Running).await
            }
            Step::CaptureAndRelease => {
                let snapshot = self.save(&record, SnapshotReason::Suspend, None).await?;
                Ok(outcome(State::Suspended, Some(&snapshot)))
            }
            Step::Capture { label } => {
                let snapshot = self
                    .save(&record, SnapshotReason::Checkpoint, label)
                    .await?;
                Ok(outcome(record.state, Some(&snapshot)))
            }
            Step::KeepHead { label } => {
                let snapshot = SnapshotRecord {
                    id: SnapshotId::generate(),
                    sandbox: self.id,
                    reason: SnapshotReason::Checkpoint,
                    label: label.map(String::from),
                    created_at: Timestamp::now(),
                    deleted: false,
                    ..self.head(&record).await?
                };
                self.catalog()
                    .commit_snapshot(record.ownership(), &snapshot, None)
                    .await?;
                Ok(outcome(record.state, Some(&snapshot)))
            }
            Step::Fork { from, count, node } => {
                self.fork(&record, operation, from, count, node).await
            }
            Step::Delete => {
                self.catalog().delete_sandbox(record.ownership()).await?;
                self.stop().await;
                Ok(outcome(State::Deleted, None))
            }
        }
    }

    fn live(&mut self) -> Result<&mut Live, Failure> {
        let id = self.id;
        self.live
            .as_mut()
            .ok_or_else(|| Code::Conflict.because(format!("{id} has no VM on this node")))
    }

    pub async fn enter(&mut self, state: State) -> Result<Outcome, Failure> {
        self.live()?.state = state;
        self.announce().await?;
        Ok(outcome(state, None))
    }

    /// The snapshot that the sandbox would wake from. It is already stored, so using it adds nothing.
    pub async fn head(&self, record: &Sandbox) -> Result<SnapshotRecord, Failure> {
        self.stored(
            record
                .head
                .ok_or_else(|| Failure::not_found("snapshot of", self.id))?,
        )
        .await
    }

    pub async fn stored(&self, id: SnapshotId) -> Result<SnapshotRecord, Failure> {
        let snapshot = self
            .catalog()
            .snapshot(id)
            .await?
            .ok_or_else(|| Failure::not_found("snapshot", id))?;
        Ok(SnapshotRecord {
            added_bytes: 0,
            ..snapshot
        })
    }

    /// Makes a durable snapshot. After a suspend's, and only then, the VM is gone.
    pub async fn save(
        &mut self,
        record: &Sandbox,
        reason: SnapshotReason,
        label: Option<&str>,
    ) -> Result<SnapshotRecord, Failure> {
        self.live()?.machine.make_room_to_capture().await?;
        if reason != SnapshotReason::Suspend {
            return self.capture_and_commit(record, reason, label).await;
        }
        self.catalog()
            .set_state(record.ownership(), State::Suspending, None)
            .await?;
        let saved = self.capture_and_commit(record, reason, label).await;
        match saved {
            Ok(_) => self.stop().await,
            Err(_) => self.announce().await?,
        }
        saved
    }

    async fn capture_and_commit(
        &mut self,
        record: &Sandbox,
        reason: SnapshotReason,
        label: Option<&str>,
    ) -> Result<SnapshotRecord, Failure> {
        let host = self.node.host.clone();
        let Live {
            machine,
            ownership,
            state,
            ..
        } = self.live()?;
        let (running, leaving) = (*state == State::Running, reason == SnapshotReason::Suspend);
        // Even if it is paused: a resume that was given up on may have taken effect since.
        machine.settle(running && leaving).await?;
        let capture = machine.capture().await;
        // A guest that is leaving must do nothing that its snapshot lacks. Any other need not wait for the upload.
        if running && !leaving {
            machine.resume().await?;
        }
        let committing = async {
            let (id, fingerprint) = (SnapshotId::generate(), machine.fingerprint().clone());
            let attributes = json!({
                "kind": reason,
                "snapshot": id,
                "label": label,
                "shape": record.spec.shape,
                "fingerprint": fingerprint,
                "template": record.spec.template,
                "template_digest": record.spec.template_digest,
            });
            let purpose = if leaving {
                Purpose::Wake
            } else {
                Purpose::Keep
            };
            let (written, upload) = machine.upload(capture?, purpose, attributes).await?;
            let snapshot = SnapshotRecord {
                id,
                tenant: record.tenant,
                sandbox: record.id,
                shape: record.spec.shape,
                root: written.snapshot.root(),
                reason,
                label: label.map(String::from),
                fingerprint,
                logical_bytes: written.logical_bytes,
                added_bytes: written.added_bytes,
                created_at: Timestamp::now(),
                deleted: false,
            };
            host.catalog
                .commit_snapshot(*ownership, &snapshot, Some(&upload))
                .await?;
            machine.committed(written.snapshot);
            Ok(snapshot)
        };
        let committed = committing.await;
        if running && leaving && committed.is_err() {
            machine.resume().await?;
        }
        committed
    }
}
