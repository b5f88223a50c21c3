//! Turns items into frames, and frames into uploaded packs.
//!
//! One pack is filled while the one before it is uploaded and cached, which bounds a write's memory.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{mem, panic};

use bytes::Bytes;

use crate::keys::{KeyId, SEAL_OVERHEAD};
use crate::parallel;
use crate::store::dedup::IndexedPack;
use crate::store::format::frame::{Effort, Frame, FrameRef, Location};
use crate::store::format::object::{Header, Object, Sealer};
use crate::store::format::pack::{FrameKind, PREAMBLE_LEN, PackIndex, PackInfo, PageHash};
use crate::store::format::root::Run;
use crate::store::format::wire::narrow;
use crate::store::{PAGE_SIZE, PackId, Store, StoreError};

const PACK_BYTES: usize = 32 << 20;
/// Pages that compress to almost nothing would otherwise make an index of any size.
const PACK_ITEMS: usize = 32 << 10;

pub const PAGES_PER_FRAME: usize = 16;
const FRAME_BYTES: usize = PAGES_PER_FRAME * PAGE_SIZE;
/// A miss on a patch or a node comes on top of a miss on a page, so their frames are smaller.
const SMALL_FRAME_BYTES: usize = 32 << 10;

/// How much of the last pack a resume fetches, beyond the hot run.
const TAIL_BYTES: u32 = 512 << 10;

/// What a packer has uploaded.
pub struct Packed {
    pub packs: Vec<PackInfo>,
    /// Empty if none was begun.
    pub run: Run,
    /// The frames of the last pack that come last, or just before the run.
    pub tail: Run,
}

struct OpenPack {
    id: PackId,
    sealer: Sealer,
    bytes: Vec<u8>,
    index: PackIndex,
    items: usize,
}

impl OpenPack {
    fn new(store: &Store, id: PackId, key: KeyId) -> Result<Self, StoreError> {
        let object = Object::Pack(id);
        Ok(Self {
            id,
            sealer: store.keyring.sealer(object, Header::new(object, key))?,
            bytes: vec![0; PREAMBLE_LEN],
            index: PackIndex::default(),
            items: 0,
        })
    }

    fn append(&mut self, compressed: &[u8]) -> FrameRef {
        let offset = narrow(self.bytes.len());
        self.sealer.append(&mut self.bytes, compressed);
        FrameRef {
            pack: self.id,
            offset,
            len: narrow(compressed.len() + SEAL_OVERHEAD),
        }
    }

    fn close(mut self) -> (IndexedPack, Bytes) {
        let info = PackInfo {
            header: self.sealer.header,
            index: self.append(&Frame::encode(&[&self.index.encode()], Effort::Quick)),
        };
        self.bytes[..PREAMBLE_LEN].copy_from_slice(&info.preamble());
        let index = self.index;
        (IndexedPack { info, index }, self.bytes.into())
    }
}

pub struct Packer<'a> {
    store: &'a Store,
    effort: Effort,
    /// All that has been added, before compression.
    plain_bytes: usize,
    open: OpenPack,
    uploading: Option<JoinHandle<Result<(), StoreError>>>,
    /// The frames of the hot run, once it has begun.
    run: Option<Run>,
    closed: Vec<PackInfo>,
    /// Closed packs that `take_closed` has not yet handed out.
    unclaimed: Vec<Arc<IndexedPack>>,
}

impl<'a> Packer<'a> {
    pub fn new(
        store: &'a Store,
        first: PackId,
        key: KeyId,
        effort: Effort,
    ) -> Result<Self, StoreError> {
        Ok(Self {
            store,
            effort,
            plain_bytes: 0,
            open: OpenPack::new(store, first, key)?,
            uploading: None,
            run: None,
            closed: Vec::new(),
            unclaimed: Vec::new(),
        })
    }

    /// Stores `items` in new frames and says where each went. Only pages have `hashes`.
    pub fn add(
        &mut self,
        kind: FrameKind,
        items: &[&[u8]],
        mut hashes: &[PageHash],
    ) -> Result<Vec<Location>, StoreError> {
        let (mut groups, effort) = (group(kind, items), self.effort);
        let frames = parallel::map(&mut groups, 4, |group| Frame::encode(group, effort));
        self.plain_bytes += items.iter().map(|item| item.len()).sum::<usize>();
        let mut locations = Vec::with_capacity(items.len());
        for (group, compressed) in groups.into_iter().zip(frames) {
            let full = self.open.bytes.len() + compressed.len() > PACK_BYTES
                || self.open.items >= PACK_ITEMS;
            if full && self.run.is_none() {
                self.roll_over()?;
            }
            let frame = self.open.append(&compressed);
            let hashes = hashes.split_off(..group.len()).unwrap_or_default();
            self.open.index.push(kind, frame, group.len(), hashes);
            self.open.items += group.len();
            if let Some(run) = &mut self.run {
                run.push(frame);
            }
            locations.extend((0..narrow(group.len())).map(|slot| Location { frame, slot }));
        }
        Ok(locations)
    }

