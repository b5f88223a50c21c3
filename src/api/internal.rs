//! The route on which nodes call each other. It only hands the connection over: the fleet's own
//! TLS, inside it, decides who is let in.

use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use axum::routing::get;
use hyper_util::rt::TokioIo;

use super::extract::text;
use super::{Node, Result};
use crate::failure::Failure;
use crate::fleet::{Fleet, PEER_PROTOCOL, PEER_ROUTE};

pub fn routes() -> Router<Arc<Fleet>> {
    Router::new().route(PEER_ROUTE, get(upgrade))
}

async fn upgrade(fleet: Node, request: Request) -> Result<impl IntoResponse> {
    if text(request.headers(), "upgrade") != Some(PEER_PROTOCOL) {
        return Err(Failure::invalid("Upgrade", "only nodes use this route").into());
    }
    tokio::spawn(async move {
        if let Ok(raw) = hyper::upgrade::on(request).await {
            fleet.serve_peer(TokioIo::new(raw)).await;
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [
            (header::CONNECTION, "upgrade"),
            (header::UPGRADE, PEER_PROTOCOL),
        ],
    ))
}
