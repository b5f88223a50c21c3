//! What was written to the bucket, or is about to be.

use sqlx::query;

use super::rows::{Row, now};
use super::{Catalog, Result, Transaction};
use crate::keys::KeyId;
use crate::store::{PackId, UploadId};

/// A registered upload whose objects are all in the bucket.
pub struct Upload {
    pub id: UploadId,
    pub packs: Vec<(PackId, u64)>,
}

impl Catalog {
    pub async fn register_upload(&self, key: KeyId, node: &str) -> Result<UploadId> {
        let id = UploadId::generate();
        query("INSERT INTO uploads VALUES ($1, $2, $3, $4, NULL)")
            .bind(id.to_string())
            .bind(key.to_string())
            .bind(node)
            .bind(now())
            .execute(&self.pool)
            .await?;
        Ok(id)
    }

    /// Commits an upload that is no snapshot, but that a later one will build on.
    pub async fn commit_upload(&self, upload: &Upload) -> Result<()> {
        let mut tx = self.begin().await?;
        commit(&mut tx, upload).await?;
        Ok(tx.commit().await?)
    }

    /// The newest packs under `key`, leaving out those too small to be worth fetching an index.
    pub async fn recent_packs(&self, key: KeyId, limit: u32) -> Result<Vec<PackId>> {
        let rows = query("SELECT id FROM packs WHERE key_id = $1 AND bytes > 1000000 ORDER BY created_at DESC LIMIT $2")
            .bind(key.to_string())
            .bind(i64::from(limit))
            .fetch_all(&self.pool)
            .await?;
        rows.iter().map(|row| row.text("id")).collect()
    }
}

pub(super) async fn commit(tx: &mut Transaction, upload: &Upload) -> Result<()> {
    query("UPDATE uploads SET committed_at = $2 WHERE id = $1")
        .bind(upload.id.to_string())
        .bind(now())
        .execute(&mut **tx)
        .await?;
    for (pack, bytes) in &upload.packs {
        query(
            "INSERT INTO packs SELECT $1, id, key_id, $2, committed_at FROM uploads WHERE id = $3",
        )
        .bind(pack.to_string())
        .bind(bytes.cast_signed())
        .bind(upload.id.to_string())
        .execute(&mut **tx)
        .await?;
    }
    Ok(())
}
