//! The packs that a rewrite fills.
//!
//! A node can be written only after its children, wherever they go. So each hot run that moves has
//! a pack to itself, where it stays in one piece however the levels alternate between packs.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use crate::keys::KeyId;
use crate::store::format::frame::{Effort, Location};
use crate::store::format::node::Entry;
use crate::store::format::pack::{FrameKind, PackInfo};
use crate::store::format::root::Run;
use crate::store::tree::TreeReader;
use crate::store::write::{Incoming, Packer, PageWriter, copy};
use crate::store::{PackId, Store, StoreError};

pub struct Outputs<'a> {
    cold: Packer<'a>,
    pages: PageWriter<'a>,
    /// By the pack that each run is leaving, with its place there.
    runs: BTreeMap<PackId, (Range<u64>, Packer<'a>)>,
}

pub struct Filled {
    pub packs: BTreeMap<PackId, PackInfo>,
    /// The packs that already had some of the pages.
    pub borrowed: HashMap<PackId, PackInfo>,
    /// By the pack that each run has left.
    pub runs: BTreeMap<PackId, Run>,
}

impl<'a> Outputs<'a> {
    pub fn new(
        store: &'a Store,
        reader: TreeReader<'a>,
        key: KeyId,
        mut next: PackId,
        moving: impl Iterator<Item = (PackId, Range<u64>)>,
    ) -> Result<Self, StoreError> {
        let mut runs = BTreeMap::new();
        for (pack, place) in moving {
            let mut packer = Packer::new(store, next, key, Effort::Thorough)?;
            packer.begin_run(0)?;
            runs.insert(pack, (place, packer));
            next = next.next();
        }
        let cold = Packer::new(store, next, key, Effort::Thorough)?;
        let pages = PageWriter::new(store, reader, [key; 2]);
        Ok(Self { cold, pages, runs })
    }

    /// Stores each item in place of the one at its location, and returns the old and new locations.
    pub fn add(
        &mut self,
        kind: FrameKind,
        items: &[(Location, Vec<u8>)],
    ) -> Result<Vec<(Location, Location)>, StoreError> {
        let mut by_run: BTreeMap<_, (Vec<_>, Vec<_>)> = BTreeMap::new();
        for (at, bytes) in items {
            let run = self.runs.get(&at.frame.pack);
            let run = run.filter(|(place, _)| place.contains(&at.frame.range().start));
            let group = by_run.entry(run.map(|_| at.frame.pack)).or_default();
            group.extend([(*at, bytes.as_slice())]);
        }
        let mut moved = Vec::with_capacity(items.len());
        for (run, (old, contents)) in by_run {
            let run = run.and_then(|pack| self.runs.get_mut(&pack));
            let run = run.map(|(_, packer)| packer);
            let new = if kind == FrameKind::Pages {
                let pages = contents.iter().flat_map(|page| page.as_chunks().0);
                let pages: Vec<_> = pages.map(|page| Incoming::new(page, None)).collect();
                let entries = match run {
                    Some(packer) => copy(packer, &pages)?,
                    None => self.pages.place(&mut self.cold, &pages)?,
                };
                let stored = |entry: Option<Entry>| entry.expect("a stored page is not zero").at;
                entries.into_iter().map(stored).collect()
            } else {
                run.unwrap_or(&mut self.cold).add(kind, &contents, &[])?
            };
            moved.extend(old.into_iter().zip(new));
        }
        Ok(moved)
    }

    /// Uploads what is left.
    pub fn finish(mut self) -> Result<Filled, StoreError> {
        let mut packs = self.cold.finish()?.packs;
        let mut runs = BTreeMap::new();
        for (left, (_, mut packer)) in self.runs {
            let packed = packer.finish()?;
            packs.extend(packed.packs);
            runs.insert(left, packed.run);
        }
        let packs = packs.into_iter().map(|info| (info.id(), info)).collect();
        let borrowed = self.pages.borrowed;
        Ok(Filled {
            packs,
            borrowed,
            runs,
        })
    }
}
