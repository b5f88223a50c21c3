//! Gives sandboxes' tasks what they need from the rest of the node.

use std::sync::Arc;

use async_trait::async_trait;

use super::admission::Admission;
use super::notes::NoteKeeper;
use super::peers::Peers;
use super::placement::Placement;
use super::requests::{PREFETCH_FOR, PeerRequest};
use crate::catalog::{Catalog, Sandbox, SandboxSpec};
use crate::failure::Failure;
use crate::ids::{OperationId, SandboxId, SnapshotId};
use crate::pool::Pools;
use crate::sandbox::{Machine, Need, Surroundings};
use crate::store::Snapshot;
use crate::template::Templates;

pub struct Wiring {
    pub catalog: Catalog,
    pub templates: Arc<Templates>,
    pub pools: Arc<Pools>,
    pub peers: Arc<Peers>,
    pub admission: Arc<Admission>,
    pub placement: Arc<Placement>,
    pub notes: Arc<NoteKeeper>,
}

#[async_trait]
impl Surroundings for Wiring {
    async fn booted_template(
        &self,
        sandbox: &Sandbox,
        operation: OperationId,
    ) -> Result<Arc<Snapshot>, Failure> {
        let spec = &sandbox.spec;
        let release = self
            .catalog
            .insist(|| self.catalog.release(&spec.template_digest))
            .await?;
        let release =
            release.ok_or_else(|| Failure::not_found("template", &spec.template_digest))?;
        let report = async {
            // The create matters more than word of it.
            let _ = self
                .catalog
                .report_progress(operation, "booting the template for this shape")
                .await;
        };
        self.templates
            .boot(
                &release,
                spec.shape,
                sandbox.id,
                Some(sandbox.tenant),
                report,
            )
            .await
    }

    async fn warm_machine(&self, spec: &SandboxSpec) -> Option<Machine> {
        self.pools.claim(spec).await
    }

    fn population_changed(&self) {
        self.pools.reconsider();
    }

    fn call_on(&self, node: &str) {
        self.peers.call_on(node);
    }

    fn admit(&self) -> Result<(), Failure> {
        self.admission.admit()
    }

    async fn place(&self, need: &Need) -> Result<String, Failure> {
        self.placement.place(need).await
    }

    async fn unplace(&self, node: &str, sandbox: SandboxId) {
        self.placement.unplace(node, sandbox).await;
    }

    async fn prefetch(&self, node: &str, snapshot: SnapshotId) -> Result<bool, Failure> {
        let request = PeerRequest::Prefetch { snapshot };
        self.peers.ask(node, &request, 2 * PREFETCH_FOR).await
    }

    async fn keep_notes(&self) {
        self.notes.keep().await;
    }
}
