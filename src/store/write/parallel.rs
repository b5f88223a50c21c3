//! Spreads hashing and compression over a few cores.

use std::num::NonZero;
use std::sync::LazyLock;
use std::thread;

/// The rest of a large host belongs to its guests.
const MAX_THREADS: usize = 4;

static THREADS: LazyLock<usize> = LazyLock::new(|| {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    cores.min(MAX_THREADS)
});

/// Maps `items` in order. A thread is started only for at least `grain` of them.
pub fn map<T: Send, U: Send>(
    items: &mut [T],
    grain: usize,
    work: impl Fn(&mut T) -> U + Sync,
) -> Vec<U> {
    let share = items.len().div_ceil(*THREADS).max(grain);
    let run = |share: &mut [T]| share.iter_mut().map(&work).collect::<Vec<_>>();
    let mut shares = items.chunks_mut(share);
    let own = shares.next().unwrap_or_default();
    thread::scope(|scope| {
        let threads: Vec<_> = shares.map(|share| scope.spawn(|| run(share))).collect();
        let mut results = run(own);
        for thread in threads {
            let outcome = thread.join();
            results.extend(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        results
    })
}
