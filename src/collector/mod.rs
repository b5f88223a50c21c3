//! The garbage collector: deletes what nothing needs, and compacts what is mostly dead.
//!
//! Its safety rests on the catalog's transactions, never on the grace or on there being one pass at
//! a time. The grace only keeps what was deleted or orphaned for that long. A pass may fail or die
//! at any step, and the next takes up what it left.

mod choice;
mod compaction;
mod metrics;
mod orphans;
mod report;
mod sweep;

use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;

pub use metrics::register as register_metrics;
pub use report::Report;

use crate::catalog::{Catalog, CatalogError, SCAN_PAGE, Term};
use crate::failure::{Code, Failure};
use crate::recovery::Notes;
use crate::store::{Named, Priority, RootId, Store, StoreError};
use crate::vault::Vault;

/// How many rows one transaction changes. Most run alone, and so hold up the whole fleet.
const AT_ONCE: u32 = 200;

/// No pin tells an unfinished object from one that is being written, so only its age can.
const STALE_AFTER: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub struct Options {
    pub dry_run: bool,
    pub grace: Duration,
    /// Whether to free all that can be, and not only what is worth its requests. It surveys every
    /// tenant's packs, even if they have lost few roots.
    pub thorough: bool,
}

#[async_trait::async_trait]
pub trait Nodes: Send + Sync {
    /// Has every node drop its dead pins and leave replaced roots, as far as it can be reached.
    async fn tidy_all(&self);
}

#[derive(Debug, thiserror::Error)]
enum CollectError {
    #[error(
        "the catalog is behind the bucket, as after a restore from a backup: it knows nothing of {0}. \
         Nothing is collected until `thawbox admin recover` has brought it up to date"
    )]
    Behind(String),
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Notes(#[from] Failure),
}

type Result<T> = std::result::Result<T, CollectError>;

/// Makes one pass.
pub async fn collect(
    vault: &Vault,
    nodes: &dyn Nodes,
    options: Options,
) -> std::result::Result<Report, Failure> {
    let report = Report {
        dry_run: options.dry_run,
        grace_seconds: options.grace.as_secs_f64(),
        ..Report::default()
    };
    let mut pass = Pass {
        term: vault.lease.term()?,
        vault,
        nodes,
        options,
        horizon: Timestamp::MAX,
        as_if_gone: HashSet::new(),
        report,
    };
    // No grace means none, even for what another node's fast clock has dated.
    if !options.grace.is_zero() {
        pass.horizon = pass.ago(options.grace);
    }
    let outcome = pass.run().await;
    let mut report = pass.report;
    let deleted: u64 = report
        .by_kind()
        .iter()
        .map(|(_, deleted)| deleted.bytes)
        .sum();
    report.freed_bytes = deleted.saturating_sub(report.compaction.written_bytes);
    metrics::record(&report, &outcome, vault.catalog.clock().now());
    match outcome {
        Ok(()) => Ok(report),
        Err(behind @ CollectError::Behind(_)) => {
            tracing::error!("{behind}");
            Err(Code::FailedPrecondition.because(behind))
        }
        Err(CollectError::Catalog(error)) => Err(error.into()),
        Err(CollectError::Store(error)) => Err(error.into()),
        Err(CollectError::Notes(failure)) => Err(failure),
    }
}

struct Pass<'a> {
    vault: &'a Vault,
    /// In which the pass began.
    term: Term,
    nodes: &'a dyn Nodes,
    options: Options,
    /// What was deleted or written after this is left alone.
    horizon: Timestamp,
    /// The roots that a dry run would have deleted by now.
    as_if_gone: HashSet<RootId>,
    report: Report,
}

impl<'a> Pass<'a> {
    async fn run(&mut self) -> Result<()> {
        let (catalog, for_real) = (self.catalog(), !self.options.dry_run);
        let swept = self.ago(self.options.grace);
        let notes = Notes {
            catalog: catalog.clone(),
            store: self.vault.store.clone(),
            key: self.vault.platform_key,
        };
        let orphans = self.find_orphans().await?;
        if let Some(note) = notes.ahead().await? {
            return Err(CollectError::Behind(format!("notes/{note}")));
        }

        if for_real {
            notes.flush().await?;
            catalog.follow_replacements(AT_ONCE).await?;
        }
        self.nodes.tidy_all().await;
        self.delete_orphans(orphans).await?;
        self.sweep().await?;
        if self.compact().await? && for_real {
            self.sweep().await?;
        }

        let stale_before = self.ago(self.options.grace.max(STALE_AFTER));
        let stale = self.blocking(move |store| store.clear_stale_uploads(stale_before, !for_real));
        match stale.await {
            Ok(stale) => {
                (
                    self.report.stale_uploads.count,
                    self.report.stale_uploads.bytes,
                ) = (stale.uploads, stale.bytes)
            }
            // Not every service or policy lets them be listed.
            Err(error) => self
                .report
                .problems
                .push(format!("cannot clear stale uploads: {error}")),
        }
        if for_real {
            // A tombstone must outlast the orphans that it concerns.
            if catalog.remains_kept_until().await?.is_none() {
                self.report.pruned_rows = catalog.prune(swept).await?;
            }
            notes.fold().await?;
        }
        Ok(())
    }

    fn ago(&self, span: Duration) -> Timestamp {
        let now = self.vault.catalog.clock().now();
        now.checked_sub(span).unwrap_or(Timestamp::MIN)
    }

    async fn delete<I: Named + Send + 'static>(&self, ids: Vec<I>) -> Result<()> {
        // A recovery outwaits every lease, and may then have adopted what was found before it.
        if !self.vault.lease.holds(&self.term) {
            return Err(CatalogError::WrittenOff.into());
        }
        if !self.options.dry_run {
            self.blocking(move |store| store.delete(&ids)).await?;
        }
        Ok(())
    }

    /// Runs the store's calls away from the async runtime, and behind everyone else's requests.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> T + Send + 'static,
    ) -> T {
        let store = self.vault.store.clone();
        let work = move || Priority::Collection.apply(|| work(&store));
        match tokio::task::spawn_blocking(work)
            .await
            .map_err(|error| error.try_into_panic())
        {
            Ok(done) => done,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The node is exiting, and about to drop this pass.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    fn catalog(&self) -> &'a Catalog {
        &self.vault.catalog
    }
}

/// Visits every row of a scan. `visit` returns the row's id, after which the next page begins.
async fn scan<I, R, F>(page: impl Fn(Option<I>) -> F, mut visit: impl FnMut(R) -> I) -> Result<()>
where
    F: Future<Output = std::result::Result<Vec<R>, CatalogError>>,
{
    let mut after = None;
    loop {
        let rows = page(after.take()).await?;
        let is_last = rows.len() < SCAN_PAGE as usize;
        for row in rows {
            after = Some(visit(row));
        }
        if is_last {
            return Ok(());
        }
    }
}
