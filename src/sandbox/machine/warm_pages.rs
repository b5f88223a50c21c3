//! Guesses which of a guest's changed pages it will need when it wakes.
//!
//! A hot list knows only where a resume has been. But the kernel has since moved its objects, free
//! lists and page tables, and the agent its heap. Each page that a resume must fetch alone costs a
//! round trip. These are easy to tell from bulk data by their pointers, and compress to little.
//! A wrong guess costs only bytes.

use std::collections::{BTreeSet, HashSet};

use parking_lot::Mutex;

use crate::store::{Page, PageIndex};

/// These compress to about 2 MiB and 1.5 MiB. With twice as many of the kernel's, a large guest's
/// runs outgrow what a wake prefetches.
const MOST_KERNEL_PAGES: usize = 4096;
const MOST_HEAP_PAGES: usize = 1536;
/// The bookkeeping of about 24 GiB. A workload's sparse array could otherwise add millions.
const MOST_FRESH: usize = 128 << 10;
/// A page with no more words than this that are not zero is a small table, or costs nothing.
const SPARSE_WORDS: usize = 64;
/// The kernel's objects have at least one pointer for so many words that are not zero.
const WORDS_PER_POINTER: usize = 8;

/// The guest waits meanwhile, so a page that begins as plain data is not read further than this.
const FIRST_BYTES: usize = 2 * SPARSE_WORDS * size_of::<u64>();

#[derive(Default)]
pub struct WarmPages {
    kernel: Mutex<Ranking>,
    heap: Mutex<Ranking>,
}

impl WarmPages {
    /// Takes consecutive pages that have been captured.
    pub fn note(&self, first: PageIndex, pages: &[Page]) {
        let (mut kernel, mut heap) = (Vec::new(), Vec::new());
        for (index, page) in (first.0..).map(PageIndex).zip(pages) {
            if looks_like_the_kernels(page) {
                kernel.push(index);
            } else if looks_like_a_heaps(page) {
                heap.push(index);
            }
        }
        self.kernel.lock().note(kernel);
        self.heap.lock().note(heap);
    }

    /// Call it after every capture, which is how it tells the latest changes.
    pub fn rank(&self) -> Vec<PageIndex> {
        let (mut kernel, mut heap) = (self.kernel.lock(), self.heap.lock());
        [kernel.rank(MOST_KERNEL_PAGES), heap.rank(MOST_HEAP_PAGES)].concat()
    }
}

#[derive(Default)]
struct Ranking {
    /// Captured since the last ranking.
    fresh: BTreeSet<u64>,
    /// The likeliest first.
    ranked: Vec<PageIndex>,
}

impl Ranking {
    fn note(&mut self, pages: impl IntoIterator<Item = PageIndex>) {
        let room = MOST_FRESH.saturating_sub(self.fresh.len());
        self.fresh
            .extend(pages.into_iter().take(room).map(|page| page.0));
    }

    /// The latest changes come first, and of those the ends of each stretch. A long stretch is the
    /// bookkeeping of one large allocation, and the next allocation goes on from its end.
    fn rank(&mut self, most: usize) -> &[PageIndex] {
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
            .take(most)
            .collect();
        &self.ranked
    }
}

fn looks_like_the_kernels(page: &Page) -> bool {
    let (start, rest) = page.split_at(FIRST_BYTES);
    let (filled, pointers) = count(start);
    if filled > SPARSE_WORDS && pointers == 0 {
        return false;
    }
    let more = count(rest);
    let (filled, pointers) = (filled + more.0, pointers + more.1);
    filled > 0 && (filled <= SPARSE_WORDS || pointers * WORDS_PER_POINTER >= filled)
}

/// Linux puts a program's heap at 0x55… or 0x56…, and its mappings and stacks at 0x7f….
fn looks_like_a_heaps(page: &Page) -> bool {
    let words = page[..FIRST_BYTES].as_chunks().0.iter();
    let regions = words.map(|word| u64::from_le_bytes(*word) >> 40);
    regions
        .filter(|region| matches!(region, 0x55 | 0x56 | 0x7f))
        .count()
        > 1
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
    fn objects_small_tables_and_heaps_are_told_from_data() {
        let slab = page_of(|at| {
            if at % 4 == 0 {
                0xffff_8880_0123_4000
            } else {
                7
            }
        });
        let table = page_of(|at| if at > 500 { 0x0123_4067 } else { 0 });
        let heap = page_of(|_| 0x7f12_3456_7890);
        let random = noise(1, PAGE_SIZE).try_into().unwrap();
        let warm = WarmPages::default();
        warm.note(PageIndex(10), &[heap, random, slab, [0; PAGE_SIZE], table]);
        assert_eq!(warm.rank(), [12, 14, 10].map(PageIndex));
    }

    #[test]
    fn too_many_pages_lose_the_middle_of_a_long_stretch_and_then_the_oldest() {
        let mut pages = Ranking::default();
        pages.note((10_000..20_000).chain([5]).map(PageIndex));
        let ranked = pages.rank(4096);
        assert_eq!(ranked.len(), 4096);
        assert_eq!(ranked[..3], [5, 10_000, 19_999].map(PageIndex));
        assert!(!ranked.contains(&PageIndex(15_000)));

        pages.note([19_999, 15_000].map(PageIndex));
        let ranked = pages.rank(4096);
        assert_eq!(ranked.len(), 4096);
        assert_eq!(ranked[..4], [15_000, 19_999, 5, 10_000].map(PageIndex));
    }
}
