//! Captured memory, spread over a few page files.
//!
//! A file takes one write at a time, and the guest stands still until its capture's threads are done.

use std::io;
use std::sync::Arc;

use super::page_file::PageFile;
use super::space::{Claim, Space};
use crate::store::{Page, PageIndex, PageSource};

const FILES: usize = 4;
/// A capture's threads should each take so many at a time.
pub const STRIPE_PAGES: usize = 8192;

pub struct StripedPages([PageFile; FILES]);

impl StripedPages {
    pub fn new(space: &Arc<Space>) -> Self {
        Self(std::array::from_fn(|_| PageFile::new(space.clone())))
    }

    /// The space that it takes.
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(PageFile::bytes).sum()
    }

    /// As [`PageFile::put`].
    pub fn put(&self, first: PageIndex, mut pages: &[Page], claim: Claim) -> io::Result<()> {
        self.stripes(first, pages.len())
            .try_for_each(|(file, first, len)| {
                file.put(first, pages.split_off(..len).unwrap_or_default(), claim)
            })
    }

    /// Starts empty files with `bytes` of zeros.
    pub fn put_zeros(&self, bytes: u64) {
        let pages = usize::try_from(PageIndex::containing(bytes).0).unwrap_or(usize::MAX);
        for (file, first, len) in self.stripes(PageIndex(0), pages) {
            file.put_zeros(first, len);
        }
    }

    pub fn clear(&self) {
        self.0.iter().for_each(PageFile::clear);
    }

    /// Splits `len` pages into parts, each with its file, first page and length.
    fn stripes(
        &self,
        mut next: PageIndex,
        mut len: usize,
    ) -> impl Iterator<Item = (&PageFile, PageIndex, usize)> {
        std::iter::from_fn(move || {
            let (first, place) = (next, place(next));
            let part = len.min(STRIPE_PAGES - place % STRIPE_PAGES);
            (next.0, len) = (first.0 + part as u64, len - part);
            (part > 0).then_some((&self.0[place / STRIPE_PAGES], first, part))
        })
    }
}

/// Where a page lies in one round of stripes.
fn place(page: PageIndex) -> usize {
    usize::try_from(page.0 % (FILES * STRIPE_PAGES) as u64).expect("a round is short")
}

impl PageSource for StripedPages {
    fn pages(&self) -> Vec<PageIndex> {
        let mut pages: Vec<_> = self.0.iter().flat_map(PageFile::pages).collect();
        pages.sort();
        pages
    }

    fn read(&self, index: PageIndex, page: &mut Page) -> io::Result<()> {
        self.read_run(index, std::slice::from_mut(page))
    }

    fn read_run(&self, first: PageIndex, mut pages: &mut [Page]) -> io::Result<()> {
        self.stripes(first, pages.len())
            .try_for_each(|(file, first, len)| {
                file.read_run(first, pages.split_off_mut(..len).unwrap_or_default())
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::PAGE_SIZE;
    use crate::store::testing::noise;

    #[test]
    fn pages_that_cross_stripes_read_back_in_order_among_zeros() {
        let dir = tempfile::tempdir().unwrap();
        let striped = StripedPages::new(&Arc::new(Space::new(dir.path().join("v"), 0).unwrap()));
        let round = (FILES * STRIPE_PAGES) as u64;
        striped.put_zeros(PageIndex(round + 1).offset());
        let bytes = noise(1, 4 * PAGE_SIZE);
        for first in [STRIPE_PAGES as u64 - 1, round - 2] {
            striped
                .put(PageIndex(first), bytes.as_chunks().0, Claim::Capture)
                .unwrap();
            let mut read = [[1; PAGE_SIZE]; 5];
            striped.read_run(PageIndex(first - 1), &mut read).unwrap();
            assert!(read[0] == [0; PAGE_SIZE] && read[1..].as_flattened() == bytes);
        }
        assert!(
            striped
                .pages()
                .into_iter()
                .eq((0..round + 2).map(PageIndex))
        );
        assert_eq!(striped.bytes(), 2 * bytes.len() as u64);
        assert!(
            striped
                .read(PageIndex(round + 2), &mut [0; PAGE_SIZE])
                .is_err()
        );
        striped.clear();
        assert_eq!((striped.pages(), striped.bytes()), (Vec::new(), 0));
    }
}
