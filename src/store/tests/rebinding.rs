//! What a snapshot holds on to, and for how long.

use std::sync::Arc;
use std::{fs, io};

use super::{MIB, fetches, read_all};
use crate::store::testing::{TestStore, noise};
use crate::store::{Image, ImageChange, Page, PageIndex, PageSource};

/// One page, whose reading has a side effect.
struct Meddling<F>(F);

impl<F: Fn() + Sync> PageSource for Meddling<F> {
    fn pages(&self) -> Vec<PageIndex> {
        vec![PageIndex(0)]
    }

    fn read(&self, _: PageIndex, page: &mut Page) -> io::Result<()> {
        self.0();
        page.fill(1);
        Ok(())
    }
}

#[test]
fn a_rebound_snapshot_trades_its_root_and_its_guard_for_the_replacements() {
    let (test, bytes) = (TestStore::new(), noise(1, MIB));
    let old = test.write(None, &[(Image::Disk, &bytes)]).snapshot;
    test.store.forget_packs(&old.packs());
    let new = test.write(None, &[(Image::Disk, &bytes)]).snapshot;
    let node = test.fresh_node();
    let [snapshot, replacement] = [&old, &new].map(|s| node.open_snapshot(s.root()).unwrap());
    let guards = [Arc::new(()), Arc::new(())];
    snapshot.tie(guards[0].clone());
    replacement.tie(guards[1].clone());

    snapshot.rebind(&replacement);
    drop(replacement);
    assert_eq!(guards.each_ref().map(Arc::strong_count), [1, 2]);
    fs::remove_file(test.bucket_dir().join(format!("packs/{}", old.packs()[0]))).unwrap();
    assert!(read_all(&snapshot, Image::Disk).unwrap() == bytes);
    assert_eq!((snapshot.root(), snapshot.key()), (new.root(), test.key));
    let root = fs::metadata(test.bucket_dir().join(format!("roots/{}", new.root())));
    assert_eq!(snapshot.root_bytes(), root.unwrap().len());
    drop(snapshot);
    assert_eq!(Arc::strong_count(&guards[1]), 1);
}

#[test]
fn a_write_keeps_the_root_that_it_began_with() {
    let (test, mut bytes) = (TestStore::new(), noise(1, MIB));
    let base = test.write(None, &[(Image::Disk, &bytes)]).snapshot;
    let (root, packs, guard) = (base.root(), base.packs(), Arc::new(()));
    test.store.forget_packs(&packs);
    let replacement = test.write(None, &[(Image::Disk, &bytes)]).snapshot;
    base.tie(guard.clone());
    let changes = [ImageChange {
        image: Image::Disk,
        len: MIB as u64,
        source: &Meddling(|| {
            base.rebind(&replacement);
            assert_eq!(Arc::strong_count(&guard), 2);
        }),
    }];
    let written = test.store.write(test.draft(Some(&base), &changes)).unwrap();
    assert_eq!(Arc::strong_count(&guard), 1);
    assert_eq!(written.snapshot.version().contents.parent, Some(root));
    assert!(written.snapshot.packs().contains(&packs[0]));
    bytes[..size_of::<Page>()].fill(1);
    assert!(read_all(&written.snapshot, Image::Disk).unwrap() == bytes);
}

#[test]
fn a_whole_image_is_prefetched_in_few_requests_up_to_a_limit() {
    let (test, bytes) = (TestStore::new(), noise(1, 4 * MIB));
    let root = test.write(None, &[(Image::Disk, &bytes)]).snapshot.root();
    let node = test.fresh_node();
    let snapshot = node.open_snapshot(root).unwrap();
    let prefetch = |limit| fetches(&node, || snapshot.prefetch_all(Image::Disk, limit).unwrap());
    let (requests, fetched) = prefetch(MIB as u64);
    assert!(requests <= 3 && (MIB..MIB + MIB / 8).contains(&fetched));
    assert_eq!(prefetch(MIB as u64), (0, 0));
    assert_eq!(prefetch(u64::MAX).0, 1);
    let read = || assert!(read_all(&snapshot, Image::Disk).unwrap() == bytes);
    assert_eq!(fetches(&node, read), (0, 0));
}
