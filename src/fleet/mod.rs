//! The fleet as one node sees it: every sandbox, wherever it runs.
//!
//! Lifecycle calls go through the catalog's queues, and commands and files through
//! a tunnel to the owner, so any node can answer for any sandbox.

mod access;
mod admission;
mod audit;
mod build_plans;
mod builds;
mod collection;
mod deadlines;
mod dispatch;
mod encryption;
mod founding;
mod gauges;
mod guests;
mod inputs;
mod interpreter;
mod key_watch;
mod lanes;
mod lifecycle;
mod lookups;
mod membership;
mod metrics;
mod network;
mod nodes;
mod notes;
mod overview;
mod passes;
mod peers;
mod placement;
mod pools;
mod ranking;
mod requests;
mod roster;
mod search;
mod secrets;
mod snapshots;
mod submitting;
mod templates;
mod tenants;
mod tokens;
mod upkeep;
mod usage;
mod viewer;
mod visitors;
mod waking;
mod wiring;

use std::sync::Arc;
use std::time::Duration;

use tokio_util::sync::CancellationToken;

pub use access::NewApiKey;
pub use builds::{BuildOrigin, NewBuild};
pub use encryption::{Encryption, KeyStanding};
pub use founding::found;
pub use guests::{
    Attachment, Controls, FileCall, Follower, Found, NewCommand, Ticket, default_user,
};
pub use lifecycle::{Call, NewSandbox, Origin, WantedPolicy, WantedShape};
pub use network::FleetRecords;
pub use passes::{Errand, Pass};
pub use peers::{PEER_PROTOCOL, PEER_ROUTE};
pub use search::Order;
pub use tenants::check_tenant_name;
pub use tokens::holds_sandbox_token;
pub use upkeep::BaseSource;
pub use viewer::View;
pub use visitors::Proof;
#[cfg(test)]
pub use {
    access::digest as api_key_digest,
    secrets::{label as secret_label, unseal as unseal_secret},
    tokens::SandboxKeys,
};

use crate::catalog::{Catalog, Credential, Hosting, Policy};
use crate::failure::Failure;
use crate::keys::MasterKey;
use crate::pool::Pools;
use crate::sandbox::{Host, Sandboxes};
use crate::template::{Builder, Templates};
use admission::Admission;
use notes::NoteKeeper;
use peers::Peers;
use placement::Placement;
use tokens::Tokens;
use viewer::Viewers;
use wiring::Wiring;

/// What an operator has set for this node.
pub struct Options {
    pub pool_limit: u32,
    /// For the sandboxes whose create does not say.
    pub policy: Policy,
    /// Zero means never.
    pub gc_interval: Duration,
    pub gc_grace: Duration,
    pub network_log_retention: Duration,
    pub audit_retention: Duration,
    pub usage_interval: Duration,
    pub domain: Option<String>,
}

pub struct Fleet {
    host: Arc<Host>,
    options: Options,
    sandboxes: Arc<Sandboxes>,
    templates: Arc<Templates>,
    builder: Arc<Builder>,
    pools: Arc<Pools>,
    peers: Arc<Peers>,
    admission: Arc<Admission>,
    placement: Arc<Placement>,
    notes: Arc<NoteKeeper>,
    viewers: Arc<Viewers>,
    tokens: Tokens,
    sandbox_keys: tokens::SandboxKeys,
    lookups: Arc<lookups::Lookups<Credential>>,
    hostings: Arc<lookups::Lookups<Hosting>>,
    passes: passes::Passes,
    roster: roster::Roster,
    audit_log: audit::AuditLog,
    /// Ends the streams that this node serves, once it is about to exit.
    farewell: CancellationToken,
    collecting: tokio::sync::Mutex<()>,
    key_changes: encryption::KeyChanges,
}

impl Fleet {
    pub fn new(host: Host, master: &MasterKey, options: Options) -> Result<Self, Failure> {
        let host = Arc::new(host);
        let templates = Arc::new(Templates::new(host.clone()));
        let pools = Arc::new(Pools::new(
            host.clone(),
            templates.clone(),
            options.pool_limit,
        ));
        let peers = Arc::new(Peers::new(host.clone(), master)?);
        let admission = Arc::new(Admission::new(host.clone(), pools.clone()));
        let placement = Arc::new(Placement::new(
            host.clone(),
            peers.clone(),
            admission.clone(),
        ));
        let notes = Arc::new(NoteKeeper::new(&host.vault));
        let wiring = Wiring {
            notes: notes.clone(),
            catalog: host.catalog.clone(),
            templates: templates.clone(),
            pools: pools.clone(),
            peers: peers.clone(),
            admission: admission.clone(),
            placement: placement.clone(),
        };
        Ok(Self {
            sandboxes: Sandboxes::new(host.clone(), Box::new(wiring)),
            builder: Builder::new(templates.clone()),
            viewers: Viewers::new(host.clone()),
            lookups: lookups::Lookups::new(host.catalog.clone()),
            hostings: lookups::Lookups::new(host.catalog.clone()),
            sandbox_keys: tokens::SandboxKeys::new(master),
            passes: Default::default(),
            roster: Default::default(),
            audit_log: Default::default(),
            host,
            options,
            templates,
            pools,
            peers,
            admission,
            placement,
            notes,
            tokens: Tokens::new(master, "thawbox 2026-12 attach tokens"),
            farewell: CancellationToken::new(),
            collecting: Default::default(),
            key_changes: Default::default(),
        })
    }

    pub fn node(&self) -> &str {
        &self.host.node
    }

    pub fn emulated(&self) -> bool {
        self.host.hypervisors.preferred().emulated()
    }

    /// Why this node should get no requests now.
    pub fn unready(&self) -> Option<String> {
        let preparing = self.admission.preparing.lock().clone();
        let leased = self.lease().is_held();
        preparing
            .or_else(|| {
                self.admission
                    .check_health()
                    .err()
                    .map(|failure| failure.message)
            })
            .or_else(|| (!leased).then(|| "it has lost touch with the catalog".into()))
    }

    /// Tells the bucket of changes that no root shows, so that a recovery keeps them.
    async fn keep_notes(&self) {
        self.notes.keep().await;
    }

    fn catalog(&self) -> &Catalog {
        &self.host.catalog
    }
}
