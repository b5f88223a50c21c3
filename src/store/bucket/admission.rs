//! Decides which requests may be under way. It does no I/O and reads no clock.
//!
//! The limit halves when the bucket throttles, and grows back as the bucket serves. A request
//! counts only against those that are no more urgent than itself, so a page fault never waits
//! for a slot that an upload holds.

use std::collections::BTreeMap;

use super::Priority;

pub const MOST: usize = 256;
/// Leaves the least urgent a single slot.
const FEWEST: usize = 4;
const SERVED_FOR_A_SLOT: usize = 4;

/// A place in the queue, and later a slot. Tickets sort in the order of their admission.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(Priority, u64);

/// The time between two cuts of the limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Round(u64);

/// `W` stands for a request that waits.
pub struct Admission<W> {
    limit: usize,
    round: Round,
    served: usize,
    tickets: u64,
    waiting: BTreeMap<Ticket, W>,
    running: [usize; Priority::ALL.len()],
}

impl<W> Admission<W> {
    pub fn new() -> Self {
        Self {
            limit: MOST,
            round: Round(0),
            served: 0,
            tickets: 0,
            waiting: BTreeMap::new(),
            running: Default::default(),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn enter(&mut self, priority: Priority, waiter: W) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(priority, self.tickets);
        self.waiting.insert(ticket, waiter);
        ticket
    }

    /// Gives up a slot, or a place in the queue.
    pub fn leave(&mut self, ticket: Ticket) {
        if self.waiting.remove(&ticket).is_none() {
            self.running[ticket.0 as usize] -= 1;
        }
    }

    /// The next request that may start. Call it until there is none, after every change.
    pub fn admit(&mut self) -> Option<(W, Round)> {
        let first = self.waiting.first_entry()?;
        let rank = first.key().0 as usize;
        let share = self.limit * (Priority::ALL.len() - rank) / Priority::ALL.len();
        if self.running[..=rank].iter().sum::<usize>() >= share {
            return None;
        }
        self.running[rank] += 1;
        Some((first.remove(), self.round))
    }

    pub fn served(&mut self) {
        self.served = (self.served + 1) % SERVED_FOR_A_SLOT;
        if self.served == 0 {
            self.limit = MOST.min(self.limit + 1);
        }
    }

    /// Requests that were admitted together are refused together, and that is one signal.
    pub fn throttled(&mut self, admitted_in: Round) {
        if admitted_in == self.round {
            // A limit that is far above the load would take many cuts to be felt.
            let load = self.limit.min(self.running.iter().sum());
            self.limit = FEWEST.max(load / 2);
            self.round.0 += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::Priority::{Checkpoint, Collection, Fault, Suspend};
    use super::*;

    type Queue = Admission<Priority>;

    fn enter(queue: &mut Queue, priority: Priority, count: usize) -> Vec<Ticket> {
        (0..count)
            .map(|_| queue.enter(priority, priority))
            .collect()
    }

    fn admitted(queue: &mut Queue) -> Vec<Priority> {
        std::iter::from_fn(|| Some(queue.admit()?.0)).collect()
    }

    fn throttled() -> Queue {
        let mut queue = Queue::new();
        queue.throttled(queue.round);
        assert_eq!(queue.limit(), FEWEST);
        queue
    }

    #[test]
    fn a_fault_does_not_wait_for_slots_that_others_hold() {
        let mut queue = throttled();
        for priority in [Collection, Checkpoint, Suspend] {
            enter(&mut queue, priority, 100);
            assert!(admitted(&mut queue).contains(&priority));
        }
        enter(&mut queue, Fault, 100);
        assert_eq!(admitted(&mut queue), [Fault; FEWEST]);
    }

    #[test]
    fn the_most_urgent_goes_first_however_late_it_came() {
        let mut queue = throttled();
        let faults = enter(&mut queue, Fault, FEWEST);
        admitted(&mut queue);
        let [collection, checkpoint, suspend] =
            [Collection, Checkpoint, Suspend].map(|priority| queue.enter(priority, priority));
        assert_eq!(admitted(&mut queue), []);

        faults[1..].iter().for_each(|fault| queue.leave(*fault));
        assert_eq!(admitted(&mut queue), [Suspend]);
        queue.leave(faults[0]);
        assert_eq!(admitted(&mut queue), [Checkpoint]);
        queue.leave(suspend);
        assert_eq!(admitted(&mut queue), []);
        queue.leave(checkpoint);
        assert_eq!(admitted(&mut queue), [Collection]);
        queue.leave(collection);
    }

    #[test]
    fn a_burst_of_refusals_halves_the_load_once_and_service_restores_the_limit() {
        let mut queue = Queue::new();
        enter(&mut queue, Fault, 100);
        let rounds: Vec<_> = std::iter::from_fn(|| Some(queue.admit()?.1)).collect();
        rounds.iter().for_each(|round| queue.throttled(*round));
        assert_eq!(queue.limit(), 50);
        queue.throttled(queue.round);
        assert_eq!(queue.limit(), 25);

        (0..10 * SERVED_FOR_A_SLOT).for_each(|_| queue.served());
        assert_eq!(queue.limit(), 35);
        (0..10 * MOST).for_each(|_| queue.served());
        assert_eq!(queue.limit(), MOST);
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_slot_leaks_and_nothing_waits_for_the_less_urgent(
            steps in prop::collection::vec((0..8_usize, any::<prop::sample::Index>()), 0..200),
        ) {
            let (mut queue, mut tickets) = (Queue::new(), Vec::new());
            for (step, which) in steps {
                match step {
                    0..4 => tickets.extend(enter(&mut queue, Priority::ALL[step], 1)),
                    4 => queue.throttled(queue.round),
                    5 => queue.served(),
                    _ if tickets.is_empty() => {}
                    _ => queue.leave(tickets.swap_remove(which.index(tickets.len()))),
                }
                admitted(&mut queue);
                if let Some(first) = queue.waiting.keys().next() {
                    prop_assert!(queue.running[..=first.0 as usize].iter().any(|count| *count > 0));
                }
            }
            tickets.into_iter().for_each(|ticket| queue.leave(ticket));
            prop_assert_eq!((queue.waiting(), queue.running), (0, [0; 4]));
        }
    }
}
