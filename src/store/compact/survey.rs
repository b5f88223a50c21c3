//! How much of each pack is still needed.
//!
//! Items are compressed together, so each counts for an equal share of its frame. The figures are
//! estimates, good for choosing packs; what a rewrite moves is exact.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::items::Items;
use super::{BATCH, PARALLEL_ROOTS, read_nodes, reader};
use crate::keys::KeyId;
use crate::store::format::frame::{FrameRef, Location};
use crate::store::format::object::Object;
use crate::store::format::root::PackTable;
use crate::store::snapshot::Version;
use crate::store::write::read_index;
use crate::store::{PackId, RootId, Store, StoreError};

/// The indexes of this many packs fit in memory together.
const PARALLEL_INDEXES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackUsage {
    pub pack: PackId,
    pub bytes: u64,
    /// About what it would take if it held nothing more than is needed.
    pub live_bytes: u64,
    /// The size of the hot run in it that a root names, if any. A rewrite holds that in memory.
    pub run_bytes: u64,
}

pub struct Survey {
    pub(super) store: Store,
    pub(super) key: KeyId,
    /// Every pack that any of the roots lists. The counts mean nothing.
    pub(super) packs: PackTable,
    /// Each root that needs a surveyed pack, with its size and those packs.
    pub(super) roots: Vec<(RootId, u64, Vec<PackId>)>,
    /// The nodes under `key`, by level, in stored order.
    pub(super) nodes: Vec<Vec<Location>>,
    pub(super) items: Items,
    /// Where in each surveyed pack its hot run lies.
    pub(super) runs: BTreeMap<PackId, Range<u64>>,
    usage: Vec<PackUsage>,
}

impl Survey {
    pub(super) fn take(
        store: Store,
        key: KeyId,
        roots: &[RootId],
        packs: &[PackId],
    ) -> Result<Self, StoreError> {
        let mut survey = Self {
            store: store.clone(),
            key,
            packs: PackTable::new(),
            roots: Vec::new(),
            nodes: Vec::new(),
            items: Items::default(),
            runs: BTreeMap::new(),
            usage: Vec::new(),
        };
        let mut surveyed: BTreeSet<_> = packs.iter().copied().collect();
        let mut tops = Vec::new();
        each_root(&store, roots, |root| {
            survey.add_root(root, &surveyed, &mut tops);
            Ok(())
        })?;
        surveyed.retain(|pack| survey.is_own(*pack));
        survey.walk(tops, &surveyed)?;
        let in_order = packs.iter().filter(|pack| surveyed.contains(pack));
        survey.measure(&in_order.copied().collect::<Vec<_>>())?;
        Ok(survey)
    }

    /// Each surveyed pack that any of the roots needs, in the order in which they were given.
    pub fn usage(&self) -> &[PackUsage] {
        &self.usage
    }

    /// How many roots a rewrite of `chosen` would replace, and their bytes.
    pub fn roots_needing(&self, chosen: &[PackId]) -> (u64, u64) {
        let roots = self.needing(&chosen.iter().copied().collect());
        (roots.len() as u64, roots.iter().map(|root| root.1).sum())
    }

    pub(super) fn needing(&self, chosen: &BTreeSet<PackId>) -> Vec<(RootId, u64)> {
        (self.roots.iter())
            .filter(|(_, _, packs)| packs.iter().any(|pack| chosen.contains(pack)))
            .map(|(id, bytes, _)| (*id, *bytes))
            .collect()
    }

    fn is_own(&self, pack: PackId) -> bool {
        (self.packs.get(&pack)).is_some_and(|pack| pack.info.header.key() == self.key)
    }

