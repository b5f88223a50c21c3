//! Garbage collection, for operators.

use axum::Json;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::api::extract::{Operator, Posted};
use crate::api::{Node, Result};
use crate::collector::Report;
use crate::failure::Failure;
use crate::units::parse_period;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Collect {
    /// Say what would be freed, and change nothing.
    dry_run: Option<bool>,
    /// Keep what was deleted or orphaned less than this long ago. The default is the node's.
    grace: Option<String>,
}

/// Collect garbage, and answer when the pass has ended
#[utoipa::path(post, path = "/v1/admin/gc", operation_id = "collect_garbage", request_body = Collect, responses((status = 200, body = Report)))]
pub async fn collect(
    fleet: Node,
    _: Operator,
    Posted(_, body): Posted<Collect>,
) -> Result<Json<Report>> {
    let grace = body.grace.as_deref().map(parse_period).transpose();
    let grace = grace.map_err(|problem| Failure::invalid("grace", problem))?;
    Ok(Json(
        fleet.collect(body.dry_run.unwrap_or(false), grace).await?,
    ))
}
