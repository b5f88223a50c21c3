//! Decides whether a request is sent again, and when. It does no I/O and reads no clock.
//!
//! A bucket that throttles is there, and worth a long wait. One that is away is reported within
//! seconds, so that a suspend fails while its guest can still simply go on.

use std::time::Duration;

use super::Priority;

/// An outage is retried for this long, which covers a dropped connection or a stray 500.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(4);
const FIRST_OUTAGE_DELAY: Duration = Duration::from_millis(40);
const OUTAGE_RETRIES: u32 = 6;
const DOUBLINGS: u32 = 5;

pub struct Backoff {
    priority: Priority,
    refusals: u32,
    /// The failures since the bucket last answered, and the time that they and their delays took.
    outage: (u32, Duration),
    /// The time lost to throttling: in the queue, in refused attempts and between them.
    lost: Duration,
}

impl Backoff {
    pub fn new(priority: Priority) -> Self {
        Self {
            priority,
            refusals: 0,
            outage: (0, Duration::ZERO),
            lost: Duration::ZERO,
        }
    }

    /// How much more time the request may lose to throttling.
    pub fn patience(&self) -> Duration {
        let whole = Duration::from_secs(match self.priority {
            // A guest's read asks again for ever, but must notice that its VM has been killed.
            Priority::Fault => 30,
            _ => 60,
        });
        whole.saturating_sub(self.lost)
    }

    pub fn queued(&mut self, time: Duration) {
        self.lost += time;
    }

    /// The delay after a refusal, unless it is time to give up. `jitter` is from 0 to 1.
    pub fn throttled(&mut self, took: Duration, jitter: f64) -> Option<Duration> {
        // Nodes do not share a queue. Longer delays are how one's collection yields to another's faults.
        let first = Duration::from_millis(match self.priority {
            Priority::Fault => 25,
            Priority::Suspend => 50,
            Priority::Checkpoint => 100,
            Priority::Collection => 200,
        });
        let delay = delay(first, self.refusals, jitter);
        self.refusals += 1;
        self.outage = (0, Duration::ZERO);
        self.lost += took + delay;
        (!self.patience().is_zero()).then_some(delay)
    }

    /// The same after an attempt that got no proper answer.
    pub fn failed(&mut self, took: Duration, jitter: f64) -> Option<Duration> {
        let (failures, time) = &mut self.outage;
        let delay = delay(FIRST_OUTAGE_DELAY, *failures, jitter);
        *failures += 1;
        *time += took + delay;
        // One failure, however slow, is no outage. The sender finds a silent bucket by probing it.
        (*failures == 1 || (*failures <= OUTAGE_RETRIES && *time < OUTAGE_PATIENCE))
            .then_some(delay)
    }
}

fn delay(first: Duration, earlier: u32, jitter: f64) -> Duration {
    (first * (1 << earlier.min(DOUBLINGS))).mul_f64(0.5 + jitter)
}

#[cfg(test)]
mod tests {
    use super::*;

    const AT_ONCE: Duration = Duration::ZERO;

    fn delays_when_throttled(priority: Priority, jitter: f64) -> Vec<Duration> {
        let mut backoff = Backoff::new(priority);
        std::iter::from_fn(|| backoff.throttled(AT_ONCE, jitter)).collect()
    }

    #[test]
    fn every_priority_rides_out_twenty_seconds_of_refusals_and_gives_up_in_the_end() {
        for priority in Priority::ALL {
            for jitter in [0.0, 0.5, 1.0] {
                let delays = delays_when_throttled(priority, jitter);
                assert!(delays.is_sorted() && delays[0] < delays[1]);
                let total = delays.iter().sum::<Duration>().as_secs();
                assert!((25..60).contains(&total), "{priority:?}: {total} s");
            }
        }
    }

    #[test]
    fn delays_are_spread_and_the_less_urgent_wait_longer() {
        let first = |priority, jitter| delays_when_throttled(priority, jitter)[0];
        assert!(first(Priority::Fault, 1.0) > 2 * first(Priority::Fault, 0.0));
        assert!(Priority::ALL.map(|p| first(p, 0.5)).is_sorted());
    }

    #[test]
    fn an_outage_is_reported_within_seconds() {
        for jitter in [0.0, 1.0] {
            let mut backoff = Backoff::new(Priority::Suspend);
            let total: Duration = std::iter::from_fn(|| backoff.failed(AT_ONCE, jitter)).sum();
            assert!((Duration::from_secs(1)..OUTAGE_PATIENCE).contains(&total));
        }
    }

    #[test]
    fn a_slow_failure_is_retried_once() {
        let mut backoff = Backoff::new(Priority::Suspend);
        assert!(backoff.failed(10 * OUTAGE_PATIENCE, 0.0).is_some());
        assert_eq!(backoff.failed(OUTAGE_PATIENCE, 0.0), None);
    }

    #[test]
    fn stray_failures_among_refusals_are_no_outage() {
        let mut backoff = Backoff::new(Priority::Suspend);
        for _ in 0..3 * OUTAGE_RETRIES {
            assert!(backoff.failed(AT_ONCE, 0.5).is_some());
            assert!(backoff.throttled(AT_ONCE, 0.5).is_some());
        }
    }

    #[test]
    fn time_in_the_queue_uses_up_patience() {
        let mut backoff = Backoff::new(Priority::Checkpoint);
        backoff.queued(backoff.patience());
        assert_eq!(backoff.throttled(AT_ONCE, 0.5), None);
    }
}
