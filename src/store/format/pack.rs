//! A pack's preamble and its index.
//!
//! Reading a page needs neither: they serve deduplication, and whoever must walk a whole pack.

use super::frame::{FrameRef, Location};
use super::object::{HEADER_LEN, Header, Object};
use super::wire::{Malformed, Reader, narrow, put_count, put_number};
use crate::store::{PackId, Page, StoreError};

/// The header, then the index's offset and length.
pub const PREAMBLE_LEN: usize = HEADER_LEN + 8;

pub type PageHash = [u8; 32];

pub fn hash_page(page: &Page) -> PageHash {
    *blake3::hash(page).as_bytes()
}

/// What the frames of a pack hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    Pages = 0,
    Patches = 1,
    Nodes = 2,
}

/// A pack's preamble: all that is needed to open any of its frames, and to find its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackInfo {
    pub header: Header,
    pub index: FrameRef,
}

impl PackInfo {
    pub fn id(&self) -> PackId {
        self.index.pack
    }

    pub fn preamble(&self) -> Vec<u8> {
        let FrameRef { offset, len, .. } = self.index;
        let (offset, len) = (offset.to_le_bytes(), len.to_le_bytes());
        [self.header.as_bytes(), &offset, &len].concat()
    }

    pub fn parse(pack: PackId, preamble: &[u8]) -> Result<Self, StoreError> {
        let object = Object::Pack(pack);
        let header = Header::parse(object, preamble)?;
        let mut reader = Reader(&preamble[HEADER_LEN..]);
        let mut field = || match reader.array() {
            Ok(bytes) => Ok(u32::from_le_bytes(bytes)),
            Err(malformed) => Err(malformed.within(object)),
        };
        let (offset, len) = (field()?, field()?);
        let index = FrameRef { pack, offset, len };
        Ok(Self { header, index })
    }
}

/// A pack's frames in order, and the hashes of its plain pages.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct PackIndex {
    frames: Vec<IndexedFrame>,
    hashes: Vec<PageHash>,
}

#[derive(Debug, PartialEq, Eq)]
struct IndexedFrame {
    kind: FrameKind,
    frame: FrameRef,
    items: usize,
    first_hash: usize,
}

impl PackIndex {
    /// `hashes` has one for each item of a frame of pages, and is empty otherwise.
    pub fn push(&mut self, kind: FrameKind, frame: FrameRef, items: usize, hashes: &[PageHash]) {
        self.frames.push(IndexedFrame {
            kind,
            frame,
            items,
            first_hash: self.hashes.len(),
        });
        self.hashes.extend_from_slice(hashes);
    }

    pub fn frames(&self) -> impl Iterator<Item = FrameRef> {
        self.frames.iter().map(|indexed| indexed.frame)
    }

    pub fn bytes_of(&self, kind: FrameKind) -> u64 {
        let frames = self.frames.iter().filter(|indexed| indexed.kind == kind);
        frames.map(|indexed| u64::from(indexed.frame.len)).sum()
    }

    /// Each frame, and about what one of its items adds to the pack.
    pub fn shares(&self) -> impl Iterator<Item = (FrameRef, u64)> {
        self.frames.iter().map(|indexed| {
            let hashed = usize::from(indexed.kind == FrameKind::Pages) * size_of::<PageHash>();
            let share = (indexed.frame.len as usize).div_ceil(indexed.items.max(1));
            (indexed.frame, (share + hashed) as u64)
        })
    }

    pub fn hashes(&self) -> &[PageHash] {
        &self.hashes
    }

    /// Where the page lies whose hash is at `position` in `hashes`.
    pub fn locate(&self, position: usize) -> Location {
        let after = self.frames.partition_point(|f| f.first_hash <= position);
        let indexed = &self.frames[after - 1];
        Location {
            frame: indexed.frame,
            slot: narrow(position - indexed.first_hash),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        put_count(&mut out, self.frames.len());
        for indexed in &self.frames {
            out.push(indexed.kind as u8);
            put_number(&mut out, indexed.frame.len.into());
            put_count(&mut out, indexed.items);
            if indexed.kind == FrameKind::Pages {
                let hashes = &self.hashes[indexed.first_hash..][..indexed.items];
                out.extend_from_slice(hashes.as_flattened());
            }
        }
        out
    }

    pub fn decode(pack: PackId, bytes: &[u8]) -> Result<Self, Malformed> {
        let (mut reader, mut index) = (Reader(bytes), Self::default());
        let mut offset: u32 = narrow(PREAMBLE_LEN);
        for _ in 0..reader.number::<usize>()? {
            let kind = match reader.byte()? {
                0 => FrameKind::Pages,
                1 => FrameKind::Patches,
                2 => FrameKind::Nodes,
                _ => return Err(Malformed("the index has a frame of an unknown kind")),
            };
            let len = reader.number()?;
            let items = usize::from(reader.number::<u16>()?);
            let hashed = if kind == FrameKind::Pages { items } else { 0 };
            let (hashes, _) = reader.bytes(hashed * size_of::<PageHash>())?.as_chunks();
            index.push(kind, FrameRef { pack, offset, len }, items, hashes);
            offset = offset
                .checked_add(len)
                .ok_or(Malformed("the index runs past 4 GiB"))?;
        }
        Ok(index)
    }
}
