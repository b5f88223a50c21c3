//! How many requests and bytes reading takes on a node with an empty cache.

use std::sync::{Arc, Barrier};
use std::thread;

use super::{MIB, edit, fetches, page_of, read_page, scattered};
use crate::store::testing::{Pages, TestStore, noise};
use crate::store::{Draft, Image, PAGE_SIZE, PageIndex, Snapshot, Store};

const FRAME: usize = 65 << 10;

fn hot_pages(pages: u64, count: u64) -> Vec<(Image, PageIndex)> {
    let pages = scattered(pages, count);
    pages.map(|page| (Image::Memory, PageIndex(page))).collect()
}

fn on_fresh_node(test: &TestStore, snapshot: &Snapshot) -> (Store, Arc<Snapshot>) {
    let node = test.fresh_node();
    let snapshot = node.open_snapshot(snapshot.root()).unwrap();
    (node, snapshot)
}

#[test]
fn a_gathered_hot_list_takes_one_request_and_a_later_checkpoint_adds_few() {
    let (test, mut bytes) = (TestStore::new(), noise(1, 16 * MIB));
    let base = test.write(None, &[(Image::Memory, &bytes)]).snapshot;
    let suspended = test.store.write(Draft {
        hot: &hot_pages(4096, 150),
        gather_hot: true,
        ..test.draft(Some(&base), &[])
    });
    let suspended = suspended.unwrap().snapshot;
    let wake = |snapshot: &Snapshot, bytes: &[u8]| {
        let (node, snapshot) = on_fresh_node(&test, snapshot);
        let prefetched = fetches(&node, || snapshot.prefetch_hot().unwrap());
        let read_hot = || {
            for page in scattered(4096, 150) {
                assert!(read_page(&snapshot, page) == page_of(bytes, page));
            }
        };
        assert_eq!(fetches(&node, read_hot), (0, 0));
        assert!(prefetched.1 < 180 * PAGE_SIZE, "{prefetched:?}");
        prefetched.0
    };
    assert_eq!(wake(&suspended, &bytes), 1);

    let edited = edit(&mut bytes, scattered(4096, 50), 0);
    let changes = [edited.change(Image::Memory, bytes.len() as u64)];
    let later = test.store.write(test.draft(Some(&suspended), &changes));
    assert_eq!(wake(&later.unwrap().snapshot, &bytes), 2);
}

#[test]
fn a_suspend_uploads_only_what_changed_in_the_hot_pages_and_its_runs_stay_few() {
    let (test, mut bytes) = (TestStore::new(), noise(1, 16 * MIB));
    let (hot, len) = (hot_pages(4096, 200), bytes.len() as u64);
    let mut head = test.write(None, &[(Image::Memory, &bytes)]).snapshot;
    for round in 0..8 {
        let mut changing = scattered(4096, 200).skip(round * 20).take(30);
        // From the third round on, some change beyond patching.
        let rewritten: Vec<_> = (changing.by_ref())
            .take(if round < 2 { 0 } else { 20 })
            .collect();
        let mut edited = edit(&mut bytes, changing, round);
        for page in rewritten {
            let (new, start) = (noise(page + 2, PAGE_SIZE), usize::try_from(page).unwrap());
            bytes[start * PAGE_SIZE..][..PAGE_SIZE].copy_from_slice(&new);
            edited.0.insert(page, new);
        }
        let written = test.store.write(Draft {
            hot: &hot,
            gather_hot: true,
            ..test.draft(Some(&head), &[edited.change(Image::Memory, len)])
        });
        let written = written.unwrap();
        if round == 1 {
            assert!(written.added_bytes < 3 * PAGE_SIZE as u64, "{written:?}");
        }
        head = written.snapshot;
        let (node, snapshot) = on_fresh_node(&test, &head);
        let (requests, _) = fetches(&node, || {
            snapshot.prefetch_hot().unwrap();
            for page in scattered(4096, 200) {
                assert!(read_page(&snapshot, page) == page_of(&bytes, page));
            }
        });
        assert!(requests <= 4, "{requests} in round {round}");
        assert!(snapshot.version().contents.hot_runs.len() <= 3);
    }
}

#[test]
fn a_run_whose_pages_have_all_been_rewritten_or_zeroed_is_given_up() {
    let (test, hot) = (TestStore::new(), hot_pages(64, 64));
    let suspend = |base: Option<&Snapshot>, bytes: &[u8]| {
        let written = test.store.write(Draft {
            hot: &hot,
            gather_hot: true,
            ..test.draft(base, &[Pages::of(bytes).change(Image::Memory, MIB as u64)])
        });
        written.unwrap()
    };
    // A patch could turn the first of these pages into zeros.
    let sparse = [&[1][..], &[0; PAGE_SIZE - 1], &noise(1, MIB - PAGE_SIZE)].concat();
    let first = suspend(None, &sparse).snapshot;
    let mut bytes = sparse.clone();
    bytes[..PAGE_SIZE].fill(0);
    let second = suspend(Some(&first), &bytes);
    assert_eq!(second.logical_bytes, (MIB - PAGE_SIZE) as u64);
    assert_eq!(second.snapshot.version().contents.hot_runs.len(), 2);

    bytes[..64 * PAGE_SIZE].copy_from_slice(&noise(2, 64 * PAGE_SIZE));
    let third = suspend(Some(&first), &bytes).snapshot;
    assert_eq!(third.version().contents.hot_runs.len(), 1);
}

