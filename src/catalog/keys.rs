//! Changes of what wraps a tenant's data key, and the keys that a recovery could not use.
//!
//! The catalog holds no wrapping. It lets one change run at a time, and gives each a higher number.

use std::time::Duration;

use super::db::query;
use super::rows::{Row, micros};
use super::{Catalog, Result, Tenant};
use crate::ids::TenantId;
use crate::keys::KeyId;

/// After this a change counts as abandoned. Should it go on, its number is too low to matter.
const CHANGE_WITHIN: Duration = Duration::from_secs(60);

impl Catalog {
    /// The tenant's data key, and whether a recovery has yet to read what it seals.
    pub async fn key_standing(&self, tenant: TenantId) -> Result<Option<(KeyId, bool)>> {
        let row = query(
            "SELECT key_id, (SELECT COUNT(*) FROM unrecovered_keys u WHERE u.key_id = t.key_id) AS unrecovered
             FROM tenants t WHERE id = $1",
        );
        let row = row
            .bind(tenant.to_string())
            .fetch_optional(&self.db)
            .await?;
        row.map(|row| Ok((row.text("key_id")?, row.flag("unrecovered")?)))
            .transpose()
    }

    /// The highest number that a wrapping of the key can have, or `None` if its tenant is, or is being, erased.
    pub async fn newest_wrapping(&self, key: KeyId) -> Result<Option<u64>> {
        let row = query(
            "SELECT COALESCE(c.number, 0) AS number FROM tenants t LEFT JOIN key_changes c ON c.tenant_id = t.id
             WHERE t.key_id = $1 AND NOT EXISTS (SELECT 1 FROM erasures WHERE tenant_id = t.id)",
        );
        let row = row.bind(key.to_string()).fetch_optional(&self.db).await?;
        row.map(|row| row.number("number")).transpose()
    }

    /// The keys that have ever been wrapped anew.
    pub async fn changed_keys(&self) -> Result<Vec<KeyId>> {
        let rows =
            query("SELECT key_id FROM tenants WHERE id IN (SELECT tenant_id FROM key_changes)");
        let rows = rows.fetch_all(&self.db).await?;
        rows.iter().map(|row| row.text("key_id")).collect()
    }

    pub async fn unrecovered_keys(&self) -> Result<Vec<KeyId>> {
        let rows = query("SELECT key_id FROM unrecovered_keys");
        let rows = rows.fetch_all(&self.db).await?;
        rows.iter().map(|row| row.text("key_id")).collect()
    }

    /// Returns a number above `present` and above any that may be in use, unless a change is under way.
    pub async fn begin_key_change(&self, tenant: &Tenant, present: u64) -> Result<Option<u64>> {
        let row = query(
            "INSERT INTO key_changes (tenant_id, number, begun_at) SELECT id, $2, $3 FROM tenants WHERE id = $1
             ON CONFLICT (tenant_id) DO UPDATE SET begun_at = $3,
                 number = CASE WHEN key_changes.number < $2 THEN $2 ELSE key_changes.number + 1 END
             WHERE key_changes.begun_at IS NULL OR ABS(key_changes.begun_at - $3) >= $4
             RETURNING number",
        );
        let row = row.bind(tenant.id.to_string()).bind(present + 1);
        let row = row.bind(self.now()).bind(micros(CHANGE_WITHIN));
        let row = row.fetch_optional(&self.db).await?;
        row.map(|row| row.number("number")).transpose()
    }

    /// Says whether no other change has begun since that one.
    pub async fn end_key_change(&self, tenant: &Tenant, number: u64) -> Result<bool> {
        let write =
            query("UPDATE key_changes SET begun_at = NULL WHERE tenant_id = $1 AND number = $2");
        let write = write.bind(tenant.id.to_string()).bind(number);
        Ok(write.execute(&self.db).await? == 1)
    }

    /// Ends a change that surely stored nothing, and gives its number back: nodes would take that for
    /// a wrapping that they had missed. It must not be repeated, since the next change has the same number.
    pub async fn withdraw_key_change(&self, tenant: &Tenant, number: u64) -> Result<()> {
        let write = query(
            "UPDATE key_changes SET begun_at = NULL, number = number - 1 WHERE tenant_id = $1 AND number = $2",
        );
        let write = write.bind(tenant.id.to_string()).bind(number);
        write.execute(&self.db).await.map(drop)
    }
}