    /// Compresses all that follows quickly, if so many `bytes` have been added.
    pub fn hurry_after(&mut self, bytes: usize) {
        if self.plain_bytes >= bytes {
            self.effort = Effort::Quick;
        }
    }

    /// Keeps all that follows, about `bytes` at most, together in one pack.
    pub fn begin_run(&mut self, bytes: usize) -> Result<(), StoreError> {
        if self.open.bytes.len() + bytes > PACK_BYTES {
            self.roll_over()?;
        }
        self.run = Some(Vec::new());
        Ok(())
    }

    pub fn open_pack(&self) -> PackId {
        self.open.id
    }

    /// The packs closed since the last call. Their uploads may not have ended.
    pub fn take_closed(&mut self) -> Vec<Arc<IndexedPack>> {
        mem::take(&mut self.unclaimed)
    }

    /// Uploads what is left.
    pub fn finish(&mut self) -> Result<Packed, StoreError> {
        let run = self.run.take().unwrap_or_default();
        let end = run
            .first()
            .map_or(narrow(self.open.bytes.len()), |first| first.offset);
        let last = end.saturating_sub(TAIL_BYTES)..end;
        let frames = self.open.index.frames();
        let tail = frames
            .filter(|frame| last.contains(&frame.offset))
            .collect();
        self.roll_over()?;
        self.finish_upload()?;
        let packs = mem::take(&mut self.closed);
        Ok(Packed { packs, run, tail })
    }

    fn roll_over(&mut self) -> Result<(), StoreError> {
        if self.open.items == 0 {
            return Ok(());
        }
        let key = self.open.sealer.header.key();
        let next = OpenPack::new(self.store, self.open.id.next(), key)?;
        let (pack, bytes) = mem::replace(&mut self.open, next).close();
        tracing::debug!(
            pages = pack.index.bytes_of(FrameKind::Pages),
            patches = pack.index.bytes_of(FrameKind::Patches),
            nodes = pack.index.bytes_of(FrameKind::Nodes),
            index = pack.info.index.len,
            "packed"
        );
        let pack = Arc::new(pack);
        self.finish_upload()?;
        let object = Object::Pack(pack.info.id());
        let upload = self.store.bucket.put(object, bytes.clone());
        self.closed.push(pack.info);
        self.unclaimed.push(pack.clone());
        let cache = self.store.cache.clone();
        self.uploading = Some(thread::spawn(move || {
            // Only afterwards, or retries during an outage would flush the cache when it is
            // needed most.
            upload.wait()?;
            let frames: Vec<_> = pack.index.frames().chain([pack.info.index]).collect();
            cache.put(&frames, &bytes[PREAMBLE_LEN..]);
            Ok(())
        }));
        Ok(())
    }

    fn finish_upload(&mut self) -> Result<(), StoreError> {
        let ended = self.uploading.take().map_or(Ok(Ok(())), JoinHandle::join);
        ended.unwrap_or_else(|panic| panic::resume_unwind(panic))
    }
}

/// Takes back the packs of a write that failed. Each new attempt would otherwise leave more, until
/// they filled a store that shares the node's disk.
impl Drop for Packer<'_> {
    fn drop(&mut self) {
        if let Some(upload) = self.uploading.take() {
            let _ = upload.join();
        }
        if !self.closed.is_empty() && self.store.bucket.directory().is_some() {
            let packs = self
                .closed
                .iter()
                .map(|pack| Object::Pack(pack.id()))
                .collect();
            let _ = self.store.bucket.delete(packs).wait();
        }
    }
}

/// Splits `items` into the contents of frames.
fn group<'i>(kind: FrameKind, mut items: &'i [&'i [u8]]) -> Vec<&'i [&'i [u8]]> {
    let limit = match kind {
        FrameKind::Pages => FRAME_BYTES,
        FrameKind::Patches | FrameKind::Nodes => SMALL_FRAME_BYTES,
    };
    let mut groups = Vec::new();
    while !items.is_empty() {
        let mut bytes = 0;
        let last = items.iter().position(|item| {
            bytes += item.len();
            bytes >= limit
        });
        let (group, rest) = items.split_at(last.map_or(items.len(), |last| last + 1));
        groups.push(group);
        items = rest;
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::UploadId;
    use crate::store::testing::TestStore;

    #[test]
    fn a_packer_compresses_less_once_it_has_had_so_many_bytes() {
        let (test, text) = (TestStore::new(), include_bytes!("packer.rs"));
        let (_, first) = UploadId::generate().attempt();
        let mut packer = Packer::new(&test.store, first, test.key, Effort::Thorough).unwrap();
        let lens = [(); 3].map(|()| {
            let added = packer.add(FrameKind::Patches, &[text], &[]).unwrap();
            packer.hurry_after(2 * text.len());
            added[0].frame.len
        });
        assert!(lens[0] == lens[1] && lens[1] < lens[2], "{lens:?}");
    }
}
