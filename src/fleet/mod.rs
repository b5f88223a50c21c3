//! The fleet as one node sees it: every sandbox, wherever it runs.
//!
//! Lifecycle calls go through the catalog's queues, and commands and files through
//! a tunnel to the owner, so any node can answer for any sandbox.

mod access;
mod founding;
mod guests;
mod lifecycle;
mod membership;
mod peers;
mod placement;
mod pools;
mod requests;
mod snapshots;
mod tokens;
mod upkeep;

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

pub use founding::found;
pub use guests::{Attachment, Ticket};
pub use lifecycle::{Call, NewSandbox, Origin, WantedShape};
pub use membership::Identity;
pub use peers::{PEER_PROTOCOL, PEER_ROUTE};
pub use upkeep::BaseSource;

use crate::catalog::{Catalog, SandboxSpec};
use crate::failure::Failure;
use crate::ids::OperationId;
use crate::keys::MasterKey;
use crate::pool::Pools;
use crate::sandbox::{Host, Machine, Sandboxes, Surroundings};
use crate::store::RootId;
use crate::template::Templates;
use crate::volume::Claim;
use peers::Peers;
use tokens::Tokens;

pub struct Fleet {
    host: Arc<Host>,
    identity: Identity,
    sandboxes: Arc<Sandboxes>,
    templates: Arc<Templates>,
    pools: Arc<Pools>,
    peers: Arc<Peers>,
    tokens: Tokens,
    /// What the node is still doing before it can create a sandbox.
    preparing: Mutex<Option<String>>,
}

impl Fleet {
    pub fn new(
        host: Host,
        identity: Identity,
        master: &MasterKey,
        pool_limit: u32,
    ) -> Result<Self, Failure> {
        let host = Arc::new(host);
        let templates = Arc::new(Templates::new(host.clone()));
        let pools = Arc::new(Pools::new(host.clone(), templates.clone(), pool_limit));
        let peers = Arc::new(Peers::new(host.clone(), master)?);
        let wiring = Wiring {
            catalog: host.catalog.clone(),
            templates: templates.clone(),
            pools: pools.clone(),
            peers: peers.clone(),
        };
        Ok(Self {
            sandboxes: Sandboxes::new(host.clone(), Box::new(wiring)),
            host,
            identity,
            templates,
            pools,
            peers,
            tokens: Tokens::new(master, "thawbox 2026-12 attach tokens"),
            preparing: Mutex::new(Some("starting".into())),
        })
    }

    pub fn node(&self) -> &str {
        &self.host.node
    }

    pub fn emulated(&self) -> bool {
        self.host.hypervisors.preferred().emulated()
    }

    /// Why this node cannot create a sandbox now.
    pub fn unready(&self) -> Option<String> {
        let preparing = self.preparing.lock().clone();
        preparing.or_else(|| self.admit().err().map(|failure| failure.message))
    }

    /// Whether this node takes sandboxes at all. A node that is merely full is still ready.
    fn admit(&self) -> Result<(), Failure> {
        if self.sandboxes.is_draining() {
            return Err(crate::failure::Code::ServiceUnavailable
                .because(format!("node {} is shutting down", self.node())));
        }
        Ok(self.host.make_room(Claim::Growth)?)
    }

    fn catalog(&self) -> &Catalog {
        &self.host.catalog
    }
}

struct Wiring {
    catalog: Catalog,
    templates: Arc<Templates>,
    pools: Arc<Pools>,
    peers: Arc<Peers>,
}

#[async_trait]
impl Surroundings for Wiring {
    async fn booted_template(
        &self,
        spec: &SandboxSpec,
        operation: OperationId,
    ) -> Result<RootId, Failure> {
        let release = self.catalog.release(&spec.template_digest).await?;
        let release =
            release.ok_or_else(|| Failure::not_found("template", &spec.template_digest))?;
        let report = async {
            // The create matters more than word of it.
            let _ = self
                .catalog
                .report_progress(operation, "booting the template for this shape")
                .await;
        };
        self.templates.booted(&release, spec.shape, report).await
    }

    fn warm_machine(&self, spec: &SandboxSpec) -> Option<Machine> {
        self.pools.claim(spec)
    }

    fn population_changed(&self) {
        self.pools.reconsider();
    }

    fn call_on(&self, node: &str) {
        self.peers.call_on(node);
    }
}
