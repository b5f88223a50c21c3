//! Tests of the store as a whole, over a directory.

mod caching;
mod checking;
mod compaction;
mod damage;
mod fetching;
mod model;
mod rebinding;
mod stalling;
mod writing;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use super::format::node::Entry;
use super::testing::{Pages, noise};
use super::{Image, PAGE_SIZE, PackId, PageIndex, Snapshot, Store, StoreError};

const MIB: usize = 1 << 20;

/// `count` distinct pages of an image of `pages`, a power of two, in no order.
fn scattered(pages: u64, count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(move |i| i * 40_503 % pages)
}

fn page_of(bytes: &[u8], index: u64) -> &[u8] {
    &bytes[usize::try_from(index).unwrap() * PAGE_SIZE..][..PAGE_SIZE]
}

/// Changes a few bytes in each of these pages of `bytes`.
fn edit(bytes: &mut [u8], pages: impl Iterator<Item = u64>, round: usize) -> Pages {
    let edited = pages.map(|index| {
        let start = usize::try_from(index).unwrap() * PAGE_SIZE + round * 64;
        bytes[start..][..24].copy_from_slice(&noise(index + 77, 24));
        (index, page_of(bytes, index).to_vec())
    });
    Pages(edited.collect())
}

fn read_page(snapshot: &Snapshot, index: u64) -> Vec<u8> {
    let mut page = vec![0xff; PAGE_SIZE];
    let offset = PageIndex(index).offset();
    snapshot.read(Image::Memory, offset, &mut page).unwrap();
    page
}

/// The GETs that `node` sends during `work`, and their bytes.
fn fetches(node: &Store, work: impl FnOnce()) -> (usize, usize) {
    let before = node.bucket.fetched().len();
    work();
    let sizes = node.bucket.fetched().split_off(before);
    (sizes.len(), sizes.iter().sum::<u64>().try_into().unwrap())
}

fn flip_bit(path: &Path, offset: usize) {
    let mut bytes = fs::read(path).unwrap();
    bytes[offset] ^= 4;
    fs::write(path, bytes).unwrap();
}

fn files_in(dir: &Path) -> Vec<walkdir::DirEntry> {
    let entries = walkdir::WalkDir::new(dir).into_iter().map(Result::unwrap);
    entries
        .filter(|entry| entry.file_type().is_file())
        .collect()
}

fn read_all(snapshot: &Snapshot, image: Image) -> Result<Vec<u8>, StoreError> {
    let len = snapshot.image_len(image).unwrap();
    let mut bytes = vec![0xff; len.try_into().unwrap()];
    snapshot.read(image, 0, &mut bytes).map(|()| bytes)
}

/// Counts, by walking every tree, the locations that lie in each pack.
fn count_references(snapshot: &Snapshot) -> BTreeMap<PackId, u64> {
    let mut counts = BTreeMap::new();
    let mut stack: Vec<_> = (snapshot.version().contents.trees.values())
        .filter_map(|tree| Some((Entry::plain(tree.top?), tree.height())))
        .collect();
    while let Some((entry, height)) = stack.pop() {
        for frame in entry.frames() {
            *counts.entry(frame.pack).or_default() += 1;
        }
        if height > 0 {
            let node = snapshot.version().reader().node(entry.at).unwrap();
            stack.extend(node.0.iter().flatten().map(|child| (*child, height - 1)));
        }
    }
    counts
}
