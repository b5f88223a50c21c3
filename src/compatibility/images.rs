//! A guest's images and device state, as a few pages in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::store::testing::{Pages, noise};
use crate::store::{Image, PAGE_SIZE, PageSource, Snapshot};
use crate::vault::Contents;

#[derive(Clone, Default)]
pub struct Images {
    /// Each with its length, and the pages that are not zero.
    images: BTreeMap<Image, (u64, BTreeMap<u64, Vec<u8>>)>,
    pub device_state: Vec<u8>,
}

/// A page that is like no other, and takes little room in a fixture.
pub fn page(seed: u64) -> Vec<u8> {
    noise(seed, 32).repeat(PAGE_SIZE / 32)
}

impl Images {
    /// Reads as a wake does: what is hot first, and then page by page.
    pub fn read(snapshot: &Snapshot) -> Self {
        let read = |image| {
            let len = snapshot.image_len(image)?;
            let pages = snapshot.stored_pages(image).unwrap().into_iter();
            let pages = pages.map(|index| {
                let mut bytes = vec![0xff; PAGE_SIZE];
                snapshot.read(image, index.offset(), &mut bytes).unwrap();
                (index.0, bytes)
            });
            Some((image, (len, pages.collect())))
        };
        block_in_place(|| {
            snapshot.prefetch_hot().unwrap();
            let all = [Image::Memory, Image::Disk, Image::Kernel, Image::Modules];
            Self {
                images: all.into_iter().filter_map(read).collect(),
                device_state: snapshot.device_state(),
            }
        })
    }

    /// Adds the image, or makes it longer.
    pub fn resize(&mut self, image: Image, len: u64) {
        self.images.entry(image).or_default().0 = len;
    }

    pub fn remove(&mut self, image: Image) {
        self.images.remove(&image);
    }

    /// The pages of an image that are not zero, by index.
    pub fn pages(&mut self, image: Image) -> &mut BTreeMap<u64, Vec<u8>> {
        &mut self.images.get_mut(&image).unwrap().1
    }

    /// Gives these pages contents that depend on `seed`.
    pub fn fill(&mut self, image: Image, pages: impl IntoIterator<Item = u64>, seed: u64) {
        let pages = pages.into_iter().map(|at| (at, page(seed << 32 | at)));
        self.pages(image).extend(pages);
    }

    /// What turns `base` into these.
    pub fn contents(&self, base: Option<&Arc<Snapshot>>) -> Contents {
        let old = base.map(|base| Self::read(base)).unwrap_or_default().images;
        let change = |(image, (len, new)): (&Image, &(u64, BTreeMap<u64, Vec<u8>>))| {
            let old = old.get(image).map(|old| old.1.clone()).unwrap_or_default();
            let mut changed: BTreeMap<_, _> = old.keys().map(|at| (*at, Vec::new())).collect();
            changed.extend(new.clone());
            changed.retain(|at, bytes| old.get(at) != Some(bytes));
            let source: Arc<dyn PageSource + Send> = Arc::new(Pages(changed));
            (*image, *len, source)
        };
        let dropped = old.keys().filter(|image| !self.images.contains_key(image));
        Contents {
            base: base.cloned(),
            images: self.images.iter().map(change).collect(),
            without: dropped.copied().collect(),
            device_state: self.device_state.clone(),
            ..Contents::default()
        }
    }

    /// An image's covers its length, and the index and bytes of each page that is not zero.
    pub fn hashes(&self) -> Value {
        let mut hashes = json!({ "device_state": blake3::hash(&self.device_state).to_string() });
        for (image, (len, pages)) in &self.images {
            let mut hasher = blake3::Hasher::new();
            hasher.update(&len.to_le_bytes());
            for (at, bytes) in pages {
                hasher.update(&at.to_le_bytes()).update(bytes);
            }
            hashes[image.to_string()] = hasher.finalize().to_string().into();
        }
        hashes
    }
}
