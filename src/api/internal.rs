//! The routes that nodes call on each other. Only a token made from the master key opens them.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use hyper_util::rt::TokioIo;

use super::extract::bearer;
use super::{Node, Result};
use crate::fleet::{AGENT_PROTOCOL, AGENT_ROUTE, CALL_ROUTE, Fleet};
use crate::guest::protocol::CHUNK_BYTES;
use crate::ids::SandboxId;

pub fn routes() -> Router<Arc<Fleet>> {
    Router::new()
        .route(CALL_ROUTE, post(call))
        .route(AGENT_ROUTE, get(tunnel))
}

async fn call(fleet: Node, headers: HeaderMap) -> Result<StatusCode> {
    fleet.answer_call(bearer(&headers).unwrap_or_default())?;
    Ok(StatusCode::NO_CONTENT)
}

async fn tunnel(
    fleet: Node,
    id: SandboxId,
    headers: HeaderMap,
    request: Request,
) -> Result<impl IntoResponse> {
    let mut guest = fleet
        .answer_tunnel(bearer(&headers).unwrap_or_default(), id)
        .await?;
    tokio::spawn(async move {
        if let Ok(peer) = hyper::upgrade::on(request).await {
            // However it ends, the peer sees the connection close.
            let _ = tokio::io::copy_bidirectional_with_sizes(
                &mut TokioIo::new(peer),
                &mut guest,
                CHUNK_BYTES,
                CHUNK_BYTES,
            )
            .await;
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [
            (header::CONNECTION, "upgrade"),
            (header::UPGRADE, AGENT_PROTOCOL),
        ],
    ))
}
