//! What a simulation's referee reads, by queries that share nothing with the collector's.

use super::db::query;
use super::rows::Row;
use super::{Catalog, Result};
use crate::ids::SnapshotId;
use crate::store::{PackId, RootId};

impl Catalog {
    /// The snapshots that anyone could still start a sandbox from, with their roots.
    pub async fn usable_snapshots(&self) -> Result<Vec<(SnapshotId, RootId)>> {
        let rows = query(
            "SELECT id, root FROM snapshots WHERE deleted_at IS NULL OR id IN (SELECT head FROM sandboxes)
                 OR id IN (SELECT snapshot_id FROM operations WHERE completed_at IS NULL)
             ORDER BY id",
        );
        let rows = rows.fetch_all(&self.db).await?;
        rows.iter()
            .map(|row| Ok((row.text("id")?, row.text("root")?)))
            .collect()
    }

    pub async fn condemned_packs(&self) -> Result<Vec<PackId>> {
        let rows = query("SELECT id FROM packs WHERE state = 'condemned'")
            .fetch_all(&self.db)
            .await?;
        rows.iter().map(|row| row.text("id")).collect()
    }
}
