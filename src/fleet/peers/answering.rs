//! The end of a connection between nodes that did not open it.

use std::io;
use std::sync::Arc;

use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::wire::{self, Opening};
use super::{DIAL_DEADLINE, pulse};
use crate::failure::Failure;
use crate::fleet::Fleet;
use crate::fleet::requests::PeerRequest;
use crate::guest::Link;
use crate::guest::protocol::CHUNK_BYTES;

impl Fleet {
    /// Takes a connection that anybody may have opened. However it ends, they see it close.
    pub async fn serve_peer(self: &Arc<Self>, raw: impl Link + 'static) {
        if let Err(error) = self.converse(raw).await {
            tracing::debug!(%error, "a connection from another node ended early");
        }
    }

    async fn converse(self: &Arc<Self>, raw: impl Link + 'static) -> io::Result<()> {
        let mut peer = self.peers.trust.accept(raw).await?;
        let opening = wire::opening::<PeerRequest>(&mut peer, self.node());
        let outcome: Result<Value, Failure> = match timeout(DIAL_DEADLINE, opening).await?? {
            Ok(Opening::Request(request)) => self.answer(request).await,
            Ok(Opening::Pulse) => return pulse::beat(&mut peer).await,
            Ok(Opening::Tunnel {
                sandbox,
                purpose,
                caller,
            }) => {
                match self.local_link(sandbox, purpose).await {
                    Ok(guest) => {
                        // A caller that is gone would hold up the process, and keep the sandbox in use.
                        return tokio::select! {
                            ended = relay(peer, guest) => ended,
                            () = self.peers.clone().silence(caller, purpose) => Err(pulse::stopped()),
                        };
                    }
                    Err(failure) => Err(failure),
                }
            }
            Err(refusal) => Err(refusal),
        };
        let replying = async {
            wire::reply(&mut peer, outcome).await?;
            peer.shutdown().await
        };
        timeout(DIAL_DEADLINE, replying).await?
    }
}

async fn relay(mut peer: Box<dyn Link>, mut guest: Box<dyn Link>) -> io::Result<()> {
    wire::reply(&mut peer, Ok(Value::Null)).await?;
    tokio::io::copy_bidirectional_with_sizes(&mut peer, &mut guest, CHUNK_BYTES, CHUNK_BYTES)
        .await
        .map(drop)
}
