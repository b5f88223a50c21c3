//! A stored snapshot, read lazily.
//!
//! Compaction may replace its root by another with the same contents. Whatever keeps a root in the
//! bucket is tied to that root here, and so lasts until the last read from it has ended.

use std::any::Any;
use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use parking_lot::{Mutex, RwLock};

use super::format::frame::FrameRef;
use super::format::node::Entry;
use super::format::root::{Root, Tree};
use super::format::wire::narrow;
use super::frames::Frames;
use super::readahead::ReadAhead;
use super::tree::TreeReader;
use super::{
    Image, KeyHold, PAGE_SIZE, PackId, PageIndex, RootId, RootMeta, StoreError, around, hot,
};
use crate::keys::KeyId;

/// How many pages an export fetches, and holds, at a time.
const EXPORT_PAGES: usize = 1024;

/// A page fault that wants a frame of a prefetch waits for all of its batch.
const PREFETCH_FRAMES: usize = 256;

/// Takes an extent's offset and its bytes.
type Sink<'a> = &'a mut dyn FnMut(u64, &[u8]) -> io::Result<()>;

/// Contents that never change, shared by any number of threads. Reads block.
pub struct Snapshot {
    present: RwLock<Arc<Version>>,
}

/// One root of a snapshot. A read or a write holds the one that it began with.
pub(super) struct Version {
    frames: Arc<Frames>,
    pub id: RootId,
    pub key: KeyHold,
    pub bytes: u64,
    pub contents: Root,
    read_ahead: Mutex<ReadAhead>,
    guards: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Snapshot({})", self.root())
    }
}

impl Snapshot {
    /// The root is sealed under `key`, and takes `bytes` in the bucket.
    pub(super) fn new(
        frames: Arc<Frames>,
        id: RootId,
        key: KeyHold,
        bytes: u64,
        contents: Root,
    ) -> Arc<Self> {
        let version = Version {
            frames,
            id,
            key,
            bytes,
            contents,
            read_ahead: Mutex::default(),
            guards: Mutex::default(),
        };
        Arc::new(Self {
            present: RwLock::new(Arc::new(version)),
        })
    }

    /// The root that it reads from at present.
    pub fn root(&self) -> RootId {
        self.version().id
    }

    pub fn key(&self) -> KeyId {
        self.version().key.id
    }

    /// Waits for its key to be revoked. It should then be dropped.
    pub async fn revoked(&self) -> StoreError {
        let key = self.version().key.clone();
        key.revoked().await
    }

    pub fn meta(&self) -> RootMeta {
        self.version().contents.meta.clone()
    }

    /// The roots that compaction made the present one from, the original first.
    pub fn replaces(&self) -> Vec<RootId> {
        self.version().contents.replaces.clone()
    }

    /// Every pack that the present root needs, in order of id.
    pub fn packs(&self) -> Vec<PackId> {
        self.version().contents.packs.keys().copied().collect()
    }

    /// The size of the present root in the bucket.
    pub fn root_bytes(&self) -> u64 {
        self.version().bytes
    }

    pub fn image_len(&self, image: Image) -> Option<u64> {
        self.version().tree(image).ok().map(|tree| tree.len)
    }

    pub fn device_state(&self) -> Vec<u8> {
        self.version().contents.device_state.clone()
    }

    /// What the snapshot would take with no sharing or compression, zero pages aside.
    pub fn logical_bytes(&self) -> u64 {
        let root = &self.version().contents;
        let pages: u64 = root.trees.values().map(|tree| tree.stored_pages).sum();
        pages * PAGE_SIZE as u64 + root.device_state.len() as u64
    }

    /// Keeps `guard` until nothing reads from the present root any more.
    pub fn tie(&self, guard: Arc<dyn Any + Send + Sync>) {
        self.version().guards.lock().push(guard);
    }

    /// Reads from the root of `replacement` from now on, which must have the same contents.
    pub fn rebind(&self, replacement: &Snapshot) {
        let new = replacement.version();
        let old = std::mem::replace(&mut *self.present.write(), new);
        // Its guards may do anything when they go, so not under the lock.
        drop(old);
    }

    /// Fills `buf` from `offset` on, with zeros past the image's end.
    pub fn read(&self, image: Image, offset: u64, buf: &mut [u8]) -> Result<(), StoreError> {
        self.version().read(image, offset, buf)
    }

    /// Brings the pages that a resume is expected to need into the cache.
    pub fn prefetch_hot(&self) -> Result<(), StoreError> {
        let version = self.version();
        hot::prefetch(&version.frames, &version.contents)
    }

    /// Brings the image into the cache from its start, until `limit_bytes` of it are there.
    pub fn prefetch_all(&self, image: Image, limit_bytes: u64) -> Result<(), StoreError> {
        self.version().prefetch_all(image, limit_bytes)
    }

    /// The image's pages that are not zero, in order.
    pub fn stored_pages(&self, image: Image) -> Result<Vec<PageIndex>, StoreError> {
        let (version, mut pages) = (self.version(), Vec::new());
        version
            .reader()
            .walk(version.tree(image)?, &mut |page, _| {
                pages.push(page);
                Ok(())
            })?;
        Ok(pages)
    }

    /// Passes `out` every extent of the image that is not zero, in order.
    pub fn export(&self, image: Image, out: Sink<'_>) -> Result<(), StoreError> {
        self.version().export(image, out)
    }

    pub(super) fn version(&self) -> Arc<Version> {
        self.present.read().clone()
    }
}

