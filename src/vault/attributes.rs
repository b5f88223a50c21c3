//! What a sandbox's root says of itself, so that a lost catalog can be rebuilt.
//!
//! These are stored: add only fields that have a default.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::catalog::{Sandbox, SandboxSpec, SnapshotKind, SnapshotReason, SnapshotRecord};
use crate::ids::SnapshotId;
use crate::vmm::Fingerprint;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", rename = "snapshot")]
pub struct SnapshotAttributes {
    pub snapshot: SnapshotId,
    pub snapshot_kind: SnapshotKind,
    pub reason: SnapshotReason,
    pub label: Option<String>,
    pub fingerprint: Fingerprint,
    pub node: String,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    /// Whether the guest's files were all on its disk.
    pub synced: bool,
    pub spec: SandboxSpec,
    pub emulated: bool,
    pub sandbox_created_at: Timestamp,
}

impl SnapshotAttributes {
    pub fn new(sandbox: &Sandbox, snapshot: &SnapshotRecord, synced: bool) -> Self {
        Self {
            snapshot: snapshot.id,
            snapshot_kind: snapshot.kind,
            reason: snapshot.reason,
            label: snapshot.label.clone(),
            fingerprint: snapshot.fingerprint.clone(),
            node: snapshot.node.clone(),
            created_at: snapshot.created_at,
            expires_at: snapshot.expires_at,
            synced,
            spec: sandbox.spec.clone(),
            emulated: sandbox.emulated,
            sandbox_created_at: sandbox.created_at,
        }
    }
}
