//! A catalog as SQL that both databases load, so that one copy can stand for what a release left.

use crate::catalog::db::{Db, Mode, query};
use crate::catalog::migrations::MIGRATIONS;
use crate::catalog::rows::Row;
use crate::catalog::{Catalog, Location};

pub struct Dump {
    /// Every migration that had run.
    pub schema: String,
    /// The table `settings`, which no migration makes, and the rows of all tables.
    pub rows: String,
}

impl Dump {
    /// `catalog` must be on SQLite.
    pub async fn of(catalog: &Catalog) -> Self {
        let settings = "SELECT sql || ';' AS line FROM sqlite_master WHERE name = 'settings'";
        let mut rows = lines(catalog, settings.into()).await;
        // In the order of their making, so that each comes after those that it refers to.
        let tables = "SELECT name AS line FROM sqlite_master WHERE type = 'table' ORDER BY rowid";
        for table in lines(catalog, tables.into()).await {
            let columns = format!("SELECT name AS line FROM pragma_table_info('{table}')");
            let columns = lines(catalog, columns).await;
            let values: Vec<_> = columns.iter().map(|it| format!("quote({it})")).collect();
            let values = format!(
                "SELECT {} AS line FROM {table}",
                values.join(" || ', ' || ")
            );
            let values = lines(catalog, values).await;
            if !values.is_empty() {
                let (columns, values) = (columns.join(", "), values.join("),\n("));
                rows.push(format!(
                    "INSERT INTO {table} ({columns}) VALUES\n({values});"
                ));
            }
        }
        Self {
            schema: MIGRATIONS.concat(),
            rows: rows.join("\n\n") + "\n",
        }
    }

    /// Fills an empty database, with no help from this build's migrations.
    pub async fn load(self, location: &Location) {
        let db = Db::new(location, 1);
        let mut tx = db.begin(Mode::Alone).await.unwrap();
        for script in [self.schema, self.rows] {
            tx.script(script.leak()).await.unwrap();
        }
        tx.commit().await.unwrap();
        db.close().await;
    }

    /// Whether this build's migrations begin with exactly those that had run.
    pub fn has_our_migrations(&self) -> bool {
        (1..=MIGRATIONS.len()).any(|count| MIGRATIONS[..count].concat() == self.schema)
    }
}

async fn lines(catalog: &Catalog, select: String) -> Vec<String> {
    let rows = query(select).fetch_all(&catalog.db).await.unwrap();
    rows.iter().map(|row| row.text("line").unwrap()).collect()
}
