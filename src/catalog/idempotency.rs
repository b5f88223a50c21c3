//! Idempotency keys. A key is recorded in the same transaction as what its request made.

use jiff::{SignedDuration, Timestamp};
use sqlx::{SqliteExecutor, query};

use super::rows::{Row, Text, now};
use super::{Catalog, CatalogError, Result, Transaction};
use crate::ids::TenantId;

const REMEMBERED_FOR: SignedDuration = SignedDuration::from_hours(24);

pub struct Idempotency {
    pub key: String,
    /// Of the route and the body.
    pub request_digest: String,
}

impl Catalog {
    /// What an earlier request with this key made.
    pub async fn replay<T: Text>(
        &self,
        tenant: TenantId,
        key: Option<&Idempotency>,
    ) -> Result<Option<T>> {
        match key {
            Some(key) => recall(&self.pool, tenant, key).await,
            None => Ok(None),
        }
    }

    /// Forgets old keys, and the sessions that only they could still lead to.
    pub async fn forget_old_requests(&self) -> Result<()> {
        let cutoff = (Timestamp::now() - REMEMBERED_FOR).as_microsecond();
        let mut tx = self.begin().await?;
        query("DELETE FROM idempotency_keys WHERE created_at < $1")
            .bind(cutoff)
            .execute(&mut *tx)
            .await?;
        // A repeat in a key's last moment gets a token that must still find its session.
        let cutoff =
            (Timestamp::now() - REMEMBERED_FOR - SignedDuration::from_hours(1)).as_microsecond();
        query("DELETE FROM sessions WHERE created_at < $1")
            .bind(cutoff)
            .execute(&mut *tx)
            .await?;
        Ok(tx.commit().await?)
    }
}

async fn recall<T: Text>(
    db: impl SqliteExecutor<'_>,
    tenant: TenantId,
    key: &Idempotency,
) -> Result<Option<T>> {
    let row = query("SELECT * FROM idempotency_keys WHERE tenant_id = $1 AND name = $2")
        .bind(tenant.to_string())
        .bind(&key.key);
    match row.fetch_optional(db).await? {
        Some(row) if row.text::<String>("request_digest")? != key.request_digest => {
            Err(CatalogError::KeyReused)
        }
        row => row.map(|row| row.text("made")).transpose(),
    }
}

/// Binds `key` to `made`, unless a request that raced this one has bound it to the id returned.
pub(super) async fn bind<T: Text + ToString>(
    tx: &mut Transaction,
    tenant: TenantId,
    key: Option<&Idempotency>,
    made: T,
) -> Result<Option<T>> {
    let Some(key) = key else { return Ok(None) };
    if let Some(earlier) = recall(&mut **tx, tenant, key).await? {
        return Ok(Some(earlier));
    }
    query("INSERT INTO idempotency_keys VALUES ($1, $2, $3, $4, $5)")
        .bind(tenant.to_string())
        .bind(&key.key)
        .bind(&key.request_digest)
        .bind(made.to_string())
        .bind(now())
        .execute(&mut **tx)
        .await?;
    Ok(None)
}
