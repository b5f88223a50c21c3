//! What a root says of the snapshot that it was written for.

use crate::catalog::{SandboxRow, SnapshotRow};
use crate::store::Snapshot;
use crate::vault::SnapshotAttributes;

/// The snapshot and its sandbox, as they were then.
pub struct Claim {
    pub sequence: u64,
    pub sandbox: SandboxRow,
    pub snapshot: SnapshotRow,
}

impl Claim {
    /// `None` for a template's root, and for one that only holds spilled pages.
    pub fn of(
        root: &Snapshot,
        added_bytes: u64,
    ) -> Result<Option<Self>, Box<dyn std::error::Error>> {
        let meta = root.meta();
        if meta.attributes["kind"] != "snapshot" {
            return Ok(None);
        }
        let said: SnapshotAttributes = serde_json::from_value(meta.attributes)?;
        let (tenant, sandbox) = (meta.tenant.parse()?, meta.sandbox.parse()?);
        Ok(Some(Self {
            sequence: meta.sequence,
            sandbox: SandboxRow {
                id: sandbox,
                tenant,
                revision: 0,
                deleted: false,
                spec: said.spec,
                generation: meta.generation,
                epoch: 0,
                head: None,
                emulated: said.emulated,
                created_at: said.sandbox_created_at,
            },
            snapshot: SnapshotRow {
                id: said.snapshot,
                tenant,
                sandbox,
                revision: 0,
                root: root.root(),
                kind: said.snapshot_kind,
                reason: said.reason,
                label: said.label,
                fingerprint: said.fingerprint,
                node: said.node,
                logical_bytes: root.logical_bytes(),
                added_bytes,
                created_at: said.created_at,
                expires_at: said.expires_at,
                deleted_at: None,
            },
        }))
    }
}
