//! Locations, as a node or a root spells them.
//!
//! Most of a small checkpoint's leaves name a few frames, and go through each in order. So a frame
//! is spelled out once, and the usual offset or slot is written as zero.

use super::frame::{FrameRef, Location};
use super::wire::{Malformed, Reader, put_count, put_number};
use crate::store::PackId;

/// What the locations so far have named. A reader builds the same table as the writer did.
#[derive(Default)]
pub struct Table {
    /// Each with the end of the frame that was last spelled out in it.
    packs: Vec<(PackId, u32)>,
    /// Each with the slot after the one that was last used.
    frames: Vec<(FrameRef, u16)>,
}

impl Table {
    /// Appends `at`, which stands for `slots` slots from its own on.
    pub fn put(&mut self, out: &mut Vec<u8>, at: Location, slots: u16) {
        let known = self.frames.iter().position(|known| known.0 == at.frame);
        put_count(out, known.map_or(0, |known| self.frames.len() - known));
        let position = known.unwrap_or_else(|| self.put_frame(out, at.frame));
        let next = &mut self.frames[position].1;
        put_unless_expected(out, at.slot.into(), (*next).into());
        *next = at.slot.wrapping_add(slots);
    }

    pub fn read(&mut self, reader: &mut Reader<'_>, slots: u16) -> Result<Location, Malformed> {
        let position = match reader.number()? {
            0 => self.read_frame(reader)?,
            back => (self.frames.len().checked_sub(back))
                .ok_or(Malformed("a location names an unknown frame"))?,
        };
        let (frame, next) = &mut self.frames[position];
        let slot = read_or_expected(reader, *next)?;
        *next = slot.wrapping_add(slots);
        Ok(Location {
            frame: *frame,
            slot,
        })
    }

    fn put_frame(&mut self, out: &mut Vec<u8>, frame: FrameRef) -> usize {
        let known = self.packs.iter().position(|known| known.0 == frame.pack);
        let pack = known.unwrap_or(self.packs.len());
        put_count(out, pack);
        if known.is_none() {
            out.extend_from_slice(&frame.pack.0);
            self.packs.push((frame.pack, 0));
        }
        put_unless_expected(out, frame.offset.into(), self.packs[pack].1.into());
        put_number(out, frame.len.into());
        self.add(pack, frame)
    }

    fn read_frame(&mut self, reader: &mut Reader<'_>) -> Result<usize, Malformed> {
        let position: usize = reader.number()?;
        if position == self.packs.len() {
            self.packs.push((PackId(reader.array()?), 0));
        }
        let known = self.packs.get(position);
        let &(pack, end) = known.ok_or(Malformed("a location names an unknown pack"))?;
        let frame = FrameRef {
            pack,
            offset: read_or_expected(reader, end)?,
            len: reader.number()?,
        };
        Ok(self.add(position, frame))
    }

    fn add(&mut self, pack: usize, frame: FrameRef) -> usize {
        self.packs[pack].1 = frame.offset.wrapping_add(frame.len);
        self.frames.push((frame, 0));
        self.frames.len() - 1
    }
}

fn put_unless_expected(out: &mut Vec<u8>, value: u64, expected: u64) {
    put_number(out, if value == expected { 0 } else { value + 1 });
}

fn read_or_expected<T: TryFrom<u64>>(reader: &mut Reader<'_>, expected: T) -> Result<T, Malformed> {
    match reader.number::<u64>()? {
        0 => Ok(expected),
        more => T::try_from(more - 1).map_err(|_| Malformed("a location is out of range")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(pack: u8, offset: u32, slot: u16) -> Location {
        let (pack, len) = (PackId([pack; 20]), 50);
        let frame = FrameRef { pack, offset, len };
        Location { frame, slot }
    }

    #[test]
    fn going_on_in_a_frame_or_to_the_next_one_is_written_as_zeros() {
        let (mut table, mut out) = (Table::default(), Vec::new());
        table.put(&mut out, at(7, 36, 2), 3);
        assert_eq!(out, [&[0, 0][..], &[7; 20], &[37, 50, 3]].concat());
        out.clear();
        table.put(&mut out, at(7, 86, 0), 1);
        table.put(&mut out, at(7, 36, 5), 1);
        assert_eq!(out, [0, 0, 0, 50, 0, 2, 0]);
    }

    #[test]
    fn a_frame_or_a_pack_that_was_never_spelled_out_is_refused() {
        for bytes in [&[1, 0][..], &[0, 1, 37, 50, 0]] {
            assert!(Table::default().read(&mut Reader(bytes), 1).is_err());
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_locations_read_back(
            places in prop::collection::vec((0..3_u8, 0..4_u32, 0..4_u16, 1..3_u16), 0..40),
        ) {
            // Just below zero, so that the largest offsets and slots are among them.
            let places = Vec::from_iter(places.into_iter().map(|(pack, frame, slot, slots)| {
                (at(pack, (50 * frame).wrapping_sub(1), slot.wrapping_sub(1)), slots)
            }));
            let (mut table, mut out) = (Table::default(), Vec::new());
            places.iter().for_each(|&(at, slots)| table.put(&mut out, at, slots));
            let (mut table, mut reader) = (Table::default(), Reader(&out));
            for (at, slots) in places {
                prop_assert_eq!(table.read(&mut reader, slots).unwrap(), at);
            }
            prop_assert!(reader.0.is_empty());
        }
    }
}
