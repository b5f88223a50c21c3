//! Brings the pages that a resume needs into a few runs.
//!
//! Most of them, such as the kernel's code, never change. Those stay in the run that holds them,
//! often the template's, so a suspend uploads only the rest.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::draft::Plan;
use super::packer::{PAGES_PER_FRAME, Packer};
use super::pages::{Incoming, copy};
use crate::store::format::node::Entry;
use crate::store::format::root::{Root, Run};
use crate::store::hot::{self, HotPage};
use crate::store::tree::TreeReader;
use crate::store::{PAGE_SIZE, StoreError};

/// Each costs a resume requests of its own.
const MOST_KEPT_RUNS: usize = 2;
/// A run is given up once less than one in so many of its pages are of use.
const SPARSEST_RUN: usize = 3;
/// Scattered pages cost a frame each, and the frames of a batch must fit in memory together.
const BATCH: usize = 256;

pub struct Gathered {
    /// For each hot page.
    pub entries: Vec<Option<Entry>>,
    /// The base's runs that still hold some of them.
    pub kept: Vec<Run>,
}

/// Begins a run in `packer`, with the current contents of those of `hot` that no kept run has.
pub fn gather(
    reader: TreeReader<'_>,
    base: &Root,
    plan: &Plan<'_>,
    hot: &[HotPage],
    packer: &mut Packer<'_>,
) -> Result<Gathered, StoreError> {
    let change_of = |(image, page): &HotPage| {
        let change = plan.changes.get(image);
        change.filter(|change| change.pages.binary_search(page).is_ok())
    };
    let mut entries = hot::entries(reader, base, hot)?;
    let unchanged = |at: usize| entries[at].filter(|_| change_of(&hot[at]).is_none());
    let (kept, stays) = keep(&base.hot_runs, (0..hot.len()).map(unchanged));

    let moving: Vec<_> = (0..hot.len()).filter(|&at| !stays[at]).collect();
    packer.begin_run(moving.len() * PAGE_SIZE)?;
    let mut buffer = vec![0; moving.len().min(BATCH) * PAGE_SIZE];
    for batch in moving.chunks(BATCH) {
        let pages = &mut buffer.as_chunks_mut().0[..batch.len()];
        let stored = batch.iter().filter(|&&at| change_of(&hot[at]).is_none());
        let stored = stored.filter_map(|&at| entries[at]);
        reader.frames.prefetch(stored.flat_map(Entry::frames))?;
        for (&at, page) in batch.iter().zip(pages.iter_mut()) {
            match (change_of(&hot[at]), entries[at]) {
                (Some(change), _) => change.read(&[hot[at].1], std::slice::from_mut(page))?,
                (None, Some(entry)) => reader.page(entry, page)?,
                (None, None) => page.fill(0),
            }
        }
        let incoming: Vec<_> = pages.iter().map(|page| Incoming::new(page, None)).collect();
        for (&at, entry) in batch.iter().zip(copy(packer, &incoming)?) {
            entries[at] = entry;
        }
    }
    Ok(Gathered { entries, kept })
}

/// The runs that are worth keeping, and whether each of `entries` is a plain page of one.
fn keep(runs: &[Run], entries: impl Iterator<Item = Option<Entry>>) -> (Vec<Run>, Vec<bool>) {
    let numbered = runs.iter().enumerate();
    let run_of: HashMap<_, _> = numbered
        .flat_map(|(number, run)| run.iter().map(move |frame| (*frame, number)))
        .collect();
    let plain = entries.map(|entry| entry.filter(|entry| entry.base.is_none()));
    let homes: Vec<_> = plain.map(|entry| run_of.get(&entry?.at.frame)).collect();
    let used = |number: usize| homes.iter().filter(|home| **home == Some(&number)).count();
    let mut kept: Vec<_> = (0..runs.len())
        .filter(|&number| used(number) * SPARSEST_RUN >= runs[number].len() * PAGES_PER_FRAME)
        .collect();
    kept.sort_by_cached_key(|&number| Reverse(used(number)));
    kept.truncate(MOST_KEPT_RUNS);
    let stays = homes
        .iter()
        .map(|home| home.is_some_and(|number| kept.contains(number)));
    let runs = kept.iter().map(|&number| runs[number].clone());
    (runs.collect(), stays.collect())
}
