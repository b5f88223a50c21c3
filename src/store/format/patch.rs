//! Patches: the stretches in which a page differs from an earlier one.
//!
//! A patch is not compressed by itself. A kernel makes the same small change to many pages, which
//! only their frame's compression can see.

use super::wire::{Malformed, Reader, put_blob, put_count};
use crate::store::{PAGE_SIZE, Page};

/// Repeating this many bytes costs no more than beginning a new stretch.
const LONGEST_GAP: usize = 3;
/// A patch costs its reader a second frame and cannot be shared, so it must save half.
const LONGEST: usize = PAGE_SIZE / 2;

/// `None` if the pages have too little in common.
pub fn make(base: &Page, page: &Page) -> Option<Vec<u8>> {
    let (mut patch, mut done) = (Vec::new(), 0);
    while let Some(skip) = first_difference(&base[done..], &page[done..]) {
        let start = done + skip;
        let (mut end, mut at) = (start + 1, start + 1);
        while at < PAGE_SIZE && at - end <= LONGEST_GAP {
            if base[at] != page[at] {
                end = at + 1;
            }
            at += 1;
        }
        put_count(&mut patch, skip);
        put_blob(&mut patch, &page[start..end]);
        if patch.len() >= LONGEST {
            return None;
        }
        done = end;
    }
    Some(patch)
}

fn first_difference(a: &[u8], b: &[u8]) -> Option<usize> {
    let blocks = a.as_chunks::<16>().0.iter().zip(b.as_chunks().0);
    let same = 16 * blocks.take_while(|(a, b)| a == b).count();
    (same..a.len()).find(|&at| a[at] != b[at])
}

/// `page` holds the base to begin with.
pub fn apply(patch: &[u8], page: &mut Page) -> Result<(), Malformed> {
    const TOO_LONG: Malformed = Malformed("a patch runs past its page");
    let (mut reader, mut rest) = (Reader(patch), &mut page[..]);
    while !reader.0.is_empty() {
        let skip: usize = reader.number()?;
        let bytes = reader.blob()?;
        rest.split_off_mut(..skip).ok_or(TOO_LONG)?;
        let stretch = rest.split_off_mut(..bytes.len()).ok_or(TOO_LONG)?;
        stretch.copy_from_slice(bytes);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn near_changes_share_a_stretch_and_far_ones_do_not() {
        let (base, mut page) = ([0; PAGE_SIZE], [0; PAGE_SIZE]);
        assert_eq!(make(&base, &page), Some(Vec::new()));
        (page[2], page[6], page[11], page[4095]) = (1, 2, 3, 4);
        let expected = [2, 5, 1, 0, 0, 0, 2, 4, 1, 3, 0xf3, 0x1f, 1, 4];
        assert_eq!(make(&base, &page).unwrap(), expected);
        page[..LONGEST].fill(9);
        assert_eq!(make(&base, &page), None);
    }

    #[test]
    fn a_patch_that_is_cut_or_leaves_its_page_is_refused() {
        for patch in [
            &[0][..],
            &[0, 2, 7],
            &[0xff, 0x1f, 2, 7, 7],
            &[0x81, 0x20, 0],
        ] {
            assert!(apply(patch, &mut [0; PAGE_SIZE]).is_err(), "{patch:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn a_patch_turns_its_base_into_its_page(
            edits in prop::collection::vec((0..PAGE_SIZE, 1..20_usize, 0..3_u8), 0..60),
        ) {
            let mut base: Page = std::array::from_fn(|at| (at % 3 == 0).into());
            let mut page = base;
            for (at, len, byte) in edits {
                page[at..PAGE_SIZE.min(at + len)].fill(byte);
            }
            apply(&make(&base, &page).unwrap(), &mut base).unwrap();
            prop_assert!(base == page);
        }
    }
}
