//! Decides what else to fetch with a frame that a read lacks.
//!
//! A request's round trip costs more than a few frames do, and a guest that needs one page soon
//! needs its neighbours. Only what comes in the same request is taken.

use std::collections::BTreeSet;

use super::format::frame::FrameRef;
use super::format::root::Tree;
use super::tree::{TreeReader, split};
use super::{PageIndex, StoreError};

/// How far the request grows in each direction.
const REACH_BYTES: u64 = 160 << 10;
/// The neighbours are the pages of so many leaves on each side.
const REACH_LEAVES: usize = 8;

/// The frames that lie next to `missing` in their packs, and that hold neighbours of `page`.
pub fn frames(
    reader: TreeReader<'_>,
    tree: &Tree,
    page: PageIndex,
    missing: &[FrameRef],
) -> Result<Vec<FrameRef>, StoreError> {
    let (near, mut found) = (near(reader, tree, page)?, Vec::new());
    for frame in missing {
        let sides: [&mut dyn Iterator<Item = &FrameRef>; 2] =
            [&mut near.range(..frame).rev(), &mut near.range(frame..)];
        for side in sides {
            let mut last = frame;
            found.extend(side.filter(|other| *other != frame).take_while(|other| {
                let (before, this) = (std::mem::replace(&mut last, other).range(), other.range());
                other.pack == frame.pack
                    && (before.end == this.start || this.end == before.start)
                    && this.start.abs_diff(frame.range().start) <= REACH_BYTES
                    && !reader.frames.is_local(**other)
            }));
        }
    }
    Ok(found)
}

/// It passes over the leaves that are not at hand.
fn near(
    reader: TreeReader<'_>,
    tree: &Tree,
    page: PageIndex,
) -> Result<BTreeSet<FrameRef>, StoreError> {
    let (parent, place) = split(split(page.0).0);
    let leaves = match reader.locate(tree, 1, parent)? {
        Some(parent) => {
            let parent = reader.node(parent)?;
            let reached = parent.0.iter().take(place + REACH_LEAVES + 1);
            let reached = reached.skip(place.saturating_sub(REACH_LEAVES));
            reached.flatten().map(|leaf| leaf.at).collect()
        }
        None => Vec::new(),
    };
    let mut frames = BTreeSet::new();
    for leaf in leaves {
        if reader.frames.is_local(leaf.frame) {
            let leaf = reader.node(leaf)?;
            frames.extend(leaf.0.iter().flatten().flat_map(|entry| entry.frames()));
        }
    }
    Ok(frames)
}
