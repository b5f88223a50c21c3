//! All of a run's randomness, from one seed.
//!
//! Each roll is the hash of a counter, so a seed means the same whatever `rand`'s version.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

thread_local! {
    static NAMING: RefCell<Option<Dice>> = const { RefCell::new(None) };
}

#[derive(Clone)]
pub struct Dice(Arc<AtomicU64>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(AtomicU64::new(seed << 32)))
    }

    pub fn roll(&self) -> u64 {
        let hash = blake3::hash(&self.0.fetch_add(1, Ordering::Relaxed).to_le_bytes());
        u64::from_le_bytes(hash.as_bytes().as_chunks().0[0])
    }

    pub fn within(&self, range: Range<u64>) -> u64 {
        range.start + self.roll() % (range.end - range.start)
    }

    pub fn one_in(&self, odds: u64) -> bool {
        self.within(0..odds) == 0
    }

    pub fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_micros(self.within(range.start * 1000..range.end * 1000))
    }

    pub fn pick<T: Clone>(&self, items: &[T]) -> Option<T> {
        let position = self.roll().checked_rem(items.len() as u64)?;
        Some(items[usize::try_from(position).unwrap()].clone())
    }

    /// Has these dice name the objects that this thread makes. Names decide the order of requests.
    pub fn name_objects(&self) {
        NAMING.set(Some(self.clone()));
    }
}

/// The bytes of a name, on a thread of a simulation.
pub fn seeded_name<const N: usize>() -> Option<[u8; N]> {
    let dice = NAMING.with_borrow(Clone::clone)?;
    Some(std::array::from_fn(|_| dice.roll().to_le_bytes()[0]))
}
