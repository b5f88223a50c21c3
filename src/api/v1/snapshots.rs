//! Snapshots, and their images as downloads.

use std::io::{self, Read, Write};

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use jiff::Timestamp;
use serde::Serialize;
use tokio::sync::mpsc;
use utoipa::ToSchema;

use super::paging::{List, Paging};
use crate::api::extract::Query;
use crate::api::{Node, Result};
use crate::catalog::{Caller, Shape, SnapshotReason, SnapshotRecord};
use crate::fleet::Fleet;
use crate::ids::{SandboxId, SnapshotId};
use crate::sandbox::blocking;
use crate::store::{self, Image};

#[derive(Serialize, ToSchema)]
pub struct Snapshot {
    id: SnapshotId,
    sandbox_id: SandboxId,
    /// `full`: memory and disk.
    kind: &'static str,
    reason: SnapshotReason,
    label: Option<String>,
    /// Its pages that are not zero.
    logical_bytes: u64,
    /// What it wrote to the bucket.
    added_bytes: u64,
    resources: Shape,
    created_at: Timestamp,
}

impl From<SnapshotRecord> for Snapshot {
    fn from(record: SnapshotRecord) -> Self {
        let SnapshotRecord {
            id,
            sandbox,
            shape,
            reason,
            label,
            logical_bytes,
            added_bytes,
            created_at,
            ..
        } = record;
        Self {
            id,
            sandbox_id: sandbox,
            kind: "full",
            reason,
            label,
            logical_bytes,
            added_bytes,
            resources: shape,
            created_at,
        }
    }
}

async fn page(
    fleet: &Fleet,
    caller: Caller,
    of: Option<SandboxId>,
    paging: Paging,
) -> Result<Json<List<Snapshot>>> {
    let pager = paging.of("snapshots")?;
    let found = fleet
        .list_snapshots(caller.tenant, of, None, pager.window())
        .await?;
    Ok(Json(
        pager.page(found, false, |snapshot| snapshot.id.into()),
    ))
}

/// List all snapshots, newest first
#[utoipa::path(get, path = "/v1/snapshots", operation_id = "list_snapshots", params(Paging),
    responses((status = 200, body = List<Snapshot>)))]
pub async fn list(
    fleet: Node,
    caller: Caller,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Snapshot>>> {
    page(&fleet, caller, None, paging).await
}

/// List a sandbox's snapshots, newest first
#[utoipa::path(get, path = "/v1/sandboxes/{id}/snapshots", operation_id = "list_sandbox_snapshots",
    params(("id" = SandboxId, Path), Paging), responses((status = 200, body = List<Snapshot>)))]
pub async fn list_of_sandbox(
    fleet: Node,
    caller: Caller,
    id: SandboxId,
    Query(paging): Query<Paging>,
) -> Result<Json<List<Snapshot>>> {
    page(&fleet, caller, Some(id), paging).await
}

/// Get a snapshot
#[utoipa::path(get, path = "/v1/snapshots/{id}", operation_id = "get_snapshot", params(("id" = SnapshotId, Path)),
    responses((status = 200, body = Snapshot)))]
pub async fn get(fleet: Node, caller: Caller, id: SnapshotId) -> Result<Json<Snapshot>> {
    Ok(Json(fleet.snapshot(caller.tenant, id).await?.into()))
}

/// Delete a snapshot
#[utoipa::path(delete, path = "/v1/snapshots/{id}", operation_id = "delete_snapshot", params(("id" = SnapshotId, Path)),
    responses((status = 204, description = "Deleted.")))]
pub async fn delete(fleet: Node, caller: Caller, id: SnapshotId) -> Result<StatusCode> {
    fleet.delete_snapshot(caller.tenant, id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Download a snapshot's memory
#[utoipa::path(get, path = "/v1/snapshots/{id}/images/memory", operation_id = "export_memory", params(("id" = SnapshotId, Path)),
    responses((status = 200, description = "The raw image, as one zstd stream.", content_type = "application/zstd")))]
pub async fn memory(fleet: Node, caller: Caller, id: SnapshotId) -> Result<Response> {
    export(&fleet, caller, id, Image::Memory).await
}

/// Download a snapshot's disk
#[utoipa::path(get, path = "/v1/snapshots/{id}/images/disk", operation_id = "export_disk", params(("id" = SnapshotId, Path)),
    responses((status = 200, description = "The raw image, as one zstd stream.", content_type = "application/zstd")))]
pub async fn disk(fleet: Node, caller: Caller, id: SnapshotId) -> Result<Response> {
    export(&fleet, caller, id, Image::Disk).await
}

async fn export(fleet: &Fleet, caller: Caller, id: SnapshotId, image: Image) -> Result<Response> {
    let snapshot = fleet.open_snapshot(caller.tenant, id).await?;
    // Once the reply has begun, damage could only break it off. Reading it all first gives it a name.
    let checked = snapshot.clone();
    blocking(move || checked.export(image, &mut |_, _| Ok(()))).await?;
    let (parts, mut unsent) = mpsc::channel(4);
    tokio::task::spawn_blocking(move || {
        if let Err(error) = compress(&snapshot, image, Pipe(&parts)) {
            tracing::warn!(%error, snapshot_id = %id, "an export broke off");
            let _ = parts.blocking_send(Err(error));
        }
    });
    let body = Body::from_stream(futures::stream::poll_fn(move |context| {
        unsent.poll_recv(context)
    }));
    Ok(([(header::CONTENT_TYPE, "application/zstd")], body).into_response())
}

fn compress(snapshot: &store::Snapshot, image: Image, out: impl Write) -> io::Result<()> {
    let len = snapshot.image_len(image).unwrap_or(0);
    let mut encoder = zstd::Encoder::new(out, 1)?;
    encoder.include_checksum(true)?;
    encoder.set_pledged_src_size(Some(len))?;
    let mut written = 0;
    let mut extent = |offset: u64, bytes: &[u8]| {
        io::copy(&mut io::repeat(0).take(offset - written), &mut encoder)?;
        written = offset + bytes.len() as u64;
        encoder.write_all(bytes)
    };
    snapshot
        .export(image, &mut extent)
        .map_err(io::Error::other)?;
    extent(len, &[])?;
    encoder.finish().map(drop)
}

/// From a blocking writer to a reply's body.
struct Pipe<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for Pipe<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
