//! Makes a sandbox's snapshots. A sandbox that leaves its node loses its VM only after the commit.

use std::time::Instant;

use jiff::Timestamp;
use serde_json::json;

use super::machine::Purpose;
use super::metrics::SNAPSHOTS;
use super::task::{Live, Task};
use crate::catalog::{
    Departure, NewSnapshot, Ownership, Sandbox, Setback, SnapshotKind, SnapshotReason,
    SnapshotRecord, State, Upload,
};
use crate::failure::{Code, Failure};
use crate::ids::SnapshotId;
use crate::store::{Image, Written};
use crate::usage::Activity;
use crate::vault::{Author, Contents, SnapshotAttributes};
use crate::vmm::Fingerprint;

pub(super) struct Saving<'a> {
    pub id: SnapshotId,
    pub kind: SnapshotKind,
    pub reason: SnapshotReason,
    pub label: Option<&'a str>,
    pub departure: Option<Departure>,
    /// Whether a running guest first writes its files to its disk.
    pub sync: bool,
}

impl Saving<'_> {
    pub fn new(reason: SnapshotReason) -> Self {
        Self {
            id: SnapshotId::generate(),
            kind: SnapshotKind::Full,
            reason,
            label: None,
            departure: None,
            sync: !is_awaited(reason),
        }
    }
}

/// Somebody waits for a fork or a migration, and hardly for the files in its snapshot.
fn is_awaited(reason: SnapshotReason) -> bool {
    matches!(reason, SnapshotReason::Fork | SnapshotReason::Migration)
}

impl Task {
    /// `setback` says why, if its tenant did not ask.
    pub async fn suspend(
        &mut self,
        record: &Sandbox,
        setback: Option<Setback>,
    ) -> Result<SnapshotRecord, Failure> {
        let paused = self.live()?.state == State::Paused;
        let departure = Departure {
            setback: setback.map(|setback| Setback { paused, ..setback }),
            ..Departure::default()
        };
        let saving = Saving {
            departure: Some(departure),
            ..Saving::new(SnapshotReason::Suspend)
        };
        self.save(record, saving).await
    }

    /// Refuses if that would lose files that are only in the guest's memory.
    pub async fn suspend_disk(
        &mut self,
        record: &Sandbox,
        setback: Option<Setback>,
    ) -> Result<SnapshotRecord, Failure> {
        let saving = Saving {
            kind: SnapshotKind::Disk,
            departure: Some(Departure {
                setback,
                ..Departure::default()
            }),
            ..Saving::new(SnapshotReason::Suspend)
        };
        self.save(record, saving).await
    }

    /// Makes a durable snapshot of the sandbox as it is now.
    pub async fn save(
        &mut self,
        record: &Sandbox,
        saving: Saving<'_>,
    ) -> Result<SnapshotRecord, Failure> {
        let saved = match &saving.departure {
            _ if record.state == State::Suspended => {
                Box::pin(self.save_head(record, &saving)).await
            }
            Some(departure) => Box::pin(self.save_and_leave(record, &saving, departure)).await,
            None if saving.kind == SnapshotKind::Disk => {
                Box::pin(self.save_disk(record, &saving)).await
            }
            None => Box::pin(self.save_machine(record, &saving)).await,
        };
        let state = if saved.is_ok() { "succeeded" } else { "failed" };
        SNAPSHOTS
            .with_label_values(&[&saving.reason.to_string(), state])
            .inc();
        saved
    }

    async fn save_and_leave(
        &mut self,
        record: &Sandbox,
        saving: &Saving<'_>,
        departure: &Departure,
    ) -> Result<SnapshotRecord, Failure> {
        let leaving = async {
            self.live()?.machine.make_room_to_capture().await?;
            // To its tenant, a sandbox that migrates never stops.
            if saving.reason != SnapshotReason::Migration {
                let (owner, setback) = (self.live()?.ownership, departure.setback.as_ref());
                self.catalog()
                    .set_state(owner, State::Suspending, setback)
                    .await?;
            }
            self.live()?.door.set_open(false);
            // Another node may start it before this one has heard that the commit went through.
            self.live()?.tab.set(Activity::Absent);
            match saving.kind {
                SnapshotKind::Full => self.save_machine(record, saving).await,
                SnapshotKind::Disk => Box::pin(self.save_last_disk(record, saving)).await,
            }
        };
        let saved = leaving.await;
        if saved.is_err() {
            self.live()?.door.set_open(true);
            self.announce().await?;
            return saved;
        }
        let next = departure.sequel.as_ref().map(|sequel| &sequel.node);
        let stays = next == Some(&self.node.host.node);
        if let Some(node) = next.filter(|_| !stays) {
            self.node.surroundings.call_on(node);
        }
        if let Some(memory) = self.stop_vm().await.filter(|_| stays) {
            self.node.host.memory.set_aside(self.id, memory);
        }
        self.node.surroundings.population_changed();
        saved
    }

