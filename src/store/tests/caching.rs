//! The node's cache saves requests, keeps its bound, and may be lost or damaged at any time.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::{MIB, fetches, files_in, flip_bit, read_all};
use crate::store::testing::{TestStore, noise, open};
use crate::store::{Image, RootId, Store};

const ROOMY: u64 = 1 << 30;

/// Starts a node, or starts it again, with the cache of this name.
fn start(test: &TestStore, cache: &str, max_bytes: u64) -> Store {
    open(test.dir.path(), test.fleet, "master.key", cache, max_bytes).unwrap()
}

fn on_disk(test: &TestStore, cache: &str) -> u64 {
    let files = files_in(&test.dir.path().join(cache));
    (files
        .iter()
        .map(|file| file.metadata().unwrap().blocks() * 512))
    .sum()
}

fn store_noise(test: &TestStore, seed: u64) -> RootId {
    let written = test.write(None, &[(Image::Disk, &noise(seed, MIB))]);
    written.snapshot.root()
}

/// Checks the snapshot's contents, and returns the bytes that had to be fetched.
fn read_noise(node: &Store, root: RootId, seed: u64) -> usize {
    let snapshot = node.open_snapshot(root).unwrap();
    let read = || assert!(read_all(&snapshot, Image::Disk).unwrap() == noise(seed, MIB));
    fetches(node, read).1
}

#[test]
fn what_a_node_wrote_or_read_is_still_cached_after_a_restart() {
    let test = TestStore::new();
    let root = store_noise(&test, 1);
    assert_eq!(read_noise(&start(&test, "cache", ROOMY), root, 1), 0);

    assert!(read_noise(&start(&test, "reader", ROOMY), root, 1) > MIB);
    assert_eq!(read_noise(&start(&test, "reader", ROOMY), root, 1), 0);
}

#[test]
fn the_cache_keeps_its_bound_and_its_newest_packs() {
    let test = TestStore::new();
    let roots: Vec<_> = (0..6).map(|seed| store_noise(&test, seed)).collect();
    let bound = 3 * MIB as u64;
    let node = start(&test, "small", bound);
    for (seed, root) in (0..).zip(&roots) {
        read_noise(&node, *root, seed);
        assert!(node.cache_bytes() <= bound);
        assert_eq!(node.cache_bytes(), on_disk(&test, "small"));
    }
    assert_eq!(read_noise(&start(&test, "small", bound), roots[5], 5), 0);

    let shrunk = start(&test, "small", bound / 2);
    assert!((1..=bound / 2).contains(&on_disk(&test, "small")));
    assert_eq!(shrunk.cache_bytes(), on_disk(&test, "small"));
}

#[test]
fn a_cache_smaller_than_one_read_still_serves_it() {
    let test = TestStore::new();
    let root = store_noise(&test, 1);
    assert!(read_noise(&start(&test, "tiny", 100_000), root, 1) < 2 * MIB);
    assert!(on_disk(&test, "tiny") <= 100_000);
}

#[test]
fn eviction_reports_what_it_freed() {
    let test = TestStore::new();
    let roots = [store_noise(&test, 0), store_noise(&test, 1)];
    let before = on_disk(&test, "cache");
    let freed = test.store.evict_cache(1);
    assert_eq!(on_disk(&test, "cache"), before - freed);
    assert_eq!(test.store.evict_cache(u64::MAX), before - freed);
    assert_eq!(test.store.cache_bytes(), 0);
    assert!(read_noise(&test.store, roots[0], 0) > MIB);
}

#[test]
fn a_cache_that_may_not_fill_uses_memory_and_no_disk() {
    let test = TestStore::new();
    test.store.set_cache_filling(false);
    let root = store_noise(&test, 1);
    assert_eq!(read_noise(&test.store, root, 1), 0);
    assert_eq!(on_disk(&test, "cache"), 0);

    test.store.set_cache_filling(true);
    store_noise(&test, 2);
    assert!(on_disk(&test, "cache") > MIB as u64);
}

#[test]
fn a_damaged_cache_entry_is_fetched_again() {
    let test = TestStore::new();
    let root = store_noise(&test, 1);
    flip_bit(files_in(&test.dir.path().join("cache"))[0].path(), MIB / 2);
    assert!(read_noise(&test.store, root, 1) > 0);
}

#[test]
fn a_node_outlives_its_cache_directory() {
    let test = TestStore::new();
    let root = store_noise(&test, 1);
    fs::remove_dir_all(test.dir.path().join("cache")).unwrap();
    assert!((MIB..2 * MIB).contains(&read_noise(&test.store, root, 1)));
    assert_eq!(read_noise(&test.store, store_noise(&test, 2), 2), 0);
}
