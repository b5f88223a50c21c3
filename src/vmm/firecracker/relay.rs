//! Passes a diff's pages on to the sink of the capture that is under way.
//!
//! After a failure Firecracker writes every dirty page again. Those that the sink
//! took in the same pause cannot have changed and are left out, so a capture that
//! is larger than the node's free space still ends, in parts.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::store::{PAGE_SIZE, PageIndex};
use crate::vmm::PageSink;

pub struct Relay {
    memory_bytes: u64,
    writes: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    sink: Option<Arc<dyn PageSink>>,
    refusal: Option<io::Error>,
    /// A bit for each page that the sink took in this pause, in words of 64 pages.
    accepted: BTreeMap<u64, u64>,
}

/// Writes are refused once this is dropped, so a cancelled capture touches its sink no more.
pub struct Attached<'a>(&'a Relay);

impl Relay {
    pub fn new(memory_bytes: u64) -> Self {
        Self {
            memory_bytes,
            writes: AtomicU64::new(0),
            state: Mutex::default(),
        }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    /// Grows for as long as a capture makes progress.
    pub fn writes(&self) -> u64 {
        self.writes.load(Ordering::Relaxed)
    }

    pub fn attach(&self, sink: Arc<dyn PageSink>) -> Attached<'_> {
        let mut state = self.state.lock();
        (state.sink, state.refusal) = (Some(sink), None);
        Attached(self)
    }

    /// Must be called before the guest runs again.
    pub fn end_pause(&self) {
        self.state.lock().accepted.clear();
    }

    /// Whether the sink now holds `data`, which comes from a process that the guest may control.
    pub fn forward(&self, offset: u64, data: &[u8]) -> bool {
        let (pages, rest) = data.as_chunks::<PAGE_SIZE>();
        let first = PageIndex::containing(offset);
        let within = offset.saturating_add(data.len() as u64) <= self.memory_bytes;
        let state = &mut *self.state.lock();
        let (Some(sink), true) = (
            &state.sink,
            within && rest.is_empty() && first.offset() == offset,
        ) else {
            return false;
        };
        let is_new = |number: &u64| {
            let word = state.accepted.get(&(number / 64));
            word.is_none_or(|word| word >> (number % 64) & 1 == 0)
        };
        let new: Vec<_> = (first.0..)
            .zip(0..pages.len())
            .filter(|(number, _)| is_new(number))
            .collect();
        for run in new.chunk_by(|a, b| a.0 + 1 == b.0) {
            let (number, at) = run[0];
            if let Err(refusal) = sink.put(PageIndex(number), &pages[at..][..run.len()]) {
                state.refusal = Some(refusal);
                return false;
            }
            for (number, _) in run {
                *state.accepted.entry(number / 64).or_default() |= 1 << (number % 64);
            }
        }
        self.writes.fetch_add(1, Ordering::Relaxed);
        true
    }
}

impl Attached<'_> {
    /// Why the sink refused a write, if it did.
    pub fn refusal(self) -> Option<io::Error> {
        self.0.state.lock().refusal.take()
    }
}

impl Drop for Attached<'_> {
    fn drop(&mut self) {
        self.0.state.lock().sink = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Page;

    const PAGE: u64 = PAGE_SIZE as u64;

    /// Keeps the numbers of as many pages as it has room for.
    struct Sink(Mutex<Vec<u64>>, usize);

    impl PageSink for Sink {
        fn put(&self, first: PageIndex, pages: &[Page]) -> io::Result<()> {
            let mut held = self.0.lock();
            if held.len() + pages.len() > self.1 {
                return Err(io::ErrorKind::StorageFull.into());
            }
            held.extend(pages.iter().map(|page| u64::from(page[0])));
            assert_eq!(held[held.len() - pages.len()], first.0);
            Ok(())
        }
    }

    /// Writes runs of pages, each filled with its number, as far as the first failure.
    fn capture(relay: &Relay, room: usize, runs: &[&[u8]]) -> (Vec<u64>, Option<io::ErrorKind>) {
        let sink = Arc::new(Sink(Mutex::default(), room));
        let attached = relay.attach(sink.clone());
        let whole = runs.iter().all(|run| {
            let data: Vec<_> = run.iter().flat_map(|&number| [number; PAGE_SIZE]).collect();
            relay.forward(u64::from(run[0]) * PAGE, &data)
        });
        let refusal = attached.refusal().map(|error| error.kind());
        assert_eq!(whole, refusal.is_none());
        (sink.0.lock().clone(), refusal)
    }

    #[test]
    fn a_repeated_capture_passes_on_only_what_the_sink_did_not_take() {
        let relay = Relay::new(100 * PAGE);
        let full = Some(io::ErrorKind::StorageFull);
        assert_eq!(
            capture(&relay, 3, &[&[63, 64], &[70, 71]]),
            (vec![63, 64], full)
        );
        let again = capture(&relay, 4, &[&[62, 63, 64, 65], &[70, 71]]);
        assert_eq!(again, (vec![62, 65, 70, 71], None));
    }

    #[test]
    fn once_the_guest_has_run_every_page_is_passed_on_again() {
        let relay = Relay::new(100 * PAGE);
        assert_eq!(capture(&relay, 1, &[&[1], &[5]]).0, [1]);
        relay.end_pause();
        assert_eq!(capture(&relay, 2, &[&[1], &[5]]).0, [1, 5]);
    }

    #[test]
    fn a_write_outside_a_capture_or_the_guests_pages_is_refused() {
        let (relay, page) = (Relay::new(PAGE), [0; PAGE_SIZE]);
        let sink = Arc::new(Sink(Mutex::default(), 9));
        let attached = relay.attach(sink.clone());
        for (offset, data) in [
            (PAGE, &page[..]),
            (0, &page[1..]),
            (1, &[]),
            (u64::MAX, &page),
        ] {
            assert!(!relay.forward(offset, data));
        }
        drop(attached);
        assert!(!relay.forward(0, &page));
        assert!(sink.0.lock().is_empty());
    }
}
