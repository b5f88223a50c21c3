//! Turns captured pages into packs and a root.
//!
//! A pack is uploaded before any root names it, so a crash leaves garbage but never a dangling
//! reference. Pages pass through in batches, so memory does not grow with the snapshot.

mod draft;
mod gather;
mod indexes;
mod nodes;
mod packer;
mod pages;

use std::collections::{BTreeMap, HashSet};

pub use draft::{Draft, ImageChange, Written};
pub use indexes::{load_packs, read_index};
pub use packer::Packer;
pub use pages::{Incoming, PageWriter, copy};

use super::format::frame::Effort;
use super::format::node::Entry;
use super::format::object::{Header, Object};
use super::format::root::{NeededPack, Root, Run, Tree};
use super::hot::{self, HotPage};
use super::tree::{TreeReader, split};
use super::{Image, PAGE_SIZE, Page, PageIndex, Snapshot, Store, StoreError};
use crate::parallel;
use draft::{Change, Plan};
use nodes::{References, TreeWriter};
use pages::GRAIN;

const BATCH_PAGES: usize = 2048;

/// What a write compresses thoroughly, which bounds the time that this costs it. Many changed
/// pages need no storing, so their number says little of it.
const MOST_THOROUGH_BYTES: usize = 64 << 20;
/// Of a larger write, those bytes would be too small a part to be worth their time.
const MOST_THOROUGH_CHANGES: usize = (512 << 20) / PAGE_SIZE;

/// Leaves are stored this many at a time, so that they compress and travel together.
const BATCH_LEAVES: usize = 1024;

/// Memory comes last: much of it repeats the disk, where a file's pages are neighbours.
const ORDER: [Image; 4] = [Image::Kernel, Image::Modules, Image::Disk, Image::Memory];

pub fn write(store: &Store, draft: Draft<'_>) -> Result<Written, StoreError> {
    let (nothing, hold) = (Root::default(), store.keyring.hold(draft.key));
    let version = draft.base.map(Snapshot::version);
    let base = version.as_ref().map_or(&nothing, |base| &base.contents);
    let plan = draft.plan(base)?;
    let keys = [draft.key, draft.shared_key];
    let changed = plan.changes.values().map(|change| change.pages.len()).sum();
    indexes::load(store, &base.packs, draft.hints, keys, changed)?;

    let effort = match draft.hurried || changed > MOST_THOROUGH_CHANGES {
        true => Effort::Quick,
        false => Effort::Thorough,
    };
    let (id, first_pack) = draft.upload.attempt();
    let reader = TreeReader {
        frames: &store.frames,
        packs: &base.packs,
    };
    let mut writer = Writer {
        base,
        reader,
        packer: Packer::new(store, first_pack, draft.key, effort)?,
        pages: PageWriter::new(store, reader, keys),
        references: References::inherit(&base.packs),
        runs: base.hot_runs.clone(),
    };
    for (_, tree) in (base.trees.iter()).filter(|(image, _)| !plan.trees.contains_key(image)) {
        writer.references.release(reader, tree)?;
    }
    let hot = hot::merge(draft.hot, &base.hot, &plan.trees);
    let mut gathered = Vec::new();
    if draft.gather_hot {
        gathered = hot::distinct(hot.iter().chain(draft.warm), &plan.trees);
        // Neighbours then share a frame, and one entry of their leaf.
        gathered.sort_unstable();
    }
    let trees = writer.images(&plan, &gathered)?;
    let packed = writer.packer.finish()?;
    writer.pages.index_closed(&mut writer.packer);

    let mut known = writer.pages.borrowed;
    known.extend(base.packs.iter().map(|(id, pack)| (*id, pack.info)));
    known.extend(packed.packs.iter().map(|info| (info.id(), *info)));
    let packs: BTreeMap<_, _> = (writer.references.needed())
        .map(|(id, references)| {
            let info = known[&id];
            (id, NeededPack { info, references })
        })
        .collect();
    // A run mixes the pages of every image, so it is not worth fetching for only some of them.
    let whole = base.trees.keys().all(|image| trees.contains_key(image));
    let mut hot_runs = vec![packed.run];
    hot_runs.extend(writer.runs.into_iter().filter(|_| whole));
    let mut root = Root {
        meta: draft.meta,
        replaces: Vec::new(),
        parent: version.as_ref().map(|base| base.id),
        packs,
        trees,
        hot,
        hot_runs,
        tail: packed.tail,
        device_state: draft.device_state.to_vec(),
    };
    root.drop_stale_runs();

    let object = Object::Root(id);
    let sealer = store
        .keyring
        .sealer(object, Header::new(object, draft.key))?;
    let sealed = root.seal(&sealer);
    let root_bytes = sealed.len() as u64;
    store.bucket.put(object, sealed.into()).wait()?;
    store.dedup.absorb(writer.pages.closed);

    let snapshot = Snapshot::new(store.frames.clone(), id, hold, root_bytes, root);
    let new_packs: Vec<_> = (packed.packs.iter())
        .map(|info| (info.id(), info.index.range().end))
        .collect();
    Ok(Written {
        added_bytes: root_bytes + new_packs.iter().map(|(_, bytes)| bytes).sum::<u64>(),
        logical_bytes: snapshot.logical_bytes(),
        snapshot,
        new_packs,
    })
}

