//! Sessions: what an attach token opens, on any node.

use jiff::Timestamp;

use super::db::query;
use super::idempotency::{self, Idempotency};
use super::rows::{Row, json};
use super::{Catalog, Result};
use crate::guest::protocol::ProcessSpec;
use crate::ids::{ProcessId, SandboxId, TenantId};

#[derive(Clone, Debug)]
pub struct Session {
    /// The process's own id in the session that starts it. Forks share process ids, so later sessions get their own.
    pub id: ProcessId,
    pub tenant: TenantId,
    pub sandbox: SandboxId,
    pub process: ProcessId,
    /// The command, if it has yet to start.
    pub start: Option<ProcessSpec>,
    pub created_at: Timestamp,
}

impl Catalog {
    /// Returns the session's id, or that of an earlier one with the same key.
    pub async fn add_session(
        &self,
        session: &Session,
        key: Option<&Idempotency>,
    ) -> Result<ProcessId> {
        let mut tx = self.begin().await?;
        if let Some(earlier) = idempotency::bind(&mut tx, session.tenant, key, session.id).await? {
            return Ok(earlier);
        }
        query("INSERT INTO sessions (id, tenant_id, sandbox_id, process_id, start_json, created_at) VALUES ($1, $2, $3, $4, $5, $6)")
            .bind(session.id.to_string())
            .bind(session.tenant.to_string())
            .bind(session.sandbox.to_string())
            .bind(session.process.to_string())
            .bind(session.start.as_ref().map(json))
            .bind(session.created_at.as_microsecond())
            .execute(&mut tx)
            .await?;
        tx.commit().await?;
        Ok(session.id)
    }

    pub async fn session(&self, id: ProcessId) -> Result<Option<Session>> {
        let row = query("SELECT tenant_id, sandbox_id, process_id, start_json, created_at FROM sessions WHERE id = $1")
            .bind(id.to_string())
            .fetch_optional(&self.db)
            .await?;
        row.map(|row| {
            Ok(Session {
                id,
                tenant: row.text("tenant_id")?,
                sandbox: row.text("sandbox_id")?,
                process: row.text("process_id")?,
                start: row.json("start_json")?,
                created_at: row.time("created_at")?,
            })
        })
        .transpose()
    }

    /// Says whether the command may be sent to the guest in `epoch`, and keeps it from any other.
    pub async fn try_session(&self, id: ProcessId, epoch: u64) -> Result<bool> {
        let write = query("UPDATE sessions SET tried_epoch = $2 WHERE id = $1 AND start_json IS NOT NULL AND (tried_epoch IS NULL OR tried_epoch = $2)")
            .bind(id.to_string())
            .bind(epoch);
        Ok(write.execute(&self.db).await? == 1)
    }

    /// Keeps the command from starting from now on, and says whether it still could.
    pub async fn disarm_session(&self, sandbox: SandboxId, id: ProcessId) -> Result<bool> {
        let write = query("UPDATE sessions SET start_json = NULL WHERE id = $1 AND sandbox_id = $2 AND start_json IS NOT NULL")
            .bind(id.to_string())
            .bind(sandbox.to_string());
        Ok(write.execute(&self.db).await? == 1)
    }
}
