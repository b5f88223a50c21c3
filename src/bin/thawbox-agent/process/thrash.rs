//! Ends a workload that has run out of memory before the kernel would.
//!
//! The kernel kills only when it can reclaim nothing, and it can always evict a
//! page of code that is needed again at once. A guest can crawl like that for
//! minutes. This thread sleeps until workloads reach their limit, and acts only
//! if little is left to evict and what was evicted keeps coming back.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::cgroup::{Events, WORKLOADS, read_numbers};
use crate::error::{Context, Result, log, log_failure};
use crate::sys;

const ROUND: Duration = Duration::from_millis(250);
/// Pages that must be read back within a round.
const MIN_REFAULTS: u64 = 64;
/// After this many, killing one process at a time has evidently not helped.
const MAX_SINGLE_KILLS: u32 = 4;
/// A command with fewer tasks is never ended whole.
const SWARM_TASKS: u64 = 128;

pub fn watch(limit: u64) -> Result<()> {
    let events = Events::open(&Path::new(WORKLOADS).join("memory.events"))?;
    // Listing every task at each kill would hold up a guest that has thousands.
    sys::set("/proc/sys/vm/oom_dump_tasks", 0)?;
    sys::spawn_thread("thrash", move || {
        let mut kills = 0;
        loop {
            events.acknowledge();
            sys::wait(&mut [events.changed()], None);
            log_failure(relieve(limit, &mut kills));
        }
    })
}

/// Returns once nothing suffers. `kills` counts those that left memory short.
fn relieve(limit: u64, kills: &mut u32) -> Result<()> {
    let mut before = Sample::take()?;
    loop {
        std::thread::sleep(ROUND);
        let now = Sample::take()?;
        if !now.is_short(limit) {
            *kills = 0;
        }
        if !is_thrashing(before, now, limit) {
            return Ok(());
        }
        if *kills >= MAX_SINGLE_KILLS && kill_swarm()? {
            *kills = 0;
        } else {
            // The kernel's own choice: the largest process, and never the agent.
            sys::set("/proc/sysrq-trigger", 'f')?;
            *kills += 1;
        }
        before = now;
    }
}

#[derive(Clone, Copy)]
struct Sample {
    unreclaimable_bytes: u64,
    refaults: u64,
}

impl Sample {
    fn is_short(self, limit: u64) -> bool {
        self.unreclaimable_bytes > limit - limit / 20
    }

    fn take() -> Result<Self> {
        let folder = Path::new(WORKLOADS);
        let [active, inactive, slab, refaults] = read_numbers(
            folder.join("memory.stat"),
            [
                "active_file ",
                "inactive_file ",
                "slab_reclaimable ",
                "workingset_refault_file ",
            ],
        )?;
        // Read last, so that memory which was freed meanwhile counts as free.
        let [used] = read_numbers(folder.join("memory.current"), [""])?;
        Ok(Self {
            unreclaimable_bytes: used.saturating_sub(active + inactive + slab),
            refaults,
        })
    }
}

fn is_thrashing(before: Sample, now: Sample, limit: u64) -> bool {
    before.is_short(limit) && now.is_short(limit) && now.refaults >= before.refaults + MIN_REFAULTS
}

/// A fork bomb replaces its processes faster than they can be killed singly.
fn kill_swarm() -> Result<bool> {
    let cgroups = fs::read_dir(WORKLOADS).context("list", WORKLOADS)?;
    let sizes = cgroups.flatten().filter_map(|entry| {
        let [tasks] = read_numbers(entry.path().join("pids.current"), [""]).ok()?;
        Some((tasks, entry.path()))
    });
    let Some((tasks @ SWARM_TASKS.., cgroup)) = sizes.max() else {
        return Ok(false);
    };
    log(format_args!(
        "out of memory: ending a command with {tasks} tasks"
    ));
    sys::set(cgroup.join("cgroup.kill"), 1)?;
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(percent_unreclaimable: [u64; 2], refaults: u64) -> bool {
        let sample = |unreclaimable_bytes, refaults| Sample {
            unreclaimable_bytes,
            refaults,
        };
        let [before, now] = percent_unreclaimable;
        is_thrashing(sample(before, 7), sample(now, 7 + refaults), 100)
    }

    #[test]
    fn a_full_guest_thrashes_only_if_it_reads_evicted_pages_back() {
        assert!(verdict([99, 99], 1000));
        assert!(!verdict([99, 99], 0));
    }

    #[test]
    fn rereading_a_file_larger_than_memory_is_not_thrashing() {
        assert!(!verdict([30, 30], 100_000));
    }

    #[test]
    fn nothing_more_is_killed_once_a_kill_has_freed_memory() {
        assert!(!verdict([99, 40], 1000));
    }
}
