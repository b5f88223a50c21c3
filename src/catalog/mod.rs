//! Who owns what, in SQL.
//!
//! Every rule that two nodes could race over is one transaction here. Nothing outside this module
//! sees a query or a row. A reply can be lost, so a write that must not be left in doubt can be repeated.

mod actions;
mod api_keys;
mod audit;
mod build_cache;
mod build_log;
mod build_plans;
mod builds;
#[cfg(test)]
mod census;
mod chores;
mod collection;
mod commits;
mod db;
mod deadlines;
mod endings;
mod erasure;
mod fixtures;
mod halting;
mod hosting;
mod idempotency;
mod inputs;
mod keys;
mod leases;
mod lifetimes;
mod location;
mod migrations;
mod network;
mod network_log;
mod nodes;
mod notes;
mod operations;
mod overview;
mod owners;
mod pins;
mod pools;
mod pruning;
mod queue;
mod quotas;
mod recovery;
mod releases;
mod replacements;
mod rows;
mod sandboxes;
mod secrets;
mod sessions;
mod snapshots;
mod storage;
mod templates;
mod tenants;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod uploads;
mod usage;
mod verification;

use std::time::{Duration, Instant};

pub use actions::{Action, Outcome, Replica};
pub use api_keys::{ApiKey, Caller, Credential, Role};
pub use audit::{AuditEntry, AuditFilter, AuditOutcome};
pub use build_log::{LogLine, LogStream};
pub use build_plans::BuildPlan;
pub use builds::{Build, BuildState, BuildStep, NewRelease, Product, StepState};
pub use collection::{PackRow, PackState, SCAN_PAGE, Standing};
pub use commits::{Departure, NewSnapshot, Sequel};
#[cfg(test)]
pub use db::Faults;
pub use db::within_share;
pub use deadlines::Expiry;
pub use erasure::Erasure;
pub use fixtures::Fixtures;
pub use hosting::Hosting;
pub use idempotency::Idempotency;
pub use inputs::Input;
pub use leases::{Beat, Joined, Registration, Term};
pub use lifetimes::{DeadlineAction, GRACE, LONGEST_LIFETIME, Lifetime, LifetimeChange, Timers};
pub use location::Location;
pub use network::{Governed, PolicySource};
pub use network_log::LogFilter;
pub use nodes::{Load, Node, NodeMode, NodeStatus};
pub use notes::{Note, SandboxRow, SnapshotRow, Strangers};
pub use operations::{Operation, Submission};
pub use overview::{Overview, StorageOverview};
pub use owners::Ownership;
pub use pins::Pinned;
pub use pools::{PoolKey, PoolSize};
pub use queue::Run;
pub use quotas::{Demand, InUse, Quotas};
pub use recovery::{Holdings, Pulse, Restoration, WholeRoot};
pub use releases::{Command, Owner, Release, ReleaseSettings};
pub use sandboxes::{
    Defaults, Failover, IdleAction, Metadata, Policy, PortAccess, Sandbox, SandboxSpec, Setback,
    SetbackReason, Shape, State,
};
pub use secrets::{MOST_SECRETS, Secret, SecretChange, Unstored};
pub use sessions::Session;
pub use snapshots::{SnapshotKind, SnapshotReason, SnapshotRecord};
pub use templates::Template;
pub use tenants::{FIRST_TENANT, Tenant, TenantState};
pub use uploads::Upload;
pub use usage::{Amounts, Hour, Tally, UsageReport, UsageRow, UsageWindow};

use crate::clock::Clock;
use crate::ids::{OperationId, SandboxId, SnapshotId};
use crate::store::PackId;
use db::{Db, Mode, Transaction, query};
use rows::Row;

const CONNECTIONS: usize = 8;
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How long a start waits for a catalog that another node has locked.
const OPEN_WITHIN: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    /// The same call may work later. If it was a write, it may have taken effect.
    #[error("the catalog cannot be used: {0}")]
    Unavailable(sqlx::Error),
    #[error("the catalog refused a query: {0}")]
    Refused(sqlx::Error),
    #[error("the catalog's column {column} holds something unreadable: {problem}")]
    Damaged {
        column: &'static str,
        problem: String,
    },
    #[error("the catalog has schema version {0}, which is too new for this node: upgrade the node")]
    TooNew(usize),
    #[error("{0} no longer belongs to this node")]
    StaleOwner(SandboxId),
    #[error("{0} no longer falls to this node")]
    StaleRun(OperationId),
    #[error("this node was out of touch for too long, and the fleet has gone on without it")]
    WrittenOff,
    #[error("{} packs that a snapshot needs are being collected", .0.len())]
    PacksGone(Vec<PackId>),
    #[error("{0} has been deleted")]
    Collected(String),
    #[error("this Idempotency-Key was used for a different request")]
    KeyReused,
    /// The request is against a rule for its tenant.
    #[error(transparent)]
    Denied(#[from] crate::failure::Failure),
    #[error("{sandbox} is suspended and would wake from {snapshot}: wake or delete it first")]
    SnapshotInUse {
        snapshot: SnapshotId,
        sandbox: SandboxId,
    },
}

