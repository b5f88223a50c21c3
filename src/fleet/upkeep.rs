//! What a node does unasked, for as long as it runs.

use std::collections::HashSet;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use prometheus::IntGauge;

use super::Fleet;
use crate::failure::{Code, Failure};
use crate::sandbox::blocking;
use crate::telemetry::register;
use crate::template::{BASE, DEFAULT_SHAPE, Reference, base};
use crate::volume::Claim;

/// Another node's call makes this one look sooner.
const LOOK_FOR_WORK_EVERY: Duration = Duration::from_secs(1);
const MEASURE_DISK_EVERY: Duration = Duration::from_millis(200);
const FORGET_EVERY: Duration = Duration::from_secs(60);
const PREPARE_AGAIN_AFTER: Duration = Duration::from_secs(2);

/// Where the image of `base` comes from, if the fleet has none.
#[derive(Clone)]
pub struct BaseSource {
    pub dir: PathBuf,
    pub mirror: String,
}

impl Fleet {
    /// Returns only when the node cannot go on.
    pub async fn run(self: &Arc<Self>, base: &BaseSource) -> Failure {
        tokio::select! {
            failure = self.keep_lease() => failure,
            Err(failure) = self.prepare(base) => failure,
            never = self.dispatch() => match never {},
            never = self.forget_old_requests() => match never {},
        }
    }

    /// Makes the template `base`, and from then on keeps the pools.
    async fn prepare(self: &Arc<Self>, source: &BaseSource) -> Result<Infallible, Failure> {
        loop {
            match self.prepare_base(source).await {
                Ok(()) => break,
                Err(failure) if failure.code.is_retryable() => {
                    self.report(&format!("waiting: {failure}"))
                }
                Err(failure) => return Err(failure),
            }
            tokio::time::sleep(PREPARE_AGAIN_AFTER).await;
        }
        *self.preparing.lock() = None;
        tracing::info!("ready");
        Ok(self.pools.keep().await)
    }

    async fn prepare_base(self: &Arc<Self>, source: &BaseSource) -> Result<(), Failure> {
        let release = loop {
            if let Some(release) = self.templates.find(&Reference::latest(BASE)).await? {
                break release;
            }
            let (fleet, BaseSource { dir, mirror }) = (self.clone(), source.clone());
            let build = move || {
                base::ensure(&dir, &mirror, &|stage| {
                    fleet.report(&format!("building the template {BASE}: {stage}"))
                })
                .map_err(|error| Code::OperationFailed.because(error))
            };
            let image = blocking(build).await?;
            self.report(&format!("storing the template {BASE}"));
            self.templates.import(BASE, &image).await?;
        };
        let report = async { self.report(&format!("booting the template {BASE}")) };
        self.templates
            .booted(&release, DEFAULT_SHAPE, report)
            .await?;
        Ok(())
    }

    fn report(&self, progress: &str) {
        tracing::info!("{progress}");
        *self.preparing.lock() = Some(progress.into());
    }

    async fn dispatch(&self) -> Infallible {
        loop {
            if let Err(failure) = self.look_for_work().await {
                tracing::warn!(error = %failure, "cannot look for work");
            }
            let _ = tokio::time::timeout(LOOK_FOR_WORK_EVERY, self.peers.bell.notified()).await;
        }
    }

    async fn look_for_work(&self) -> Result<(), Failure> {
        for (operation, owner) in self.catalog().stranded_operations().await? {
            if owner != self.node()
                && let Err(failure) = self
                    .go_on_without(&owner, operation.sandbox, &operation.action)
                    .await
            {
                self.catalog()
                    .finish_operation(operation.id, &Err(failure))
                    .await?;
            }
        }
        let due = self.catalog().due_on(self.node()).await?;
        let owned: HashSet<_> = self
            .catalog()
            .owned_by(self.node())
            .await?
            .into_iter()
            .collect();
        // The task of a sandbox that was taken from this node discards its VM.
        let taken = self
            .sandboxes
            .present()
            .into_iter()
            .filter(|sandbox| !owned.contains(sandbox));
        for sandbox in due.into_iter().chain(taken) {
            self.sandboxes.nudge(sandbox);
        }
        Ok(())
    }

    /// Evicts the cache and relieves heavy writers. It is needed until the last sandbox has left.
    pub async fn watch_disk(self: Arc<Self>) -> Infallible {
        let free = register(IntGauge::new(
            "thawbox_disk_free_bytes",
            "Free space in the data directory.",
        ));
        let unsaved = register(IntGauge::new(
            "thawbox_unsaved_bytes",
            "Disk writes and captured memory that the bucket does not yet hold.",
        ));
        loop {
            if self.host.make_room(Claim::Hoard).is_err() {
                self.sandboxes.relieve_heaviest();
            }
            free.set(self.host.volumes.space().free_bytes().cast_signed());
            unsaved
                .set(tokio::task::block_in_place(|| self.sandboxes.unsaved_bytes()).cast_signed());
            tokio::time::sleep(MEASURE_DISK_EVERY).await;
        }
    }

    async fn forget_old_requests(&self) -> Infallible {
        loop {
            if let Err(error) = self.catalog().forget_old_requests().await {
                tracing::warn!(%error, "cannot forget old idempotency keys");
            }
            tokio::time::sleep(FORGET_EVERY).await;
        }
    }
}
