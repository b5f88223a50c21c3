//! Frames, the unit of compression and transfer, and patches, which frames may hold.
//!
//! A frame is a list of items: pages, patches, tree nodes or a pack's index.

use std::ops::Range;

use parking_lot::Mutex;
use zstd::bulk::{Compressor, Decompressor};
use zstd::zstd_safe::DCtx;

use super::wire::{Malformed, Reader, put_count};
use crate::store::{PAGE_SIZE, PackId, Page};

const LEVEL: i32 = 3;
/// On a frame of pages this takes a quarter less time, for under 2% more bytes.
const PAGES_LEVEL: i32 = 2;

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
    pub fn encode(items: &[&[u8]]) -> Vec<u8> {
        let mut body = Vec::with_capacity(items.iter().map(|item| item.len() + 4).sum());
        put_count(&mut body, items.len());
        for item in items {
            put_count(&mut body, item.len());
        }
        for item in items {
            body.extend_from_slice(item);
        }
        let of_pages = items.iter().all(|item| item.len() == PAGE_SIZE);
        let level = if of_pages { PAGES_LEVEL } else { LEVEL };
        with_compressor(level, |zstd| zstd.compress(&body).expect(NO_MEMORY))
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

pub fn compress(plain: &[u8]) -> Vec<u8> {
    with_compressor(LEVEL, |zstd| zstd.compress(plain).expect(NO_MEMORY))
}

pub fn decompress(compressed: &[u8]) -> Result<Vec<u8>, Malformed> {
    let idle = DECOMPRESSORS.lock().pop();
    let mut zstd = idle.unwrap_or_else(|| Decompressor::new().expect(NO_MEMORY));
    let plain = zstd.decompress(compressed, MAX_PLAIN_LEN);
    DECOMPRESSORS.lock().push(zstd);
    plain.map_err(|_| Malformed("a frame is not valid zstd"))
}

fn with_compressor(level: i32, work: impl FnOnce(&mut Compressor<'static>) -> Vec<u8>) -> Vec<u8> {
    let idle = COMPRESSORS.lock().pop();
    let mut zstd = idle.unwrap_or_else(|| Compressor::new(level).expect(NO_MEMORY));
    zstd.set_compression_level(level).expect(NO_MEMORY);
    let compressed = work(&mut zstd);
    COMPRESSORS.lock().push(zstd);
    compressed
}

pub fn drop_contexts() {
    COMPRESSORS.lock().clear();
    DECOMPRESSORS.lock().clear();
}

/// Compresses `page` against `base`.
///
/// The base is a prefix and not a dictionary, which zstd would parse if a guest began the page
/// with a dictionary's magic number.
pub fn make_patch(base: &Page, page: &Page) -> Vec<u8> {
    with_compressor(LEVEL, |zstd| {
        zstd.compress_with_prefix(page, base).expect(NO_MEMORY)
    })
}

pub fn apply_patch(base: &Page, patch: &[u8], page: &mut Page) -> Result<(), Malformed> {
    // A context borrows its prefix for life, so a shared one cannot serve.
    let mut zstd = DCtx::try_create().expect(NO_MEMORY);
    let len = (zstd.ref_prefix(base)).and_then(|_| zstd.decompress(&mut page[..], patch));
    match len {
        Ok(PAGE_SIZE) => Ok(()),
        _ => Err(Malformed("a patch does not yield a page")),
    }
}
