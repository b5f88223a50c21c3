//! How long the snapshots that nobody asked for are kept.
//!
//! A tier keeps the first snapshot of each of its periods. That is known when a snapshot is made, so
//! each gets its expiry then, and thinning never has to look at a sandbox's history.

use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;

use crate::units::parse_duration;

pub const DEFAULT_RETENTION: &str = "all:15m,1m:1h,1h:1d,1d:7d";

#[derive(Clone, Debug)]
pub struct Retention(Vec<Tier>);

#[derive(Clone, Copy, Debug)]
struct Tier {
    /// With none, it keeps every snapshot.
    every: Option<Duration>,
    keep: Duration,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "expected tiers of EVERY:KEEP, such as {DEFAULT_RETENTION}, where no EVERY exceeds its KEEP"
)]
pub struct MalformedRetention;

impl FromStr for Retention {
    type Err = MalformedRetention;

    fn from_str(text: &str) -> Result<Self, MalformedRetention> {
        let tier = |tier: &str| {
            let (every, keep) = tier.trim().split_once(':')?;
            let keep = parse_duration(keep).ok()?;
            let every = match every {
                "all" => None,
                every => Some(parse_duration(every).ok().filter(|every| *every <= keep)?),
            };
            Some(Tier { every, keep })
        };
        let tiers: Option<_> = text.split(',').map(tier).collect();
        tiers.map(Self).ok_or(MalformedRetention)
    }
}

impl Retention {
    /// When a snapshot of the moment `at` expires, if the one before it is of `previous`.
    pub fn expiry(&self, at: Timestamp, previous: Option<Timestamp>) -> Timestamp {
        let period = |moment: Timestamp, every: Duration| {
            moment.as_nanosecond().unsigned_abs() / every.as_nanos()
        };
        let keeps = |tier: &&Tier| {
            let repeats = |(every, previous)| period(previous, every) == period(at, every);
            !tier.every.zip(previous).is_some_and(repeats)
        };
        let keep = self.0.iter().filter(keeps).map(|tier| tier.keep).max();
        at.checked_add(keep.unwrap_or_default())
            .unwrap_or(Timestamp::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_month_of_checkpoints_thins_to_minutes_hours_and_days() {
        let retention: Retention = DEFAULT_RETENTION.parse().unwrap();
        let at = |second| Timestamp::from_second(second).unwrap();
        let now = 30 * 86400;
        let (mut previous, mut ages) = (None, Vec::new());
        for second in (7..now).step_by(20) {
            if retention.expiry(at(second), previous) > at(now) {
                ages.push(now - second);
            }
            previous = Some(at(second));
        }
        let between = |from, to| ages.iter().filter(|age| (from..to).contains(*age)).count();
        assert_eq!(between(0, 900), 45);
        assert_eq!(between(900, 3600), 45);
        assert_eq!(between(3600, 86400), 23);
        assert_eq!(between(86400, now), 6);
    }

    #[test]
    fn a_snapshot_that_no_tier_keeps_expires_at_once() {
        let retention: Retention = "1h:1d".parse().unwrap();
        let [first, second] = [10, 20].map(|second| Timestamp::from_second(second).unwrap());
        assert_eq!(retention.expiry(second, Some(first)), second);
    }

    #[test]
    fn malformed_tiers_are_refused() {
        for text in ["", "1m", "1m:1h,", "1h:1m", "0s:1h", "1m:all", "1m:1h:1d"] {
            assert!(text.parse::<Retention>().is_err(), "{text}");
        }
    }
}
