//! A sandbox's disk: a snapshot, under layers of pages written since.
//!
//! Writes go to the top layer. A capture freezes it, and frozen layers stay until
//! a commit holds them, so a failed upload loses nothing. No lock is held while
//! the store is read.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::page_file::PageFile;
use super::space::{Claim, Space};
use crate::store::{Image, PAGE_SIZE, Page, PageIndex, PageSource, Snapshot, StoreError};

#[derive(Debug, thiserror::Error)]
pub enum IoFault {
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Local(#[from] io::Error),
}

pub struct Disk {
    len: u64,
    space: Arc<Space>,
    layers: RwLock<Layers>,
    /// Two writes to different sectors of one page must not undo each other.
    patching: Mutex<()>,
    claim: Mutex<Claim>,
}

struct Layers {
    top: Arc<PageFile>,
    frozen: Frozen,
    base: Arc<Snapshot>,
}

/// What was written between the last commit and the last capture. No two layers hold the same page.
#[derive(Clone, Default)]
pub struct Frozen(Vec<Arc<PageFile>>);

impl Disk {
    /// `len` is whole pages, and may exceed the snapshot's disk: the rest is zero.
    pub fn new(base: Arc<Snapshot>, len: u64, space: Arc<Space>) -> Self {
        let top = Arc::new(PageFile::new(space.clone()));
        let layers = RwLock::new(Layers {
            top,
            frozen: Frozen::default(),
            base,
        });
        Self {
            len,
            space,
            layers,
            patching: Mutex::new(()),
            claim: Mutex::new(Claim::DiskWrite),
        }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn base(&self) -> Arc<Snapshot> {
        self.layers.read().base.clone()
    }

    pub fn unsaved_bytes(&self) -> u64 {
        let layers = self.layers.read();
        layers.top.bytes()
            + layers
                .frozen
                .0
                .iter()
                .map(|layer| layer.bytes())
                .sum::<u64>()
    }

    /// Sets how far into the node's reserve writes may go.
    pub fn set_claim(&self, claim: Claim) {
        *self.claim.lock() = claim;
    }

    /// Fixes the disk as it is now. Later writes do not change what this returns.
    pub fn freeze(&self) -> Frozen {
        let fresh = Arc::new(PageFile::new(self.space.clone()));
        let mut layers = self.layers.write();
        let top = std::mem::replace(&mut layers.top, fresh);
        // However many uploads fail, the frozen layers hold each page once.
        for older in &layers.frozen.0 {
            older.forget_shadowed(&top);
        }
        layers.frozen.0.push(top);
        layers.frozen.0.retain(|layer| !layer.is_empty());
        layers.frozen.clone()
    }

    /// Lets go of the frozen layers, which `base` holds.
    pub fn rebase(&self, base: Arc<Snapshot>) {
        let mut layers = self.layers.write();
        layers.base = base;
        layers.frozen = Frozen::default();
    }

    pub(super) fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), IoFault> {
        let mut unwritten: Vec<Range<usize>> = Vec::new();
        let layers = self.layers.read();
        for Piece { index, skip, range } in pieces(offset, out.len()) {
            let part = &mut out[range.clone()];
            if layers.top.get(index, skip as u64, part)?
                || layers.frozen.get(index, skip as u64, part)?
            {
                continue;
            }
            match unwritten.last_mut() {
                Some(run) if run.end == range.start => run.end = range.end,
                _ => unwritten.push(range),
            }
        }
        let base = layers.base.clone();
        drop(layers);
        for run in unwritten {
            base.read(Image::Disk, offset + run.start as u64, &mut out[run])?;
        }
        Ok(())
    }

    pub(super) fn write(&self, offset: u64, data: &[u8]) -> Result<(), IoFault> {
        let (first, claim) = (PageIndex::containing(offset), *self.claim.lock());
        if first.offset() == offset
            && let (pages, []) = data.as_chunks()
        {
            return Ok(self.layers.read().top.put(first, pages, claim)?);
        }
        let _patching = self.patching.lock();
        for Piece { index, skip, range } in pieces(offset, data.len()) {
            let mut page = [0; PAGE_SIZE];
            if range.len() < PAGE_SIZE {
                self.read(index.offset(), &mut page)?;
            }
            page[skip..skip + range.len()].copy_from_slice(&data[range]);
            self.layers.read().top.put(index, &[page], claim)?;
        }
        Ok(())
    }
}

impl Frozen {
    fn get(&self, index: PageIndex, skip: u64, out: &mut [u8]) -> io::Result<bool> {
        for layer in &self.0 {
            if layer.get(index, skip, out)? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl PageSource for Frozen {
    fn pages(&self) -> Vec<PageIndex> {
        let mut pages: Vec<_> = self.0.iter().flat_map(|layer| layer.pages()).collect();
        pages.sort();
        pages
    }

    fn read(&self, index: PageIndex, page: &mut Page) -> io::Result<()> {
        self.get(index, 0, page)?
            .then_some(())
            .ok_or(io::ErrorKind::NotFound.into())
    }
}

/// The part of a request that falls in one page.
struct Piece {
    index: PageIndex,
    /// Where it starts in the page.
    skip: usize,
    /// Where it lies in the request.
    range: Range<usize>,
}

fn pieces(offset: u64, len: usize) -> impl Iterator<Item = Piece> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = offset + done as u64;
        let index = PageIndex::containing(at);
        let skip = usize::try_from(at - index.offset()).ok()?;
        let range = done..len.min(done + PAGE_SIZE - skip);
        done = range.end;
        (!range.is_empty()).then_some(Piece { index, skip, range })
    })
}
