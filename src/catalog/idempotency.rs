//! Idempotency keys. A key is recorded in the same transaction as what its request made.

use jiff::SignedDuration;

use super::db::{Query, Record, query};
use super::rows::{Row, Text};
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
            Some(key) => made(recall(tenant, key).fetch_optional(&self.db).await?, key),
            None => Ok(None),
        }
    }

    /// Forgets old keys, and the sessions that only they could still lead to.
    pub async fn forget_old_requests(&self) -> Result<()> {
        let cutoff = (self.clock().now() - REMEMBERED_FOR).as_microsecond();
        let mut tx = self.begin().await?;
        query("DELETE FROM idempotency_keys WHERE created_at < $1")
            .bind(cutoff)
            .execute(&mut tx)
            .await?;
        // A repeat in a key's last moment gets a token that must still find its session.
        let cutoff =
            (self.clock().now() - REMEMBERED_FOR - SignedDuration::from_hours(1)).as_microsecond();
        query("DELETE FROM sessions WHERE created_at < $1")
            .bind(cutoff)
            .execute(&mut tx)
            .await?;
        tx.commit().await
    }
}

fn recall(tenant: TenantId, key: &Idempotency) -> Query {
    query("SELECT request_digest, made FROM idempotency_keys WHERE tenant_id = $1 AND name = $2")
        .bind(tenant.to_string())
        .bind(&key.key)
}

fn made<T: Text>(earlier: Option<Record>, key: &Idempotency) -> Result<Option<T>> {
    match earlier {
        Some(row) if row.text::<String>("request_digest")? != key.request_digest => {
            Err(CatalogError::KeyReused)
        }
        row => row.map(|row| row.text("made")).transpose(),
    }
}

/// Binds `key` to `id`, unless a request that raced this one has bound it to the id returned.
pub(super) async fn bind<T: Text + ToString>(
    tx: &mut Transaction,
    tenant: TenantId,
    key: Option<&Idempotency>,
    id: T,
) -> Result<Option<T>> {
    let Some(key) = key else { return Ok(None) };
    let write = query(
        "INSERT INTO idempotency_keys (tenant_id, name, request_digest, made, created_at) VALUES ($1, $2, $3, $4, $5)
         ON CONFLICT DO NOTHING",
    )
    .bind(tenant.to_string())
    .bind(&key.key)
    .bind(&key.request_digest)
    .bind(id.to_string())
    .bind(tx.now());
    if write.execute(&mut *tx).await? == 1 {
        return Ok(None);
    }
    made(recall(tenant, key).fetch_optional(tx).await?, key)
}
