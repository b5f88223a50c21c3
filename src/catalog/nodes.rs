//! Nodes, their leases, and what becomes of the sandboxes that a node has lost.

use jiff::{SignedDuration, Timestamp};
use sqlx::query;
use sqlx::sqlite::SqliteRow;

use super::endings::{abandon, give_up};
use super::rows::{Row, json, now};
use super::sandboxes::{Ownership, Setback, SetbackReason};
use super::{Catalog, Result};
use crate::ids::SandboxId;
use crate::vmm::Fingerprint;

pub struct Node {
    pub name: String,
    pub url: String,
    pub fingerprints: Vec<Fingerprint>,
    pub alive: bool,
}

/// What a node says of itself.
pub struct Registration<'a> {
    pub name: &'a str,
    pub home: &'a str,
    pub url: &'a str,
    pub fingerprints: &'a [Fingerprint],
}

fn node(row: SqliteRow) -> Result<Node> {
    Ok(Node {
        name: row.text("name")?,
        url: row.text("url")?,
        fingerprints: row.json("fingerprints_json")?,
        alive: row.time("lease_expires_at")? > Timestamp::now(),
    })
}

impl Catalog {
    /// Takes or renews the lease on the node's name, unless a node with another `home` holds it.
    pub async fn lease(&self, node: &Registration<'_>, period: SignedDuration) -> Result<bool> {
        let taken = query(
            "INSERT INTO nodes VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (name) DO UPDATE SET home = $2, url = $3, fingerprints_json = $4, lease_expires_at = $5
             WHERE nodes.home = $2 OR nodes.lease_expires_at <= $6",
        )
        .bind(node.name)
        .bind(node.home)
        .bind(node.url)
        .bind(json(&node.fingerprints))
        .bind((Timestamp::now() + period).as_microsecond())
        .bind(now())
        .execute(&self.pool)
        .await?;
        Ok(taken.rows_affected() == 1)
    }

    pub async fn node(&self, name: &str) -> Result<Option<Node>> {
        let row = query("SELECT * FROM nodes WHERE name = $1").bind(name);
        row.fetch_optional(&self.pool).await?.map(node).transpose()
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        let rows = query("SELECT * FROM nodes ORDER BY name")
            .fetch_all(&self.pool)
            .await?;
        rows.into_iter().map(node).collect()
    }

    pub async fn owned_by(&self, node: &str) -> Result<Vec<SandboxId>> {
        let rows = query("SELECT id FROM sandboxes WHERE owner = $1")
            .bind(node)
            .fetch_all(&self.pool)
            .await?;
        rows.iter().map(|row| row.text("id")).collect()
    }

    /// Records that `node` no longer runs its sandboxes, or `only` that one, and returns them.
    /// Each goes back to its newest snapshot, and the operations that `node` had begun fail.
    pub async fn write_off(
        &self,
        node: &str,
        only: Option<SandboxId>,
        why: &str,
    ) -> Result<Vec<SandboxId>> {
        let mut tx = self.begin().await?;
        abandon(&mut tx, node, only, why).await?;
        let rows = query(
            "SELECT id, generation FROM sandboxes WHERE owner = $1 AND ($2 IS NULL OR id = $2)",
        )
        .bind(node)
        .bind(only.map(String::from))
        .fetch_all(&mut *tx)
        .await?;
        let setback = Setback {
            reason: SetbackReason::RuntimeLost,
            message: why.into(),
        };
        let mut lost = Vec::new();
        for row in rows {
            let ownership = Ownership {
                sandbox: row.text("id")?,
                generation: row.number("generation")?,
            };
            give_up(&mut tx, ownership, &setback).await?;
            lost.push(ownership.sandbox);
        }
        tx.commit().await?;
        Ok(lost)
    }
}