struct Writer<'a> {
    base: &'a Root,
    reader: TreeReader<'a>,
    packer: Packer<'a>,
    pages: PageWriter<'a>,
    references: References,
    /// The base's hot runs, or those that gathering has kept.
    runs: Vec<Run>,
}

impl<'a> Writer<'a> {
    /// Stores every image. The `gathered` pages that move, and all their nodes, go last, into a run.
    fn images(
        &mut self,
        plan: &Plan<'_>,
        gathered: &[HotPage],
    ) -> Result<BTreeMap<Image, Tree>, StoreError> {
        let mut trees = BTreeMap::new();
        for image in ORDER {
            let Some(planned) = plan.trees.get(&image) else {
                continue;
            };
            let old = self.base.trees.get(&image).copied().unwrap_or_default();
            let mut tree = TreeWriter::new(self.reader, old, planned.len);
            if let Some(change) = plan.changes.get(&image) {
                let hot = gathered.iter().filter(|hot| hot.0 == image);
                self.cold_pages(&mut tree, change, &hot.map(|hot| hot.1).collect())?;
            }
            trees.insert(image, tree);
        }
        if !gathered.is_empty() {
            let found = gather::gather(self.reader, self.base, plan, gathered, &mut self.packer)?;
            self.runs = found.kept;
            for (&(image, page), entry) in gathered.iter().zip(found.entries) {
                let tree = trees.get_mut(&image).expect("hot pages lie in images");
                tree.set(page, entry, &mut self.references)?;
            }
        }
        let finish = |(image, tree): (Image, TreeWriter<'_>)| {
            Ok((image, tree.finish(&mut self.packer, &mut self.references)?))
        };
        trees.into_iter().map(finish).collect()
    }

    /// Stores the changed pages that are not `hot`, and the leaves that hold none that are.
    fn cold_pages(
        &mut self,
        tree: &mut TreeWriter<'a>,
        change: &Change<'_>,
        hot: &HashSet<PageIndex>,
    ) -> Result<(), StoreError> {
        let hot_leaves: HashSet<_> = hot.iter().map(|page| split(page.0).0).collect();
        let mut buffer = vec![0; change.pages.len().min(BATCH_PAGES) * PAGE_SIZE];
        for batch in change.pages.chunks(BATCH_PAGES) {
            let (last_leaf, _) = split(batch[batch.len() - 1].0);
            let batch: Vec<_> = batch.iter().copied().filter(|p| !hot.contains(p)).collect();
            self.reader.prefetch_nodes(&tree.old, &batch)?;
            let old = self.reader.entries(&tree.old, batch.iter().copied())?;
            let incoming = read(change, &batch, &old, buffer.as_chunks_mut().0)?;
            let new = self.pages.place(&mut self.packer, &incoming)?;
            for ((page, old), new) in batch.into_iter().zip(old.iter()).zip(new) {
                if new != *old {
                    tree.set(page, new, &mut self.references)?;
                }
            }
            self.packer.hurry_after(MOST_THOROUGH_BYTES);
            if tree.edited_leaves() >= BATCH_LEAVES + hot_leaves.len() {
                // The next batch may go on in this one's last leaf.
                let done = |leaf| leaf < last_leaf && !hot_leaves.contains(&leaf);
                tree.store_leaves(&mut self.packer, done)?;
            }
        }
        tree.store_leaves(&mut self.packer, |leaf| !hot_leaves.contains(&leaf))
    }
}

/// Reads `indexes` into `buffer`, and hashes them. `old` is what the base has in their places.
fn read<'b>(
    change: &Change<'_>,
    indexes: &[PageIndex],
    old: &[Option<Entry>],
    buffer: &'b mut [Page],
) -> Result<Vec<Incoming<'b>>, StoreError> {
    let places = buffer[..indexes.len()].chunks_mut(GRAIN).map(Some);
    let shares = indexes.chunks(GRAIN).zip(old.chunks(GRAIN));
    let mut work: Vec<_> = shares.zip(places).collect();
    let shares = parallel::map(&mut work, 1, |((indexes, old), place)| {
        let pages = place.take().expect("each share is read once");
        change.read(indexes, pages)?;
        let pages: &'b [Page] = pages;
        let incoming = pages.iter().zip(*old);
        Ok(Vec::from_iter(
            incoming.map(|(page, old)| Incoming::new(page, *old)),
        ))
    });
    let shares: Vec<_> = shares.into_iter().collect::<Result<_, StoreError>>()?;
    Ok(shares.into_iter().flatten().collect())
}
