//! Brings the pages that a resume needs into a few runs.
//!
//! Most of them, such as the kernel's code, never change, and most others change little. Those stay
//! in the run that holds them, often the template's, so a suspend uploads only patches and the rest.

use std::cmp::Reverse;
use std::collections::HashMap;

use super::draft::{Change, Plan};
use super::packer::{PAGES_PER_FRAME, Packer};
use super::pages::{GRAIN, Incoming, copy, worthwhile_patch};
use crate::parallel;
use crate::store::format::frame::Location;
use crate::store::format::node::Entry;
use crate::store::format::pack::FrameKind;
use crate::store::format::root::{Root, Run};
use crate::store::hot::{self, HotPage};
use crate::store::tree::TreeReader;
use crate::store::{PAGE_SIZE, Page, PageIndex, Priority, StoreError};

/// Each costs a resume requests of its own.
const MOST_KEPT_RUNS: usize = 2;
/// A run is given up once less than one in so many of its pages are of use.
const SPARSEST_RUN: usize = 5;
/// Scattered pages cost a frame each, and the frames of a batch must fit in memory together.
const BATCH: usize = 256;

pub struct Gathered {
    /// For each hot page.
    pub entries: Vec<Option<Entry>>,
    /// The base's runs that still hold some of them.
    pub kept: Vec<Run>,
}

/// One hot page.
struct Wanted<'a> {
    index: PageIndex,
    /// What the base has in its place, and in the end what the new root has.
    entry: Option<Entry>,
    /// Where to read it, if it has changed.
    change: Option<&'a Change<'a>>,
    anchor: Option<Anchor>,
}

/// How a page follows from one in an earlier run.
struct Anchor {
    run: usize,
    base: Location,
    /// Empty if the two are the same.
    patch: Vec<u8>,
}

/// Begins a run in `packer`, with what the kept runs lack of the current contents of `hot`.
pub fn gather(
    reader: TreeReader<'_>,
    base: &Root,
    plan: &Plan<'_>,
    hot: &[HotPage],
    packer: &mut Packer<'_>,
) -> Result<Gathered, StoreError> {
    let wanted = |(&(image, index), entry): (&HotPage, _)| Wanted {
        index,
        entry,
        change: (plan.changes.get(&image)).filter(|all| all.pages.binary_search(&index).is_ok()),
        anchor: None,
    };
    let entries = hot::entries(reader, base, hot)?;
    let mut pages: Vec<_> = hot.iter().zip(entries).map(wanted).collect();
    let kept = anchor(reader, &base.hot_runs, &mut pages)?;

    packer.begin_run(pages.iter().map(Wanted::bytes_to_store).sum())?;
    let mut moving = Vec::from_iter(pages.iter_mut().filter(|page| page.anchor.is_none()));
    store_plain(reader, &mut moving, packer)?;
    store_patches(&mut pages, packer)?;
    let entries = pages.iter().map(|page| page.entry).collect();
    Ok(Gathered { entries, kept })
}

