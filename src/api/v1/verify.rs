//! Verification of the bucket, for operators.

use axum::Json;

use super::Nothing;
use crate::api::extract::{Operator, Posted};
use crate::api::{Node, Result};
use crate::recovery::Verification;

/// Read every snapshot and template from the bucket, and name what is damaged
#[utoipa::path(post, path = "/v1/admin/verify", operation_id = "verify", responses((status = 200, body = Verification)))]
pub async fn verify(fleet: Node, _: Operator, _: Posted<Nothing>) -> Result<Json<Verification>> {
    Ok(Json(fleet.verify().await?))
}
