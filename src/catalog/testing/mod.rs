//! Catalogs for the tests of this module and of those above it.

mod dump;
mod postgres;

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use super::db::query;
use super::{Catalog, Faults, IdleAction, Location, Policy, Registration, SandboxSpec};
use crate::clock::Clock;
use crate::store::RootId;
use crate::template::DEFAULT_SHAPE;
pub use dump::Dump;
use postgres::Postgres;

#[derive(Clone, Copy)]
pub enum Database {
    Sqlite,
    Postgres,
}

impl Database {
    /// An empty one. SQLite's file goes in `dir`.
    pub fn create(self, dir: &std::path::Path) -> Location {
        static SERVER: LazyLock<Postgres> = LazyLock::new(Postgres::start);
        match self {
            Self::Sqlite => Location::Sqlite(dir.join("catalog.db")),
            Self::Postgres => SERVER.create_database().parse().unwrap(),
        }
    }
}

impl Catalog {
    /// The same connections, on another clock and behind `faults`.
    pub fn simulated(&self, clock: Clock, faults: Option<Arc<dyn Faults>>) -> Self {
        let mut catalog = self.clone();
        for db in [&mut catalog.db, &mut catalog.hasty, &mut catalog.leases] {
            (db.clock, db.faults) = (clock.clone(), faults.clone());
        }
        catalog
    }

    /// Forgets a root and its upload, as a standby that was behind would have.
    pub async fn lose_commit(&self, root: RootId) {
        for sql in [
            "DELETE FROM packs WHERE upload_id = $1",
            "DELETE FROM roots WHERE upload_id = $1",
            "DELETE FROM pins WHERE id = $1",
            "DELETE FROM uploads WHERE id = $1",
        ] {
            query(sql)
                .bind(root.upload().to_string())
                .execute(&self.db)
                .await
                .unwrap();
        }
    }
}

pub fn spec() -> SandboxSpec {
    SandboxSpec {
        name: "one".into(),
        template: "base:latest".into(),
        template_digest: "sha256:0".into(),
        shape: DEFAULT_SHAPE,
        env: Default::default(),
        defaults: super::Defaults {
            user: Some("app".into()),
            workdir: Some("/srv".into()),
        },
        metadata: Default::default(),
        network: None,
        lifetime: Default::default(),
        ports: super::PortAccess {
            public: true,
            host_mask: Some("localhost:${PORT}".into()),
            https: vec![8443],
        },
        policy: Policy {
            checkpoint_interval: Duration::ZERO,
            idle_timeout: Duration::ZERO,
            idle_action: IdleAction::Suspend,
        },
    }
}

/// A new process, in the data directory `home`.
pub fn registration(name: &str, home: &str) -> Registration {
    Registration {
        name: name.into(),
        home: home.into(),
        holder: uuid::Uuid::now_v7().to_string(),
        url: "http://127.0.0.1:1".into(),
        fingerprints: Vec::new(),
        lease: Duration::from_secs(45),
    }
}

pub fn audit_entry(tenant: Option<crate::ids::TenantId>) -> super::AuditEntry {
    super::AuditEntry {
        id: crate::ids::AuditId::generate(),
        at: jiff::Timestamp::UNIX_EPOCH,
        tenant_id: tenant,
        key_id: crate::ids::ApiKeyId::generate(),
        role: super::Role::Member,
        method: "POST".into(),
        route: "/v1/sandboxes".into(),
        path: "/v1/sandboxes".into(),
        target: None,
        outcome: super::AuditOutcome::Abandoned,
        status: None,
        code: None,
        request_id: "request".into(),
        source: None,
        node: "a".into(),
        count: 1,
    }
}