/// Ties pages to those of `runs` that are worth keeping, and returns these.
fn anchor(
    reader: TreeReader<'_>,
    runs: &[Run],
    pages: &mut [Wanted<'_>],
) -> Result<Vec<Run>, StoreError> {
    let numbered = runs.iter().enumerate();
    let run_of: HashMap<_, _> = numbered
        .flat_map(|(number, run)| run.iter().map(move |frame| (*frame, number)))
        .collect();
    let patched = pages.iter().filter_map(Wanted::stored);
    let patched =
        patched.filter(|entry| entry.base.is_some_and(|at| run_of.contains_key(&at.frame)));
    reader.frames.prefetch(patched.map(|at| at.at.frame))?;
    let priority = Priority::current();
    let tried = parallel::map(pages, GRAIN, |page| {
        let base = page.entry.map(Entry::plain_page);
        if let Some((base, &run)) = base.and_then(|at| Some((at, run_of.get(&at.frame)?))) {
            let patch = priority.apply(|| page.patch_against(reader, base))?;
            page.anchor = patch.map(|patch| Anchor { run, base, patch });
        }
        Ok(())
    });
    tried.into_iter().collect::<Result<(), StoreError>>()?;

    let mut used = vec![0; runs.len()];
    (pages.iter().flat_map(|page| &page.anchor)).for_each(|anchor| used[anchor.run] += 1);
    let mut kept: Vec<_> = (0..runs.len())
        .filter(|&number| used[number] * SPARSEST_RUN >= runs[number].len() * PAGES_PER_FRAME)
        .collect();
    kept.sort_by_key(|&number| Reverse(used[number]));
    kept.truncate(MOST_KEPT_RUNS);
    for page in pages {
        page.anchor.take_if(|anchor| !kept.contains(&anchor.run));
    }
    Ok(kept.iter().map(|&number| runs[number].clone()).collect())
}

fn store_plain(
    reader: TreeReader<'_>,
    moving: &mut [&mut Wanted<'_>],
    packer: &mut Packer<'_>,
) -> Result<(), StoreError> {
    let mut buffer = vec![0; moving.len().min(BATCH) * PAGE_SIZE];
    for batch in moving.chunks_mut(BATCH) {
        let contents = &mut buffer.as_chunks_mut().0[..batch.len()];
        let stored = batch.iter().filter_map(|page| page.stored());
        reader.frames.prefetch(stored.flat_map(Entry::frames))?;
        for (page, bytes) in batch.iter().zip(contents.iter_mut()) {
            page.read(reader, bytes)?;
        }
        let incoming = Vec::from_iter(contents.iter().map(|bytes| Incoming::new(bytes, None)));
        for (page, entry) in batch.iter_mut().zip(copy(packer, &incoming)?) {
            page.entry = entry;
        }
    }
    Ok(())
}

fn store_patches(pages: &mut [Wanted<'_>], packer: &mut Packer<'_>) -> Result<(), StoreError> {
    let (mut patches, mut patched) = (Vec::new(), Vec::new());
    for Wanted { entry, anchor, .. } in pages {
        let Some(anchor) = anchor else { continue };
        if anchor.patch.is_empty() {
            *entry = Some(Entry::plain(anchor.base));
        } else {
            patches.push(anchor.patch.as_slice());
            patched.push((entry, anchor.base));
        }
    }
    let places = packer.add(FrameKind::Patches, &patches, &[])?;
    for ((entry, base), at) in patched.into_iter().zip(places) {
        *entry = Some(Entry::patched(at, base));
    }
    Ok(())
}

impl Wanted<'_> {
    /// Its entry, if that still says what it holds.
    fn stored(&self) -> Option<Entry> {
        self.entry.filter(|_| self.change.is_none())
    }

    fn bytes_to_store(&self) -> usize {
        (self.anchor.as_ref()).map_or(PAGE_SIZE, |anchor| anchor.patch.len())
    }

    fn read(&self, reader: TreeReader<'_>, bytes: &mut Page) -> Result<(), StoreError> {
        match (self.change, self.entry) {
            (Some(change), _) => change.read(&[self.index], std::slice::from_mut(bytes))?,
            (None, Some(entry)) => reader.page(entry, bytes)?,
            (None, None) => bytes.fill(0),
        }
        Ok(())
    }

    /// `base` is the plain page of its entry.
    fn patch_against(
        &self,
        reader: TreeReader<'_>,
        base: Location,
    ) -> Result<Option<Vec<u8>>, StoreError> {
        match self.stored() {
            Some(Entry { base: None, .. }) => Ok(Some(Vec::new())),
            Some(patched) => reader.item(patched.at).map(Some),
            None => {
                let mut bytes = [0; PAGE_SIZE];
                self.read(reader, &mut bytes)?;
                Ok(worthwhile_patch(reader, base, &bytes))
            }
        }
    }
}
