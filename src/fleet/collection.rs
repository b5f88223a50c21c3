//! When this node collects garbage: when an operator asks, and when its turn comes.

use std::sync::Arc;
use std::time::Duration;

use super::Fleet;
use crate::collector::{self, Nodes, Options, Report};
use crate::failure::{Code, Failure};

/// How often in each interval a node sees whether a pass is due.
const LOOKS_PER_INTERVAL: u32 = 4;

impl Fleet {
    /// The pass goes on if the caller does not wait for it.
    pub async fn collect(
        self: &Arc<Self>,
        dry_run: bool,
        grace: Option<Duration>,
    ) -> Result<Report, Failure> {
        let options = Options {
            dry_run,
            grace: grace.unwrap_or(self.options.gc_grace),
            thorough: true,
        };
        let pass = tokio::spawn(self.clone().pass(options)).await;
        pass.map_err(|panic| Code::Internal.because(panic))?
    }

    pub(super) async fn collect_in_turn(self: Arc<Self>) -> Failure {
        collector::register_metrics();
        let every = self.options.gc_interval;
        if every.is_zero() {
            return std::future::pending().await;
        }
        let duty = move |fleet: Arc<Self>| async move {
            if fleet.unready().is_none() && fleet.catalog().claim_chore("collect", every).await? {
                let options = Options {
                    dry_run: false,
                    grace: fleet.options.gc_grace,
                    thorough: false,
                };
                // On a task of its own, so that a fault in it does not end the node.
                let pass = tokio::spawn(fleet.pass(options)).await;
                pass.map_err(|panic| Code::Internal.because(panic))??;
            }
            Ok(())
        };
        self.repeat("collect garbage", every / LOOKS_PER_INTERVAL, duty)
            .await
    }

    async fn pass(self: Arc<Self>, options: Options) -> Result<Report, Failure> {
        // Two would be safe, but would take twice the memory to do the same work.
        let _only = self.collecting.lock().await;
        let report = collector::collect(&self.host.vault, &*self, options).await?;
        if report.freed_bytes > 0 && !options.dry_run {
            let (freed_bytes, compacted_packs) = (report.freed_bytes, report.compaction.packs);
            tracing::info!(freed_bytes, compacted_packs, "collected garbage");
        }
        Ok(report)
    }
}

#[async_trait::async_trait]
impl Nodes for Fleet {
    async fn tidy_all(&self) {
        if let Err(failure) = Fleet::tidy_all(self).await {
            tracing::warn!(error = %failure, "cannot have the nodes tidy their pins");
        }
    }
}
