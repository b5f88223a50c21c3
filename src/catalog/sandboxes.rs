//! Sandboxes and their owners.
//!
//! A sandbox has at most one owner. Whatever an owner writes names its
//! generation, and is refused if that has moved on.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sqlx::query;
use sqlx::sqlite::{SqliteQueryResult, SqliteRow};

use super::rows::{Row, json, now, words};
use super::{Catalog, CatalogError, Result, Transaction, Window};
use crate::ids::{SandboxId, SnapshotId, TenantId};

words!(#[schema(as = SandboxState)] State {
    Creating = "creating",
    Running = "running",
    Paused = "paused",
    Suspending = "suspending",
    Suspended = "suspended",
    Restoring = "restoring",
    Failed = "failed",
    Deleted = "deleted",
});

words!(SetbackReason {
    DiskPressure = "disk_pressure",
    RuntimeLost = "runtime_lost",
    StartFailed = "start_failed",
});

/// Why a sandbox is in a state that nobody asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Setback {
    pub reason: SetbackReason,
    pub message: String,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, utoipa::ToSchema,
)]
#[schema(as = Resources)]
pub struct Shape {
    pub vcpu: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

pub type Metadata = BTreeMap<String, serde_json::Value>;

/// What never changes about a sandbox.
#[derive(Clone, Debug)]
pub struct SandboxSpec {
    pub name: String,
    pub template: String,
    pub template_digest: String,
    pub shape: Shape,
    pub env: BTreeMap<String, String>,
    pub metadata: Metadata,
}

#[derive(Clone, Debug)]
pub struct Sandbox {
    pub id: SandboxId,
    pub tenant: TenantId,
    pub spec: SandboxSpec,
    pub state: State,
    pub setback: Option<Setback>,
    pub owner: Option<String>,
    pub generation: u64,
    /// The snapshot that it would wake from.
    pub head: Option<SnapshotId>,
    pub emulated: bool,
    pub created_at: Timestamp,
    pub updated_at: Timestamp,
}

/// An owner's right to write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ownership {
    pub sandbox: SandboxId,
    pub generation: u64,
}

impl Ownership {
    pub(super) fn confirm(self, write: SqliteQueryResult) -> Result<()> {
        (write.rows_affected() == 1)
            .then_some(())
            .ok_or(CatalogError::StaleOwner(self.sandbox))
    }
}

impl Sandbox {
    pub fn ownership(&self) -> Ownership {
        Ownership {
            sandbox: self.id,
            generation: self.generation,
        }
    }

    fn from_row(row: SqliteRow) -> Result<Self> {
        Ok(Self {
            id: row.text("id")?,
            tenant: row.text("tenant_id")?,
            spec: SandboxSpec {
                name: row.text("name")?,
                template: row.text("template")?,
                template_digest: row.text("template_digest")?,
                shape: row.json("shape_json")?,
                env: row.json("env_json")?,
                metadata: row.json("metadata_json")?,
            },
            state: row.text("state")?,
            setback: row.json("setback_json")?,
            owner: row.maybe_text("owner")?,
            generation: row.number("generation")?,
            head: row.maybe_text("head")?,
            emulated: row.number::<u8>("emulated")? != 0,
            created_at: row.time("created_at")?,
            updated_at: row.time("updated_at")?,
        })
    }
}

impl Catalog {
    /// Finds a deleted sandbox too.
    pub async fn sandbox(&self, id: SandboxId) -> Result<Option<Sandbox>> {
        let row = query("SELECT * FROM sandboxes WHERE id = $1").bind(id.to_string());
        row.fetch_optional(&self.pool)
            .await?
            .map(Sandbox::from_row)
            .transpose()
    }

    pub async fn sandboxes(&self, tenant: TenantId, window: Window) -> Result<Vec<Sandbox>> {
        let rows = query(
            "SELECT * FROM sandboxes WHERE tenant_id = $1 AND state <> 'deleted' AND ($2 IS NULL OR id < $2)
             ORDER BY id DESC LIMIT $3",
        )
        .bind(tenant.to_string())
        .bind(window.before)
        .bind(i64::from(window.limit));
        rows.fetch_all(&self.pool)
            .await?
            .into_iter()
            .map(Sandbox::from_row)
            .collect()
    }

