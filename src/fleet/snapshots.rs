//! A tenant's snapshots.

use std::sync::Arc;

use super::Fleet;
use crate::catalog::{SnapshotRecord, Window};
use crate::failure::Failure;
use crate::ids::{SandboxId, SnapshotId, TenantId};
use crate::store::Snapshot;

impl Fleet {
    pub async fn snapshot(
        &self,
        tenant: TenantId,
        id: SnapshotId,
    ) -> Result<SnapshotRecord, Failure> {
        let found = self.catalog().snapshot(id).await?;
        found
            .filter(|found| found.tenant == tenant && !found.deleted)
            .ok_or_else(|| Failure::not_found("snapshot", id))
    }

    pub async fn list_snapshots(
        &self,
        tenant: TenantId,
        of: Option<SandboxId>,
        window: Window,
    ) -> Result<Vec<SnapshotRecord>, Failure> {
        if let Some(sandbox) = of {
            self.sandbox(tenant, sandbox).await?;
        }
        Ok(self.catalog().snapshots(tenant, of, window).await?)
    }

    pub async fn delete_snapshot(&self, tenant: TenantId, id: SnapshotId) -> Result<(), Failure> {
        self.snapshot(tenant, id).await?;
        Ok(self.catalog().delete_snapshot(id).await?)
    }

    pub async fn open_snapshot(
        &self,
        tenant: TenantId,
        id: SnapshotId,
    ) -> Result<Arc<Snapshot>, Failure> {
        self.host.open(self.snapshot(tenant, id).await?.root).await
    }
}
