//! Empties chosen packs into new ones, and replaces the roots that needed them.
//!
//! As in any write, the packs are uploaded before a root names them.

use std::collections::{BTreeSet, VecDeque};

use super::nodes::{Moves, Shift};
use super::outputs::{Filled, Outputs};
use super::survey::each_root;
use super::{BATCH, PARALLEL_ROOTS, Survey, reader};
use crate::store::bucket::Pending;
use crate::store::format::node::Entry;
use crate::store::format::object::{Header, Object};
use crate::store::format::pack::FrameKind;
use crate::store::format::root::{NeededPack, Root};
use crate::store::format::wire::Malformed;
use crate::store::snapshot::Version;
use crate::store::write::load_packs;
use crate::store::{PAGE_SIZE, PackId, RootId, StoreError, UploadId};

/// Scattered pages cost a frame each, and the frames of a batch must fit in memory together.
const BATCH_PAGES: usize = 256;

#[derive(Debug)]
pub struct Rewritten {
    /// Each with its size in bytes.
    pub new_packs: Vec<(PackId, u64)>,
    pub replacements: Vec<Replacement>,
}

/// A root with the same contents as `old`, which needs none of the chosen packs.
#[derive(Debug)]
pub struct Replacement {
    pub old: RootId,
    pub new: RootId,
    pub bytes: u64,
    pub packs: Vec<PackId>,
}

impl Survey {
    /// Rewrites those of the surveyed packs that are `chosen`. All is durable when this returns.
    pub fn rewrite(self, upload: UploadId, chosen: &[PackId]) -> Result<Rewritten, StoreError> {
        let surveyed: BTreeSet<_> = self.usage().iter().map(|usage| usage.pack).collect();
        let chosen = &surveyed & &chosen.iter().copied().collect();
        let (first_root, first_pack) = upload.attempt();
        let runs = self.runs.iter().filter(|(pack, _)| chosen.contains(pack));
        let runs = runs.map(|(pack, place)| (*pack, place.clone()));
        // A checkpoint that overlapped an earlier rewrite still needs the old packs, and its pages
        // have copies in the newest ones. Copying them again each time would multiply the data.
        let newest_first = self.usage().iter().rev().map(|usage| usage.pack);
        let kept = newest_first.filter(|pack| !chosen.contains(pack));
        load_packs(&self.store, kept.map(|id| self.packs[&id].info).collect())?;
        let reader = reader(&self.store, &self.packs);
        let mut outputs = Outputs::new(&self.store, reader, self.key, first_pack, runs)?;
        let mut moves = self.move_items(&chosen, &mut outputs)?;
        for level in &self.nodes {
            moves.level(reader, level, &chosen, &mut outputs)?;
        }
        let filled = outputs.finish()?;
        let roots: Vec<_> = self.needing(&chosen).iter().map(|root| root.0).collect();
        let sizes = filled.packs.iter();
        Ok(Rewritten {
            replacements: self.replace(&roots, first_root, &moves, &filled)?,
            new_packs: sizes
                .map(|(id, pack)| (*id, pack.index.range().end))
                .collect(),
        })
    }

    /// Copies the needed pages and patches, in stored order, which keeps neighbours together.
    fn move_items(
        &self,
        chosen: &BTreeSet<PackId>,
        outputs: &mut Outputs<'_>,
    ) -> Result<Moves, StoreError> {
        let (mut moves, reader) = (Moves::default(), reader(&self.store, &self.packs));
        let pages = self.items.pages();
        let mut pages: Vec<_> = (pages.filter(|(at, _)| chosen.contains(&at.frame.pack))).collect();
        pages.sort_unstable();
        for batch in pages.chunks(BATCH_PAGES) {
            let entries = batch.iter().map(|&(page, only_patch)| Entry {
                at: only_patch.unwrap_or(page),
                base: only_patch.map(|_| page),
            });
            reader
                .frames
                .prefetch(entries.clone().flat_map(Entry::frames))?;
            let (mut contents, mut page) = (Vec::with_capacity(batch.len()), [0; PAGE_SIZE]);
            for ((at, _), entry) in batch.iter().zip(entries) {
                reader.page(entry, &mut page)?;
                contents.push((*at, page.to_vec()));
                moves.flattened.extend(entry.base);
            }
            moves.to.extend(outputs.add(FrameKind::Pages, &contents)?);
        }

        let applied: BTreeSet<_> = pages.iter().filter_map(|(_, patch)| *patch).collect();
        let patches: Vec<_> = (self.items.patches.iter())
            .filter(|at| chosen.contains(&at.frame.pack) && !applied.contains(at))
            .collect();
        for batch in patches.chunks(BATCH) {
            reader.frames.prefetch(batch.iter().map(|at| at.frame))?;
            let contents = batch.iter().map(|&at| Ok((at, reader.item(at)?)));
            let contents: Vec<_> = contents.collect::<Result<_, StoreError>>()?;
            moves.to.extend(outputs.add(FrameKind::Patches, &contents)?);
        }
        Ok(moves)
    }

    fn replace(
        &self,
        roots: &[RootId],
        mut next: RootId,
        moves: &Moves,
        filled: &Filled,
    ) -> Result<Vec<Replacement>, StoreError> {
        let (mut replacements, mut uploads) = (Vec::new(), VecDeque::<Pending<()>>::new());
        each_root(&self.store, roots, |old| {
            let root = replacement(old, moves, filled)
                .map_err(|malformed| malformed.within(Object::Root(old.id)))?;
            let object = Object::Root(next);
            let header = Header::new(object, old.key.id);
            let sealed = root.seal(&self.store.keyring.sealer(object, header)?);
            replacements.push(Replacement {
                old: old.id,
                new: next,
                bytes: sealed.len() as u64,
                packs: root.packs.into_keys().collect(),
            });
            next = next.next();
            uploads.push_back(self.store.bucket.put(object, sealed.into()));
            let excess = uploads.len().saturating_sub(PARALLEL_ROOTS);
            uploads.drain(..excess).try_for_each(Pending::wait)
        })?;
        uploads.into_iter().try_for_each(Pending::wait)?;
        Ok(replacements)
    }
}

fn replacement(old: &Version, moves: &Moves, filled: &Filled) -> Result<Root, Malformed> {
    const MISCOUNTED: Malformed = Malformed("its counts do not match its trees");
    let mut root = old.contents.clone();
    root.replaces.push(old.id);
    let mut shift = Shift::new();
    for tree in root.trees.values_mut() {
        tree.top = tree.top.map(|top| moves.tree(top, &mut shift));
    }
    for (id, by) in shift {
        let new = (filled.packs.get(&id).or(filled.borrowed.get(&id))).map(|&info| NeededPack {
            info,
            references: 0,
        });
        let mut pack = root.packs.remove(&id).or(new).ok_or(MISCOUNTED)?;
        pack.references = pack.references.checked_add_signed(by).ok_or(MISCOUNTED)?;
        root.packs
            .extend((pack.references > 0).then_some((id, pack)));
    }
    for run in &mut root.hot_runs {
        if let Some(moved) = run.first().and_then(|left| filled.runs.get(&left.pack)) {
            run.clone_from(moved);
        }
    }
    root.drop_stale_runs();
    Ok(root)
}
