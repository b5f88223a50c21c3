//! How operations end, and what becomes of the work of a node that is gone.

use jiff::Timestamp;

use super::db::{Transaction, query};
use super::operations::{Place, SELECT, insert_unasked, operation, parts_of};
use super::owners::release;
use super::rows::{Row, json};
use super::sandboxes::{self, Failover, Sandbox, Setback, SetbackReason, State};
use super::{Action, Outcome, Result};
use crate::failure::{Code, Failure};
use crate::ids::{OperationId, SandboxId};

/// An operation that has seen this many nodes die may be what kills them.
const MOST_ATTEMPTS: u32 = 8;

/// Its sandbox must be locked.
pub async fn finish(
    tx: &mut Transaction,
    id: OperationId,
    outcome: &std::result::Result<Outcome, Failure>,
) -> Result<()> {
    let ended = query(
        "UPDATE operations SET outcome_json = $2, progress = '', completed_at = $3, updated_at = $3
         WHERE id = $1 AND completed_at IS NULL RETURNING sandbox_id, action_json",
    );
    let ended = ended
        .bind(id.to_string())
        .bind(json(outcome))
        .bind(tx.now());
    let (Some(row), Err(failure)) = (ended.fetch_optional(&mut *tx).await?, outcome) else {
        return Ok(());
    };
    match row.json("action_json")? {
        // A create that never took its sandbox would leave it `creating` for ever.
        Action::Create { .. } => {
            let sandbox = sandboxes::lock(tx, row.text("sandbox_id")?).await?;
            if sandbox.state == State::Creating && sandbox.owner.is_none() {
                let setback = Setback::new(SetbackReason::StartFailed, failure);
                release(tx, sandbox.ownership(), Some(&setback)).await?;
            }
        }
        // A fork that fails takes its copies with it, whoever records that.
        Action::Fork { .. } => {
            for create in parts_of(id).fetch_all(&mut *tx).await? {
                let copy = sandboxes::lock(tx, create.text("sandbox_id")?).await?;
                insert_unasked(tx, &copy, &Action::Delete, None, Place::Last).await?;
            }
        }
        _ => {}
    }
    Ok(())
}

/// Sends a sandbox back to its head. What was to save its present fails: it would otherwise
/// succeed with an old snapshot, and nobody would learn of the loss.
pub async fn lose_work(tx: &mut Transaction, sandbox: &Sandbox, setback: &Setback) -> Result<()> {
    release(tx, sandbox.ownership(), Some(setback)).await?;
    sandboxes::begin_epoch(tx, sandbox.id).await?;
    let open = query(format!(
        "{SELECT} WHERE sandbox_id = $1 AND completed_at IS NULL"
    ));
    for row in open
        .bind(sandbox.id.to_string())
        .fetch_all(&mut *tx)
        .await?
    {
        let open = operation(&row)?;
        let hopeless = sandbox.head.is_none() && open.action != Action::Delete;
        let saving =
            open.action.saves_the_present() && !parts_of(open.id).finds_any(&mut *tx).await?;
        if hopeless || saving {
            let lost = Code::OperationFailed.because(&setback.message);
            finish(tx, open.id, &Err(lost)).await?;
        }
    }
    Ok(())
}

/// Frees the sandboxes and operations of a node whose guests cannot have run past `lapsed_at`.
/// Returns the sandboxes that lost work. `tx` must be alone.
pub async fn lose_node(
    tx: &mut Transaction,
    node: &str,
    what_happened: &str,
    lapsed_at: Timestamp,
) -> Result<Vec<SandboxId>> {
    let mut lost = Vec::new();
    let owned = query("SELECT id, owned_since FROM sandboxes WHERE owner = $1 ORDER BY id");
    for row in owned.bind(node).fetch_all(&mut *tx).await? {
        let sandbox = sandboxes::lock(tx, row.text("id")?).await?;
        if matches!(sandbox.state, State::Creating | State::Restoring) {
            // It had yet to run, and the operation that starts it is still open.
            super::owners::put_back(tx, &sandbox).await?;
            continue;
        }
        let message =
            format!("node {node} {what_happened}; what it did after its newest snapshot is lost");
        // Its tenant wanted it to stop, and may have paused it before.
        let leaving_as_asked = sandbox.state == State::Suspending && sandbox.setback.is_none();
        let setback = Setback {
            paused: (sandbox.setback.as_ref())
                .map_or(sandbox.state == State::Paused, |setback| setback.paused)
                || leaving_as_asked,
            ..Setback::new(SetbackReason::NodeLost, message)
        };
        lose_work(tx, &sandbox, &setback).await?;
        lost.push(sandbox.id);
        let (Some(snapshot), Some(restored_to)) = (sandbox.head, sandbox.last_durable_at) else {
            continue;
        };
        let at = Timestamp::from_microsecond(tx.now()).unwrap_or(lapsed_at);
        let unsaved_since = restored_to.max(row.time("owned_since")?);
        let failover = Failover {
            at,
            node: node.into(),
            snapshot_id: snapshot,
            restored_to,
            lost_seconds: at
                .min(lapsed_at)
                .duration_since(unsaved_since)
                .as_secs_f64()
                .max(0.0),
        };
        let note = query("UPDATE sandboxes SET failover_json = $2 WHERE id = $1");
        note.bind(sandbox.id.to_string())
            .bind(json(&failover))
            .execute(&mut *tx)
            .await?;
        if !setback.paused {
            insert_unasked(tx, &sandbox, &Action::Recover, None, Place::First).await?;
        }
    }

    let freed = query(
        "UPDATE operations SET node = NULL, started_at = NULL, placed_at = 0, updated_at = $2
         WHERE node = $1 AND completed_at IS NULL RETURNING id, sandbox_id, attempt",
    );
    for row in freed.bind(node).bind(tx.now()).fetch_all(&mut *tx).await? {
        if row.number::<u32>("attempt")? >= MOST_ATTEMPTS {
            let why = format!("node {node} {what_happened}, and too many had tried before it");
            finish(
                tx,
                row.text("id")?,
                &Err(Code::OperationFailed.because(&why)),
            )
            .await?;
            let sandbox = sandboxes::lock(tx, row.text("sandbox_id")?).await?;
            if sandbox.owner.is_none() && sandbox.is_moving() {
                let setback = Setback::new(SetbackReason::StartFailed, why);
                release(tx, sandbox.ownership(), Some(&setback)).await?;
            }
        }
    }
    Ok(lost)
}
