//! Work that any one node does for all. A claim only saves effort: two may still overlap.

use std::time::Duration;

use super::db::query;
use super::rows::micros;
use super::{Catalog, Result};

impl Catalog {
    /// Says yes to one node in each `every`.
    pub async fn claim_chore(&self, name: &str, every: Duration) -> Result<bool> {
        // A claim from a clock that was far ahead does not count.
        let claim = query(
            "INSERT INTO chores (name, claimed_at) SELECT $1, $2
             WHERE NOT EXISTS (SELECT 1 FROM chores WHERE name = $1 AND ABS(claimed_at - $2) < $3)
             ON CONFLICT (name) DO UPDATE SET claimed_at = $2 WHERE ABS(chores.claimed_at - $2) >= $3",
        );
        let claim = claim.bind(name).bind(self.now()).bind(micros(every));
        Ok(claim.execute(&self.hasty).await? == 1)
    }
}
