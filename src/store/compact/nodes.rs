//! Rewrites the nodes that lie in a chosen pack or above anything that has moved.
//!
//! Each remembers how its own entries changed, so that a root's new counts follow from its old
//! ones without reading its tree again.

use std::collections::{BTreeMap, BTreeSet};

use super::outputs::Outputs;
use super::{BATCH, read_nodes};
use crate::store::format::frame::Location;
use crate::store::format::node::{Entry, Node};
use crate::store::format::pack::FrameKind;
use crate::store::tree::TreeReader;
use crate::store::{PackId, StoreError};

/// By how much the number of locations in each pack has changed.
pub type Shift = BTreeMap<PackId, i64>;

struct Change {
    shift: Vec<(PackId, i64)>,
    /// The old locations of the children that were rewritten too.
    children: Vec<Location>,
}

/// What has moved so far, by its old location.
#[derive(Default)]
pub struct Moves {
    pub to: BTreeMap<Location, Location>,
    /// Bases whose new location holds the page that their one patch made of them.
    pub flattened: BTreeSet<Location>,
    nodes: BTreeMap<Location, Change>,
}

impl Moves {
    /// Rewrites what it must of one level. Everything below has moved already.
    pub fn level(
        &mut self,
        reader: TreeReader<'_>,
        level: &[Location],
        chosen: &BTreeSet<PackId>,
        outputs: &mut Outputs<'_>,
    ) -> Result<(), StoreError> {
        for batch in level.chunks(BATCH) {
            let mut encoded = Vec::new();
            for (&at, old) in batch.iter().zip(read_nodes(reader, batch)?) {
                let new = Node(old.0.map(|entry| entry.map(|entry| self.follow(entry))));
                if new != *old || chosen.contains(&at.frame.pack) {
                    self.nodes.insert(at, self.change(&old, &new));
                    encoded.push((at, new.encode()));
                }
            }
            self.to.extend(outputs.add(FrameKind::Nodes, &encoded)?);
        }
        Ok(())
    }

    /// The new top of a tree. Adds to `shift` all that has changed in that tree.
    pub fn tree(&self, top: Location, shift: &mut Shift) -> Location {
        let new = self.follow(Entry::plain(top));
        count(shift, Entry::plain(top), new);
        let mut stack = vec![top];
        while let Some(at) = stack.pop() {
            if let Some(change) = self.nodes.get(&at) {
                for (pack, by) in &change.shift {
                    *shift.entry(*pack).or_default() += by;
                }
                stack.extend(&change.children);
            }
        }
        new.at
    }

    fn follow(&self, entry: Entry) -> Entry {
        let follow = |at| self.to.get(&at).copied().unwrap_or(at);
        match entry.base {
            Some(base) if self.flattened.contains(&base) => Entry::plain(follow(base)),
            base => Entry {
                at: follow(entry.at),
                base: base.map(follow),
            },
        }
    }

    fn change(&self, old: &Node, new: &Node) -> Change {
        let (mut shift, mut children) = (Shift::new(), Vec::new());
        let pairs = old.0.iter().flatten().zip(new.0.iter().flatten());
        for (old, new) in pairs.filter(|(old, new)| old != new) {
            count(&mut shift, *old, *new);
            children.extend(self.nodes.contains_key(&old.at).then_some(old.at));
        }
        let shift = shift.into_iter().collect();
        Change { shift, children }
    }
}

fn count(shift: &mut Shift, old: Entry, new: Entry) {
    for (entry, by) in [(old, -1), (new, 1)] {
        for frame in entry.frames() {
            *shift.entry(frame.pack).or_default() += by;
        }
    }
}
