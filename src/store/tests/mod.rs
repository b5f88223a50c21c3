//! Tests of the store as a whole, over a directory.

mod model;

use std::collections::BTreeMap;

use super::format::node::Entry;
use super::{Image, PackId, Snapshot};

fn read_all(snapshot: &Snapshot, image: Image) -> Result<Vec<u8>, super::StoreError> {
    let len = snapshot.image_len(image).unwrap();
    let mut bytes = vec![0xff; len.try_into().unwrap()];
    snapshot.read(image, 0, &mut bytes).map(|()| bytes)
}

/// Counts, by walking every tree, the locations that lie in each pack.
fn count_references(snapshot: &Snapshot) -> BTreeMap<PackId, u64> {
    let mut counts = BTreeMap::new();
    let mut stack: Vec<_> = (snapshot.contents.trees.values())
        .filter_map(|tree| Some((Entry::plain(tree.top?), tree.height())))
        .collect();
    while let Some((entry, height)) = stack.pop() {
        for frame in entry.frames() {
            *counts.entry(frame.pack).or_default() += 1;
        }
        if height > 0 {
            let node = snapshot.reader().node(entry.at).unwrap();
            stack.extend(node.0.iter().flatten().map(|child| (*child, height - 1)));
        }
    }
    counts
}
