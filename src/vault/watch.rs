//! Decides when another node may be written off.
//!
//! Its lease must have run out, which makes that safe. And the watcher must have had two leases of
//! unbroken contact with the catalog, so that an outage which silenced every node rolls nothing back.

use std::collections::HashMap;
use std::time::Duration;

use crate::catalog::Beat;

/// A wait between two looks that says nothing about the catalog.
const USUAL_GAP: Duration = Duration::from_secs(2);

pub struct Watch {
    own_lease: Duration,
    /// The first and the latest look since contact was last lost.
    contact: Option<(Duration, Duration)>,
    /// Since when each renewal has been its node's last.
    suspects: HashMap<Beat, Duration>,
}

impl Watch {
    pub fn new(own_lease: Duration) -> Self {
        Self {
            own_lease,
            contact: None,
            suspects: HashMap::new(),
        }
    }

    pub fn lose_contact(&mut self) {
        self.contact = None;
    }

    /// Takes the renewals that were overdue at a look which ended at `now`, and returns those to write off.
    pub fn observe(&mut self, now: Duration, missed: Vec<Beat>) -> Vec<Beat> {
        // A catalog that stalls gives no error, but it silences the others all the same.
        let gap = self.contact.map(|(_, last)| now - last);
        let stalled = |lease: Duration| gap.is_none_or(|gap| gap > USUAL_GAP + lease / 3);
        let since = match self.contact {
            Some((since, _)) if !stalled(self.own_lease) => since,
            _ => now,
        };
        self.contact = Some((since, now));

        let suspect = |beat: Beat| {
            let seen = self.suspects.get(&beat).filter(|_| !stalled(beat.lease));
            (beat, seen.copied().unwrap_or(now))
        };
        self.suspects = missed.iter().cloned().map(suspect).collect();
        let lapsed = |beat: &Beat| {
            now - self.suspects[beat] > beat.outlived_after() && now - since >= 2 * beat.lease
        };
        missed.into_iter().filter(lapsed).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::Term;

    const LEASE: Duration = Duration::from_secs(40);

    /// Looks once in each of `seconds`, and returns the first at which the node is written off.
    fn look(watch: &mut Watch, seconds: std::ops::Range<u64>, count: Option<u64>) -> Option<u64> {
        let beat = count.map(|count| Beat {
            term: Term {
                node: "other".into(),
                number: 1,
            },
            count,
            lease: LEASE,
        });
        seconds.into_iter().find(|second| {
            let missed = Vec::from_iter(beat.clone());
            !watch
                .observe(Duration::from_secs(*second), missed)
                .is_empty()
        })
    }

    #[test]
    fn a_silent_node_is_written_off_just_after_its_lease() {
        let mut watch = Watch::new(LEASE);
        look(&mut watch, 0..100, None);
        assert_eq!(look(&mut watch, 100..200, Some(7)), Some(143));
    }

    #[test]
    fn each_renewal_starts_the_wait_again() {
        let mut watch = Watch::new(LEASE);
        for count in 0..10 {
            let seconds = count * 40..(count + 1) * 40;
            assert_eq!(look(&mut watch, seconds, Some(count)), None);
        }
    }

    #[test]
    fn after_an_outage_or_a_stall_the_others_get_two_leases_to_come_back() {
        for failed in [true, false] {
            let mut watch = Watch::new(LEASE);
            look(&mut watch, 0..100, None);
            assert_eq!(look(&mut watch, 100..140, Some(7)), None);
            let back = if failed { 140 } else { 160 };
            if failed {
                watch.lose_contact();
            }
            assert_eq!(look(&mut watch, back..999, Some(7)), Some(back + 80));
        }
    }
}
