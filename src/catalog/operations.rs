//! Each sandbox's queue of lifecycle operations.
//!
//! Only the oldest open one may run. That falls to the sandbox's owner; with no
//! owner, to the node that the operation names; and if that node is gone, to any.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sqlx::query;
use sqlx::sqlite::SqliteRow;

use super::endings::{abandon, finish};
use super::idempotency::{self, Idempotency};
use super::rows::{Row, json, now};
use super::sandboxes::{self, SandboxSpec, State};
use super::{Catalog, Result, Transaction, begin_on};
use crate::failure::Failure;
use crate::ids::{OperationId, SandboxId, SnapshotId, TenantId};

const MERELY_LATE: SignedDuration = SignedDuration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Action {
    Create {
        cold_boot: bool,
    },
    Pause,
    Suspend,
    Wake {
        node: Option<String>,
        cold_boot: bool,
    },
    Checkpoint {
        label: Option<String>,
    },
    Fork {
        count: u32,
        snapshot: Option<SnapshotId>,
        node: Option<String>,
    },
    Delete,
}

impl Action {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Create { .. } => "create_sandbox",
            Self::Pause => "pause_sandbox",
            Self::Suspend => "suspend_sandbox",
            Self::Wake { .. } => "wake_sandbox",
            Self::Checkpoint { .. } => "checkpoint_sandbox",
            Self::Fork { .. } => "fork_sandbox",
            Self::Delete => "delete_sandbox",
        }
    }
}

/// What an operation that succeeded left behind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub state: State,
    pub snapshot: Option<SnapshotId>,
    pub logical_bytes: u64,
    pub added_bytes: u64,
    pub forks: Vec<SandboxId>,
}

/// Who asks for an operation, and which node is to run it if the sandbox has no owner.
pub struct Submission<'a> {
    pub tenant: TenantId,
    pub request_id: &'a str,
    pub node: &'a str,
    pub idempotency: Option<&'a Idempotency>,
    /// The fork that a create belongs to. If that fails, the new sandbox is deleted.
    pub part_of: Option<OperationId>,
}

#[derive(Clone, Debug)]
pub struct Operation {
    pub id: OperationId,
    pub tenant: TenantId,
    pub sandbox: SandboxId,
    pub request_id: String,
    pub action: Action,
    pub progress: String,
    pub outcome: Option<std::result::Result<Outcome, Failure>>,
    pub created_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub completed_at: Option<Timestamp>,
    pub updated_at: Timestamp,
}

fn operation(row: &SqliteRow) -> Result<Operation> {
    Ok(Operation {
        id: row.text("id")?,
        tenant: row.text("tenant_id")?,
        sandbox: row.text("sandbox_id")?,
        request_id: row.text("request_id")?,
        action: row.json("action_json")?,
        progress: row.text("progress")?,
        outcome: row.json("outcome_json")?,
        created_at: row.time("created_at")?,
        started_at: row.maybe_time("started_at")?,
        completed_at: row.maybe_time("completed_at")?,
        updated_at: row.time("updated_at")?,
    })
}

/// The operations that fall to node `$1` at time `$2`, of sandbox `$3` or of all.
/// One that has started is listed only if its node is gone.
const DUE: &str = "
    SELECT o.* FROM operations o
    JOIN sandboxes s ON s.id = o.sandbox_id
    LEFT JOIN nodes n ON n.name = o.node AND n.lease_expires_at > $2
    WHERE o.completed_at IS NULL AND ($3 IS NULL OR o.sandbox_id = $3)
      AND o.turn = (SELECT MIN(turn) FROM operations WHERE sandbox_id = o.sandbox_id AND completed_at IS NULL)
      AND (o.started_at IS NULL AND COALESCE(s.owner, o.node) = $1 OR s.owner IS NULL AND n.name IS NULL)";

impl Catalog {
    pub async fn operation(&self, id: OperationId) -> Result<Option<Operation>> {
        let row = query("SELECT * FROM operations WHERE id = $1").bind(id.to_string());
        row.fetch_optional(&self.pool)
            .await?
            .as_ref()
            .map(operation)
            .transpose()
    }

    /// Waits for an operation to end. It may run on any node, so this asks, less and less often.
    pub async fn await_operation(
        &self,
        id: OperationId,
        patience: std::time::Duration,
    ) -> Result<Option<Operation>> {
        let began = tokio::time::Instant::now();
        loop {
            let ended_here = self.operation_ended.notified();
            let found = self.operation(id).await?;
            let waited = began.elapsed();
            if waited >= patience || found.as_ref().is_none_or(|found| found.outcome.is_some()) {
                return Ok(found);
            }
            let [soonest, latest] = [10, 250].map(std::time::Duration::from_millis);
            let _ = tokio::time::timeout((waited / 10).clamp(soonest, latest), ended_here).await;
        }
    }

    pub async fn has_open_operations(&self, sandbox: SandboxId) -> Result<bool> {
        let row = query("SELECT 1 FROM operations WHERE sandbox_id = $1 AND completed_at IS NULL")
            .bind(sandbox.to_string());
        Ok(row.fetch_optional(&self.pool).await?.is_some())
    }

