//! How many VMs a pool would have needed lately.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// Creates this close together come faster than a pool refills.
const BURST: Duration = Duration::from_secs(5);
const REMEMBERED_FOR: Duration = Duration::from_secs(120);
/// More than any pool holds.
const MOST_REMEMBERED: usize = 4096;

#[derive(Default)]
pub struct Demand {
    creates: VecDeque<Instant>,
}

impl Demand {
    pub fn note(&mut self, now: Instant) {
        if self.creates.len() == MOST_REMEMBERED {
            self.creates.pop_front();
        }
        self.creates.push_back(now);
    }

    /// The largest recent burst.
    pub fn peak(&mut self, now: Instant) -> u32 {
        self.creates
            .retain(|at| now.duration_since(*at) < REMEMBERED_FOR);
        let bursts = self.creates.iter().enumerate().map(|(first, began)| {
            self.creates
                .partition_point(|at| at.duration_since(*began) < BURST)
                - first
        });
        bursts.max().unwrap_or(0).try_into().unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_counts_until_it_is_old_and_a_trickle_never_adds_up() {
        let began = Instant::now();
        let at = |second| began + Duration::from_secs(second);
        let mut demand = Demand::default();
        for second in [0, 1, 2, 30, 40, 50, 60, 70] {
            demand.note(at(second));
        }
        assert_eq!(
            [100, 125, 200].map(|second| demand.peak(at(second))),
            [3, 1, 0]
        );
    }
}
