//! Warm pools: for each template and shape, paused VMs that have run one command.
//!
//! A VM leaves its pool once and never comes back. Pools live in the memory that
//! sandboxes leave free, and reserve none, so they never cause a refusal.

mod demand;
mod keeper;
mod metrics;
mod plan;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::catalog::{PoolKey, PoolSize, SandboxSpec, Shape};
use crate::sandbox::{Host, Machine};
use crate::template::Templates;
use demand::Demand;
use metrics::Series;

/// For a template and shape of which no operator has said anything.
const ON_DEMAND: PoolSize = PoolSize { min: 0, max: 4 };

pub struct Pools {
    host: Arc<Host>,
    templates: Arc<Templates>,
    /// The most VMs in all pools together.
    limit: u32,
    pools: Mutex<BTreeMap<PoolKey, Pool>>,
    /// Rung when a pool may hold more or fewer than it should.
    changed: Notify,
}

struct Pool {
    size: PoolSize,
    demand: Demand,
    ready: Vec<Warm>,
    /// How many are being warmed.
    filling: u32,
    /// Keeps a template that cannot start from being tried without pause.
    resting_until: Option<Instant>,
    series: Series,
}

struct Warm {
    /// Of the release that it runs.
    digest: String,
    machine: Machine,
}

pub struct PoolStatus {
    pub key: PoolKey,
    pub size: PoolSize,
    pub target: u64,
    pub depth: u64,
    pub hits: u64,
    pub misses: u64,
}

impl Pool {
    fn new(key: &PoolKey) -> Self {
        Self {
            size: ON_DEMAND,
            demand: Demand::default(),
            ready: Vec::new(),
            filling: 0,
            resting_until: None,
            series: Series::new(key),
        }
    }

    fn count(&self) {
        self.series
            .depth
            .set(self.ready.len().try_into().unwrap_or(i64::MAX));
    }
}

impl Pools {
    pub fn new(host: Arc<Host>, templates: Arc<Templates>, limit: u32) -> Self {
        Self {
            host,
            templates,
            limit,
            pools: Mutex::default(),
            changed: Notify::new(),
        }
    }

    /// Takes a paused VM for a new sandbox, if one is ready.
    pub fn claim(&self, spec: &SandboxSpec) -> Option<Machine> {
        let mut pools = self.pools.lock();
        // A tag and a digest may name the same release, so any pool of this shape may have one.
        let warm = pools
            .iter_mut()
            .filter(|(key, _)| key.shape == spec.shape)
            .find_map(|(_, pool)| {
                let warm = pool.ready.remove(
                    pool.ready
                        .iter()
                        .position(|warm| warm.digest == spec.template_digest)?,
                );
                pool.count();
                Some(warm)
            });
        let key = PoolKey {
            template: spec.template.clone(),
            shape: spec.shape,
        };
        let pool = pools.entry(key).or_insert_with_key(Pool::new);
        pool.demand.note(Instant::now());
        if warm.is_some() {
            &pool.series.hits
        } else {
            &pool.series.misses
        }
        .inc();
        warm.map(|warm| warm.machine)
    }

    /// Has the pools resized now, not at their next look.
    pub fn reconsider(&self) {
        self.changed.notify_one();
    }

    /// The releases and shapes of which a VM is ready.
    pub fn ready(&self) -> Vec<(String, Shape)> {
        let pools = self.pools.lock();
        let first =
            |(key, pool): (&PoolKey, &Pool)| Some((pool.ready.first()?.digest.clone(), key.shape));
        pools.iter().filter_map(first).collect()
    }

    pub fn status(&self) -> Vec<PoolStatus> {
        let pools = self.pools.lock();
        let status = |(key, pool): (&PoolKey, &Pool)| PoolStatus {
            key: key.clone(),
            size: pool.size,
            target: pool.series.target.get().unsigned_abs(),
            depth: pool.ready.len() as u64,
            hits: pool.series.hits.get(),
            misses: pool.series.misses.get(),
        };
        pools.iter().map(status).collect()
    }

    /// Ends every warm VM. The pools fill again while [`Self::keep`] runs.
    pub async fn empty(&self) {
        let mut stopping = Vec::new();
        for pool in self.pools.lock().values_mut() {
            stopping.extend(pool.ready.drain(..).map(|warm| warm.machine.stop()));
            pool.count();
        }
        futures::future::join_all(stopping).await;
    }
}
