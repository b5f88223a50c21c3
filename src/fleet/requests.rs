//! What one node does when another asks.
//!
//! Old and new builds serve together during an upgrade, so only add requests, and fields that
//! have a default. A node refuses a request that it does not know, and says why.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Fleet;
use crate::catalog::{Node, NodeStatus, Shape};
use crate::failure::{Code, Failure};
use crate::guest::{Link, Use};
use crate::ids::{BuildId, SandboxId, SnapshotId, TenantId};
use crate::oci::Login;
use crate::store::{Image, Priority};
use crate::units::MIB;
use crate::vault::blocking;

/// A migration goes on after this, while the fetch does too.
pub(super) const PREFETCH_FOR: Duration = Duration::from_secs(20);
/// More would push other guests' pages out of the cache.
const PREFETCH_BYTES: u64 = 2048 * MIB;
const TIDY_DEADLINE: Duration = Duration::from_secs(30);
const TIDIED_AT_ONCE: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "kind", content = "with", rename_all = "snake_case")]
pub enum PeerRequest {
    /// Operations may wait for the node.
    Ring,
    /// An operator has changed its mode.
    Heed,
    /// It is to set memory aside, and answers with an offer.
    Reserve { sandbox: SandboxId, shape: Shape },
    /// Undoes that, and answers with its load.
    Release { sandbox: SandboxId },
    /// It is to read the network rules of a tenant's sandboxes again, or of one.
    Reconsider {
        tenant: TenantId,
        sandbox: Option<SandboxId>,
    },
    /// It is to bring the network log up to date, for all or for one tenant.
    FlushNetworkLog { tenant: Option<TenantId> },
    /// It is to bring a snapshot into its cache, and answers whether that has ended.
    Prefetch { snapshot: SnapshotId },
    /// It is to run a build that the catalog has given it.
    Build { id: BuildId, login: Option<Login> },
    /// It is to move off replaced roots, and drop the pins that it does not need.
    Tidy,
    /// It is to ask a guest what that is using.
    Gauge { sandbox: SandboxId },
    /// A data key has been wrapped anew or destroyed, or its service has refused it.
    CheckKey {
        key: String,
        refusal: Option<String>,
    },
}

impl Fleet {
    pub(super) async fn answer(self: &Arc<Self>, request: PeerRequest) -> Result<Value, Failure> {
        match request {
            PeerRequest::Ring => self.peers.bell.notify_one(),
            PeerRequest::Heed => self.renew().await?,
            PeerRequest::Reserve { sandbox, shape } => {
                return Ok(json!(self.admission.offer(sandbox, shape)));
            }
            PeerRequest::Release { sandbox } => {
                drop(self.host.memory.collect(sandbox));
                return Ok(json!(self.admission.load()));
            }
            PeerRequest::Reconsider { tenant, sandbox } => {
                self.host.egress.reconsider(Some(tenant), sandbox).await?
            }
            PeerRequest::FlushNetworkLog { tenant } => self.host.egress.flush(tenant).await?,
            PeerRequest::Prefetch { snapshot } => return Ok(json!(self.prefetch(snapshot).await?)),
            PeerRequest::Build { id, login } => self.begin_build(id, login),
            PeerRequest::Tidy => self.host.vault.tidy().await?,
            PeerRequest::Gauge { sandbox } => return Ok(json!(self.gauge_here(sandbox).await?)),
            PeerRequest::CheckKey { key, refusal } => self.hear_of_key(&key, refusal).await,
        }
        Ok(Value::Null)
    }

    pub(super) async fn local_link(
        &self,
        sandbox: SandboxId,
        purpose: Use,
    ) -> Result<Box<dyn Link>, Failure> {
        let left =
            || Code::ServiceUnavailable.because(format!("{sandbox} has just left this node"));
        self.sandboxes
            .door(sandbox)
            .ok_or_else(left)?
            .enter(purpose)
            .await
    }

    async fn prefetch(&self, snapshot: SnapshotId) -> Result<bool, Failure> {
        let snapshot = self.host.vault.open_snapshot(snapshot).await?;
        let fetching = blocking(move || {
            Priority::Checkpoint.apply(|| {
                snapshot.prefetch_hot()?;
                snapshot.prefetch_all(Image::Memory, PREFETCH_BYTES)
            })
        });
        let fetched = tokio::time::timeout(PREFETCH_FOR, fetching).await;
        Ok(fetched.ok().transpose()?.is_some())
    }

    /// Has every node tidy its pins now. One that does not merely keeps some garbage for longer.
    pub(super) async fn tidy_all(&self) -> Result<(), Failure> {
        let mut nodes = self.catalog().present_nodes().await?;
        nodes.retain(|node| node.status == NodeStatus::Up && node.name != self.node());
        let ask = |node: Node| async move {
            let tidying =
                self.peers
                    .ask::<IgnoredAny>(&node.name, &PeerRequest::Tidy, TIDY_DEADLINE);
            if let Err(failure) = tidying.await {
                tracing::warn!(node = node.name, error = %failure, "a node did not tidy its pins");
            }
        };
        futures::stream::iter(nodes)
            .for_each_concurrent(TIDIED_AT_ONCE, ask)
            .await;
        self.host.vault.tidy().await
    }
}
