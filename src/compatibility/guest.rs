//! A sandbox with no VM, started and saved by the calls that a real one makes.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::images::Images;
use super::node::{Node, fingerprint};
use crate::catalog::{
    Departure, NewSnapshot, Outcome, Ownership, Run, SnapshotKind, SnapshotReason, SnapshotRecord,
    State, Submission, Upload,
};
use crate::ids::{SandboxId, SnapshotId, TenantId};
use crate::store::{Image, PageIndex, Snapshot};
use crate::vault::{Author, Contents, SnapshotAttributes};

/// Stands for the hash of a shape, a hypervisor and an agent.
pub const BOOT_VARIANT: &str = "variant";

pub struct Guest<'a> {
    node: &'a Node,
    pub owner: Ownership,
    pub images: Images,
    /// The pages that it has been seen to need.
    pub hot: Vec<(Image, PageIndex)>,
    base: Arc<Snapshot>,
}

pub fn submission(tenant: TenantId, node: &str) -> Submission<'_> {
    Submission {
        tenant,
        request_id: "request",
        node: Some(node),
        idempotency: None,
    }
}

impl<'a> Guest<'a> {
    /// Carries out the sandbox's next operation, which must be one that starts it.
    pub async fn start(node: &'a Node, id: SandboxId) -> Self {
        let (vault, catalog) = (&node.vault, node.catalog());
        let operation = catalog.start_next(id, &node.term()).await.unwrap();
        let run = Run::of(&operation.unwrap());
        let sandbox = catalog.sandbox(id).await.unwrap().unwrap();
        let owner = catalog.take(sandbox.ownership(), run, true, false).await;
        let owner = owner.unwrap();
        let base = match sandbox.head {
            Some(head) => vault.open_snapshot(head).await.unwrap(),
            None => {
                let boot = catalog.boot(&sandbox.spec.template_digest, BOOT_VARIANT);
                vault.open_root(boot.await.unwrap().unwrap()).await.unwrap()
            }
        };
        let state = State::Running;
        catalog.set_state(owner, state, None).await.unwrap();
        let outcome = Ok(Outcome {
            state,
            snapshot: sandbox.head,
            logical_bytes: 0,
            added_bytes: 0,
            forks: Vec::new(),
        });
        catalog.finish_operation(run, &outcome).await.unwrap();
        Self {
            node,
            owner,
            images: Images::read(&base),
            hot: Vec::new(),
            base,
        }
    }

    /// Returns the snapshot, and what it was given to hold. A suspend also lets the sandbox go.
    pub async fn save(
        &mut self,
        kind: SnapshotKind,
        reason: SnapshotReason,
    ) -> (SnapshotRecord, Images) {
        let (node, catalog, owner) = (self.node, self.node.catalog(), self.owner);
        let sandbox = catalog.sandbox(owner.sandbox).await.unwrap().unwrap();
        let now = node.tick();
        let record = SnapshotRecord {
            id: SnapshotId::generate(),
            tenant: sandbox.tenant,
            sandbox: sandbox.id,
            shape: sandbox.spec.shape,
            kind,
            reason,
            label: None,
            fingerprint: fingerprint(),
            node: node.term().node,
            logical_bytes: 0,
            added_bytes: 0,
            created_at: now,
            expires_at: (reason == SnapshotReason::Rolling).then(|| now + Duration::from_hours(24)),
            deleted: false,
        };
        let mut held = self.images.clone();
        held.device_state = format!("the devices at {now}").into();
        if kind == SnapshotKind::Disk {
            held.remove(Image::Memory);
            held.device_state.clear();
        }
        let author = Author {
            key: catalog.data_key(sandbox.tenant).await.unwrap(),
            tenant: sandbox.tenant.into(),
            sandbox: sandbox.id.into(),
            generation: owner.generation,
        };
        let departure = (reason == SnapshotReason::Suspend).then(Departure::default);
        let contents = Contents {
            hot: self.hot.clone(),
            gather_hot: departure.is_some(),
            sequence: self.base.meta().sequence + 1,
            attributes: json!(SnapshotAttributes::new(&sandbox, &record, true)),
            ..held.contents(Some(&self.base))
        };
        let commit = |upload: Upload| {
            let record = SnapshotRecord {
                logical_bytes: upload.logical_bytes,
                added_bytes: upload.added_bytes,
                ..record.clone()
            };
            let departure = departure.as_ref();
            async move {
                let new = NewSnapshot::Uploaded(&upload);
                catalog
                    .commit_snapshot(owner, &record, new, departure)
                    .await
            }
        };
        let written = node.vault.write(&author, contents, commit).await.unwrap();
        if kind == SnapshotKind::Full {
            self.base = written.snapshot;
        }
        (catalog.snapshot(record.id).await.unwrap().unwrap(), held)
    }
}
