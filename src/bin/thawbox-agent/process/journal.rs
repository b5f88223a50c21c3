//! One process's output, as numbered chunks.
//!
//! A follower holds every chunk that it has not been sent, and a tail of those
//! that it has, since they may die in a socket's buffer. A held chunk is never
//! dropped: a journal that is full of them has no room, and its process waits.
//! A hold outlasts a lost follower by [`GRACE`].

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::protocol::Kind;

pub const CAPACITY: u64 = 4 << 20;
/// Must exceed what both ends of a connection buffer.
const TAIL: u64 = 3 << 20;
const GRACE: Duration = Duration::from_secs(30);
/// What a chunk costs beyond its bytes, so that tiny ones are bounded too.
const OVERHEAD: u64 = 64;

pub struct Chunk {
    pub kind: Kind,
    pub bytes: Box<[u8]>,
    /// The cost of all earlier chunks, dropped ones included.
    offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HoldId(u64);

struct Hold {
    id: HoldId,
    /// The first chunk not yet sent.
    next: u64,
    /// Set once the follower is lost.
    expires: Option<Instant>,
}

#[derive(Default)]
pub struct Journal {
    chunks: VecDeque<Chunk>,
    dropped: u64,
    end_offset: u64,
    holds: Vec<Hold>,
    holds_made: u64,
}

impl Journal {
    /// Returns what the chunk costs.
    pub fn push(&mut self, kind: Kind, bytes: &[u8]) -> u64 {
        let cost = bytes.len() as u64 + OVERHEAD;
        self.chunks.push_back(Chunk {
            kind,
            bytes: bytes.into(),
            offset: self.end_offset,
        });
        self.end_offset += cost;
        cost
    }

    /// The number of the oldest chunk that is left.
    pub fn first(&self) -> u64 {
        self.dropped + 1
    }

    /// The number that the next chunk will get.
    pub fn end(&self) -> u64 {
        self.first() + self.chunks.len() as u64
    }

    pub fn get(&self, number: u64) -> Option<&Chunk> {
        let index = usize::try_from(number.checked_sub(self.first())?).ok()?;
        self.chunks.get(index)
    }

    pub fn cost(&self) -> u64 {
        self.end_offset - self.offset_of(self.first())
    }

    fn offset_of(&self, number: u64) -> u64 {
        self.get(number.max(self.first()))
            .map_or(self.end_offset, |chunk| chunk.offset)
    }

    /// Drops the oldest chunks that nobody holds, and says whether that reached `limit`.
    pub fn trim(&mut self, limit: u64, now: Instant) -> bool {
        self.expire(now);
        let slowest = self.holds.iter().map(|hold| hold.next).min();
        let held_from = slowest.map_or(u64::MAX, |next| self.offset_of(next).saturating_sub(TAIL));
        while self.cost() > limit {
            if self.offset_of(self.first() + 1) > held_from {
                return false;
            }
            self.chunks.pop_front();
            self.dropped += 1;
        }
        if self.chunks.len() < self.chunks.capacity() / 4 {
            self.chunks.shrink_to_fit();
        }
        true
    }

    pub fn is_held(&mut self, now: Instant) -> bool {
        self.expire(now);
        !self.holds.is_empty()
    }

    /// When room may appear although no follower moves.
    pub fn next_expiry(&self) -> Option<Instant> {
        self.holds.iter().filter_map(|hold| hold.expires).min()
    }

    fn expire(&mut self, now: Instant) {
        self.holds
            .retain(|hold| hold.expires.is_none_or(|expires| now < expires));
    }

    /// Followers have no names, so a new one is taken for the return of the
    /// nearest lost one, whose hold would otherwise stall the process.
    pub fn hold(&mut self, next: u64) -> HoldId {
        let lost = self.holds.iter().filter(|hold| hold.expires.is_some());
        // A follower never comes back ahead of what it was sent.
        let nearest = lost.min_by_key(|hold| (hold.next < next, hold.next.abs_diff(next)));
        if let Some(hold) = nearest {
            self.release(hold.id);
        }
        self.holds_made += 1;
        let id = HoldId(self.holds_made);
        let expires = None;
        self.holds.push(Hold { id, next, expires });
        id
    }

