//! One connection to either database. All that differs between them is here.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use futures::TryStreamExt;
use sqlx::postgres::{PgConnectOptions, PgRow};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection as _, Either, Executor, PgConnection, Row,
    SqliteConnection,
};

use super::query::Value;
use super::{Mode, Query};
use crate::catalog::Location;

const BUSY_TIMEOUT: Duration = Duration::from_secs(10);

/// Has the server let go of a node that has given up on it, whose connections would otherwise pile up.
const SESSION: &str = "
    SELECT pg_is_in_recovery(), set_config('lock_timeout', '10s', false), set_config('tcp_user_timeout', '10s', false),
        set_config('tcp_keepalives_idle', '15s', false), set_config('tcp_keepalives_interval', '5s', false)";

/// A node that is frozen or cut off inside a transaction would otherwise keep its locks.
macro_rules! begin_with {
    ($lock:literal) => {
        concat!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             SET LOCAL idle_in_transaction_session_timeout = '5s';
             SET LOCAL lock_timeout = '10s';
             SELECT ",
            $lock,
            "(hashtext('thawbox'), hashtext(current_schema()))"
        )
    };
}

#[derive(Clone, Copy)]
pub enum Durability {
    Full,
    Hasty,
}

pub enum Connection {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
}

pub enum Record {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

impl Record {
    pub fn raw_text(&self, column: &str) -> sqlx::Result<Option<&str>> {
        match self {
            Self::Sqlite(row) => row.try_get(column),
            Self::Postgres(row) => row.try_get(column),
        }
    }

    pub fn raw_number(&self, column: &str) -> sqlx::Result<Option<i64>> {
        match self {
            Self::Sqlite(row) => row.try_get(column),
            Self::Postgres(row) => row.try_get(column),
        }
    }
}

/// The two drivers share these calls, but no type.
macro_rules! run {
    ($connection:ident, $sql:expr, $values:expr, $list:expr, $record:path) => {{
        let mut statement = sqlx::query(AssertSqlSafe($sql));
        for value in $values {
            statement = match value {
                Value::Number(number) => statement.bind(*number),
                Value::Text(text) => statement.bind(text.as_deref()),
                Value::List(list) => statement.bind($list(list)),
            };
        }
        let (mut changed, mut records) = (0, Vec::new());
        let mut results = $connection.fetch_many(statement);
        while let Some(result) = results.try_next().await? {
            match result {
                Either::Left(done) => changed += done.rows_affected(),
                Either::Right(row) => records.push($record(row)),
            }
        }
        Ok((changed, records))
    }};
}

impl Connection {
    pub async fn open(location: &Location, durability: Durability) -> sqlx::Result<Self> {
        let file = match location {
            Location::Postgres(options) => return Self::open_postgres(options).await,
            Location::Sqlite(file) => file,
        };
        create_private(file)?;
        let options = SqliteConnectOptions::new()
            .filename(file)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(match durability {
                // A suspend is reported as durable once its commit returns.
                Durability::Full => SqliteSynchronous::Full,
                Durability::Hasty => SqliteSynchronous::Normal,
            })
            .busy_timeout(BUSY_TIMEOUT)
            .disable_statement_logging();
        options.connect().await.map(Self::Sqlite)
    }

    async fn open_postgres(options: &PgConnectOptions) -> sqlx::Result<Self> {
        let mut connection = options.connect().await?;
        let row = connection.fetch_one(sqlx::raw_sql(SESSION)).await?;
        if row.try_get(0)? {
            // What it says of owners may be out of date.
            return Err(std::io::Error::other("the server is a standby").into());
        }
        Ok(Self::Postgres(connection))
    }

    pub async fn begin(&mut self, mode: Mode) -> sqlx::Result<()> {
        let sql = match (&self, mode) {
            // Takes the write lock at once: SQLite fails a reader that turns writer, instead of waiting.
            (Self::Sqlite(_), _) => "BEGIN IMMEDIATE",
            (_, Mode::Shared) => begin_with!("pg_advisory_xact_lock_shared"),
            (_, Mode::Alone) => begin_with!("pg_advisory_xact_lock"),
        };
        self.script(sql).await
    }

    pub async fn script(&mut self, sql: &'static str) -> sqlx::Result<()> {
        match self {
            Self::Sqlite(connection) => connection.execute(sqlx::raw_sql(sql)).await.map(drop),
            Self::Postgres(connection) => connection.execute(sqlx::raw_sql(sql)).await.map(drop),
        }
    }

    pub async fn run(&mut self, query: &Query) -> sqlx::Result<(u64, Vec<Record>)> {
        let (values, as_json) = (&query.values, crate::catalog::rows::json);
        match self {
            Self::Sqlite(sqlite) => {
                run!(sqlite, query.for_sqlite(), values, as_json, Record::Sqlite)
            }
            Self::Postgres(postgres) => {
                run!(postgres, &*query.sql, values, Vec::clone, Record::Postgres)
            }
        }
    }

    /// Folds SQLite's log into the catalog's file, if this is its last connection.
    pub async fn close(self) {
        if let Self::Sqlite(connection) = self {
            let _ = connection.close().await;
        }
    }
}

/// The catalog holds sandboxes' variables, so only its owner may read it.
fn create_private(file: &Path) -> std::io::Result<()> {
    // Closing a file drops this process's SQLite locks on it, so no connection may begin meanwhile.
    static CREATING: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _creating = CREATING.lock();
    if let Some(folder) = file.parent() {
        std::fs::create_dir_all(folder)?;
    }
    let mut options = std::fs::File::options();
    match options.write(true).create_new(true).mode(0o600).open(file) {
        Err(error) if error.kind() != std::io::ErrorKind::AlreadyExists => Err(error),
        _ => Ok(()),
    }
}
