//! Hot lists: the pages that a resume is expected to need.
//!
//! A list is inherited along a lineage, because most snapshots wake only once and could learn
//! nothing from their own wake. It is advice: a wrong list costs time, never correctness.

use std::collections::{BTreeMap, HashSet};

use super::format::frame::FrameRef;
use super::format::node::Entry;
use super::format::root::{Root, Tree};
use super::frames::Frames;
use super::tree::TreeReader;
use super::{Image, PAGE_SIZE, PageIndex, StoreError};

const MAX_PAGES: usize = (24 << 20) / PAGE_SIZE;
const SORTED_PAGES: usize = 1024;

/// A hot page outside the run costs a whole frame, so a prefetch stops here to keep a wake lazy.
const MAX_PREFETCH_BYTES: u64 = 16 << 20;

pub type HotPage = (Image, PageIndex);

/// The observed pages, then the inherited ones, as far as they exist and fit.
pub fn merge(
    observed: &[HotPage],
    inherited: &[HotPage],
    trees: &BTreeMap<Image, Tree>,
) -> Vec<HotPage> {
    let mut newest = distinct(observed, trees);
    newest.truncate(MAX_PAGES);
    // A page's place in the list matters only roughly, and pages in order compress far better.
    (newest.chunks_mut(SORTED_PAGES)).for_each(<[_]>::sort_unstable);
    let mut hot = distinct(newest.iter().chain(inherited), trees);
    hot.truncate(MAX_PAGES);
    hot
}

/// Each of `pages` that exists, once.
pub fn distinct<'a>(
    pages: impl IntoIterator<Item = &'a HotPage>,
    trees: &BTreeMap<Image, Tree>,
) -> Vec<HotPage> {
    let mut seen = HashSet::new();
    (pages.into_iter().copied())
        .filter(|(image, page)| trees.get(image).is_some_and(|tree| page.0 < tree.pages()))
        .filter(|hot| seen.insert(*hot))
        .collect()
}

/// The entry that `root` has for each of `pages`, in the same order.
pub fn entries(
    reader: TreeReader<'_>,
    root: &Root,
    pages: &[HotPage],
) -> Result<Vec<Option<Entry>>, StoreError> {
    let mut entries = vec![None; pages.len()];
    for (image, tree) in &root.trees {
        let mut wanted: Vec<_> = (pages.iter().enumerate())
            .filter(|(_, hot)| hot.0 == *image)
            .map(|(position, hot)| (hot.1, position))
            .collect();
        wanted.sort_unstable();
        let (sorted, positions): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        reader.prefetch_nodes(tree, &sorted)?;
        for (position, entry) in positions.into_iter().zip(reader.entries(tree, sorted)?) {
            entries[position] = entry;
        }
    }
    Ok(entries)
}

/// Fetches the runs and the tail, then the hot pages that have changed or joined the list since.
pub fn prefetch(frames: &Frames, root: &Root) -> Result<(), StoreError> {
    let (mut seen, mut bytes) = (HashSet::new(), 0);
    let mut fetch = |wanted: Vec<FrameRef>| {
        let absent = (wanted.into_iter())
            .filter(|frame| seen.insert(*frame) && !frames.is_local(*frame))
            .take_while(|frame| {
                bytes += u64::from(frame.len);
                bytes <= MAX_PREFETCH_BYTES
            });
        frames.prefetch_urgently(absent)
    };
    // A run ends with its nodes.
    let runs = [&root.tail].into_iter().chain(&root.hot_runs);
    fetch(runs.flat_map(|run| run.iter().rev().copied()).collect())?;
    let packs = &root.packs;
    let entries = entries(TreeReader { frames, packs }, root, &root.hot)?;
    fetch(
        entries
            .into_iter()
            .flatten()
            .flat_map(Entry::frames)
            .collect(),
    )
}
