//! The fleet's nodes, for operators.

use axum::Json;
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use super::Nothing;
use super::paging::{List, Paging};
use crate::api::extract::{NodeName, Operator, Posted, Query};
use crate::api::{Node, Result};
use crate::catalog::{self, NodeMode, NodeStatus};
use crate::failure::Failure;

#[derive(Serialize, ToSchema)]
#[schema(as = Node)]
pub struct Member {
    name: String,
    /// Where other nodes reach it.
    url: String,
    status: NodeStatus,
    mode: NodeMode,
    /// How many it owns.
    sandboxes: u64,
    memory_capacity_mib: u64,
    memory_reserved_mib: u64,
    version: String,
    /// When it last renewed its lease.
    last_seen_at: Timestamp,
}

impl From<catalog::Node> for Member {
    fn from(node: catalog::Node) -> Self {
        Self {
            status: node.status,
            mode: node.mode,
            sandboxes: node.sandboxes,
            memory_capacity_mib: node.load.capacity_mib,
            // What it last said is of guests that it has lost since.
            memory_reserved_mib: match node.status {
                catalog::NodeStatus::Down => 0,
                _ => node.load.reserved_mib,
            },
            last_seen_at: node.last_seen_at,
            name: node.name,
            url: node.url,
            version: node.version,
        }
    }
}

/// List the nodes, by name
#[utoipa::path(get, path = "/v1/admin/nodes", operation_id = "list_nodes", params(Paging),
    responses((status = 200, body = List<Member>)))]
pub async fn list(
    fleet: Node,
    _: Operator,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Member>>> {
    let pager = paging.of("nodes")?;
    let mut nodes = fleet.nodes().await?;
    nodes.retain(|node| Some(&node.name) > pager.last_key.as_ref());
    // A database's order follows its locale, and a cursor's does not.
    nodes.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(Json(pager.page(nodes, false, |node| node.name.clone())))
}

/// Get a node
#[utoipa::path(get, path = "/v1/admin/nodes/{name}", operation_id = "get_node", params(("name" = String, Path)),
    responses((status = 200, body = Member)))]
pub async fn get(fleet: Node, _: Operator, NodeName(name): NodeName) -> Result<Json<Member>> {
    let found = fleet
        .nodes()
        .await?
        .into_iter()
        .find(|node| node.name == name);
    Ok(Json(
        found
            .ok_or_else(|| Failure::not_found("node", name))?
            .into(),
    ))
}

/// Keep new sandboxes off a node
#[utoipa::path(post, path = "/v1/admin/nodes/{name}:cordon", operation_id = "cordon_node", params(("name" = String, Path)),
    responses((status = 200, body = Member)))]
pub async fn cordon(
    fleet: Node,
    _: Operator,
    NodeName(name): NodeName,
    _: Posted<Nothing>,
) -> Result<Json<Member>> {
    Ok(Json(
        fleet.set_node_mode(&name, NodeMode::Cordoned).await?.into(),
    ))
}

/// Have a node move its sandboxes away, and suspend those that fit nowhere
#[utoipa::path(post, path = "/v1/admin/nodes/{name}:drain", operation_id = "drain_node", params(("name" = String, Path)),
    responses((status = 200, description = "The drain has begun, and is over when `sandboxes` is 0.", body = Member)))]
pub async fn drain(
    fleet: Node,
    _: Operator,
    NodeName(name): NodeName,
    _: Posted<Nothing>,
) -> Result<Json<Member>> {
    Ok(Json(
        fleet.set_node_mode(&name, NodeMode::Draining).await?.into(),
    ))
}

/// Undo a cordon or a drain
#[utoipa::path(post, path = "/v1/admin/nodes/{name}:uncordon", operation_id = "uncordon_node", params(("name" = String, Path)),
    responses((status = 200, body = Member)))]
pub async fn uncordon(
    fleet: Node,
    _: Operator,
    NodeName(name): NodeName,
    _: Posted<Nothing>,
) -> Result<Json<Member>> {
    Ok(Json(
        fleet.set_node_mode(&name, NodeMode::Active).await?.into(),
    ))
}
