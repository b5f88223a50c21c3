//! What a sandbox needs from the modules above it.

use std::sync::Arc;

use async_trait::async_trait;

use super::machine::Machine;
use crate::catalog::{Sandbox, SandboxSpec, Shape};
use crate::failure::Failure;
use crate::ids::{OperationId, SandboxId, SnapshotId};
use crate::store::Snapshot;
use crate::vmm::Fingerprint;

/// What a VM asks of a node.
#[derive(Clone)]
pub struct Need {
    pub sandbox: SandboxId,
    pub shape: Shape,
    /// The only node that will do.
    pub wanted: Option<String>,
    /// A node that will not do.
    pub leaving: Option<String>,
    /// A node that has just failed it, and is the last resort.
    pub shunned: Option<String>,
    /// Of the memory that is to be restored.
    pub saved: Option<Fingerprint>,
    /// The node whose cache most likely has its pages.
    pub cached_on: Option<String>,
    /// The release of which a warm VM would do.
    pub release: Option<String>,
}

impl Need {
    pub fn new(sandbox: SandboxId, shape: Shape, wanted: Option<&str>) -> Self {
        Self {
            sandbox,
            shape,
            wanted: wanted.map(String::from),
            leaving: None,
            shunned: None,
            saved: None,
            cached_on: None,
            release: None,
        }
    }
}

#[async_trait]
pub trait Surroundings: Send + Sync {
    /// The sandbox's template, booted for its shape on this node's hypervisor.
    async fn booted_template(
        &self,
        sandbox: &Sandbox,
        operation: OperationId,
    ) -> Result<Arc<Snapshot>, Failure>;

    /// A paused VM of the sandbox's template and shape, if one is ready.
    async fn warm_machine(&self, spec: &SandboxSpec) -> Option<Machine>;

    /// Says that a sandbox has started or stopped here, which changes what pools need and may have.
    fn population_changed(&self);

    /// Tells `node` that operations wait for it.
    fn call_on(&self, node: &str);

    /// Whether this node takes sandboxes at all.
    fn admit(&self) -> Result<(), Failure>;

    /// Finds a node, which sets memory aside for the sandbox's next operation there.
    async fn place(&self, need: &Need) -> Result<String, Failure>;

    /// Frees what [`Self::place`] set aside.
    async fn unplace(&self, node: &str, sandbox: SandboxId);

    /// Has `node` bring a snapshot into its cache. Says no if it is still at it.
    async fn prefetch(&self, node: &str, snapshot: SnapshotId) -> Result<bool, Failure>;

    /// Tells the bucket of changes that no root shows, so that a recovery keeps them.
    async fn keep_notes(&self);
}