    /// Makes `node` the owner of a sandbox that has none, and has had none since `last`.
    pub async fn take(
        &self,
        last: Ownership,
        node: &str,
        state: State,
        emulated: bool,
    ) -> Result<Ownership> {
        let write = query(
            "UPDATE sandboxes SET owner = $3, generation = generation + 1, state = $4, setback_json = 'null',
                 emulated = $5, updated_at = $6
             WHERE id = $1 AND generation = $2 AND owner IS NULL",
        )
        .bind(last.sandbox.to_string())
        .bind(last.generation.cast_signed())
        .bind(node)
        .bind(state.to_string())
        .bind(i64::from(emulated))
        .bind(now());
        last.confirm(write.execute(&self.hasty).await?)?;
        Ok(Ownership {
            generation: last.generation + 1,
            ..last
        })
    }

    pub async fn set_state(
        &self,
        owner: Ownership,
        state: State,
        setback: Option<&Setback>,
    ) -> Result<()> {
        let write = query("UPDATE sandboxes SET state = $3, setback_json = $4, updated_at = $5 WHERE id = $1 AND generation = $2")
            .bind(owner.sandbox.to_string())
            .bind(owner.generation.cast_signed())
            .bind(state.to_string())
            .bind(json(&setback))
            .bind(now());
        owner.confirm(write.execute(&self.hasty).await?)
    }

    /// Gives up a sandbox that no longer runs: it is suspended at its head, or has failed.
    pub async fn give_up(&self, owner: Ownership, setback: &Setback) -> Result<()> {
        let mut tx = self.begin().await?;
        super::endings::give_up(&mut tx, owner, setback).await?;
        Ok(tx.commit().await?)
    }

    /// Deletes a sandbox, with the snapshots that were not asked for by name.
    pub async fn delete_sandbox(&self, owner: Ownership) -> Result<()> {
        let mut tx = self.begin().await?;
        let write = query(
            "UPDATE sandboxes SET state = 'deleted', owner = NULL, head = NULL, generation = generation + 1, updated_at = $3
             WHERE id = $1 AND generation = $2",
        )
        .bind(owner.sandbox.to_string())
        .bind(owner.generation.cast_signed())
        .bind(now());
        owner.confirm(write.execute(&mut *tx).await?)?;
        query("UPDATE snapshots SET deleted_at = $2 WHERE sandbox_id = $1 AND reason <> 'checkpoint' AND deleted_at IS NULL")
            .bind(owner.sandbox.to_string())
            .bind(now())
            .execute(&mut *tx)
            .await?;
        Ok(tx.commit().await?)
    }
}

pub(super) async fn insert(
    tx: &mut Transaction,
    id: SandboxId,
    tenant: TenantId,
    spec: &SandboxSpec,
    head: Option<SnapshotId>,
) -> Result<()> {
    query("INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 'creating', 'null', NULL, 0, $9, 0, $10, $10)")
        .bind(id.to_string())
        .bind(tenant.to_string())
        .bind(&spec.name)
        .bind(&spec.template)
        .bind(&spec.template_digest)
        .bind(json(&spec.shape))
        .bind(json(&spec.env))
        .bind(json(&spec.metadata))
        .bind(head.map(String::from))
        .bind(now())
        .execute(&mut **tx)
        .await?;
    Ok(())
}

pub(super) async fn release(
    tx: &mut Transaction,
    owner: Ownership,
    setback: Option<&Setback>,
) -> Result<()> {
    let write = query(
        "UPDATE sandboxes SET owner = NULL, generation = generation + 1, setback_json = $3, updated_at = $4,
             state = CASE WHEN head IS NULL THEN 'failed' ELSE 'suspended' END
         WHERE id = $1 AND generation = $2",
    )
    .bind(owner.sandbox.to_string())
    .bind(owner.generation.cast_signed())
    .bind(json(&setback))
    .bind(now());
    owner.confirm(write.execute(&mut **tx).await?)
}
