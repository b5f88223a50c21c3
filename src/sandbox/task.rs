//! The task that owns one sandbox on this node.
//!
//! It alone touches the sandbox's VM. It runs the sandbox's operations in order,
//! and between them watches for a dead VM, a full disk and the node's shutdown.

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use futures::FutureExt;
use prometheus::{HistogramVec, IntCounter, IntCounterVec, histogram_opts, opts};
use tokio::sync::{Notify, mpsc};
use tracing::Instrument;

use super::machine::Machine;
use super::memory::Reservation;
use super::registry::{Presence, Sandboxes};
use crate::catalog::{
    Catalog, CatalogError, Operation, Ownership, Sandbox, Setback, SetbackReason, SnapshotReason,
    State,
};
use crate::failure::Failure;
use crate::ids::SandboxId;
use crate::telemetry::register;
use crate::volume::Claim;

const RETRY_AFTER: Duration = Duration::from_secs(1);

static OPERATIONS: LazyLock<IntCounterVec> = LazyLock::new(|| {
    register(IntCounterVec::new(
        opts!("thawbox_operations_total", "Operations that ended here."),
        &["kind", "state"],
    ))
});
static OPERATION_SECONDS: LazyLock<HistogramVec> = LazyLock::new(|| {
    let buckets = vec![
        0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 180.0,
    ];
    register(HistogramVec::new(
        histogram_opts!(
            "thawbox_operation_seconds",
            "How long operations ran.",
            buckets
        ),
        &["kind"],
    ))
});
pub(super) static PRESSURE_PAUSES: LazyLock<IntCounter> = LazyLock::new(|| {
    register(IntCounter::new(
        "thawbox_pressure_pauses_total",
        "Sandboxes paused for want of disk space.",
    ))
});

/// A sandbox that has a VM here.
pub(super) struct Live {
    pub machine: Machine,
    pub memory: Reservation,
    pub ownership: Ownership,
    /// Running or paused, as its tenant last asked.
    pub state: State,
    /// Stopped for want of disk space.
    pub held: bool,
}

pub(super) struct Task {
    pub node: Arc<Sandboxes>,
    pub id: SandboxId,
    pub live: Option<Live>,
}

pub(super) async fn run(
    node: Arc<Sandboxes>,
    id: SandboxId,
    mut nudged: mpsc::Receiver<()>,
    relieve: Arc<Notify>,
) {
    let mut task = Task {
        node: node.clone(),
        id,
        live: None,
    };
    let supervised = async {
        loop {
            let serving = AssertUnwindSafe(task.serve(&mut nudged, &relieve)).catch_unwind();
            match node.abandoned.run_until_cancelled(serving).await {
                Some(Ok(())) if node.is_draining() || node.retire(id, &mut nudged) => return,
                Some(Ok(())) => {}
                None => return task.stop().await,
                // Without this, the catalog would wait for ever for a task that is gone.
                Some(Err(_panic)) => {
                    task.stop().await;
                    let why = "its node met an internal error";
                    let _ = insist(|| node.host.catalog.write_off(&node.host.node, Some(id), why))
                        .await;
                }
            }
        }
    };
    supervised
        .instrument(tracing::error_span!(parent: None, "sandbox", sandbox_id = %id))
        .await;
}

impl Task {
    pub fn catalog(&self) -> &Catalog {
        &self.node.host.catalog
    }

    /// Returns once the sandbox has neither a VM nor work here.
    async fn serve(&mut self, nudged: &mut mpsc::Receiver<()>, relieve: &Notify) {
        let node = self.node.clone();
        loop {
            if let Err(failure) = self.run_operations().await {
                tracing::error!(error = %failure, "cannot run the sandbox's operations");
            }
            let Some(live) = &self.live else { return };
            tokio::select! {
                biased;
                how = live.machine.ended() => self.lose(how).await,
                () = node.draining.cancelled() => self.save_for_shutdown().await,
                _ = nudged.recv() => {}
                () = relieve.notified() => self.relieve().await,
                () = tokio::time::sleep(RETRY_AFTER), if live.held => self.relieve().await,
            }
        }
    }

    async fn run_operations(&mut self) -> Result<(), Failure> {
        let node = self.node.clone();
        self.record().await?;
        while !node.is_draining()
            && let Some(operation) = node
                .host
                .catalog
                .start_next(self.id, &node.host.node)
                .await?
        {
            let span = tracing::error_span!(
                parent: None,
                "operation",
                sandbox_id = %self.id,
                operation_id = %operation.id,
                request_id = operation.request_id,
            );
            self.run_operation(&operation).instrument(span).await?;
        }
        Ok(())
    }

