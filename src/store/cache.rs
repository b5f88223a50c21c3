//! The node's cache of sealed frames: one sparse file for each pack, with frames at their offsets.
//!
//! It keeps no index and never syncs. A hole reads as zeros, and anything torn or damaged fails
//! authentication when it is used, so a crash at any moment costs only a fetch.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;

use super::format::frame::FrameRef;
use super::format::wire::narrow;
use super::metrics::METRICS;
use super::recent::Recent;
use super::{PackId, StoreError};

/// Room for a hot run and for read-ahead while the disk takes nothing.
const OVERFLOW_BYTES: usize = 24 << 20;

/// A sealed frame ends with its tag, which is never all zeros, and is written last.
const HOLE: [u8; 16] = [0; 16];

/// A write may touch a partial block at each end.
const BLOCK_SLACK: u64 = 2 * 4096;

#[derive(Clone, Debug)]
pub struct CacheConfig {
    pub dir: PathBuf,
    pub max_bytes: u64,
}

pub struct Cache {
    config: CacheConfig,
    filling: AtomicBool,
    usage: Mutex<Usage>,
    /// Frames that the disk did not take.
    overflow: Recent<FrameRef, Bytes>,
}

struct Usage {
    files: LruCache<PackId, u64>,
    total: u64,
}

impl Usage {
    fn empty() -> Self {
        Self {
            files: LruCache::unbounded(),
            total: 0,
        }
    }

    fn set(&mut self, pack: PackId, bytes: Option<u64>) {
        let before = match bytes {
            Some(bytes) => self.files.put(pack, bytes),
            None => self.files.pop(&pack),
        };
        self.total = self.total + bytes.unwrap_or(0) - before.unwrap_or(0);
        let total = self.total.try_into().unwrap_or(i64::MAX);
        METRICS.cache_bytes.set(total);
    }
}

impl Cache {
    /// Takes over what an earlier run left, as far as it fits.
    pub fn open(config: CacheConfig) -> Result<Self, StoreError> {
        let usage = scan(&config).map_err(|cause| StoreError::Cache {
            dir: config.dir.clone(),
            cause,
        })?;
        let cache = Self {
            config,
            filling: AtomicBool::new(true),
            usage: Mutex::new(usage),
            overflow: Recent::new(OVERFLOW_BYTES),
        };
        cache.make_room(0);
        Ok(cache)
    }

    /// A cache that keeps only its overflow, and touches no disk.
    pub fn in_memory() -> Self {
        Self {
            config: CacheConfig {
                dir: PathBuf::new(),
                max_bytes: 0,
            },
            filling: AtomicBool::new(false),
            usage: Mutex::new(Usage::empty()),
            overflow: Recent::new(OVERFLOW_BYTES),
        }
    }

    pub fn bytes(&self) -> u64 {
        self.usage.lock().total
    }

    pub fn set_filling(&self, allowed: bool) {
        self.filling.store(allowed, Ordering::Relaxed);
    }

    pub fn contains(&self, frame: FrameRef) -> bool {
        let mut tag = HOLE;
        let offset = frame.range().end.saturating_sub(HOLE.len() as u64);
        self.overflow.get(&frame).is_some()
            || self.read(frame.pack, offset, &mut tag) && tag != HOLE
    }

    /// The frame's sealed bytes, which the caller must authenticate.
    pub fn get(&self, frame: FrameRef) -> Option<Bytes> {
        self.overflow.get(&frame).or_else(|| {
            let mut sealed = vec![0; frame.len as usize];
            let read = self.read(frame.pack, frame.offset.into(), &mut sealed);
            (read && !sealed.ends_with(&HOLE)).then(|| sealed.into())
        })
    }

    /// Keeps `frames`, which are in order in one pack. `bytes` reaches from the first to the last.
    pub fn put(&self, frames: &[FrameRef], bytes: &[u8]) {
        let Some(first) = frames.first() else { return };
        let fits = bytes.len() as u64 + BLOCK_SLACK <= self.config.max_bytes;
        if fits && self.filling.load(Ordering::Relaxed) {
            match self.write(first.pack, first.offset.into(), bytes) {
                Ok(true) => return,
                Ok(false) => {}
                Err(error) => tracing::debug!(%error, "cannot write to the cache"),
            }
        }
        for frame in frames {
            let start: usize = narrow(frame.offset - first.offset);
            let sealed = Bytes::copy_from_slice(&bytes[start..][..frame.len as usize]);
            self.overflow.insert(*frame, sealed, frame.len as usize);
        }
    }

    /// Drops a damaged frame, and its neighbours on disk, which are suspect too.
    pub fn discard(&self, frame: FrameRef) {
        self.overflow.remove(&frame);
        if self.config.max_bytes > 0 {
            self.remove(frame.pack);
        }
    }

    pub fn remove(&self, pack: PackId) {
        self.usage.lock().set(pack, None);
        self.unlink(pack);
    }

    /// Drops the least recently used packs until `bytes` are free, and returns how many are.
    pub fn evict(&self, bytes: u64) -> u64 {
        let mut freed = 0;
        while freed < bytes {
            let mut usage = self.usage.lock();
            let Some((&pack, &size)) = usage.files.peek_lru() else {
                break;
            };
            usage.set(pack, None);
            drop(usage);
            self.unlink(pack);
            freed += size;
        }
        freed
    }

    fn make_room(&self, needed: u64) {
        self.evict((self.bytes() + needed).saturating_sub(self.config.max_bytes));
    }

    fn read(&self, pack: PackId, offset: u64, buf: &mut [u8]) -> bool {
        let known = self.usage.lock().files.promote(&pack);
        known && File::open(self.path(pack)).is_ok_and(|f| f.read_exact_at(buf, offset).is_ok())
    }

    /// Returns whether the bytes are still there once the bound has been enforced.
    fn write(&self, pack: PackId, offset: u64, bytes: &[u8]) -> io::Result<bool> {
        self.usage.lock().files.promote(&pack);
        self.make_room(bytes.len() as u64 + BLOCK_SLACK);
        let mut options = File::options();
        let file = options.write(true).create(true).open(self.path(pack))?;
        // A write that runs out of space may still have taken some.
        let written = file.write_all_at(bytes, offset);
        let size = disk_size(&file.metadata()?);
        {
            let mut usage = self.usage.lock();
            // Another writer to this file may have measured it later, and got here first.
            let size = size.max(usage.files.peek(&pack).copied().unwrap_or(0));
            usage.set(pack, Some(size));
        }
        self.make_room(0);
        written?;
        Ok(file.metadata()?.nlink() > 0)
    }

    fn unlink(&self, pack: PackId) {
        if let Err(error) = fs::remove_file(self.path(pack))
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!(%pack, %error, "cannot remove a file from the cache");
        }
    }

    fn path(&self, pack: PackId) -> PathBuf {
        self.config.dir.join(pack.to_string())
    }
}

fn scan(config: &CacheConfig) -> io::Result<Usage> {
    fs::create_dir_all(&config.dir)?;
    let mut found = Vec::new();
    for entry in fs::read_dir(&config.dir)? {
        let entry = entry?;
        if let Ok(pack) = entry.file_name().to_string_lossy().parse::<PackId>() {
            let metadata = entry.metadata()?;
            found.push((metadata.modified()?, pack, disk_size(&metadata)));
        }
    }
    found.sort_unstable();
    let mut usage = Usage::empty();
    for (_, pack, size) in found {
        usage.set(pack, Some(size));
    }
    Ok(usage)
}

fn disk_size(metadata: &fs::Metadata) -> u64 {
    metadata.blocks() * 512
}
