//! Frames, the unit of compression and transfer.
//!
//! A frame is a list of items: pages, patches, tree nodes or a pack's index.

use std::ops::Range;

use parking_lot::Mutex;
use zstd::bulk::{Compressor, Decompressor};

use super::wire::{Malformed, Reader, put_count};
use crate::store::{PackId, Page};

/// How hard to compress, as a level of zstd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    Quick = 2,
    /// On a guest's pages, four times the work for 5 to 7% fewer bytes.
    Thorough = 6,
}

/// No frame or root is larger than this once decompressed.
pub const MAX_PLAIN_LEN: usize = 256 << 20;

/// zstd fails on these inputs only when it cannot allocate.
const NO_MEMORY: &str = "zstd has the memory that it needs";

/// Contexts are costly to make, and each keeps part of its last input. So the idle ones are here,
/// where they can be dropped, and not with their threads.
static COMPRESSORS: Mutex<Vec<Compressor<'static>>> = Mutex::new(Vec::new());
static DECOMPRESSORS: Mutex<Vec<Decompressor<'static>>> = Mutex::new(Vec::new());

/// Where a sealed frame lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FrameRef {
    pub pack: PackId,
    pub offset: u32,
    pub len: u32,
}

impl FrameRef {
    pub fn range(&self) -> Range<u64> {
        u64::from(self.offset)..u64::from(self.offset) + u64::from(self.len)
    }
}

/// Where an item lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    pub frame: FrameRef,
    pub slot: u16,
}

/// A frame that has been opened and decompressed.
pub struct Frame {
    body: Vec<u8>,
    items: Vec<Range<usize>>,
}

impl Frame {
    /// The compressed form of `items`, ready to be sealed.
    pub fn encode(items: &[&[u8]], effort: Effort) -> Vec<u8> {
        let mut body = Vec::with_capacity(items.iter().map(|item| item.len() + 4).sum());
        put_count(&mut body, items.len());
        for item in items {
            put_count(&mut body, item.len());
        }
        for item in items {
            body.extend_from_slice(item);
        }
        compress(&body, effort)
    }

    pub fn decode(compressed: &[u8]) -> Result<Self, Malformed> {
        let body = decompress(compressed)?;
        let mut reader = Reader(&body);
        let lens: Vec<usize> = reader.list(Reader::number)?;
        let mut items = Vec::with_capacity(lens.len());
        for len in lens {
            let start = body.len() - reader.0.len();
            reader.bytes(len)?;
            items.push(start..start + len);
        }
        Ok(Self { body, items })
    }

    pub fn item(&self, slot: u16) -> Result<&[u8], Malformed> {
        let range = self.items.get(usize::from(slot));
        let range = range.ok_or(Malformed("a frame has too few items"))?;
        Ok(&self.body[range.clone()])
    }

    pub fn page(&self, slot: u16) -> Result<&Page, Malformed> {
        let page = self.item(slot)?.try_into();
        page.map_err(|_| Malformed("a page is not 4096 bytes long"))
    }

    /// The memory that this frame takes.
    pub fn weight(&self) -> usize {
        self.body.len() + size_of_val(self.items.as_slice()) + size_of::<Self>()
    }
}

pub fn compress(plain: &[u8], effort: Effort) -> Vec<u8> {
    let idle = COMPRESSORS.lock().pop();
    let mut zstd = idle.unwrap_or_else(|| Compressor::new(0).expect(NO_MEMORY));
    zstd.set_compression_level(effort as i32).expect(NO_MEMORY);
    let compressed = zstd.compress(plain).expect(NO_MEMORY);
    COMPRESSORS.lock().push(zstd);
    compressed
}

pub fn decompress(compressed: &[u8]) -> Result<Vec<u8>, Malformed> {
    let idle = DECOMPRESSORS.lock().pop();
    let mut zstd = idle.unwrap_or_else(|| Decompressor::new().expect(NO_MEMORY));
    let plain = zstd.decompress(compressed, MAX_PLAIN_LEN);
    DECOMPRESSORS.lock().push(zstd);
    plain.map_err(|_| Malformed("a frame is not valid zstd"))
}

pub fn drop_contexts() {
    COMPRESSORS.lock().clear();
    DECOMPRESSORS.lock().clear();
}
