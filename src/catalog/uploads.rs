//! What was written to the bucket, or is about to be.
//!
//! A root is committed only if every pack that it needs is still there, and is then kept for it.

use std::collections::HashSet;

use super::collection::texts;
use super::db::{Transaction, query};
use super::rows::{Row, json};
use super::{Catalog, CatalogError, Result, Term, leases, pins};
use crate::ids::SnapshotId;
use crate::keys::KeyId;
use crate::store::{PackId, RootId, UploadId};

/// A registered upload whose objects are all in the bucket.
#[derive(Clone)]
pub struct Upload {
    pub id: UploadId,
    pub key: KeyId,
    pub root: RootId,
    pub root_bytes: u64,
    /// Each with its size in bytes.
    pub new_packs: Vec<(PackId, u64)>,
    /// Every pack that the root needs.
    pub needs: Vec<PackId>,
    pub logical_bytes: u64,
    pub added_bytes: u64,
}

impl Catalog {
    /// The collector leaves the upload's objects alone for as long as its pin stays.
    pub async fn register_upload(&self, id: UploadId, key: KeyId, term: &Term) -> Result<()> {
        let mut tx = self.begin().await?;
        leases::confirm(&mut tx, term).await?;
        query("INSERT INTO uploads (id, key_id, node, created_at) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
            .bind(id.to_string())
            .bind(key.to_string())
            .bind(&term.node)
            .bind(tx.now())
            .execute(&mut tx)
            .await?;
        pins::insert(&mut tx, id, term, None).await?;
        tx.commit().await
    }

    /// Commits an upload that is no snapshot, but that a later one will build on. Only its pin keeps it.
    pub async fn commit_upload(&self, upload: &Upload) -> Result<()> {
        let mut tx = self.begin().await?;
        commit(&mut tx, upload, None).await?;
        tx.commit().await
    }

    /// The newest packs under `key`, leaving out those too small to be worth fetching an index.
    pub async fn recent_packs(&self, key: KeyId, limit: u32) -> Result<Vec<PackId>> {
        let rows = query(
            "SELECT id FROM packs WHERE key_id = $1 AND bytes > 1000000 AND state = 'live' ORDER BY created_at DESC LIMIT $2",
        );
        let rows = rows
            .bind(key.to_string())
            .bind(limit)
            .fetch_all(&self.db)
            .await?;
        rows.iter().map(|row| row.text("id")).collect()
    }
}

/// Does nothing if the upload is committed already.
pub(super) async fn commit(
    tx: &mut Transaction,
    upload: &Upload,
    snapshot: Option<SnapshotId>,
) -> Result<()> {
    let pin = query("SELECT root FROM pins WHERE id = $1 FOR UPDATE").bind(upload.id.to_string());
    let pin = pin
        .fetch_optional(&mut *tx)
        .await?
        .ok_or(CatalogError::WrittenOff)?;
    if pin.maybe_text::<RootId>("root")?.is_some() {
        return Ok(());
    }
    let write = query("UPDATE pins SET root = $2 WHERE id = $1").bind(upload.id.to_string());
    write
        .bind(upload.root.to_string())
        .execute(&mut *tx)
        .await?;
    add_packs(tx, upload.id, upload.key, &upload.new_packs).await?;
    keep_packs(tx, &upload.needs).await?;
    query(
        "INSERT INTO roots (id, upload_id, key_id, snapshot_id, bytes, packs_json, created_at, state)
         VALUES ($1, $2, $3, $4, $5, $6, $7, 'live')",
    )
    .bind(upload.root.to_string())
    .bind(upload.id.to_string())
    .bind(upload.key.to_string())
    .bind(snapshot.map(String::from))
    .bind(upload.root_bytes)
    .bind(json(&texts(&upload.needs)))
    .bind(tx.now())
    .execute(tx)
    .await?;
    Ok(())
}

/// Marks an upload as committed, and records the packs that it wrote.
pub(super) async fn add_packs(
    tx: &mut Transaction,
    upload: UploadId,
    key: KeyId,
    packs: &[(PackId, u64)],
) -> Result<()> {
    let write =
        query("UPDATE uploads SET committed_at = $2 WHERE id = $1").bind(upload.to_string());
    write.bind(tx.now()).execute(&mut *tx).await?;

    for (pack, bytes) in packs {
        query("INSERT INTO packs (id, upload_id, key_id, bytes, created_at, state) VALUES ($1, $2, $3, $4, $5, 'live')")
            .bind(pack.to_string())
            .bind(upload.to_string())
            .bind(key.to_string())
            .bind(*bytes)
            .bind(tx.now())
            .execute(&mut *tx)
            .await?;
    }
    Ok(())
}

/// Revives those of `packs` that are condemned, and refuses if any is beyond that.
pub(super) async fn keep_packs(tx: &mut Transaction, packs: &[PackId]) -> Result<()> {
    let rows = query("SELECT id, state FROM packs WHERE id = ANY($1) AND state <> 'deleting'");
    let rows = rows.bind(texts(packs)).fetch_all(&mut *tx).await?;
    let (mut there, mut condemned) = (HashSet::new(), Vec::new());
    for row in rows {
        let pack: PackId = row.text("id")?;
        there.insert(pack);
        if row.text::<String>("state")? == "condemned" {
            condemned.push(pack);
        }
    }
    let gone: Vec<_> = packs
        .iter()
        .copied()
        .filter(|pack| !there.contains(pack))
        .collect();
    if !gone.is_empty() {
        return Err(CatalogError::PacksGone(gone));
    }
    if !condemned.is_empty() {
        let revive =
            query("UPDATE packs SET state = 'live', condemned_by = NULL WHERE id = ANY($1)");
        revive.bind(texts(&condemned)).execute(tx).await?;
    }
    Ok(())
}
