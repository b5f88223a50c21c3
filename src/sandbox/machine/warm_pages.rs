//! Guesses which of a guest's changed pages its kernel will need when it wakes.
//!
//! A hot list knows only where a resume has been. But the kernel has since moved its objects, free
//! lists and page tables, and each one that a resume must fetch alone costs a round trip. They are
//! easy to tell from a workload's data, and compress to little. A wrong guess costs only bytes.

use std::collections::{BTreeSet, HashSet};

use crate::store::{Page, PageIndex};

const MOST_PAGES: usize = 4096;
/// The bookkeeping of about 24 GiB. A workload's sparse array could otherwise add millions.
const MOST_FRESH: usize = 128 << 10;
/// A page with no more words than this that are not zero is a small table, or costs nothing.
const SPARSE_WORDS: usize = 64;
/// The kernel's objects have at least one pointer for so many words that are not zero.
const WORDS_PER_POINTER: usize = 8;

#[derive(Default)]
pub struct KernelPages {
    /// Captured since the last ranking.
    fresh: BTreeSet<u64>,
    /// The likeliest first.
    ranked: Vec<PageIndex>,
}

impl KernelPages {
    pub fn note(&mut self, pages: impl IntoIterator<Item = PageIndex>) {
        let room = MOST_FRESH.saturating_sub(self.fresh.len());
        self.fresh
            .extend(pages.into_iter().take(room).map(|page| page.0));
    }

    /// The latest changes come first, and of those the ends of each stretch. A long stretch is the
    /// bookkeeping of one large allocation, and the next allocation goes on from its end.
    pub fn rank(&mut self) -> &[PageIndex] {
        let fresh = Vec::from_iter(std::mem::take(&mut self.fresh));
        let mut by_depth = Vec::with_capacity(fresh.len());
        for stretch in fresh.chunk_by(|a, b| a + 1 == *b) {
            let depths = (0..stretch.len()).map(|at| at.min(stretch.len() - 1 - at));
            by_depth.extend(depths.zip(stretch.iter().copied().map(PageIndex)));
        }
        by_depth.sort_unstable();
        let (fresh, mut seen) = (by_depth.into_iter().map(|(_, page)| page), HashSet::new());
        self.ranked = (fresh.chain(self.ranked.iter().copied()))
            .filter(|page| seen.insert(*page))
            .take(MOST_PAGES)
            .collect();
        &self.ranked
    }
}

/// The guest waits meanwhile, so a page that begins as plain data is not read further.
pub fn looks_like_the_kernels(page: &Page) -> bool {
    let (start, rest) = page.split_at(2 * SPARSE_WORDS * size_of::<u64>());
    let (filled, pointers) = count(start);
    if filled > SPARSE_WORDS && pointers == 0 {
        return false;
    }
    let more = count(rest);
    let (filled, pointers) = (filled + more.0, pointers + more.1);
    filled > 0 && (filled <= SPARSE_WORDS || pointers * WORDS_PER_POINTER >= filled)
}

/// How many words are not zero, and how many are addresses in the upper half, which is the kernel's.
fn count(bytes: &[u8]) -> (usize, usize) {
    let (mut filled, mut pointers) = (0, 0);
    for word in bytes.as_chunks().0 {
        let word = i64::from_le_bytes(*word);
        filled += usize::from(word != 0);
        pointers += usize::from(word >> 47 == -1);
    }
    (filled, pointers)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::PAGE_SIZE;
    use crate::store::testing::noise;

    fn page_of(word: impl Fn(usize) -> u64) -> Page {
        std::array::from_fn(|at| word(at / 8).to_le_bytes()[at % 8])
    }

    #[test]
    fn objects_and_small_tables_are_told_from_data() {
        let slab = page_of(|at| {
            if at % 4 == 0 {
                0xffff_8880_0123_4000
            } else {
                7
            }
        });
        let table = page_of(|at| if at > 500 { 0x0123_4067 } else { 0 });
        assert!(looks_like_the_kernels(&slab) && looks_like_the_kernels(&table));
        let heap = page_of(|_| 0x7f12_3456_7890);
        let random = noise(1, PAGE_SIZE).try_into().unwrap();
        for data in [heap, random, [0; PAGE_SIZE]] {
            assert!(!looks_like_the_kernels(&data));
        }
    }

    #[test]
    fn too_many_pages_lose_the_middle_of_a_long_stretch_and_then_the_oldest() {
        let mut pages = KernelPages::default();
        pages.note((10_000..20_000).chain([5]).map(PageIndex));
        let ranked = pages.rank();
        assert_eq!(ranked.len(), MOST_PAGES);
        assert_eq!(ranked[..3], [5, 10_000, 19_999].map(PageIndex));
        assert!(!ranked.contains(&PageIndex(15_000)));

        pages.note([19_999, 15_000].map(PageIndex));
        let ranked = pages.rank();
        assert_eq!(ranked.len(), MOST_PAGES);
        assert_eq!(ranked[..4], [15_000, 19_999, 5, 10_000].map(PageIndex));
    }
}
