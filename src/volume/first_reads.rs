//! The pages of a file that were read first, which are those that a resume needs.

use super::page_set::PageSet;
use crate::store::{Image, PAGE_SIZE, PageIndex};

/// A resume and a login shell touch about 2,700 pages of memory, and Python and the kernel's timers
/// as many again. Later reads are the workload's own.
const MEMORY_PAGES: usize = 5632;
const DISK_PAGES: usize = 256;
/// A page of zeros is read only to be filled. After the first few, that is with a workload's data.
const ZERO_PAGES: usize = 256;

pub struct FirstReads {
    image: Image,
    seen: PageSet,
    order: Vec<PageIndex>,
    zeros: usize,
}

impl FirstReads {
    pub fn new(image: Image) -> Self {
        Self {
            image,
            seen: PageSet::default(),
            order: Vec::new(),
            zeros: 0,
        }
    }

    pub fn pages(&self) -> Vec<(Image, PageIndex)> {
        self.order.iter().map(|page| (self.image, *page)).collect()
    }

    /// Returns whether the read has added to the list.
    pub fn note(&mut self, offset: u64, size: u32) -> bool {
        let most = match self.image {
            Image::Memory => MEMORY_PAGES,
            _ => DISK_PAGES,
        };
        let (mut page, before) = (PageIndex::containing(offset), self.order.len());
        while self.order.len() < most && page.offset() < offset + u64::from(size) {
            if self.seen.insert(page) {
                self.order.push(page);
            }
            page.0 += 1;
        }
        self.order.len() > before
    }

    /// Takes what such a read has found.
    pub fn found(&mut self, offset: u64, bytes: &[u8]) {
        if self.image != Image::Memory || bytes != [0; PAGE_SIZE] {
            return;
        }
        self.zeros += 1;
        let page = PageIndex::containing(offset);
        if self.zeros > ZERO_PAGES
            && let Some(at) = self.order.iter().rposition(|noted| *noted == page)
        {
            self.order.remove(at);
            self.seen.remove(page);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_allocation_leaves_room_for_the_pages_that_are_read_after_it() {
        let mut reads = FirstReads::new(Image::Memory);
        for (pages, byte) in [(0..10_000, 0), (20_000..30_000, 1)] {
            for offset in pages.map(|page| PageIndex(page).offset()) {
                if reads.note(offset, 4096) {
                    reads.found(offset, &[byte; PAGE_SIZE]);
                }
            }
        }
        let pages = reads.pages();
        assert_eq!(pages.len(), MEMORY_PAGES);
        assert_eq!(pages[ZERO_PAGES], (Image::Memory, PageIndex(20_000)));
    }
}