    fn add_root(
        &mut self,
        root: &Version,
        surveyed: &BTreeSet<PackId>,
        tops: &mut Vec<BTreeSet<Location>>,
    ) {
        let contents = &root.contents;
        let needed: Vec<_> = (contents.packs.iter())
            .filter(|(id, pack)| surveyed.contains(id) && pack.info.header.key() == self.key)
            .map(|(id, _)| *id)
            .collect();
        if needed.is_empty() {
            return;
        }
        self.packs.extend(&contents.packs);
        for tree in contents.trees.values() {
            let height = tree.height() as usize;
            tops.resize(tops.len().max(height), BTreeSet::new());
            tops[height - 1].extend(tree.top);
        }
        for run in &contents.hot_runs {
            if let (Some(first), Some(last)) = (run.first(), run.last()) {
                let place = first.range().start..last.range().end;
                self.runs.insert(first.pack, place);
            }
        }
        self.roots.push((root.id, root.bytes, needed));
    }

    /// Goes down from the nodes that `levels` begins with.
    fn walk(
        &mut self,
        mut levels: Vec<BTreeSet<Location>>,
        surveyed: &BTreeSet<PackId>,
    ) -> Result<(), StoreError> {
        while let Some(level) = levels.pop() {
            // A template's node has only the template's packs under it.
            let is_shared = |at: &Location| {
                let pack = self.packs.get(&at.frame.pack);
                pack.is_some_and(|pack| pack.info.header.key() != self.key)
            };
            let own: Vec<_> = level.into_iter().filter(|at| !is_shared(at)).collect();
            for batch in own.chunks(BATCH) {
                let nodes = read_nodes(reader(&self.store, &self.packs), batch)?;
                let entries = nodes.iter().flat_map(|node| node.0.iter().flatten());
                match levels.last_mut() {
                    Some(below) => below.extend(entries.map(|child| child.at)),
                    None => entries.for_each(|page| {
                        (self.items).note(*page, |frame| surveyed.contains(&frame.pack));
                    }),
                }
            }
            self.nodes.insert(0, own);
        }
        Ok(())
    }

    fn measure(&mut self, packs: &[PackId]) -> Result<(), StoreError> {
        let mut shares: BTreeMap<FrameRef, u64> = BTreeMap::new();
        for batch in packs.chunks(PARALLEL_INDEXES) {
            let infos = || batch.iter().map(|pack| self.packs[pack].info);
            self.store.frames.prefetch(infos().map(|info| info.index))?;
            for info in infos() {
                shares.extend(read_index(&self.store, &info)?.shares());
            }
        }
        let share = |at: Location| shares.get(&at.frame).copied().unwrap_or(0);
        let pages = self.items.pages().map(|(at, only_patch)| {
            let saved = only_patch.map_or(0, share);
            (at, share(at).saturating_sub(saved))
        });
        let others = (self.items.patches.iter()).chain(self.nodes.iter().flatten().copied());
        let mut live: BTreeMap<PackId, u64> = BTreeMap::new();
        for (at, bytes) in pages.chain(others.map(|at| (at, share(at)))) {
            *live.entry(at.frame.pack).or_default() += bytes;
        }
        let usage = packs.iter().map(|&pack| {
            let bytes = self.packs[&pack].info.index.range().end;
            PackUsage {
                pack,
                bytes,
                live_bytes: live.get(&pack).map_or(0, |live| bytes.min(*live)),
                run_bytes: self.runs.get(&pack).map_or(0, |run| run.end - run.start),
            }
        });
        self.usage = usage.collect();
        Ok(())
    }
}

/// Visits those of `roots` that are still in the bucket. They are too large to hold all at once.
pub fn each_root(
    store: &Store,
    roots: &[RootId],
    mut visit: impl FnMut(&Version) -> Result<(), StoreError>,
) -> Result<(), StoreError> {
    for batch in roots.chunks(PARALLEL_ROOTS) {
        let get = |&id| (id, store.bucket.get(Object::Root(id)));
        for (id, request) in batch.iter().map(get).collect::<Vec<_>>() {
            match request.wait() {
                Err(StoreError::Missing(_)) => {}
                bytes => visit(&store.open_root(id, &bytes?)?.version())?,
            }
        }
    }
    Ok(())
}
