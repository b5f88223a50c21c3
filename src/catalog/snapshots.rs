//! Snapshots. One is durable from the commit that adds its row.

use jiff::Timestamp;
use sqlx::query;
use sqlx::sqlite::SqliteRow;

use super::rows::{Row, json, now, words};
use super::sandboxes::{Ownership, Shape, release};
use super::uploads::{self, Upload};
use super::{Catalog, CatalogError, Result, Window};
use crate::ids::{SandboxId, SnapshotId, TenantId};
use crate::store::RootId;
use crate::vmm::Fingerprint;

words!(SnapshotReason {
    Checkpoint = "checkpoint",
    Suspend = "suspend",
    Fork = "fork",
});

#[derive(Clone, Debug)]
pub struct SnapshotRecord {
    pub id: SnapshotId,
    pub tenant: TenantId,
    pub sandbox: SandboxId,
    pub shape: Shape,
    pub root: RootId,
    pub reason: SnapshotReason,
    pub label: Option<String>,
    pub fingerprint: Fingerprint,
    pub logical_bytes: u64,
    pub added_bytes: u64,
    pub created_at: Timestamp,
    /// Its tenant no longer sees it, but a sandbox may still have it as its head.
    pub deleted: bool,
}

fn record(row: SqliteRow) -> Result<SnapshotRecord> {
    Ok(SnapshotRecord {
        id: row.text("id")?,
        tenant: row.text("tenant_id")?,
        sandbox: row.text("sandbox_id")?,
        shape: row.json("shape_json")?,
        root: row.text("root")?,
        reason: row.text("reason")?,
        label: row.maybe_text("label")?,
        fingerprint: row.json("fingerprint_json")?,
        logical_bytes: row.number("logical_bytes")?,
        added_bytes: row.number("added_bytes")?,
        created_at: row.time("created_at")?,
        deleted: row.maybe_time("deleted_at")?.is_some(),
    })
}

impl Catalog {
    pub async fn snapshot(&self, id: SnapshotId) -> Result<Option<SnapshotRecord>> {
        let row = query("SELECT s.*, shape_json FROM snapshots s JOIN sandboxes ON sandboxes.id = sandbox_id WHERE s.id = $1")
            .bind(id.to_string());
        row.fetch_optional(&self.pool)
            .await?
            .map(record)
            .transpose()
    }

    pub async fn snapshots(
        &self,
        tenant: TenantId,
        of: Option<SandboxId>,
        window: Window,
    ) -> Result<Vec<SnapshotRecord>> {
        let rows = query(
            "SELECT s.*, shape_json FROM snapshots s JOIN sandboxes ON sandboxes.id = sandbox_id
             WHERE s.tenant_id = $1 AND ($2 IS NULL OR sandbox_id = $2) AND ($3 IS NULL OR s.id < $3) AND deleted_at IS NULL
             ORDER BY s.id DESC LIMIT $4",
        )
        .bind(tenant.to_string())
        .bind(of.map(String::from))
        .bind(window.before)
        .bind(i64::from(window.limit));
        rows.fetch_all(&self.pool)
            .await?
            .into_iter()
            .map(record)
            .collect()
    }

    /// Makes `snapshot` durable and its sandbox's head. A suspend gives up the sandbox in the same step.
    pub async fn commit_snapshot(
        &self,
        owner: Ownership,
        snapshot: &SnapshotRecord,
        upload: Option<&Upload>,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        let write = query(
            "UPDATE sandboxes SET head = $3, updated_at = $4 WHERE id = $1 AND generation = $2",
        )
        .bind(owner.sandbox.to_string())
        .bind(owner.generation.cast_signed())
        .bind(snapshot.id.to_string())
        .bind(now());
        owner.confirm(write.execute(&mut *tx).await?)?;
        if let Some(upload) = upload {
            uploads::commit(&mut tx, upload).await?;
        }
        query("INSERT INTO snapshots VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, NULL)")
            .bind(snapshot.id.to_string())
            .bind(snapshot.tenant.to_string())
            .bind(snapshot.sandbox.to_string())
            .bind(snapshot.root.to_string())
            .bind(snapshot.reason.to_string())
            .bind(&snapshot.label)
            .bind(json(&snapshot.fingerprint))
            .bind(snapshot.logical_bytes.cast_signed())
            .bind(snapshot.added_bytes.cast_signed())
            .bind(snapshot.created_at.as_microsecond())
            .execute(&mut *tx)
            .await?;
        if snapshot.reason == SnapshotReason::Suspend {
            release(&mut tx, owner, None).await?;
        }
        Ok(tx.commit().await?)
    }

    pub async fn delete_snapshot(&self, snapshot: SnapshotId) -> Result<()> {
        let mut tx = self.begin().await?;
        let sleeper = query("SELECT id FROM sandboxes WHERE head = $1 AND state = 'suspended'")
            .bind(snapshot.to_string());
        if let Some(row) = sleeper.fetch_optional(&mut *tx).await? {
            return Err(CatalogError::SnapshotInUse {
                snapshot,
                sandbox: row.text("id")?,
            });
        }
        query("UPDATE snapshots SET deleted_at = $2 WHERE id = $1")
            .bind(snapshot.to_string())
            .bind(now())
            .execute(&mut *tx)
            .await?;
        Ok(tx.commit().await?)
    }
}
