//! What this build reads from a fleet, through the product's own queries, as JSON.
//!
//! A fixture's record holds what its own build read. So a name here keeps its meaning for ever,
//! though more may be added.

mod history;
mod lasting;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use history::history;
pub use lasting::lasting;

use super::guest::BOOT_VARIANT;
use super::images::Images;
use super::node::Node;
use crate::catalog::{Release, Sandbox, SnapshotRecord, Tenant, Window};
use crate::ids::{BuildId, OperationId, ProcessId};

/// What no query lists, so that a reader must be told of it.
#[derive(Default, Serialize, Deserialize)]
pub struct Unlisted {
    pub api_keys: Vec<String>,
    pub operations: Vec<OperationId>,
    pub sessions: Vec<ProcessId>,
    pub build_plans: Vec<BuildId>,
    pub cached_steps: Vec<String>,
    pub inputs: Vec<String>,
    pub idempotency_keys: Vec<String>,
}

/// The hashes of every snapshot, release and boot.
pub async fn images(node: &Node) -> Value {
    let (vault, mut all) = (&node.vault, json!({}));
    for tenant in tenants(node).await {
        for SnapshotRecord { id, .. } in snapshots(node, &tenant).await {
            let snapshot = vault.open_snapshot(id).await.unwrap();
            all[id.to_string()] = Images::read(&snapshot).hashes();
        }
        for release in releases(node, &tenant).await {
            let boot = node.catalog().boot(&release.digest, BOOT_VARIANT).await;
            for (what, root) in [("release", release.root), ("boot", boot.unwrap().unwrap())] {
                let snapshot = vault.open_root(root).await.unwrap();
                all[format!("{what} of {}", release.name)] = Images::read(&snapshot).hashes();
            }
        }
    }
    all
}

fn everything() -> Window {
    Window {
        before: None,
        limit: 100,
    }
}

async fn tenants(node: &Node) -> Vec<Tenant> {
    node.catalog().tenants(everything()).await.unwrap()
}

async fn sandboxes(node: &Node, tenant: &Tenant) -> Vec<Sandbox> {
    let sandboxes = node.catalog().sandboxes(tenant.id, everything());
    sandboxes.await.unwrap()
}

async fn snapshots(node: &Node, tenant: &Tenant) -> Vec<SnapshotRecord> {
    let snapshots = node
        .catalog()
        .snapshots(tenant.id, None, None, everything());
    snapshots.await.unwrap()
}

/// The shared ones too.
async fn releases(node: &Node, tenant: &Tenant) -> Vec<Release> {
    let (catalog, mut all) = (node.catalog(), Vec::new());
    for template in catalog.templates(tenant.id, "", 100).await.unwrap() {
        let releases = catalog.releases(tenant.id, &template.name, everything());
        all.extend(releases.await.unwrap());
    }
    all
}

/// An object with these fields of a struct, which need not itself be one that is serialized.
macro_rules! fields {
    ($of:expr; $($field:ident),+) => {
        serde_json::json!({ $(stringify!($field): $of.$field),+ })
    };
}
use fields;
