//! Finds a frame in memory, in the cache or in the bucket, in that order.
//!
//! A frame is fetched once however many threads want it, and a thread waits only for the frames
//! that it wants: no lock is held across I/O. Nor does it wait for a less urgent thread's fetch,
//! which may sit in a queue for long; it fetches that frame again.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use parking_lot::Mutex;

use super::bucket::Pending;
use super::cache::Cache;
use super::format::frame::{Frame, FrameRef, Location};
use super::format::node::Node;
use super::format::object::{Header, Object, Sealer};
use super::keyring::Keyring;
use super::metrics::METRICS;
use super::recent::Recent;
use super::{Bucket, Priority, StoreError};
use crate::keys::KeyId;

const DECODED_BYTES: usize = 32 << 20;
/// With less, every page of a read would decompress its frame again.
const FEWEST_DECODED_BYTES: usize = 4 << 20;
/// Enough leaves for 1 GiB of pages.
const DECODED_NODES: usize = 4096;

/// How frames are joined into requests.
#[derive(Clone, Copy)]
struct Joining {
    /// Frames this close are fetched together, with what lies between them.
    gap: u64,
    longest: u64,
    /// How many requests are under way at once.
    parallel: usize,
}

const THRIFTY: Joining = Joining {
    gap: 16 << 10,
    longest: 16 << 20,
    parallel: 16,
};
/// A new connection starts slowly, so many at once are done sooner than one.
const HURRIED: Joining = Joining {
    gap: 64 << 10,
    longest: 640 << 10,
    parallel: 32,
};

/// The fetch of one frame.
struct Flight {
    priority: Priority,
    /// Set when it ends: to the cause, if the bucket was away.
    outage: OnceLock<Option<String>>,
}

pub struct Frames {
    bucket: Bucket,
    keyring: Arc<Keyring>,
    cache: Arc<Cache>,
    /// These two hold plaintext, so each entry names the key that opened it.
    decoded: Recent<FrameRef, (KeyId, Arc<Frame>)>,
    pub nodes: Recent<Location, (KeyId, Arc<Node>)>,
    flights: Mutex<HashMap<FrameRef, Arc<Flight>>>,
}

/// The duty to fetch some frames. Dropping it wakes those who wait for them.
struct Claim<'a> {
    owner: &'a Frames,
    frames: BTreeMap<FrameRef, Arc<Flight>>,
    outage: Option<String>,
}

impl Claim<'_> {
    /// Only an outage is passed on. Damage may concern another frame of the same request, so
    /// each waiter finds that out for itself.
    fn note<T>(&mut self, result: &Result<T, StoreError>) {
        if let Err(StoreError::Unavailable { cause, .. }) = result {
            self.outage = Some(cause.clone());
        }
    }

    fn release(&mut self, frames: &[FrameRef]) {
        let mut flights = self.owner.flights.lock();
        for (frame, ours) in frames.iter().filter_map(|f| self.frames.remove_entry(f)) {
            // A more urgent thread may have put its own in this one's place.
            if flights.get(&frame).is_some_and(|f| Arc::ptr_eq(f, &ours)) {
                flights.remove(&frame);
            }
            ours.outage.get_or_init(|| self.outage.clone());
        }
    }

    fn unreleased(&self) -> Vec<FrameRef> {
        self.frames.keys().copied().collect()
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.release(&self.unreleased());
    }
}

impl Frames {
    pub fn new(bucket: Bucket, keyring: Arc<Keyring>, cache: Arc<Cache>) -> Self {
        Self {
            bucket,
            keyring,
            cache,
            decoded: Recent::new(DECODED_BYTES),
            nodes: Recent::new(DECODED_NODES),
            flights: Mutex::default(),
        }
    }

    pub fn set_decoded_bytes(&self, bytes: u64) {
        let bytes = usize::try_from(bytes).unwrap_or(usize::MAX);
        self.decoded.set_capacity(bytes.max(FEWEST_DECODED_BYTES));
    }

    /// Drops what `key` has opened. The cache holds only what is sealed.
    pub fn purge(&self, key: KeyId) {
        self.decoded.retain(|(opener, _)| *opener != key);
        self.nodes.retain(|(opener, _)| *opener != key);
    }

    /// Whether loading the frame is likely to need no request.
    pub fn is_local(&self, frame: FrameRef) -> bool {
        self.decoded.get(&frame).is_some() || self.cache.contains(frame)
    }

    /// `header` is that of the frame's pack.
    pub fn load(&self, frame: FrameRef, header: Header) -> Result<Arc<Frame>, StoreError> {
        loop {
            if let Some((_, decoded)) = self.decoded.get(&frame) {
                METRICS.cache_hits.inc();
                return Ok(decoded);
            }
            let (mut claim, others) = self.claim([frame]);
            if others.is_empty() {
                let result = self.load_claimed(frame, header);
                claim.note(&result);
                return result;
            }
            // It may have come with its neighbours, while its own fetch has stalled.
            if self.cache.contains(frame) {
                return self.load_claimed(frame, header);
            }
            self.wait(&others)?;
        }
    }

    /// Brings frames into the cache, in as few requests as their places allow.
    pub fn prefetch(&self, frames: impl IntoIterator<Item = FrameRef>) -> Result<(), StoreError> {
        self.bring(frames.into_iter().collect(), THRIFTY)
    }