    async fn save_machine(
        &mut self,
        record: &Sandbox,
        saving: &Saving<'_>,
    ) -> Result<SnapshotRecord, Failure> {
        let previous = self.catalog().last_thinnable(self.id).await?;
        let Live {
            machine,
            state,
            ownership,
            ..
        } = self.live()?;
        let (running, leaving, owner) = (
            *state == State::Running,
            saving.departure.is_some(),
            *ownership,
        );
        machine.make_room_to_capture().await?;
        let began = Instant::now();
        // Even if it is paused: a resume that was given up on may have taken effect since.
        machine.settle(running && saving.sync, leaving).await?;
        let (at, synced, fingerprint) = (
            Timestamp::now(),
            machine.is_synced(),
            machine.fingerprint().clone(),
        );
        let settled = began.elapsed();
        let capture = machine.capture().await;
        let captured = began.elapsed();
        // A guest that is leaving must do nothing that its snapshot lacks. Any other need not wait for the upload.
        if running && !leaving {
            machine.resume().await?;
        }
        let committing = async {
            let purpose = match saving.reason {
                SnapshotReason::Suspend => Purpose::Wake,
                _ => Purpose::Keep,
            };
            let machine = &mut self.live()?.machine;
            let contents = Contents {
                urgent: leaving,
                awaited: is_awaited(saving.reason),
                ..machine.contents(capture?, purpose)
            };
            let (author, spilled_bytes) = (machine.author().clone(), machine.spilled_bytes());
            let snapshot = SnapshotRecord {
                added_bytes: spilled_bytes,
                ..self.describe(record, saving, fingerprint, at, previous)
            };
            let root = Root {
                author,
                contents,
                synced,
            };
            let (snapshot, written) = self.write(record, owner, saving, snapshot, root).await?;
            let (durable, bytes) = (began.elapsed(), written.added_bytes);
            tracing::debug!(?settled, ?captured, ?durable, bytes, "saved");
            let live = self.live()?;
            live.machine.committed(written.snapshot);
            live.durable_at = at;
            live.is_durable = !running;
            Ok(snapshot)
        };
        let committed = committing.await;
        if running && leaving && committed.is_err() {
            self.live()?.machine.resume().await?;
        }
        committed
    }

    /// The guest never stops. Its machine does not build on the result, which lacks its memory.
    async fn save_disk(
        &mut self,
        record: &Sandbox,
        saving: &Saving<'_>,
    ) -> Result<SnapshotRecord, Failure> {
        let Live {
            machine,
            state,
            ownership,
            ..
        } = self.live()?;
        let synced = match state {
            State::Running => machine.sync().await,
            _ => machine.is_synced(),
        };
        let root = Root {
            author: machine.author().clone(),
            contents: machine.disk_contents(),
            synced,
        };
        let (owner, fingerprint) = (*ownership, machine.fingerprint().clone());
        let snapshot = self.describe(record, saving, fingerprint, Timestamp::now(), None);
        Ok(self.write(record, owner, saving, snapshot, root).await?.0)
    }

    /// The guest stops first, so that it writes nothing that the snapshot lacks.
    async fn save_last_disk(
        &mut self,
        record: &Sandbox,
        saving: &Saving<'_>,
    ) -> Result<SnapshotRecord, Failure> {
        let live = self.live()?;
        let (running, owner, machine) = (
            live.state == State::Running,
            live.ownership,
            &mut live.machine,
        );
        machine.settle(running, true).await?;
        let saved = if machine.is_synced() {
            let root = Root {
                author: machine.author().clone(),
                contents: Contents {
                    urgent: true,
                    ..machine.disk_contents()
                },
                synced: true,
            };
            let fingerprint = machine.fingerprint().clone();
            let snapshot = self.describe(record, saving, fingerprint, Timestamp::now(), None);
            self.write(record, owner, saving, snapshot, root).await
        } else {
            Err(self.unsynced())
        };
        if running && saved.is_err() {
            self.live()?.machine.resume().await?;
        }
        Ok(saved?.0)
    }

    fn unsynced(&self) -> Failure {
        Code::OperationFailed.because(format!(
            "{} has not written all its files to its disk, so it cannot do without its memory",
            self.id
        ))
    }

