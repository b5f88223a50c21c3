//! Keeps each pool at its size: ends the VMs that it should not have, and warms those that it lacks.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use futures::FutureExt;
use tokio::task::JoinSet;

use super::plan::{Want, allot};
use super::{ON_DEMAND, Pool, Pools, Warm};
use crate::catalog::{PoolKey, PoolSize, Release};
use crate::failure::Failure;

use crate::template::{BASE, DEFAULT_SHAPE, Reference};
use crate::volume::Claim;

/// Until an operator says otherwise.
const BASE_POOL: PoolSize = PoolSize { min: 1, max: 8 };

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Lets the sandbox that took a VM run its first command before the refill wants the CPU.
const REFILL_DELAY: Duration = Duration::from_millis(300);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// Refills use at most one core in this many, and the sandboxes keep the rest.
const CORES_PER_REFILL: usize = 4;

type Refills = JoinSet<(PoolKey, Result<Warm, Failure>)>;

impl Pools {
    pub async fn keep(&self) -> Infallible {
        let mut refills = Refills::new();
        loop {
            if let Err(failure) = self.tend(&mut refills).await {
                tracing::warn!(error = %failure, "cannot size the pools");
            }
            tokio::select! {
                Some(Ok((key, warmed))) = refills.join_next() => self.stock(key, warmed),
                _ = tokio::time::timeout(LOOK_EVERY, self.changed.notified()) => {}
            }
        }
    }

    /// Brings in what operators have set, and returns the release that each pool should now hold.
    pub async fn refresh(&self) -> Result<BTreeMap<PoolKey, Release>, Failure> {
        let base = PoolKey {
            template: Reference::latest(BASE).to_string(),
            shape: DEFAULT_SHAPE,
        };
        let mut sizes = BTreeMap::from([(base, BASE_POOL)]);
        sizes.extend(self.host.catalog.pool_sizes().await?);
        let keys: Vec<_> = {
            let (mut pools, now) = (self.pools.lock(), Instant::now());
            for key in sizes.keys() {
                pools.entry(key.clone()).or_insert_with_key(Pool::new);
            }
            pools.retain(|key, pool| {
                pool.size = sizes.get(key).copied().unwrap_or(ON_DEMAND);
                let peak = pool.demand.peak(now);
                pool.series
                    .target
                    .set(peak.min(pool.size.max).max(pool.size.min).into());
                sizes.contains_key(key) || peak > 0 || pool.filling > 0 || !pool.ready.is_empty()
            });
            pools.keys().cloned().collect()
        };
        let mut releases = BTreeMap::new();
        for key in keys {
            if let Ok(reference) = key.template.parse()
                && let Some(release) = self.templates.find(&reference).await?
            {
                releases.insert(key, release);
            }
        }
        Ok(releases)
    }

    async fn tend(&self, refills: &mut Refills) -> Result<(), Failure> {
        let releases = self.refresh().await?;
        let may_grow = self.host.make_room(Claim::Growth).is_ok();
        let most_refills = std::thread::available_parallelism()
            .map_or(1, |cores| cores.get().div_ceil(CORES_PER_REFILL));
        let spare_mib = self.host.memory.spare_mib();
        let mut unwanted = Vec::new();
        {
            let mut pools = self.pools.lock();
            let wants: Vec<_> = pools
                .iter()
                .map(|(key, pool)| {
                    want(
                        pool,
                        self.host.memory.footprint_mib(key.shape),
                        releases.contains_key(key),
                    )
                })
                .collect();
            for ((key, pool), allotted) in
                pools.iter_mut().zip(allot(&wants, spare_mib, self.limit))
            {
                let release = releases.get(key);
                unwanted.extend(pool.ready.extract_if(.., |warm| {
                    release.is_none_or(|release| release.digest != warm.digest)
                        || warm.machine.ended().now_or_never().is_some()
                }));
                unwanted.extend(pool.ready.drain(pool.ready.len().min(allotted as usize)..));
                pool.count();
                pool.resting_until.take_if(|until| *until <= Instant::now());
                let Some(release) = release.filter(|_| may_grow && pool.resting_until.is_none())
                else {
                    continue;
                };
                while pool.ready.len() + (pool.filling as usize) < allotted as usize
                    && refills.len() < most_refills
                {
                    pool.filling += 1;
                    let (templates, key, release) =
                        (self.templates.clone(), key.clone(), release.clone());
                    refills.spawn(async move {
                        tokio::time::sleep(REFILL_DELAY).await;
                        let machine = templates.warm(&release, key.shape).await;
                        (
                            key,
                            machine.map(|machine| Warm {
                                digest: release.digest,
                                machine,
                            }),
                        )
                    });
                }
            }
        }
        futures::future::join_all(unwanted.into_iter().map(|warm| warm.machine.stop())).await;
        Ok(())
    }

    fn stock(&self, key: PoolKey, warmed: Result<Warm, Failure>) {
        let mut pools = self.pools.lock();
        let Some(pool) = pools.get_mut(&key) else {
            return;
        };
        pool.filling -= 1;
        match warmed {
            Ok(warm) => pool.ready.push(warm),
            Err(failure) => {
                tracing::warn!(template = key.template, error = %failure, "cannot warm a VM");
                pool.resting_until = Some(Instant::now() + REST_AFTER_FAILURE);
            }
        }
        pool.count();
    }
}

fn want(pool: &Pool, mib_each: u64, has_release: bool) -> Want {
    let target = if has_release {
        pool.series.target.get().try_into().unwrap_or(0)
    } else {
        0
    };
    Want {
        min: pool.size.min.min(target),
        target,
        mib_each,
    }
}
