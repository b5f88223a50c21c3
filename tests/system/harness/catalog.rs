//! Changes a fleet's catalog behind its nodes' backs, for what one machine cannot bring about.

use sqlx::{AssertSqlSafe, Connection, SqliteConnection};

use super::Fleet;

impl Fleet {
    pub fn edit_catalog(&self, sql: &str) {
        let file = self.master_key_file().with_file_name("catalog.db");
        let editing = async {
            let mut catalog =
                SqliteConnection::connect(&format!("sqlite://{}", file.display())).await?;
            sqlx::raw_sql(AssertSqlSafe(format!("BEGIN IMMEDIATE; {sql}; COMMIT")))
                .execute(&mut catalog)
                .await?;
            catalog.close().await
        };
        tokio::runtime::Runtime::new()
            .unwrap()
            .block_on(editing)
            .unwrap();
    }
}