    /// A suspended sandbox has not changed, so the snapshot shares its head's root, or that root's disk.
    async fn save_head(
        &self,
        record: &Sandbox,
        saving: &Saving<'_>,
    ) -> Result<SnapshotRecord, Failure> {
        let (catalog, head) = (self.catalog(), self.head(record).await?);
        let mut snapshot = SnapshotRecord {
            node: head.node,
            ..self.describe(record, saving, head.fingerprint, Timestamp::now(), None)
        };
        match (head.kind, saving.kind) {
            (SnapshotKind::Full, SnapshotKind::Disk) => {
                let base = self.node.host.vault.open_snapshot(head.id).await?;
                let root = Root {
                    author: self.author(record, record.ownership()).await?,
                    synced: base.meta().attributes["synced"] == true,
                    contents: Contents {
                        base: Some(base),
                        without: vec![Image::Memory],
                        ..Contents::default()
                    },
                };
                if saving.departure.is_some() && !root.synced {
                    return Err(self.unsynced());
                }
                return Ok(self
                    .write(record, record.ownership(), saving, snapshot, root)
                    .await?
                    .0);
            }
            (SnapshotKind::Disk, SnapshotKind::Full) if saving.departure.is_none() => {
                let why = format!(
                    "{} has only its disk: wake it first, or ask for that kind",
                    self.id
                );
                return Err(Code::FailedPrecondition.because(why));
            }
            _ => (snapshot.kind, snapshot.logical_bytes) = (head.kind, head.logical_bytes),
        }
        let (shared, departure) = (NewSnapshot::Sharing(head.id), saving.departure.as_ref());
        catalog
            .insist(|| catalog.commit_snapshot(record.ownership(), &snapshot, shared, departure))
            .await?;
        Ok(snapshot)
    }

    /// `previous` is the moment of the last snapshot that has an expiry.
    fn describe(
        &self,
        record: &Sandbox,
        saving: &Saving<'_>,
        fingerprint: Fingerprint,
        at: Timestamp,
        previous: Option<Timestamp>,
    ) -> SnapshotRecord {
        let host = &self.node.host;
        SnapshotRecord {
            id: saving.id,
            tenant: record.tenant,
            sandbox: record.id,
            shape: record.spec.shape,
            kind: saving.kind,
            reason: saving.reason,
            label: saving.label.map(String::from),
            fingerprint,
            node: host.node.clone(),
            logical_bytes: 0,
            added_bytes: 0,
            created_at: at,
            expires_at: match saving.reason {
                SnapshotReason::Checkpoint | SnapshotReason::Rollback => None,
                SnapshotReason::Migration => Some(at),
                SnapshotReason::Rolling | SnapshotReason::Suspend | SnapshotReason::Fork => {
                    Some(host.retention.expiry(at, previous))
                }
            },
            deleted: false,
        }
    }

    async fn write(
        &self,
        record: &Sandbox,
        owner: Ownership,
        saving: &Saving<'_>,
        snapshot: SnapshotRecord,
        Root {
            author,
            contents,
            synced,
        }: Root,
    ) -> Result<(SnapshotRecord, Written), Failure> {
        let attributes = json!(SnapshotAttributes::new(record, &snapshot, synced));
        let sized = |logical_bytes, added_bytes| SnapshotRecord {
            logical_bytes,
            added_bytes: snapshot.added_bytes + added_bytes,
            ..snapshot.clone()
        };
        let (catalog, departure) = (self.catalog(), saving.departure.as_ref());
        let commit = |upload: Upload| {
            let snapshot = sized(upload.logical_bytes, upload.added_bytes);
            async move {
                catalog
                    .commit_snapshot(owner, &snapshot, NewSnapshot::Uploaded(&upload), departure)
                    .await
            }
        };
        let contents = Contents {
            attributes,
            ..contents
        };
        let written = self
            .node
            .host
            .vault
            .write(&author, contents, commit)
            .await?;
        Ok((sized(written.logical_bytes, written.added_bytes), written))
    }

    pub async fn author(&self, record: &Sandbox, owner: Ownership) -> Result<Author, Failure> {
        Ok(Author {
            key: self
                .catalog()
                .insist(|| self.catalog().data_key(record.tenant))
                .await?,
            tenant: record.tenant.to_string(),
            sandbox: self.id.to_string(),
            generation: owner.generation,
        })
    }
}

/// A root that is yet to be written.
struct Root {
    author: Author,
    contents: Contents,
    /// Whether the guest's files are all on its disk.
    synced: bool,
}