    /// Adds a sandbox with the operation that starts it, from `head` or else from its template.
    pub async fn submit_create(
        &self,
        id: SandboxId,
        spec: &SandboxSpec,
        head: Option<SnapshotId>,
        cold_boot: bool,
        by: &Submission<'_>,
    ) -> Result<OperationId> {
        let mut tx = begin_on(&self.hasty).await?;
        sandboxes::insert(&mut tx, id, by.tenant, spec, head).await?;
        enqueue(tx, id, &Action::Create { cold_boot }, by).await
    }

    pub async fn submit(
        &self,
        sandbox: SandboxId,
        action: &Action,
        by: &Submission<'_>,
    ) -> Result<OperationId> {
        enqueue(begin_on(&self.hasty).await?, sandbox, action, by).await
    }

    /// The sandboxes for which `node` has something to do.
    pub async fn due_on(&self, node: &str) -> Result<Vec<SandboxId>> {
        let rows = query(DUE)
            .bind(node)
            .bind(now())
            .bind(None::<String>)
            .fetch_all(&self.pool)
            .await?;
        rows.iter().map(|row| row.text("sandbox_id")).collect()
    }

    /// The open operations of sandboxes whose owner is down, with that owner. One that has
    /// started is listed only after a while, since an owner that was merely late still ends it.
    pub async fn stranded_operations(&self) -> Result<Vec<(Operation, String)>> {
        let rows = query(
            "SELECT o.*, owner FROM operations o JOIN sandboxes s ON s.id = sandbox_id JOIN nodes n ON n.name = owner
             WHERE completed_at IS NULL AND lease_expires_at <= CASE WHEN started_at IS NULL THEN $1 ELSE $2 END",
        );
        let rows = rows
            .bind(now())
            .bind((Timestamp::now() - MERELY_LATE).as_microsecond())
            .fetch_all(&self.pool)
            .await?;
        rows.iter()
            .map(|row| Ok((operation(row)?, row.text("owner")?)))
            .collect()
    }

    /// Starts the sandbox's next operation, if that falls to `node`.
    pub async fn start_next(&self, sandbox: SandboxId, node: &str) -> Result<Option<Operation>> {
        let mut tx = begin_on(&self.hasty).await?;
        let next = loop {
            let due = query(DUE).bind(node).bind(now()).bind(sandbox.to_string());
            let Some(row) = due.fetch_optional(&mut *tx).await? else {
                break None;
            };
            let next = operation(&row)?;
            if next.started_at.is_none() {
                query("UPDATE operations SET node = $2, started_at = $3, updated_at = $3 WHERE id = $1")
                    .bind(next.id.to_string())
                    .bind(node)
                    .bind(now())
                    .execute(&mut *tx)
                    .await?;
                break Some(next);
            }
            let gone: String = row.text("node")?;
            abandon(
                &mut tx,
                &gone,
                Some(sandbox),
                &format!("node {gone} stopped answering"),
            )
            .await?;
        };
        tx.commit().await?;
        Ok(next)
    }

    pub async fn report_progress(&self, id: OperationId, progress: &str) -> Result<()> {
        query("UPDATE operations SET progress = $2, updated_at = $3 WHERE id = $1 AND completed_at IS NULL")
            .bind(id.to_string())
            .bind(progress)
            .bind(now())
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// An operation ends once: one that was written off meanwhile stays failed.
    pub async fn finish_operation(
        &self,
        id: OperationId,
        outcome: &std::result::Result<Outcome, Failure>,
    ) -> Result<()> {
        let mut tx = begin_on(&self.hasty).await?;
        finish(&mut tx, id, outcome).await?;
        tx.commit().await?;
        self.operation_ended.notify_waiters();
        Ok(())
    }
}

/// Commits `tx` with the new operation, or drops it and returns an earlier one with the same key.
async fn enqueue(
    mut tx: Transaction,
    sandbox: SandboxId,
    action: &Action,
    by: &Submission<'_>,
) -> Result<OperationId> {
    let id = OperationId::generate();
    if let Some(earlier) = idempotency::bind(&mut tx, by.tenant, by.idempotency, id).await? {
        return Ok(earlier);
    }
    insert(&mut tx, id, sandbox, action, by).await?;
    tx.commit().await?;
    Ok(id)
}

pub(super) async fn insert(
    tx: &mut Transaction,
    id: OperationId,
    sandbox: SandboxId,
    action: &Action,
    by: &Submission<'_>,
) -> Result<()> {
    query(
        "INSERT INTO operations (id, tenant_id, sandbox_id, turn, request_id, action_json, node, part_of, progress, created_at, updated_at)
         SELECT $1, $2, $3, COALESCE(MAX(turn), 0) + 1, $4, $5, $6, $7, '', $8, $8 FROM operations WHERE sandbox_id = $3",
    )
    .bind(id.to_string())
    .bind(by.tenant.to_string())
    .bind(sandbox.to_string())
    .bind(by.request_id)
    .bind(json(action))
    .bind(by.node)
    .bind(by.part_of.map(String::from))
    .bind(now())
    .execute(&mut **tx)
    .await?;
    Ok(())
}