    async fn run_operation(&mut self, operation: &Operation) -> Result<(), Failure> {
        let (began, kind) = (Instant::now(), operation.action.kind());
        self.release_hold().await;
        let outcome = self.perform(operation).await;
        let seconds = began.elapsed().as_secs_f64();
        match &outcome {
            Ok(outcome) => tracing::info!(
                kind,
                seconds,
                added_bytes = outcome.added_bytes,
                "operation succeeded"
            ),
            Err(failure) => tracing::warn!(kind, seconds, error = %failure, "operation failed"),
        }
        OPERATIONS
            .with_label_values(&[
                kind,
                if outcome.is_ok() {
                    "succeeded"
                } else {
                    "failed"
                },
            ])
            .inc();
        OPERATION_SECONDS
            .with_label_values(&[kind])
            .observe(seconds);
        Ok(insist(|| self.catalog().finish_operation(operation.id, &outcome)).await?)
    }

    /// The sandbox as the catalog has it. A VM that the catalog no longer gives to this node is discarded.
    pub async fn record(&mut self) -> Result<Sandbox, Failure> {
        let record = insist(|| self.catalog().sandbox(self.id))
            .await?
            .ok_or_else(|| Failure::not_found("sandbox", self.id))?;
        if self
            .live
            .as_ref()
            .is_some_and(|live| live.ownership != record.ownership())
        {
            tracing::warn!("discarding a VM that this node no longer owns");
            self.stop().await;
        }
        Ok(record)
    }

    /// Tells the rest of the node, and then the catalog, what state the VM is in.
    pub async fn announce(&self) -> Result<(), Failure> {
        let Some(Live {
            machine,
            ownership,
            state,
            held,
            ..
        }) = &self.live
        else {
            return Ok(());
        };
        let presence = Presence {
            state: *state,
            held: *held,
            network: machine.network(),
            unsaved: machine.unsaved(),
        };
        self.node.publish(self.id, Some(presence));
        let setback = (*held && *state == State::Running).then(|| Setback {
            reason: SetbackReason::DiskPressure,
            message:
                "its node is short of disk space; it goes on once its writes are in the bucket"
                    .into(),
        });
        let state = if *held { State::Paused } else { *state };
        Ok(insist(|| {
            self.catalog()
                .set_state(*ownership, state, setback.as_ref())
        })
        .await?)
    }

    pub async fn stop(&mut self) {
        self.node.publish(self.id, None);
        if let Some(live) = self.live.take() {
            live.machine.stop().await;
            drop(live.memory);
            self.node.surroundings.population_changed();
        }
    }

    async fn lose(&mut self, how: String) {
        tracing::error!(how, "the sandbox's VM died");
        let Some(ownership) = self.live.as_ref().map(|live| live.ownership) else {
            return;
        };
        self.stop().await;
        let message =
            format!("its VM died, and what it did after its newest snapshot is lost: {how}");
        let setback = Setback {
            reason: SetbackReason::RuntimeLost,
            message,
        };
        // This fails only if the sandbox was already taken from this node.
        let _ = insist(|| self.catalog().give_up(ownership, &setback)).await;
    }

    async fn save_for_shutdown(&mut self) {
        self.release_hold().await;
        let saving = async {
            let record = self.record().await?;
            self.save(&record, SnapshotReason::Suspend, None).await
        };
        match saving.await {
            Ok(snapshot) => tracing::info!(snapshot_id = %snapshot.id, "suspended for shutdown"),
            Err(failure) => {
                tracing::warn!(error = %failure, "cannot suspend for shutdown yet");
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }

    /// Stops the guest until what it has written is in the bucket, or until there is room again.
    async fn relieve(&mut self) {
        if self.node.host.make_room(Claim::Hoard).is_err() {
            self.hold(true).await;
            if let Some(live) = &mut self.live
                && let Err(failure) = live.machine.spill().await
            {
                return tracing::warn!(error = %failure, "cannot move the sandbox's writes to the bucket yet");
            }
        }
        self.release_hold().await;
    }

    async fn release_hold(&mut self) {
        self.hold(false).await;
    }

    async fn hold(&mut self, held: bool) {
        let Some(live) = self.live.as_mut().filter(|live| live.held != held) else {
            return;
        };
        live.held = held;
        live.machine.set_frozen(held);
        if held {
            tracing::warn!(
                unsaved_bytes = live.machine.unsaved().bytes(),
                "paused for want of disk space"
            );
            PRESSURE_PAUSES.inc();
        }
        // This fails only if the sandbox was taken from this node, which the next `record` finds.
        let _ = self.announce().await;
    }
}

/// Repeats a call on the catalog whose failure would leave it at odds with what has already happened.
pub(super) async fn insist<T, F: Future<Output = Result<T, CatalogError>>>(
    write: impl Fn() -> F,
) -> Result<T, CatalogError> {
    loop {
        match write().await {
            Err(error @ CatalogError::Sql(_)) => tracing::warn!(%error, "waiting for the catalog"),
            settled => return settled,
        }
        tokio::time::sleep(RETRY_AFTER).await;
    }
}
