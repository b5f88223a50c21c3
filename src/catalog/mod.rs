//! Who owns what, in SQL.
//!
//! Every rule that two nodes could race over is one transaction here. Nothing
//! outside this module sees a query or a row.

mod endings;
mod idempotency;
mod nodes;
mod operations;
mod pools;
mod rows;
mod sandboxes;
mod sessions;
mod snapshots;
mod templates;
mod tenants;
#[cfg(test)]
mod tests;
mod uploads;

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePool, SqlitePoolOptions, SqliteSynchronous,
};
use sqlx::{Sqlite, query, query_scalar};

pub use idempotency::Idempotency;
pub use nodes::{Node, Registration};
pub use operations::{Action, Operation, Outcome, Submission};
pub use pools::{PoolKey, PoolSize};
pub use sandboxes::{
    Metadata, Ownership, Sandbox, SandboxSpec, Setback, SetbackReason, Shape, State,
};
pub use sessions::Session;
pub use snapshots::{SnapshotReason, SnapshotRecord};
pub use templates::Release;
pub use tenants::{Caller, Role};
pub use uploads::Upload;

use crate::ids::{SandboxId, SnapshotId};

const BUSY_TIMEOUT: Duration = Duration::from_secs(20);
const SQLITE_BUSY: &str = "5";

/// Migration `n` takes the schema from version `n` to the next.
const MIGRATIONS: [&str; 1] = [include_str!("schema.sql")];

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("the catalog cannot be used: {0}")]
    Sql(#[from] sqlx::Error),
    #[error("the catalog's column {column} holds something unreadable: {problem}")]
    Damaged {
        column: &'static str,
        problem: String,
    },
    #[error("the catalog has schema version {0}, which is newer than this node: upgrade the node")]
    TooNew(usize),
    #[error("{0} no longer belongs to this node")]
    StaleOwner(SandboxId),
    #[error("this Idempotency-Key was used for a different request")]
    KeyReused,
    #[error("{sandbox} is suspended and would wake from {snapshot}: wake or delete it first")]
    SnapshotInUse {
        snapshot: SnapshotId,
        sandbox: SandboxId,
    },
}

type Result<T> = std::result::Result<T, CatalogError>;
type Transaction = sqlx::Transaction<'static, Sqlite>;

/// Up to `limit` items of a list that runs from the newest, starting below the id `before`.
pub struct Window {
    pub before: Option<String>,
    pub limit: u32,
}

#[derive(Clone)]
pub struct Catalog {
    pool: SqlitePool,
    /// Commits without waiting for the disk. It is for what a power cut would undo anyway: it ends every
    /// node that shares the file, with their VMs. Any later commit through `pool` makes these durable too.
    hasty: SqlitePool,
    operation_ended: std::sync::Arc<tokio::sync::Notify>,
}

impl Catalog {
    /// Opens the catalog, and creates or migrates it. Several nodes may do so at once.
    pub async fn open(file: &Path) -> Result<Self> {
        create_private(file).map_err(sqlx::Error::Io)?;
        let options = SqliteConnectOptions::new()
            .filename(file)
            .journal_mode(SqliteJournalMode::Wal)
            // A suspend is reported as durable once its commit returns.
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(BUSY_TIMEOUT);
        let connect = |options| {
            SqlitePoolOptions::new()
                .max_connections(8)
                .test_before_acquire(false)
                .connect_lazy_with(options)
        };
        let catalog = Self {
            hasty: connect(options.clone().synchronous(SqliteSynchronous::Normal)),
            pool: connect(options),
            operation_ended: Default::default(),
        };
        // SQLite does not wait, as it otherwise would, for a node that is switching the file to WAL.
        let give_up_at = Instant::now() + BUSY_TIMEOUT;
        loop {
            match catalog.migrate().await {
                Err(CatalogError::Sql(sqlx::Error::Database(error)))
                    if error.code().as_deref() == Some(SQLITE_BUSY)
                        && Instant::now() < give_up_at =>
                {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                }
                migrated => return migrated.map(|()| catalog),
            }
        }
    }

    async fn migrate(&self) -> Result<()> {
        let mut tx = self.begin().await?;
        query("CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)")
            .execute(&mut *tx)
            .await?;
        let version: Option<String> =
            query_scalar("SELECT value FROM settings WHERE name = 'schema_version'")
                .fetch_optional(&mut *tx)
                .await?;
        let version = version.map_or(Ok(0), |text| rows::parse("schema_version", &text))?;
        for migration in MIGRATIONS
            .get(version..)
            .ok_or(CatalogError::TooNew(version))?
        {
            sqlx::raw_sql(*migration).execute(&mut *tx).await?;
        }
        query("INSERT INTO settings VALUES ('schema_version', $1) ON CONFLICT (name) DO UPDATE SET value = $1")
            .bind(MIGRATIONS.len().to_string())
            .execute(&mut *tx)
            .await?;
        Ok(tx.commit().await?)
    }

    /// Folds SQLite's log into the catalog's file, if no other node has it open.
    pub async fn close(&self) {
        self.hasty.close().await;
        self.pool.close().await;
    }

    async fn begin(&self) -> Result<Transaction> {
        begin_on(&self.pool).await
    }

    pub async fn setting<T: rows::Text>(&self, name: &'static str) -> Result<Option<T>> {
        let value: Option<String> = query_scalar("SELECT value FROM settings WHERE name = $1")
            .bind(name)
            .fetch_optional(&self.pool)
            .await?;
        value.map(|text| rows::parse(name, &text)).transpose()
    }

    /// Sets a value that is set once for the whole fleet, and returns whichever came first.
    pub async fn settle<T: rows::Text + ToString>(
        &self,
        name: &'static str,
        proposal: T,
    ) -> Result<T> {
        query("INSERT INTO settings VALUES ($1, $2) ON CONFLICT DO NOTHING")
            .bind(name)
            .bind(proposal.to_string())
            .execute(&self.pool)
            .await?;
        Ok(self.setting(name).await?.ok_or(sqlx::Error::RowNotFound)?)
    }
}

/// Takes the write lock at once: SQLite fails a reader that turns writer, instead of waiting.
async fn begin_on(pool: &SqlitePool) -> Result<Transaction> {
    Ok(pool.begin_with("BEGIN IMMEDIATE").await?)
}

/// The catalog holds sandboxes' variables, so only its owner may read it.
fn create_private(file: &Path) -> std::io::Result<()> {
    if let Some(folder) = file.parent() {
        std::fs::create_dir_all(folder)?;
    }
    // Never opens a file that exists: closing it would drop this process's SQLite locks.
    match std::fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(file)
    {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