impl From<sqlx::Error> for CatalogError {
    fn from(error: sqlx::Error) -> Self {
        use sqlx::Error::{ColumnDecode, ColumnNotFound, Database, Encode, RowNotFound};
        let lasting = match &error {
            Database(cause) if cause.kind() != sqlx::error::ErrorKind::Other => true,
            // SQLite's plain error, and PostgreSQL's classes of bad data, bad SQL and too much.
            Database(cause) => cause.code().is_some_and(|code| {
                code == "1" || code.len() == 5 && matches!(&code[..2], "22" | "42" | "54")
            }),
            other => matches!(
                other,
                RowNotFound | ColumnNotFound(_) | ColumnDecode { .. } | Encode(_)
            ),
        };
        if lasting {
            Self::Refused(error)
        } else {
            Self::Unavailable(error)
        }
    }
}

type Result<T> = std::result::Result<T, CatalogError>;

/// Up to `limit` items of a list that runs from the newest, starting below the id `before`.
pub struct Window {
    pub before: Option<String>,
    pub limit: u32,
}

impl Window {
    /// Every id sorts below the first page's bound, so that one plan serves every page.
    fn below(&self) -> &str {
        self.before.as_deref().unwrap_or("zzz")
    }
}

#[derive(Clone)]
pub struct Catalog {
    db: Db,
    hasty: Db,
    /// Has a connection of its own, so that no burst of requests delays a renewal.
    leases: Db,
    operation_ended: tokio::sync::broadcast::Sender<OperationId>,
}

impl Catalog {
    /// Opens the catalog, and creates or migrates it. Several nodes may do so at once.
    pub async fn open(location: &Location) -> Result<Self> {
        let db = Db::new(location, CONNECTIONS);
        let give_up_at = Instant::now() + OPEN_WITHIN;
        loop {
            match migrations::migrate(&db, migrations::MIGRATIONS).await {
                // SQLite's busy, which does not wait while a node switches the file to WAL, and PostgreSQL's locks.
                Err(CatalogError::Unavailable(sqlx::Error::Database(error)))
                    if matches!(error.code().as_deref(), Some("5" | "55P03" | "40P01"))
                        && Instant::now() < give_up_at =>
                {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                migrated => break migrated?,
            }
        }
        Ok(Self {
            hasty: db.hasty(),
            leases: Db::new(location, 1).hasty(),
            db,
            operation_ended: tokio::sync::broadcast::Sender::new(256),
        })
    }

    /// Asks the database something, and changes nothing.
    pub async fn reach(location: &Location) -> Result<()> {
        query("SELECT 1")
            .execute(&Db::new(location, 1))
            .await
            .map(drop)
    }

    pub fn clock(&self) -> &Clock {
        &self.db.clock
    }

    pub async fn close(&self) {
        for db in [&self.leases, &self.hasty, &self.db] {
            db.close().await;
        }
    }

    async fn begin(&self) -> Result<Transaction> {
        self.db.begin(Mode::Shared).await
    }

    async fn begin_hasty(&self) -> Result<Transaction> {
        self.hasty.begin(Mode::Shared).await
    }

    async fn begin_alone(&self) -> Result<Transaction> {
        self.db.begin(Mode::Alone).await
    }

    /// In microseconds, as columns hold it.
    fn now(&self) -> i64 {
        self.clock().now().as_microsecond()
    }

    /// Repeats a call whose failure would leave the catalog at odds with what has already happened.
    pub async fn insist<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            match call().await {
                Err(error @ CatalogError::Unavailable(_)) => {
                    tracing::warn!(%error, "waiting for the catalog");
                }
                settled => return settled,
            }
            // A simulation passes the time itself.
            if matches!(self.clock(), Clock::System) {
                tokio::time::sleep(RETRY_AFTER).await;
            }
        }
    }

    pub async fn setting<T: rows::Text>(&self, name: &'static str) -> Result<Option<T>> {
        let row = query("SELECT value FROM settings WHERE name = $1").bind(name);
        let row = row.fetch_optional(&self.db).await?;
        row.map(|row| row.text("value")).transpose()
    }

    /// Sets a value that is set once for the whole fleet, and returns whichever came first.
    pub async fn settle<T: rows::Text + ToString>(
        &self,
        name: &'static str,
        proposal: T,
    ) -> Result<T> {
        query("INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(name)
            .bind(proposal.to_string())
            .execute(&self.db)
            .await?;
        Ok(self.setting(name).await?.ok_or(sqlx::Error::RowNotFound)?)
    }
}
