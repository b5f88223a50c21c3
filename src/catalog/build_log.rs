//! What a build has done so far, and what its commands have printed.
//!
//! Lines are kept in batches, since a compiler prints thousands a second.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::builds::require_open;
use super::db::query;
use super::rows::{Row, json, words};
use super::{BuildStep, Catalog, Result};
use crate::ids::BuildId;

/// How many batches one read looks at.
const BATCHES_A_READ: u32 = 32;

words!(#[schema(as = BuildLogStream)] LogStream {
    /// Thawbox's own words.
    Build = "build",
    Stdout = "stdout",
    Stderr = "stderr",
    /// The last line, which says why the build fails. It can be read just before the build has ended.
    Failure = "failure",
});

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = BuildLogLine)]
pub struct LogLine {
    /// From 1.
    pub number: u64,
    pub at: Timestamp,
    pub step: usize,
    pub stream: LogStream,
    pub text: String,
}

impl Catalog {
    /// Refuses once the build must stop. It can be repeated with the same lines, or with more.
    pub async fn report_build(
        &self,
        id: BuildId,
        steps: Option<&[BuildStep]>,
        lines: &[LogLine],
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        let tenant = require_open(&mut tx, id).await?;
        if let Some(steps) = steps {
            let write = query("UPDATE builds SET steps_json = $2 WHERE id = $1");
            let write = write.bind(id.to_string()).bind(json(&steps));
            write.execute(&mut tx).await?;
        }
        if let Some(last) = lines.last() {
            query(
                "INSERT INTO build_log (build_id, last_number, tenant_id, lines_json) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
            )
            .bind(id.to_string())
            .bind(last.number)
            .bind(tenant.to_string())
            .bind(json(&lines))
            .execute(&mut tx)
            .await?;
        }
        tx.commit().await
    }

    /// The next lines, at most `limit`. It may give fewer though more follow, but not none.
    pub async fn build_log(
        &self,
        id: BuildId,
        mut after: u64,
        limit: usize,
    ) -> Result<Vec<LogLine>> {
        let rows = query(
            "SELECT lines_json FROM build_log WHERE build_id = $1 AND last_number > $2 ORDER BY last_number LIMIT $3",
        );
        let rows = rows.bind(id.to_string()).bind(after).bind(BATCHES_A_READ);
        let mut lines = Vec::new();
        for row in rows.fetch_all(&self.db).await? {
            // A batch whose reply was lost is in the next one too.
            for line in row.json::<Vec<LogLine>>("lines_json")? {
                if line.number > after && lines.len() < limit {
                    after = line.number;
                    lines.push(line);
                }
            }
        }
        Ok(lines)
    }
}
