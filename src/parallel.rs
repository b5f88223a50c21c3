//! Spreads hashing and compression over a few cores.

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread;

use parking_lot::Mutex;

/// The rest of a large host belongs to its guests.
const MAX_THREADS: usize = 4;

static THREADS: LazyLock<usize> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    cores.min(MAX_THREADS)
});

/// Maps `items` in order. Threads take `grain` of them at a time, and none starts for fewer.
pub fn map<T: Send, U: Send>(
    items: &mut [T],
    grain: usize,
    work: impl Fn(&mut T) -> U + Sync,
) -> Vec<U> {
    let threads = items.len().div_ceil(grain).min(*THREADS);
    let shares = Mutex::new(items.chunks_mut(grain).enumerate());
    let run = || {
        let taken = std::iter::from_fn(|| shares.lock().next());
        taken
            .map(|(place, share)| (place, share.iter_mut().map(&work).collect::<Vec<_>>()))
            .collect::<Vec<_>>()
    };
    let mut done = thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|_| scope.spawn(run)).collect();
        let mut done = run();
        for thread in others {
            let outcome = thread.join();
            done.extend(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        done
    });
    done.sort_unstable_by_key(|(place, _)| *place);
    done.into_iter().flat_map(|(_, share)| share).collect()
}
