//! Tenants and their API keys. Only a key's digest is stored.

use sqlx::query;

use super::rows::{Row, now, words};
use super::{Catalog, Result};
use crate::ids::{ApiKeyId, TenantId};
use crate::keys::KeyId;

words!(Role { Operator = "operator" });

/// Whoever showed a valid API key.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub tenant: TenantId,
    pub role: Role,
}

impl Catalog {
    pub async fn tenant_named(&self, name: &str) -> Result<Option<TenantId>> {
        let row = query("SELECT id FROM tenants WHERE name = $1")
            .bind(name)
            .fetch_optional(&self.pool)
            .await?;
        row.map(|row| row.text("id")).transpose()
    }

    /// Returns the tenant of that name, which another node may have added first.
    pub async fn add_tenant(&self, name: &str, key: KeyId) -> Result<TenantId> {
        query("INSERT INTO tenants VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
            .bind(TenantId::generate().to_string())
            .bind(name)
            .bind(key.to_string())
            .bind(now())
            .execute(&self.pool)
            .await?;
        Ok(self
            .tenant_named(name)
            .await?
            .ok_or(sqlx::Error::RowNotFound)?)
    }

    /// The key that seals the tenant's pages.
    pub async fn data_key(&self, tenant: TenantId) -> Result<KeyId> {
        let row = query("SELECT key_id FROM tenants WHERE id = $1").bind(tenant.to_string());
        row.fetch_one(&self.pool).await?.text("key_id")
    }

    pub async fn has_api_keys(&self) -> Result<bool> {
        Ok(query("SELECT 1 FROM api_keys LIMIT 1")
            .fetch_optional(&self.pool)
            .await?
            .is_some())
    }

    pub async fn add_api_key(&self, digest: &str, holder: Caller) -> Result<()> {
        query("INSERT INTO api_keys VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING")
            .bind(ApiKeyId::generate().to_string())
            .bind(holder.tenant.to_string())
            .bind(digest)
            .bind(holder.role.to_string())
            .bind(now())
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    pub async fn api_key_holder(&self, digest: &str) -> Result<Option<Caller>> {
        let row = query("SELECT * FROM api_keys WHERE digest = $1")
            .bind(digest)
            .fetch_optional(&self.pool)
            .await?;
        row.map(|row| {
            Ok(Caller {
                tenant: row.text("tenant_id")?,
                role: row.text("role")?,
            })
        })
        .transpose()
    }
}
