//! How operations end, above all when nobody is left to end them.

use sqlx::query;

use super::operations::{Action, Outcome, Submission, insert};
use super::rows::{Row, json, now};
use super::sandboxes::{self, Ownership, Setback, SetbackReason, State};
use super::{Result, Transaction};
use crate::failure::{Code, Failure};
use crate::ids::{OperationId, SandboxId};

/// A fork that fails takes its copies with it, whoever records that.
pub async fn finish(
    tx: &mut Transaction,
    id: OperationId,
    outcome: &std::result::Result<Outcome, Failure>,
) -> Result<()> {
    let write = query(
        "UPDATE operations SET outcome_json = $2, progress = '', completed_at = $3, updated_at = $3
         WHERE id = $1 AND completed_at IS NULL",
    )
    .bind(id.to_string())
    .bind(json(outcome))
    .bind(now());
    if write.execute(&mut **tx).await?.rows_affected() == 0 || outcome.is_ok() {
        return Ok(());
    }
    let creates = query("SELECT * FROM operations WHERE part_of = $1").bind(id.to_string());
    for create in creates.fetch_all(&mut **tx).await? {
        let (request_id, node): (String, String) =
            (create.text("request_id")?, create.text("node")?);
        let by = Submission {
            tenant: create.text("tenant_id")?,
            request_id: &request_id,
            node: &node,
            idempotency: None,
            part_of: None,
        };
        insert(
            tx,
            OperationId::generate(),
            create.text("sandbox_id")?,
            &Action::Delete,
            &by,
        )
        .await?;
    }
    Ok(())
}

/// Gives up a sandbox that no longer runs. If it lost work, what was queued for it fails: a suspend
/// or a fork would otherwise succeed with an old snapshot, and nobody would learn of the loss.
pub async fn give_up(tx: &mut Transaction, owner: Ownership, setback: &Setback) -> Result<()> {
    sandboxes::release(tx, owner, Some(setback)).await?;
    if setback.reason != SetbackReason::RuntimeLost {
        return Ok(());
    }
    let open = query("SELECT * FROM operations WHERE sandbox_id = $1 AND completed_at IS NULL")
        .bind(owner.sandbox.to_string());
    for row in open.fetch_all(&mut **tx).await? {
        if row.json::<Action>("action_json")? != Action::Delete {
            finish(
                tx,
                row.text("id")?,
                &Err(Code::OperationFailed.because(&setback.message)),
            )
            .await?;
        }
    }
    Ok(())
}

/// Fails the operations that `node` had begun.
pub async fn abandon(
    tx: &mut Transaction,
    node: &str,
    only: Option<SandboxId>,
    why: &str,
) -> Result<()> {
    let rows = query(
        "SELECT o.id, sandbox_id, generation, state, owner FROM operations o JOIN sandboxes s ON s.id = sandbox_id
         WHERE completed_at IS NULL AND started_at IS NOT NULL AND node = $1 AND ($2 IS NULL OR sandbox_id = $2)",
    )
    .bind(node)
    .bind(only.map(String::from))
    .fetch_all(&mut **tx)
    .await?;
    for row in rows {
        finish(
            tx,
            row.text("id")?,
            &Err(Code::OperationFailed.because(why)),
        )
        .await?;
        // A create that died before it took its sandbox would leave it `creating` for ever.
        if row.text::<State>("state")? == State::Creating
            && row.maybe_text::<String>("owner")?.is_none()
        {
            let nobody = Ownership {
                sandbox: row.text("sandbox_id")?,
                generation: row.number("generation")?,
            };
            let setback = Setback {
                reason: SetbackReason::StartFailed,
                message: why.into(),
            };
            sandboxes::release(tx, nobody, Some(&setback)).await?;
        }
    }
    Ok(())
}
