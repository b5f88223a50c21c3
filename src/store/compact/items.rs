//! The pages and patches that some roots need.

use std::collections::BTreeMap;

use crate::store::format::frame::{FrameRef, Location};
use crate::store::format::node::Entry;
use crate::store::format::wire::narrow;

/// A set of locations, at a bit each.
#[derive(Default)]
pub struct Locations(BTreeMap<FrameRef, Vec<u64>>);

impl Locations {
    pub fn insert(&mut self, at: Location) {
        let (words, word) = (
            self.0.entry(at.frame).or_default(),
            usize::from(at.slot / 64),
        );
        words.resize(words.len().max(word + 1), 0);
        words[word] |= 1 << (at.slot % 64);
    }

    fn contains(&self, at: Location) -> bool {
        let words = self.0.get(&at.frame);
        let word = words.and_then(|words| words.get(usize::from(at.slot / 64)));
        word.is_some_and(|word| word >> (at.slot % 64) & 1 == 1)
    }

    /// In stored order.
    pub fn iter(&self) -> impl Iterator<Item = Location> {
        self.0.iter().flat_map(|(&frame, words)| {
            let slots =
                (0..words.len() * 64).filter(|slot| words[slot / 64] >> (slot % 64) & 1 == 1);
            slots.map(narrow).map(move |slot| Location { frame, slot })
        })
    }
}

#[derive(Default)]
pub struct Items {
    /// Pages that a leaf names as they are.
    plain: Locations,
    pub patches: Locations,
    /// Each page that is patched, and its patch if it has only one.
    bases: BTreeMap<Location, Option<Location>>,
}

impl Items {
    /// Notes what `entry` needs, as far as `surveyed` accepts its frames.
    pub fn note(&mut self, entry: Entry, surveyed: impl Fn(FrameRef) -> bool) {
        match entry.base {
            _ if !surveyed(entry.at.frame) => {}
            None => self.plain.insert(entry.at),
            Some(_) => self.patches.insert(entry.at),
        }
        if let Some(base) = entry.base.filter(|base| surveyed(base.frame)) {
            let only = self.bases.entry(base).or_insert(Some(entry.at));
            only.take_if(|patch| *patch != entry.at);
        }
    }

    /// Each needed page. One that is needed only as the base of one patch comes with that patch,
    /// since the two together take more room than the page that they make.
    pub fn pages(&self) -> impl Iterator<Item = (Location, Option<Location>)> {
        let bases = self.bases.iter().map(|(base, only)| (*base, *only));
        let only_bases = bases.filter(|(base, _)| !self.plain.contains(*base));
        self.plain.iter().map(|at| (at, None)).chain(only_bases)
    }
}
