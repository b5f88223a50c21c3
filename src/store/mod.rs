//! The page store: snapshots as deduplicated, encrypted pages in a bucket.
//!
//! It knows nothing of VMs or SQL. Whatever it returns has been authenticated, so damage is an
//! error and never wrong bytes. `docs/formats.md` specifies what it writes.

mod around;
mod bucket;
mod cache;
mod check;
mod compact;
mod dedup;
mod error;
mod fleet;
mod format;
mod frames;
mod hot;
mod ids;
mod keyring;
mod metrics;
mod notes;
mod readahead;
mod recent;
mod snapshot;
mod source;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod tree;
mod values;
mod write;

use std::sync::Arc;

pub use bucket::{Bucket, BucketConfig, Listed, Named, Priority, check_bucket};
pub use cache::CacheConfig;
pub use check::{Checker, Damage};
pub use compact::{PackUsage, Replacement, Rewritten, Survey};
pub use error::StoreError;
pub use format::root::{Image, RootMeta};
pub use ids::{PackId, RootId, UploadId};
pub use keyring::{KeyHold, KeyPolicy, KeySlot, Revocation, Wrapper, Wrapping};
pub use snapshot::Snapshot;
pub use source::{FileSource, PageSource};
pub use write::{Draft, ImageChange, Written};

use crate::ids::FleetId;
use crate::keys::MasterKey;
use cache::Cache;
use dedup::Dedup;
use format::object::{Header, Object, Sealer};
use format::root::Root;
use frames::Frames;
use keyring::Keyring;

/// The unit of deduplication, in bytes.
pub const PAGE_SIZE: usize = 4096;

/// The bytes of one page.
pub type Page = [u8; PAGE_SIZE];

/// A page's position in an image, counted in pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageIndex(pub u64);

impl PageIndex {
    /// The page that holds the byte at `offset`.
    pub fn containing(offset: u64) -> Self {
        Self(offset / PAGE_SIZE as u64)
    }

    /// The byte offset at which this page starts.
    pub fn offset(self) -> u64 {
        self.0 * PAGE_SIZE as u64
    }
}

/// One node's view of the bucket. All methods but `open` block, and work from any thread.
#[derive(Clone)]
pub struct Store {
    bucket: Bucket,
    keyring: Arc<Keyring>,
    cache: Arc<Cache>,
    frames: Arc<Frames>,
    dedup: Arc<Dedup>,
}

impl Store {
    /// Claims an empty bucket for `fleet`, or checks that it is this fleet's and this key's.
    pub async fn open(
        bucket: Bucket,
        master: MasterKey,
        fleet: FleetId,
        cache: CacheConfig,
    ) -> Result<Self, StoreError> {
        metrics::register();
        let (joining, key) = (bucket.clone(), master.clone());
        let join = move || fleet::join(&joining, &key, fleet);
        bucket.unblock(join).await?;
        let cache = Arc::new(bucket.unblock(|| Cache::open(cache)).await?);
        let keyring = Arc::new(Keyring::new(bucket.clone(), master));
        let frames = Frames::new(bucket.clone(), keyring.clone(), cache.clone());
        Ok(Self {
            bucket,
            keyring,
            cache,
            frames: Arc::new(frames),
            dedup: Arc::default(),
        })
    }

    /// Asks the bucket for something small, to learn whether it is there.
    pub fn probe(&self) -> Result<(), StoreError> {
        Priority::Checkpoint.apply(|| self.bucket.get(Object::Fleet).wait().map(drop))
    }

    /// Fetches a root. Its pages are fetched when they are read.
    pub fn open_snapshot(&self, root: RootId) -> Result<Arc<Snapshot>, StoreError> {
        self.open_root(root, &self.bucket.get(Object::Root(root)).wait()?)
    }

    fn open_root(&self, root: RootId, bytes: &[u8]) -> Result<Arc<Snapshot>, StoreError> {
        let object = Object::Root(root);
        let header = Header::parse(object, bytes)?;
        let (key, hold) = self.keyring.take(header.key())?;
        let contents = Root::open(&Sealer::new(object, header, &key), bytes)?;
        let (frames, len) = (self.frames.clone(), bytes.len() as u64);
        Ok(Snapshot::new(frames, root, hold, len, contents))
    }

    /// Stores a snapshot. It is durable in the bucket when this returns.
    pub fn write(&self, draft: Draft<'_>) -> Result<Written, StoreError> {
        write::write(self, draft)
    }

    /// Keeps later writes from deduplicating against packs that are gone, or soon will be.
    pub fn forget_packs(&self, packs: &[PackId]) {
        self.dedup.forget(packs);
    }

    /// The disk space that the cache takes.
    #[cfg(test)]
    pub fn cache_bytes(&self) -> u64 {
        self.cache.bytes()
    }

    /// Frees at least `bytes` of disk, or all that the cache holds, and returns how much.
    pub fn evict_cache(&self, bytes: u64) -> u64 {
        self.cache.evict(bytes)
    }

    /// Sets how much memory holds frames that have been opened and decompressed.
    pub fn set_memory_cache_size(&self, bytes: u64) {
        self.frames.set_decoded_bytes(bytes);
    }

    /// While filling is not allowed, what is fetched goes to a small cache in memory instead.
    pub fn set_cache_filling(&self, allowed: bool) {
        self.cache.set_filling(allowed);
    }
}
