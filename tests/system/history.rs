//! The time machine: what a sandbox keeps of its past, and the ways back to it.

mod files;
mod rollback;
mod rolling;

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::{Api, Call, Json, Reply, Sandbox};

fn route(snapshot: &str) -> String {
    format!("/v1/snapshots/{snapshot}")
}

/// Takes a checkpoint, and returns its id.
#[track_caller]
fn checkpoint(sandbox: &Sandbox, kind: &str) -> String {
    let saved = sandbox.act_with("checkpoint", json!({"kind": kind}));
    saved.text("snapshot_id").into()
}

fn patch(api: &Api, snapshot: &str, body: Value) -> Reply {
    let request = api.request(Method::PATCH, &route(snapshot));
    request.json(&body).reply()
}

/// Expects a refusal of bad input that names `field`.
#[track_caller]
fn assert_blames(reply: &Reply, status: u16, field: &str) {
    let error = reply.error(status, "invalid_request");
    assert_eq!(error["details"][0]["value"], field, "{error}");
}