impl Version {
    fn read(&self, image: Image, offset: u64, buf: &mut [u8]) -> Result<(), StoreError> {
        let (tree, reader) = (self.tree(image)?, self.reader());
        let inside = tree.len.saturating_sub(offset).min(buf.len() as u64);
        let (wanted, beyond) = buf.split_at_mut(narrow(inside));
        beyond.fill(0);
        if wanted.is_empty() {
            return Ok(());
        }
        let range = offset..offset + inside;
        let entries = reader.entries(tree, pages_of(range.clone()))?;
        let window = self.read_ahead.lock().observe(image, range.clone());
        let needed = entries.iter().flatten().flat_map(|entry| entry.frames());
        self.fetch_together(image, range, needed.collect(), window)?;

        reader.copy(&entries, narrow(offset % PAGE_SIZE as u64), wanted)
    }

    fn prefetch_all(&self, image: Image, mut budget: u64) -> Result<(), StoreError> {
        let (mut seen, mut wanted) = (HashSet::new(), Vec::new());
        self.reader().walk(self.tree(image)?, &mut |_, entry| {
            for frame in entry.frames() {
                if budget > 0 && seen.insert(frame) {
                    budget = budget.saturating_sub(frame.len.into());
                    wanted.push(frame);
                }
            }
            Ok(())
        })?;
        // In stored order, so that neighbours travel together.
        wanted.sort_unstable();
        let mut batches = wanted.chunks(PREFETCH_FRAMES);
        batches.try_for_each(|batch| {
            self.key.unless_revoked()?;
            self.frames.prefetch(batch.iter().copied())
        })
    }

    fn export(&self, image: Image, out: Sink<'_>) -> Result<(), StoreError> {
        let tree = self.tree(image)?;
        let mut batch = Vec::with_capacity(EXPORT_PAGES);
        self.reader().walk(tree, &mut |page, entry| {
            batch.push((page, entry));
            if batch.len() == EXPORT_PAGES {
                self.export_pages(image, &batch, out)?;
                batch.clear();
            }
            Ok(())
        })?;
        self.export_pages(image, &batch, out)
    }

    pub fn reader(&self) -> TreeReader<'_> {
        TreeReader {
            frames: &self.frames,
            packs: &self.contents.packs,
        }
    }

    fn tree(&self, image: Image) -> Result<&Tree, StoreError> {
        let tree = self.contents.trees.get(&image);
        tree.ok_or(StoreError::NoImage(image))
    }

    fn export_pages(
        &self,
        image: Image,
        pages: &[(PageIndex, Entry)],
        out: Sink<'_>,
    ) -> Result<(), StoreError> {
        self.key.unless_revoked()?;
        let frames = pages.iter().flat_map(|(_, entry)| entry.frames());
        self.frames.prefetch(frames)?;
        for extent in pages.chunk_by(|a, b| a.0.0 + 1 == b.0.0) {
            let mut bytes = vec![0; extent.len() * PAGE_SIZE];
            for ((_, entry), page) in extent.iter().zip(bytes.as_chunks_mut().0) {
                self.reader().page(*entry, page)?;
            }
            let offset = extent[0].0.offset();
            bytes.truncate(narrow(self.tree(image)?.len.saturating_sub(offset)));
            out(offset, &bytes).map_err(|cause| StoreError::Export { image, cause })?;
        }
        Ok(())
    }

    /// If a read must go to the bucket anyway, fetches with its frames the next `window` bytes or,
    /// if it has earned none, the frames around them.
    fn fetch_together(
        &self,
        image: Image,
        read: Range<u64>,
        mut needed: Vec<FrameRef>,
        window: u64,
    ) -> Result<(), StoreError> {
        needed.dedup();
        needed.retain(|frame| !self.frames.is_local(*frame));
        if needed.is_empty() {
            return Ok(());
        }
        let (tree, page) = (self.tree(image)?, PageIndex::containing(read.start));
        let (pack, offset) = (needed[0].pack, needed[0].offset);
        tracing::debug!(%image, page = page.0, %pack, offset, "a read waits for the bucket");
        let more = match window {
            0 => around::frames(self.reader(), tree, page, &needed),
            _ => self.frames_in(tree, read.end..read.end + window),
        };
        let fetched = more.and_then(|more| self.frames.prefetch(needed.into_iter().chain(more)));
        // Damage may lie in a page that nobody asked for. If not, the read itself reports it.
        fetched.or_else(|error| {
            if error.is_transient() {
                Err(error)
            } else {
                Ok(())
            }
        })
    }

    /// The first frames of `range`, up to its own length: scattered pages cost a frame each.
    fn frames_in(&self, tree: &Tree, range: Range<u64>) -> Result<Vec<FrameRef>, StoreError> {
        let mut budget = range.end - range.start;
        let entries = self.reader().entries(tree, pages_of(range))?;
        let mut seen = HashSet::new();
        let frames = (entries.into_iter().flatten().flat_map(Entry::frames))
            .filter(|frame| seen.insert(*frame))
            .take_while(|frame| {
                let affordable = budget > 0;
                budget = budget.saturating_sub(frame.len.into());
                affordable
            });
        Ok(frames.collect())
    }
}

fn pages_of(bytes: Range<u64>) -> impl Iterator<Item = PageIndex> {
    (PageIndex::containing(bytes.start).0..bytes.end.div_ceil(PAGE_SIZE as u64)).map(PageIndex)
}
