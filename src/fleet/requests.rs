//! What one node does when another asks.
//!
//! Old and new builds serve together during an upgrade, so only add requests, and fields that
//! have a default. A node refuses a request that it does not know, and says why.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Fleet;
use crate::failure::{Code, Failure};
use crate::guest::protocol::AGENT_PORT;
use crate::guest::{AgentError, Link, Use};
use crate::ids::SandboxId;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "kind", content = "with", rename_all = "snake_case")]
pub enum PeerRequest {
    /// Operations may wait for the node.
    Ring,
}

impl Fleet {
    pub(super) async fn answer(self: &Arc<Self>, request: PeerRequest) -> Result<Value, Failure> {
        match request {
            PeerRequest::Ring => {
                self.peers.bell.notify_one();
                Ok(Value::Null)
            }
        }
    }

    pub(super) async fn local_link(
        &self,
        sandbox: SandboxId,
        _purpose: Use,
    ) -> Result<Box<dyn Link>, Failure> {
        let network = self.sandboxes.network(sandbox);
        let network = network.ok_or_else(|| {
            Code::ServiceUnavailable.because(format!("{sandbox} has just left this node"))
        })?;
        Ok(Box::new(
            network
                .connect(AGENT_PORT)
                .await
                .map_err(AgentError::from)?,
        ))
    }
}
