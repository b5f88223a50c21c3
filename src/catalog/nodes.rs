//! The fleet's nodes, as placement and operators see them.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::db::{Record, query};
use super::rows::{Row, words};
use super::{Catalog, Result, Shape};
use crate::vmm::Fingerprint;

words!(NodeMode {
    Active = "active",
    /// Takes no more sandboxes.
    Cordoned = "cordoned",
    /// Also moves its sandboxes away.
    Draining = "draining",
});

words!(NodeStatus {
    Up = "up",
    /// Has missed renewals of its lease, and keeps its sandboxes for now.
    Late = "late",
    Down = "down",
});

/// What a node had free when it last said.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Load {
    /// Whether it is ready, staying, and not short of disk.
    pub open: bool,
    pub capacity_mib: u64,
    pub reserved_mib: u64,
    /// What its hypervisor needs for each VM, whatever its shape.
    pub extra_mib: u32,
    /// The releases and shapes of which it has a warm VM.
    pub warm: Vec<(String, Shape)>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub url: String,
    pub version: String,
    pub fingerprints: Vec<Fingerprint>,
    pub status: NodeStatus,
    pub mode: NodeMode,
    pub load: Load,
    pub sandboxes: u64,
    pub last_seen_at: Timestamp,
}

const SELECT: &str = "
    SELECT name, url, version, fingerprints_json, present, lease_micros, renewed_at, mode, load_json";
const COUNT: &str = "(SELECT COUNT(*) FROM sandboxes WHERE owner = nodes.name)";

fn node(row: &Record, now: Timestamp) -> Result<Node> {
    let last_seen_at = row.time("renewed_at")?;
    let lease = Duration::from_micros(row.number("lease_micros")?);
    // Three renewals, but a busy host alone can delay those of a short lease.
    let late_after = (lease / 5).max(lease.min(Duration::from_secs(5)));
    let status = match row.flag("present")? {
        false => NodeStatus::Down,
        true if last_seen_at + late_after < now => NodeStatus::Late,
        true => NodeStatus::Up,
    };
    Ok(Node {
        name: row.text("name")?,
        url: row.text("url")?,
        version: row.text("version")?,
        fingerprints: row.json("fingerprints_json")?,
        status,
        mode: row.text("mode")?,
        load: row.json("load_json")?,
        sandboxes: row.number("sandboxes")?,
        last_seen_at,
    })
}

impl Catalog {
    pub async fn node(&self, name: &str) -> Result<Option<Node>> {
        let row = query(format!(
            "{SELECT}, {COUNT} AS sandboxes FROM nodes WHERE name = $1"
        ));
        let row = row.bind(name).fetch_optional(&self.db).await?;
        row.map(|row| node(&row, self.clock().now())).transpose()
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        self.list_nodes(format!(
            "{SELECT}, {COUNT} AS sandboxes FROM nodes ORDER BY name"
        ))
        .await
    }

    /// Those that are not down. Their sandboxes are not counted, which would read every sandbox's row.
    pub async fn present_nodes(&self) -> Result<Vec<Node>> {
        self.list_nodes(format!(
            "{SELECT}, CAST(0 AS BIGINT) AS sandboxes FROM nodes WHERE present = 1 ORDER BY name"
        ))
        .await
    }

    async fn list_nodes(&self, sql: String) -> Result<Vec<Node>> {
        let now = self.clock().now();
        let rows = query(sql).fetch_all(&self.db).await?;
        rows.iter().map(|row| node(row, now)).collect()
    }

    /// The mode outlasts the node's restarts.
    pub async fn set_node_mode(&self, name: &str, mode: NodeMode) -> Result<()> {
        let write = query("UPDATE nodes SET mode = $2 WHERE name = $1");
        write
            .bind(name)
            .bind(mode.to_string())
            .execute(&self.db)
            .await?;
        Ok(())
    }
}
