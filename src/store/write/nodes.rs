//! Rewrites the nodes above changed pages, and no others, from the leaves up.
//!
//! Every entry that changes passes through `References`, which is how the new root knows exactly
//! which packs it needs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as Slot;

use super::packer::Packer;
use crate::store::format::node::{Entry, Node};
use crate::store::format::pack::FrameKind;
use crate::store::format::root::{PackTable, Tree};
use crate::store::tree::{TreeReader, split};
use crate::store::{PackId, PageIndex, StoreError};

/// How many locations in the trees lie in each pack.
pub struct References(BTreeMap<PackId, u64>);

impl References {
    pub fn inherit(packs: &PackTable) -> Self {
        Self(
            packs
                .iter()
                .map(|(id, pack)| (*id, pack.references))
                .collect(),
        )
    }

    pub fn needed(self) -> impl Iterator<Item = (PackId, u64)> {
        self.0.into_iter().filter(|(_, count)| *count > 0)
    }

    /// Takes away every location in `tree`.
    pub fn release(&mut self, base: TreeReader<'_>, tree: &Tree) -> Result<(), StoreError> {
        let mut stack = Vec::from_iter(tree.top.map(|top| (top, tree.height() - 1)));
        self.replace(tree.top.map(Entry::plain), None);
        while let Some((at, level)) = stack.pop() {
            let node = base.node(at)?;
            let children = || node.0.iter().flatten();
            children().for_each(|child| self.replace(Some(*child), None));
            if level > 0 {
                base.frames
                    .prefetch(children().map(|child| child.at.frame))?;
                stack.extend(children().map(|child| (child.at, level - 1)));
            }
        }
        Ok(())
    }

    fn replace(&mut self, old: Option<Entry>, new: Option<Entry>) {
        for frame in new.into_iter().flat_map(Entry::frames) {
            *self.0.entry(frame.pack).or_default() += 1;
        }
        for frame in old.into_iter().flat_map(Entry::frames) {
            let count = self.0.entry(frame.pack).or_default();
            *count = count.checked_sub(1).expect("the base counted its entries");
        }
    }
}

/// One image's tree, on its way from the base's to the new one.
pub struct TreeWriter<'a> {
    base: TreeReader<'a>,
    pub old: Tree,
    new: Tree,
    /// Leaves that have been edited but not stored.
    leaves: BTreeMap<u64, Box<Node>>,
    /// Where the nodes of the level below the next one to be stored have moved.
    moved: BTreeMap<u64, Option<Entry>>,
}

impl<'a> TreeWriter<'a> {
    pub fn new(base: TreeReader<'a>, old: Tree, len: u64) -> Self {
        Self {
            base,
            old,
            new: Tree { len, ..old },
            leaves: BTreeMap::new(),
            moved: BTreeMap::new(),
        }
    }

    /// Has the page's leaf stored anew, even if `entry` is what it held.
    pub fn set(
        &mut self,
        page: PageIndex,
        entry: Option<Entry>,
        references: &mut References,
    ) -> Result<(), StoreError> {
        let (position, place) = split(page.0);
        let leaf = match self.leaves.entry(position) {
            Slot::Occupied(leaf) => leaf.into_mut(),
            Slot::Vacant(slot) => slot.insert(old_node(self.base, &self.old, 0, position)?),
        };
        let old = std::mem::replace(&mut leaf.0[place], entry);
        references.replace(old, entry);
        self.new.stored_pages += u64::from(entry.is_some());
        self.new.stored_pages -= u64::from(old.is_some());
        Ok(())
    }

    pub fn edited_leaves(&self) -> usize {
        self.leaves.len()
    }

    /// Stores the edited leaves that `done` accepts. They must not be edited again.
    pub fn store_leaves(
        &mut self,
        packer: &mut Packer<'_>,
        done: impl Fn(u64) -> bool,
    ) -> Result<(), StoreError> {
        let leaves = self.leaves.extract_if(.., |position, _| done(*position));
        let encoded: Vec<_> = leaves.map(|(at, leaf)| (at, encode(&leaf))).collect();
        self.moved.extend(store_nodes(packer, &encoded)?);
        Ok(())
    }

    pub fn finish(
        mut self,
        packer: &mut Packer<'_>,
        references: &mut References,
    ) -> Result<Tree, StoreError> {
        self.store_leaves(packer, |_| true)?;
        let old_top = self.old.top.map(Entry::plain);
        for level in 1..self.new.height() {
            // The image has outgrown its tree, whose top becomes the first child of a new one.
            if level == self.old.height() && old_top.is_some() {
                self.moved.entry(0).or_insert(old_top);
            }
            let moved: Vec<_> = std::mem::take(&mut self.moved).into_iter().collect();
            let mut encoded = Vec::new();
            for siblings in moved.chunk_by(|a, b| split(a.0).0 == split(b.0).0) {
                let (position, _) = split(siblings[0].0);
                let mut node = old_node(self.base, &self.old, level, position)?;
                for &(child, entry) in siblings {
                    let old = std::mem::replace(&mut node.0[split(child).1], entry);
                    references.replace(old, entry);
                }
                encoded.push((position, encode(&node)));
            }
            self.moved.extend(store_nodes(packer, &encoded)?);
        }
        if let Some(top) = self.moved.remove(&0) {
            references.replace(old_top, top);
            self.new.top = top.map(|entry| entry.at);
        }
        Ok(self.new)
    }
}

fn old_node(
    base: TreeReader<'_>,
    tree: &Tree,
    level: u32,
    position: u64,
) -> Result<Box<Node>, StoreError> {
    Ok(Box::new(match base.locate(tree, level, position)? {
        Some(at) => Node::clone(&*base.node(at)?),
        None => Node::EMPTY,
    }))
}

/// `None` for a node with nothing under it, which is not stored.
fn encode(node: &Node) -> Option<Vec<u8>> {
    node.0.iter().any(Option::is_some).then(|| node.encode())
}

fn store_nodes(
    packer: &mut Packer<'_>,
    nodes: &[(u64, Option<Vec<u8>>)],
) -> Result<Vec<(u64, Option<Entry>)>, StoreError> {
    let items: Vec<_> = nodes.iter().filter_map(|node| node.1.as_deref()).collect();
    let mut locations = packer.add(FrameKind::Nodes, &items, &[])?.into_iter();
    let moved = nodes.iter().map(|(position, node)| {
        let at = node.as_ref().and_then(|_| locations.next());
        (*position, at.map(Entry::plain))
    });
    Ok(moved.collect())
}