#[test]
fn warm_pages_come_with_the_hot_ones_but_are_not_listed() {
    let (test, bytes) = (TestStore::new(), noise(1, 16 * MIB));
    let base = test.write(None, &[(Image::Memory, &bytes)]).snapshot;
    let pages = hot_pages(4096, 100);
    let written = test.store.write(Draft {
        hot: &pages[..1],
        warm: &pages,
        gather_hot: true,
        ..test.draft(Some(&base), &[])
    });
    let (node, snapshot) = on_fresh_node(&test, &written.unwrap().snapshot);
    assert_eq!(snapshot.version().contents.hot, pages[..1]);
    snapshot.prefetch_hot().unwrap();
    let read = || scattered(4096, 100).for_each(|page| drop(read_page(&snapshot, page)));
    assert_eq!(fetches(&node, read), (0, 0));
}

#[test]
fn hot_pages_with_no_run_are_prefetched_up_to_a_bound() {
    let (test, bytes) = (TestStore::new(), noise(1, 32 * MIB));
    let pages = Pages::of(&bytes);
    let changes = [pages.change(Image::Memory, bytes.len() as u64)];
    let written = test.store.write(Draft {
        hot: &hot_pages(8192, 8192),
        ..test.draft(None, &changes)
    });
    let (node, snapshot) = on_fresh_node(&test, &written.unwrap().snapshot);
    let mut first = hot_pages(8192, 6144);
    first.chunks_mut(1024).for_each(<[_]>::sort_unstable);
    assert!(snapshot.version().contents.hot == first);

    let (_, fetched) = fetches(&node, || snapshot.prefetch_hot().unwrap());
    assert!(fetched < 17 * MIB);
    let read_first = || {
        first[..200]
            .iter()
            .for_each(|hot| drop(read_page(&snapshot, hot.1.0)))
    };
    assert_eq!(fetches(&node, read_first), (0, 0));
}

#[test]
fn scattered_reads_cost_a_few_frames_each_and_sequential_ones_few_requests() {
    let (test, bytes) = (TestStore::new(), noise(1, 16 * MIB));
    let written = test.write(None, &[(Image::Memory, &bytes)]).snapshot;
    let read = |pages: &mut dyn Iterator<Item = u64>| {
        let (node, snapshot) = on_fresh_node(&test, &written);
        fetches(&node, || {
            for page in pages {
                assert!(read_page(&snapshot, page) == page_of(&bytes, page));
            }
        })
    };
    let (_, fetched) = read(&mut scattered(4096, 10));
    assert!(fetched <= 10 * 5 * FRAME, "{fetched}");
    let alone = read(&mut [1000].into_iter());
    assert_eq!(read(&mut [1000, 970, 1030].into_iter()), alone);

    let (requests, fetched) = read(&mut (0..4096));
    assert!(requests <= 20, "{requests}");
    assert!(fetched <= 256 * FRAME, "{fetched}");
}

#[test]
fn an_export_takes_few_requests() {
    let (test, bytes) = (TestStore::new(), noise(1, 8 * MIB));
    let written = test.write(None, &[(Image::Disk, &bytes)]).snapshot;
    let (node, snapshot) = on_fresh_node(&test, &written);
    let mut exported = Vec::new();
    let mut sink = |_, extent: &[u8]| {
        exported.extend_from_slice(extent);
        Ok(())
    };
    let (requests, _) = fetches(&node, || snapshot.export(Image::Disk, &mut sink).unwrap());
    assert!(exported == bytes);
    assert_eq!(requests, 4);
}

#[test]
fn many_readers_of_the_same_pages_fetch_them_once() {
    let (test, bytes) = (TestStore::new(), noise(1, 4 * MIB));
    let written = test.write(None, &[(Image::Memory, &bytes)]);
    let (node, snapshot) = on_fresh_node(&test, &written.snapshot);
    let start = Barrier::new(8);
    let reader = || {
        start.wait();
        for page in 0..1024 {
            assert!(read_page(&snapshot, page) == page_of(&bytes, page));
        }
    };
    let (_, fetched) = fetches(&node, || {
        thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(reader))));
    });
    assert!((fetched as u64) < written.added_bytes, "{fetched}");
}

#[test]
fn opening_a_snapshot_takes_one_request() {
    let test = TestStore::new();
    let written = test.write(None, &[(Image::Memory, &noise(1, MIB))]);
    let open = || drop(test.store.open_snapshot(written.snapshot.root()).unwrap());
    assert_eq!(fetches(&test.store, open).0, 1);
}