    pub fn advance(&mut self, id: HoldId, next: u64) {
        if let Some(hold) = self.holds.iter_mut().find(|hold| hold.id == id) {
            hold.next = next;
        }
    }

    pub fn lose(&mut self, id: HoldId, now: Instant) {
        if let Some(hold) = self.holds.iter_mut().find(|hold| hold.id == id) {
            hold.expires = Some(now + GRACE);
        }
    }

    pub fn release(&mut self, id: HoldId) {
        self.holds.retain(|hold| hold.id != id);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::protocol::CHUNK_BYTES;

    /// Writes like a process, up to `chunks` chunks, and says how many had room.
    fn write(journal: &mut Journal, chunks: usize, now: Instant) -> usize {
        let chunk = vec![0; CHUNK_BYTES];
        (0..chunks)
            .take_while(|_| journal.trim(CAPACITY, now) && journal.push(Kind::Stdout, &chunk) > 0)
            .count()
    }

    #[test]
    fn a_lost_follower_stalls_its_process_only_for_the_grace() {
        let (mut journal, now) = (Journal::default(), Instant::now());
        let hold = journal.hold(1);
        journal.lose(hold, now);
        assert!(write(&mut journal, 100, now + GRACE / 2) < 100);
        assert_eq!(journal.first(), 1);
        assert_eq!(journal.next_expiry(), Some(now + GRACE));
        assert_eq!(write(&mut journal, 100, now + GRACE), 100);
        assert!(journal.first() > 1);
    }

    #[test]
    fn the_slowest_follower_sets_the_pace() {
        let (mut journal, now) = (Journal::default(), Instant::now());
        let (slow, fast) = (journal.hold(1), journal.hold(1));
        let written = write(&mut journal, 100, now);
        journal.advance(fast, written as u64 + 1);
        assert_eq!(write(&mut journal, 1, now), 0);
        journal.release(slow);
        assert_eq!(write(&mut journal, 1, now), 1);
    }

    #[derive(Clone, Debug)]
    enum Step {
        Write {
            chunks: usize,
            length: usize,
        },
        Send {
            chunks: u64,
        },
        /// The connection breaks with up to this many chunks sent but not received.
        Break {
            in_flight: u64,
        },
        Squeeze,
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            3 => (1..80usize, 1..=CHUNK_BYTES)
                .prop_map(|(chunks, length)| Step::Write { chunks, length }),
            3 => (1..90u64).prop_map(|chunks| Step::Send { chunks }),
            1 => (0..40u64).prop_map(|in_flight| Step::Break { in_flight }),
            1 => Just(Step::Squeeze),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_follower_that_comes_back_misses_nothing_from_a_bounded_journal(
            steps in prop::collection::vec(step(), 1..80),
        ) {
            let (mut journal, now) = (Journal::default(), Instant::now());
            let mut written: Vec<Vec<u8>> = Vec::new();
            let mut hold = journal.hold(1);
            let (mut next, mut furthest) = (1, 1u64);
            for step in steps {
                match step {
                    Step::Write { chunks, length } => for _ in 0..chunks {
                        if !journal.trim(CAPACITY, now) {
                            prop_assert!(journal.get(next).is_some(), "stalled for nobody");
                            break;
                        }
                        let bytes = vec![written.len().to_le_bytes()[0]; length];
                        journal.push(Kind::Stdout, &bytes);
                        written.push(bytes);
                    },
                    Step::Send { chunks } => {
                        let end = (next + chunks).min(written.len() as u64 + 1);
                        for number in next..end {
                            let expected = &written[usize::try_from(number - 1).unwrap()];
                            let found = journal.get(number).map(|chunk| &*chunk.bytes);
                            prop_assert!(found == Some(expected), "chunk {number}");
                        }
                        next = end;
                        furthest = furthest.max(next);
                        journal.advance(hold, next);
                    }
                    Step::Break { in_flight } => {
                        journal.lose(hold, now);
                        journal.trim(0, now);
                        next = next.min(furthest.saturating_sub(in_flight).max(1));
                        hold = journal.hold(next);
                    }
                    Step::Squeeze => drop(journal.trim(0, now)),
                }
                prop_assert!(journal.first() <= next);
                prop_assert!(journal.cost() <= CAPACITY + CHUNK_BYTES as u64 + OVERHEAD);
            }
        }
    }
}
