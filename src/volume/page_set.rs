//! A sparse bitmap of pages.

use std::collections::BTreeMap;

use crate::store::PageIndex;

#[derive(Default)]
pub struct PageSet {
    words: BTreeMap<u64, u64>,
    len: u64,
}

fn place(page: PageIndex) -> (u64, u64) {
    (page.0 / 64, 1 << (page.0 % 64))
}

impl PageSet {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn contains(&self, page: PageIndex) -> bool {
        let (word, bit) = place(page);
        self.words.get(&word).is_some_and(|bits| bits & bit != 0)
    }

    /// Whether the page is new.
    pub fn insert(&mut self, page: PageIndex) -> bool {
        let (word, bit) = place(page);
        let bits = self.words.entry(word).or_default();
        let new = *bits & bit == 0;
        *bits |= bit;
        self.len += u64::from(new);
        new
    }

    /// Whether the page was there.
    pub fn remove(&mut self, page: PageIndex) -> bool {
        let (word, bit) = place(page);
        let Some(bits) = self.words.get_mut(&word).filter(|bits| **bits & bit != 0) else {
            return false;
        };
        *bits &= !bit;
        self.len -= 1;
        true
    }

    /// In order.
    pub fn iter(&self) -> impl Iterator<Item = PageIndex> {
        self.words.iter().flat_map(|(&word, &bits)| {
            (0..64)
                .filter(move |bit| bits >> bit & 1 == 1)
                .map(move |bit| PageIndex(word * 64 + bit))
        })
    }
}
