//! What an operator sees of nodes and sets for them, and how a node sheds its sandboxes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use serde::de::IgnoredAny;

use super::Fleet;
use super::requests::PeerRequest;
use crate::catalog::{Action, Node, NodeMode, NodeStatus, Sandbox};
use crate::failure::Failure;
use crate::ids::SandboxId;

const MOVES_AT_ONCE: usize = 4;
const LOOK_EVERY: Duration = Duration::from_millis(250);
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(3);
/// After this, a move that has not ended no longer keeps the next from starting.
const MOVE_DEADLINE: Duration = Duration::from_secs(120);
const HEED_DEADLINE: Duration = Duration::from_secs(5);

impl Fleet {
    pub async fn nodes(&self) -> Result<Vec<Node>, Failure> {
        let mut nodes = self.catalog().nodes().await?;
        if let Some(this) = nodes.iter_mut().find(|node| node.name == self.node()) {
            this.load = self.admission.load();
        }
        Ok(nodes)
    }

    pub async fn set_node_mode(&self, name: &str, mode: NodeMode) -> Result<Node, Failure> {
        self.catalog().set_node_mode(name, mode).await?;
        let node = self.catalog().node(name).await?;
        let node = node.ok_or_else(|| Failure::not_found("node", name))?;
        // A node that is not told learns it at its next renewal.
        if name == self.node() {
            let _ = self.renew().await;
        } else if node.status != NodeStatus::Down {
            let _ = self
                .peers
                .ask::<IgnoredAny>(name, &PeerRequest::Heed, HEED_DEADLINE)
                .await;
        }
        self.placement.forget_nodes().await;
        Ok(node)
    }

    pub(super) async fn drain_when_told(self: Arc<Self>) -> Infallible {
        loop {
            let draining = || self.lease().mode() == NodeMode::Draining;
            let stuck = draining() && !self.evacuate(draining).await;
            tokio::time::sleep(if stuck { TRY_AGAIN_AFTER } else { LOOK_EVERY }).await;
        }
    }

    /// Gives each sandbox two tries, if there is any node to move to.
    pub(super) async fn evacuate_for_shutdown(&self) {
        let Ok(nodes) = self.placement.nodes().await else {
            return;
        };
        let open = |node: &Node| {
            node.name != self.node()
                && node.status == NodeStatus::Up
                && node.mode == NodeMode::Active
        };
        if nodes.iter().any(open) && !self.evacuate(|| true).await {
            self.evacuate(|| true).await;
        }
    }

    /// Moves or suspends each sandbox that is here, for as long as that is `wanted`. Says whether all went well.
    async fn evacuate(&self, wanted: impl Fn() -> bool + Sync) -> bool {
        let (present, wanted) = (self.sandboxes.present(), &wanted);
        let sandboxes: Vec<SandboxId> = present.iter().map(|owner| owner.sandbox).collect();
        let moves = futures::stream::iter(sandboxes).map(|sandbox| async move {
            !wanted() || self.move_away(sandbox).await.unwrap_or(false)
        });
        let moved: Vec<_> = moves.buffer_unordered(MOVES_AT_ONCE).collect().await;
        !moved.contains(&false)
    }

    async fn move_away(&self, sandbox: SandboxId) -> Result<bool, Failure> {
        let (catalog, here) = (self.catalog(), Some(self.node()));
        let evacuate = Action::Evacuate {
            from: self.node().into(),
        };
        let is_here = |record: &Sandbox| record.owner.as_deref() == here;
        if let Some(earlier) = catalog.open_operation(sandbox).await? {
            catalog.await_operation(earlier, MOVE_DEADLINE).await?;
        }
        if let Some(operation) = catalog
            .submit_unasked(sandbox, &evacuate, here, is_here)
            .await?
        {
            self.sandboxes.nudge(sandbox);
            catalog.await_operation(operation, MOVE_DEADLINE).await?;
        }
        Ok(self.sandboxes.door(sandbox).is_none())
    }
}
