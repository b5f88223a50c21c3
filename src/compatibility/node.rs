//! As much of a node as it takes to write a fleet's data, or to open it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use jiff::SignedDuration;

use crate::catalog::testing::registration;
use crate::catalog::{Catalog, Load, Location, Registration, Tenant, Term};
use crate::clock::Clock;
use crate::collector::{self, Nodes, Options, Report};
use crate::fleet::found;
use crate::keys::MasterKey;
use crate::store::{Bucket, BucketConfig, CacheConfig};
use crate::template::DEFAULT_SHAPE;
use crate::vault::Vault;
use crate::vmm::Fingerprint;

pub const BUCKET: &str = "bucket";
pub const MASTER_KEY: &str = "master.key";

pub struct Node {
    pub vault: Vault,
    pub master: MasterKey,
}

pub fn fingerprint() -> Fingerprint {
    Fingerprint {
        hypervisor: "qemu".into(),
        version: "7.2".into(),
        accelerator: "tcg".into(),
        cpu: "Westmere-v1,+rdrand at 2.5 GHz".into(),
    }
}

pub fn bucket(dir: &Path) -> Bucket {
    let config = BucketConfig {
        url: format!("file://{}", dir.join(BUCKET).display()),
        ..BucketConfig::default()
    };
    Bucket::connect(&config).unwrap()
}

/// Its clock stands still, `hours` after a fixture's beginning, so that nothing there ever expires.
pub async fn catalog(location: &Location, hours: u64) -> Catalog {
    let clock = Clock::Simulated {
        micros: Arc::new(AtomicU64::new(hours * 3_600_000_000)),
        skew: SignedDuration::ZERO,
    };
    let catalog = Catalog::open(location).await.unwrap();
    catalog.simulated(clock, None)
}

impl Node {
    /// Starts with an empty cache, on the bucket and the master key in `dir`.
    pub async fn start(name: &str, dir: &Path, catalog: Catalog) -> Self {
        let cache = CacheConfig {
            dir: dir.join(format!("cache-{name}")),
            max_bytes: 1 << 30,
        };
        let key_file = dir.join(MASTER_KEY);
        let founded = found(&catalog, bucket(dir), &key_file, true, cache).await;
        let (store, master, platform_key) = founded.unwrap();
        let node = Registration {
            url: format!("http://{name}.example:7000"),
            fingerprints: vec![fingerprint()],
            ..registration(name, name)
        };
        let load = Load {
            open: true,
            capacity_mib: 8192,
            reserved_mib: 512,
            extra_mib: 256,
            warm: vec![("sha256:0".into(), DEFAULT_SHAPE)],
        };
        let vault = Vault::new(catalog, store, platform_key, node);
        vault.lease.join(&load, true).await.unwrap();
        Self { vault, master }
    }

    pub fn catalog(&self) -> &Catalog {
        &self.vault.catalog
    }

    pub fn term(&self) -> Term {
        self.vault.lease.term().unwrap()
    }

    /// Lets a moment pass, so that no two things have the same time.
    pub fn tick(&self) -> jiff::Timestamp {
        let clock = self.catalog().clock();
        if let Clock::Simulated { micros, .. } = clock {
            micros.fetch_add(10_001, Ordering::SeqCst);
        }
        clock.now()
    }

    pub async fn tenant(&self, name: &str) -> Tenant {
        self.catalog().tenant(name).await.unwrap().unwrap()
    }

    /// A pass of the collector that frees all it can.
    pub async fn collect(&self) -> Report {
        let options = Options {
            dry_run: false,
            grace: std::time::Duration::ZERO,
            thorough: true,
        };
        collector::collect(&self.vault, self, options)
            .await
            .unwrap()
    }
}

#[async_trait::async_trait]
impl Nodes for Node {
    async fn tidy_all(&self) {
        self.vault.tidy().await.unwrap();
    }
}
