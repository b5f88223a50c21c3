//! Tree nodes: 64 entries, stored as runs of neighbouring slots.
//!
//! Nodes are small because a checkpoint rewrites one for nearly every page that it changes.

use super::frame::{FrameRef, Location};
use super::locations::Table;
use super::wire::{Malformed, Reader, narrow};

pub const FANOUT: usize = 1 << FANOUT_BITS;
pub const FANOUT_BITS: u32 = 6;

const EMPTY: usize = 0;
const PLAIN: usize = 1;
const PATCHED: usize = 2;

/// Where a page or a child node is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub at: Location,
    /// The plain page to patch, if `at` holds a patch. A base has no base, so nothing chains.
    pub base: Option<Location>,
}

impl Entry {
    pub fn plain(at: Location) -> Self {
        Self { at, base: None }
    }

    pub fn patched(at: Location, base: Location) -> Self {
        let base = Some(base);
        Self { at, base }
    }

    /// The page itself, or the one that it patches.
    pub fn plain_page(self) -> Location {
        self.base.unwrap_or(self.at)
    }

    /// The frames that reading this entry needs.
    pub fn frames(self) -> impl Iterator<Item = FrameRef> {
        std::iter::once(self.at.frame).chain(self.base.map(|base| base.frame))
    }

    /// The entry that continues a run which has reached this one.
    fn successor(mut self) -> Self {
        self.at.slot = self.at.slot.wrapping_add(1);
        if let Some(base) = &mut self.base {
            base.slot = base.slot.wrapping_add(1);
        }
        self
    }
}

/// An absent entry stands for zeros.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node(pub [Option<Entry>; FANOUT]);

impl Node {
    pub const EMPTY: Self = Self([None; FANOUT]);

    pub fn encode(&self) -> Vec<u8> {
        let (mut out, mut table) = (Vec::new(), Table::default());
        for run in self.0.chunk_by(|a, b| a.map(Entry::successor) == *b) {
            let kind = match run[0] {
                None => EMPTY,
                Some(Entry { base: None, .. }) => PLAIN,
                Some(_) => PATCHED,
            };
            out.push(narrow(kind * FANOUT + run.len() - 1));
            if let Some(entry) = run[0] {
                table.put(&mut out, entry.at, narrow(run.len()));
                if let Some(base) = entry.base {
                    table.put(&mut out, base, narrow(run.len()));
                }
            }
        }
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (mut reader, mut table) = (Reader(bytes), Table::default());
        let mut node = Self::EMPTY;
        let mut rest = &mut node.0[..];
        while !rest.is_empty() {
            let tag = usize::from(reader.byte()?);
            let mut location = || table.read(&mut reader, narrow(tag % FANOUT + 1));
            let mut next = match tag / FANOUT {
                EMPTY => None,
                PLAIN => Some(Entry::plain(location()?)),
                PATCHED => Some(Entry::patched(location()?, location()?)),
                _ => return Err(Malformed("a node has a run of an unknown kind")),
            };
            let run = rest.split_off_mut(..=tag % FANOUT);
            for entry in run.ok_or(Malformed("a node has too many entries"))? {
                *entry = next;
                next = next.map(Entry::successor);
            }
        }
        Ok(node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::PackId;

    /// These bytes are format version 1, and must never change.
    #[test]
    fn every_form_of_location_is_as_the_specification_has_it() {
        let bytes = [
            &[0x41, 0, 0][..],
            &[1; 20],
            &[37, 0xac, 2, 6],
            &[0x81, 0, 1],
            &[2; 20],
            &[0xc9, 1, 40, 0, 2, 0],
            &[0x80, 0, 1, 0, 41, 0, 3, 0],
            &[0x40, 3, 2],
            &[0],
            &[0x40, 3, 0],
            &[0x40, 0, 0, 0, 7, 0],
            &[54],
        ];
        let at = |pack, offset, len, slot| {
            let pack = PackId([pack; 20]);
            let frame = FrameRef { pack, offset, len };
            Location { frame, slot }
        };
        let page = |slot| at(1, 36, 300, slot);
        let mut node = Node::EMPTY;
        node.0[..9].copy_from_slice(&[
            Some(Entry::plain(page(5))),
            Some(Entry::plain(page(6))),
            Some(Entry::patched(at(2, 200, 40, 0), page(7))),
            Some(Entry::patched(at(2, 200, 40, 1), page(8))),
            Some(Entry::patched(at(2, 240, 41, 0), page(9))),
            Some(Entry::plain(page(1))),
            None,
            Some(Entry::plain(page(2))),
            Some(Entry::plain(at(1, 336, 7, 0))),
        ]);
        assert_eq!(Node::decode(&bytes.concat()).unwrap(), node);
        assert_eq!(node.encode(), bytes.concat());
    }
}
