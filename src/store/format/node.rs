//! Tree nodes: 64 entries, stored as runs of neighbouring slots.
//!
//! Nodes are small because a checkpoint rewrites one for nearly every page that it changes.

use super::frame::{FrameRef, Location};
use super::wire::{Malformed, Reader, narrow, put_count, put_number};
use crate::store::PackId;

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
        let (mut out, mut packs) = (Vec::new(), Vec::new());
        for run in self.0.chunk_by(|a, b| a.map(Entry::successor) == *b) {
            let kind = match run[0] {
                None => EMPTY,
                Some(Entry { base: None, .. }) => PLAIN,
                Some(_) => PATCHED,
            };
            out.push(narrow(kind * FANOUT + run.len() - 1));
            if let Some(entry) = run[0] {
                put_location(&mut out, &mut packs, entry.at);
                if let Some(base) = entry.base {
                    put_location(&mut out, &mut packs, base);
                }
            }
        }
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        let (mut reader, mut packs) = (Reader(bytes), Vec::new());
        let mut node = Self::EMPTY;
        let mut rest = &mut node.0[..];
        while !rest.is_empty() {
            let tag = usize::from(reader.byte()?);
            let mut next = match tag / FANOUT {
                EMPTY => None,
                PLAIN => Some(Entry::plain(location(&mut reader, &mut packs)?)),
                PATCHED => Some(Entry {
                    at: location(&mut reader, &mut packs)?,
                    base: Some(location(&mut reader, &mut packs)?),
                }),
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

/// `packs` lists those spelled out so far; each is then named by its position.
pub fn put_location(out: &mut Vec<u8>, packs: &mut Vec<PackId>, location: Location) {
    let FrameRef { pack, offset, len } = location.frame;
    let known = packs.iter().position(|known| *known == pack);
    put_count(out, known.unwrap_or(packs.len()));
    if known.is_none() {
        out.extend_from_slice(&pack.0);
        packs.push(pack);
    }
    put_number(out, offset.into());
    put_number(out, len.into());
    put_number(out, location.slot.into());
}

pub fn location(reader: &mut Reader<'_>, packs: &mut Vec<PackId>) -> Result<Location, Malformed> {
    let position: usize = reader.number()?;
    if position == packs.len() {
        packs.push(PackId(reader.array()?));
    }
    let pack = packs.get(position);
    Ok(Location {
        frame: FrameRef {
            pack: *pack.ok_or(Malformed("a location names an unknown pack"))?,
            offset: reader.number()?,
            len: reader.number()?,
        },
        slot: reader.number()?,
    })
}