    /// The same for a guest that is waiting to start, at the price of some more requests and bytes.
    pub fn prefetch_urgently(
        &self,
        frames: impl IntoIterator<Item = FrameRef>,
    ) -> Result<(), StoreError> {
        self.bring(frames.into_iter().collect(), HURRIED)
    }

    fn bring(&self, mut wanted: Vec<FrameRef>, joining: Joining) -> Result<(), StoreError> {
        wanted.dedup();
        wanted.sort_unstable();
        wanted.dedup();
        wanted.retain(|frame| !self.is_local(*frame));
        let (mut claim, others) = self.claim(wanted);
        // Another thread may have finished with some between that look and the claim.
        let mut local = claim.unreleased();
        local.retain(|frame| self.is_local(*frame));
        claim.release(&local);
        let result = self.fetch(&mut claim, joining);
        claim.note(&result);
        drop(claim);
        result.and_then(|()| self.wait(&others))
    }

    fn load_claimed(&self, frame: FrameRef, header: Header) -> Result<Arc<Frame>, StoreError> {
        if let Some((_, decoded)) = self.decoded.get(&frame) {
            return Ok(decoded);
        }
        let object = Object::Pack(frame.pack);
        let sealer = self.keyring.sealer(object, header)?;
        if let Some(sealed) = self.cache.get(frame) {
            match self.decode(&sealer, frame, &sealed) {
                Ok(decoded) => {
                    METRICS.cache_hits.inc();
                    return Ok(decoded);
                }
                Err(error) => {
                    tracing::warn!(%error, "dropping a damaged frame from the cache");
                    self.cache.discard(frame);
                }
            }
        }
        METRICS.cache_misses.inc();
        tracing::debug!(pack = %frame.pack, frame.offset, "a frame is fetched alone");
        let sealed = self.bucket.get_range(object, frame.range()).wait()?;
        let decoded = self.decode(&sealer, frame, &sealed)?;
        self.cache.put(&[frame], &sealed);
        Ok(decoded)
    }

    fn decode(
        &self,
        sealer: &Sealer,
        at: FrameRef,
        bytes: &[u8],
    ) -> Result<Arc<Frame>, StoreError> {
        let compressed = sealer.open(at.offset.into(), bytes)?;
        let frame = Frame::decode(&compressed).map_err(|error| error.within(sealer.object))?;
        let frame = Arc::new(frame);
        self.decoded
            .insert(at, (sealer.header.key(), frame.clone()), frame.weight());
        Ok(frame)
    }

    /// Releases each span as it arrives, so that its readers do not wait for one that has stalled.
    fn fetch(&self, claim: &mut Claim<'_>, joining: Joining) -> Result<(), StoreError> {
        let sorted = claim.unreleased();
        METRICS.cache_misses.inc_by(sorted.len() as u64);
        let mut requests = coalesce(&sorted, joining).into_iter().map(|span| {
            let range = span[0].range().start..span[span.len() - 1].range().end;
            (
                span,
                self.bucket.get_range(Object::Pack(span[0].pack), range),
            )
        });
        let mut pending: VecDeque<(_, Pending<Bytes>)> =
            requests.by_ref().take(joining.parallel).collect();
        while let Some((span, request)) = pending.pop_front() {
            let bytes = request.wait()?;
            pending.extend(requests.next());
            self.cache.put(span, &bytes);
            claim.release(span);
        }
        Ok(())
    }

    /// Claims the frames that nobody as urgent is fetching, and returns the flights of the rest.
    fn claim(&self, frames: impl IntoIterator<Item = FrameRef>) -> (Claim<'_>, Vec<Arc<Flight>>) {
        let (mut claimed, mut others) = (BTreeMap::new(), Vec::new());
        let priority = Priority::current();
        let mut flights = self.flights.lock();
        for frame in frames {
            if let Some(flight) = flights.get(&frame).filter(|f| f.priority <= priority) {
                others.push(flight.clone());
            } else {
                let outage = OnceLock::new();
                let flight = Arc::new(Flight { priority, outage });
                flights.insert(frame, flight.clone());
                claimed.insert(frame, flight);
            }
        }
        let claim = Claim {
            owner: self,
            frames: claimed,
            outage: None,
        };
        (claim, others)
    }

    fn wait(&self, flights: &[Arc<Flight>]) -> Result<(), StoreError> {
        match flights
            .iter()
            .find_map(|flight| flight.outage.wait().clone())
        {
            None => Ok(()),
            Some(cause) => Err(StoreError::Unavailable {
                bucket: self.bucket.url().into(),
                cause,
            }),
        }
    }
}

/// Splits sorted frames into the spans that one request each will fetch.
fn coalesce(sorted: &[FrameRef], joining: Joining) -> Vec<&[FrameRef]> {
    let mut spans = Vec::new();
    let mut start = 0;
    for (position, frame) in sorted.iter().enumerate() {
        let joins_next = sorted.get(position + 1).is_some_and(|next| {
            next.pack == frame.pack
                && next.range().start <= frame.range().end + joining.gap
                && next.range().end <= sorted[start].range().start + joining.longest
        });
        if !joins_next {
            spans.push(&sorted[start..=position]);
            start = position + 1;
        }
    }
    spans
}
