//! What a simulated guest holds: a few pages, each known by the numbers that it is made from.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::dice::Dice;
use crate::store::testing::{Pages, noise};
use crate::store::{Image, PAGE_SIZE, PageIndex, PageSource, Snapshot, StoreError};

const IMAGES: [Image; 2] = [Image::Memory, Image::Disk];

/// The pages in use lie this far apart, so that a tree has two levels and several leaves.
const STRIDE: u64 = 17;
const PLACES: u64 = 8;

/// The seed of a page's noise, and what has been written over its first byte.
type Recipe = (u64, Option<u8>);

#[derive(Clone, Default, PartialEq)]
pub struct Images(BTreeMap<(Image, u64), Recipe>);

fn bytes((seed, first): Recipe) -> Vec<u8> {
    let mut page = noise(seed, PAGE_SIZE);
    page[0] = first.unwrap_or(page[0]);
    page
}

impl Images {
    pub fn scribble(&mut self, dice: &Dice) {
        // So that whole packs die, and not only parts.
        if dice.one_in(3) {
            self.0.clear();
        }
        for _ in 0..dice.within(1..10) {
            let place = (dice.pick(&IMAGES).unwrap(), dice.within(0..PLACES) * STRIDE);
            let recipe = match (dice.within(0..10), self.0.remove(&place)) {
                (0, _) => continue,
                (1..=2, Some((seed, _))) => (seed, Some(dice.roll().to_le_bytes()[0])),
                _ => (dice.roll(), None),
            };
            self.0.insert(place, recipe);
        }
    }

    /// Writes one of the pages of `earlier` again, which is then found in a pack that may be dead.
    pub fn recall(&mut self, dice: &Dice, earlier: &Self) {
        self.0.extend(dice.pick(&Vec::from_iter(earlier.0.clone())));
    }

    pub fn without_memory(&self) -> Self {
        let mut disk = self.clone();
        disk.0.retain(|(image, _), _| *image != Image::Memory);
        disk
    }

    pub fn hot(dice: &Dice) -> Vec<(Image, PageIndex)> {
        let page = |_| (Image::Memory, PageIndex(dice.within(0..PLACES) * STRIDE));
        (0..3).map(page).collect()
    }

    /// The pages that differ from those of `base`.
    pub fn changes(&self, base: &Self) -> Vec<(Image, u64, Arc<dyn PageSource + Send>)> {
        let change = |image| {
            let places = (0..PLACES).map(|place| (image, place * STRIDE));
            let pages =
                (places.filter(|place| self.0.get(place) != base.0.get(place))).map(|place| {
                    (
                        place.1,
                        self.0.get(&place).copied().map(bytes).unwrap_or_default(),
                    )
                });
            let source: Arc<dyn PageSource + Send> = Arc::new(Pages(pages.collect()));
            (image, PageIndex(PLACES * STRIDE).offset(), source)
        };
        IMAGES.map(change).into()
    }

    /// Reads all of `snapshot`.
    pub fn are_in(&self, snapshot: &Snapshot) -> Result<bool, StoreError> {
        let (mut found, mut same) = (0, true);
        for image in IMAGES
            .into_iter()
            .filter(|image| snapshot.image_len(*image).is_some())
        {
            snapshot.export(image, &mut |offset, extent| {
                let expected = self.0.get(&(image, PageIndex::containing(offset).0));
                same &= expected.is_some_and(|recipe| bytes(*recipe) == extent);
                found += 1;
                Ok(())
            })?;
        }
        Ok(same && found == self.0.len())
    }
}
