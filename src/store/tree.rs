//! Reads the nodes and pages of one root.
//!
//! A node is named by its level, 0 for leaves, and its position in that level. Nothing is read
//! from a pack that the root does not list.

use std::sync::Arc;

use super::StoreError;
use super::format::frame::{Frame, FrameRef, Location};
use super::format::node::{Entry, FANOUT, FANOUT_BITS, Node};
use super::format::object::{Header, Object};
use super::format::patch;
use super::format::root::{PackTable, Tree};
use super::format::wire::{Malformed, narrow};
use super::frames::Frames;
use super::{PAGE_SIZE, Page, PageIndex};

/// The node that holds entry `position` of a level, and the entry's place in that node.
pub fn split(position: u64) -> (u64, usize) {
    (position >> FANOUT_BITS, narrow(position % FANOUT as u64))
}

#[derive(Clone, Copy)]
pub struct TreeReader<'a> {
    pub frames: &'a Frames,
    pub packs: &'a PackTable,
}

impl TreeReader<'_> {
    /// Where a node lies; `None` if all the pages under it are zero.
    pub fn locate(
        &self,
        tree: &Tree,
        level: u32,
        position: u64,
    ) -> Result<Option<Location>, StoreError> {
        let Some(depth) = tree.height().checked_sub(level + 1) else {
            return Ok(None);
        };
        let mut at = tree.top.filter(|_| position >> (depth * FANOUT_BITS) == 0);
        for below in (0..depth).rev() {
            let Some(parent) = at else { break };
            let (_, place) = split(position >> (below * FANOUT_BITS));
            at = self.node(parent)?.0[place].map(|entry| entry.at);
        }
        Ok(at)
    }

    /// The entry of each page, in the same order.
    pub fn entries(
        &self,
        tree: &Tree,
        pages: impl IntoIterator<Item = PageIndex>,
    ) -> Result<Vec<Option<Entry>>, StoreError> {
        let mut entries = Vec::new();
        let (mut current, mut leaf) = (None, None);
        for page in pages {
            let (position, place) = split(page.0);
            if current.replace(position) != Some(position) {
                let at = self.locate(tree, 0, position)?;
                leaf = at.map(|at| self.node(at)).transpose()?;
            }
            entries.push(leaf.as_ref().and_then(|leaf| leaf.0[place]));
        }
        Ok(entries)
    }

    /// Fetches the nodes above `pages` a level at a time, instead of a node at a time.
    pub fn prefetch_nodes(&self, tree: &Tree, pages: &[PageIndex]) -> Result<(), StoreError> {
        for level in (0..tree.height()).rev() {
            let shift = (level + 1) * FANOUT_BITS;
            let mut positions: Vec<_> = pages.iter().map(|page| page.0 >> shift).collect();
            positions.dedup();
            let mut frames = Vec::new();
            for position in positions {
                let at = self.locate(tree, level, position)?;
                let absent = at.filter(|at| self.frames.nodes.get(at).is_none());
                frames.extend(absent.map(|at| at.frame));
            }
            self.frames.prefetch(frames)?;
        }
        Ok(())
    }

    /// Calls `visit` for each stored page, in order.
    pub fn walk(
        &self,
        tree: &Tree,
        visit: &mut dyn FnMut(PageIndex, Entry) -> Result<(), StoreError>,
    ) -> Result<(), StoreError> {
        let top = tree.top.map(|top| (top, tree.height() - 1, 0));
        let mut stack = Vec::from_iter(top);
        while let Some((at, level, position)) = stack.pop() {
            let node = self.node(at)?;
            let children: Vec<_> = (position << FANOUT_BITS..)
                .zip(&node.0)
                .filter_map(|(child, entry)| Some((child, (*entry)?)))
                .collect();
            if level == 0 {
                for (page, entry) in children {
                    visit(PageIndex(page), entry)?;
                }
            } else {
                let frames = children.iter().map(|(_, entry)| entry.at.frame);
                self.frames.prefetch(frames)?;
                let last_first = children.into_iter().rev();
                stack.extend(last_first.map(|(child, entry)| (entry.at, level - 1, child)));
            }
        }
        Ok(())
    }

    pub fn node(&self, at: Location) -> Result<Arc<Node>, StoreError> {
        if let Some((_, node)) = self.frames.nodes.get(&at) {
            return Ok(node);
        }
        let node = self.frame(at.frame)?.item(at.slot).and_then(Node::decode);
        let node = Arc::new(node.map_err(within(at.frame))?);
        let key = self.header(at.frame)?.key();
        self.frames.nodes.insert(at, (key, node.clone()), 1);
        Ok(node)
    }

    pub fn page(&self, entry: Entry, page: &mut Page) -> Result<(), StoreError> {
        let plain = entry.plain_page();
        let frame = self.frame(plain.frame)?;
        let bytes = frame.page(plain.slot).map_err(within(plain.frame))?;
        page.copy_from_slice(bytes);
        if entry.base.is_none() {
            return Ok(());
        }
        self.frame(entry.at.frame)?
            .item(entry.at.slot)
            .and_then(|stretches| patch::apply(stretches, page))
            .map_err(within(entry.at.frame))
    }

    /// Fills `out` with the pages of `entries`, from `skip` bytes into the first.
    pub fn copy(
        &self,
        entries: &[Option<Entry>],
        mut skip: usize,
        mut out: &mut [u8],
    ) -> Result<(), StoreError> {
        let mut take = |page: &Page| {
            let bytes = &page[std::mem::take(&mut skip)..];
            let part = out.split_off_mut(..out.len().min(bytes.len()));
            let part = part.unwrap_or_default();
            part.copy_from_slice(&bytes[..part.len()]);
        };
        let plain_in =
            |entry: &Option<Entry>| entry.filter(|e| e.base.is_none()).map(|e| e.at.frame);
        for run in entries.chunk_by(|a, b| plain_in(a).is_some() && plain_in(a) == plain_in(b)) {
            if let Some(at) = plain_in(&run[0]) {
                let frame = self.frame(at)?;
                for entry in run.iter().flatten() {
                    take(frame.page(entry.at.slot).map_err(within(at))?);
                }
            } else {
                let mut page = [0; PAGE_SIZE];
                run[0].map_or(Ok(()), |patched| self.page(patched, &mut page))?;
                take(&page);
            }
        }
        Ok(())
    }

    /// An item of any kind, as it is stored.
    pub fn item(&self, at: Location) -> Result<Vec<u8>, StoreError> {
        let item = self.frame(at.frame)?.item(at.slot).map(Vec::from);
        item.map_err(within(at.frame))
    }

    pub fn is_local(&self, entry: Entry) -> bool {
        entry.frames().all(|frame| self.frames.is_local(frame))
    }

    fn frame(&self, frame: FrameRef) -> Result<Arc<Frame>, StoreError> {
        self.frames.load(frame, self.header(frame)?)
    }

    fn header(&self, frame: FrameRef) -> Result<Header, StoreError> {
        let pack = self.packs.get(&frame.pack);
        let pack = pack.ok_or(Malformed(
            "a tree points to it, but its root does not list it",
        ));
        Ok(pack.map_err(within(frame))?.info.header)
    }
}

fn within(frame: FrameRef) -> impl Fn(Malformed) -> StoreError {
    move |malformed| malformed.within(Object::Pack(frame.pack))
}
