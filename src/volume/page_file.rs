//! Pages that the bucket does not hold yet, at their own offsets in a sparse file.
//!
//! Which pages are there is known from memory, never from the file's holes, so a
//! page of zeros takes no space and any file system will do.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::fcntl::{FallocateFlags, fallocate};
use parking_lot::RwLock;

use super::page_set::PageSet;
use super::space::{Claim, Space};
use crate::store::{PAGE_SIZE, Page, PageIndex, PageSource};

pub struct PageFile {
    space: Arc<Space>,
    held: RwLock<Held>,
}

#[derive(Default)]
struct Held {
    /// Made by the first write, so that starting a page file cannot fail.
    file: Option<File>,
    pages: PageSet,
    not_zero: PageSet,
}

impl PageFile {
    pub fn new(space: Arc<Space>) -> Self {
        Self {
            space,
            held: RwLock::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.held.read().pages.len() == 0
    }

    /// The space that it takes.
    pub fn bytes(&self) -> u64 {
        self.held.read().not_zero.len() * PAGE_SIZE as u64
    }

    /// Stores consecutive pages. After an error their content is unknown until they are put again.
    pub fn put(&self, first: PageIndex, pages: &[Page], claim: Claim) -> io::Result<()> {
        self.space.allow(claim)?;
        let held = &mut *self.held.write();
        let mut next = first.0;
        let zero: Vec<bool> = pages.iter().map(|page| *page == [0; PAGE_SIZE]).collect();
        let mut rest = pages;
        for run in zero.chunk_by(|a, b| a == b) {
            let bytes = rest
                .split_off(..run.len())
                .unwrap_or_default()
                .as_flattened();
            if !run[0] {
                let file = match &held.file {
                    Some(file) => file,
                    None => held.file.insert(self.space.scratch_file()?),
                };
                file.write_all_at(bytes, PageIndex(next).offset())?;
            }
            for &zero in run {
                let index = PageIndex(next);
                held.pages.insert(index);
                if zero {
                    held.release(index);
                } else {
                    held.not_zero.insert(index);
                }
                next += 1;
            }
        }
        Ok(())
    }

    /// Adds `len` pages of zeros, none of which may be here yet.
    pub fn put_zeros(&self, first: PageIndex, len: usize) {
        let mut held = self.held.write();
        for page in (first.0..).take(len) {
            held.pages.insert(PageIndex(page));
        }
    }

    /// Fills `out` from `skip` bytes into the page, if the page is here.
    pub fn get(&self, index: PageIndex, skip: u64, out: &mut [u8]) -> io::Result<bool> {
        let held = self.held.read();
        match &held.file {
            _ if !held.pages.contains(index) => return Ok(false),
            Some(file) if held.not_zero.contains(index) => {
                file.read_exact_at(out, index.offset() + skip)?;
            }
            _ => out.fill(0),
        }
        Ok(true)
    }

    /// Drops the pages of which `newer` has a later version.
    pub fn forget_shadowed(&self, newer: &Self) {
        let mut held = self.held.write();
        for index in newer.held.read().pages.iter() {
            held.pages.remove(index);
            held.release(index);
        }
    }

    pub fn clear(&self) {
        *self.held.write() = Held::default();
    }
}

impl Held {
    fn release(&mut self, index: PageIndex) {
        if self.not_zero.remove(index)
            && let Some(file) = &self.file
        {
            let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let length = PageIndex(1).offset().cast_signed();
            // Where holes cannot be made, the space comes back with the next commit.
            let _ = fallocate(file, punch, index.offset().cast_signed(), length);
        }
    }
}

impl PageSource for PageFile {
    fn pages(&self) -> Vec<PageIndex> {
        self.held.read().pages.iter().collect()
    }

    fn read(&self, index: PageIndex, page: &mut Page) -> io::Result<()> {
        self.get(index, 0, page)?
            .then_some(())
            .ok_or(io::ErrorKind::NotFound.into())
    }

    fn read_run(&self, first: PageIndex, pages: &mut [Page]) -> io::Result<()> {
        let indexes = (first.0..).map(PageIndex).take(pages.len());
        {
            let held = self.held.read();
            if let Some(file) = &held.file
                && indexes.clone().all(|index| held.not_zero.contains(index))
            {
                return file.read_exact_at(pages.as_flattened_mut(), first.offset());
            }
        }
        (indexes.zip(pages)).try_for_each(|(index, page)| self.read(index, page))
    }
}
