//! The schema's versions.
//!
//! During an upgrade, old nodes serve from the schema of new ones. So a migration only adds tables,
//! indexes, and columns that may be null or have a default. One that must do more raises the floor,
//! and comes a release after the last build that it shuts out.

use std::time::Duration;

use super::db::{Db, Mode, Transaction, query};
use super::rows::Row;
use super::{CatalogError, Result};

/// Migration `n` takes the schema from version `n` to the next. One that was released never changes.
pub const MIGRATIONS: &[&str] = &[include_str!("schema.sql")];

/// The oldest version whose build can work on the newest.
const FLOOR: usize = 1;

/// The fleet waits meanwhile, but an index on a large table takes time.
const PATIENCE: Duration = Duration::from_secs(600);

/// Any number of nodes may do this at once. A crash leaves the old schema.
pub async fn migrate(db: &Db, migrations: &[&'static str]) -> Result<()> {
    let mut tx = db.with_patience(PATIENCE).begin(Mode::Alone).await?;
    tx.script("CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)")
        .await?;
    let version = read(&mut tx, "schema_version").await?;
    let floor = read(&mut tx, "schema_floor").await?;
    if floor > migrations.len() {
        return Err(CatalogError::TooNew(version));
    }
    if version < migrations.len() {
        for migration in &migrations[version..] {
            tx.script(migration).await?;
        }
        for (name, value) in [
            ("schema_version", migrations.len()),
            ("schema_floor", FLOOR),
        ] {
            query("INSERT INTO settings (name, value) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET value = $2")
                .bind(name)
                .bind(value.to_string())
                .execute(&mut tx)
                .await?;
        }
    }
    tx.commit().await
}

async fn read(tx: &mut Transaction, name: &str) -> Result<usize> {
    let row = query("SELECT value FROM settings WHERE name = $1").bind(name);
    let row = row.fetch_optional(tx).await?;
    row.map_or(Ok(0), |row| row.text("value"))
}
