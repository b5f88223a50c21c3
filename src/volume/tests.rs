use std::process::{Command, Stdio};
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::served::{Content, Served};
use super::*;
use crate::store::testing::{TestStore, noise};
use crate::store::{ImageChange, PAGE_SIZE};

const BASE_BYTES: usize = 12 * PAGE_SIZE;
/// Longer than its base, as a sandbox's disk is longer than its template's.
const DISK_BYTES: usize = 20 * PAGE_SIZE;

fn space(test: &TestStore, min_free: u64) -> Arc<Space> {
    Arc::new(Space::new(test.dir.path().join("volumes"), min_free).unwrap())
}

/// A disk on a node with an empty cache, and the bytes that it starts with.
fn disk(test: &TestStore, min_free: u64) -> (Arc<Disk>, Vec<u8>) {
    let mut bytes = noise(0, BASE_BYTES);
    let root = test.write(None, &[(Image::Disk, &bytes)]).snapshot.root();
    let base = test.fresh_node().open_snapshot(root).unwrap();
    bytes.resize(DISK_BYTES, 0);
    (
        Arc::new(Disk::new(base, DISK_BYTES as u64, space(test, min_free))),
        bytes,
    )
}

#[derive(Clone, Debug)]
enum Step {
    /// Of zeros, if there is no seed.
    Write {
        offset: usize,
        len: usize,
        seed: Option<u64>,
    },
    /// Freezes the disk, in place of any capture that was not committed.
    Capture,
    Commit,
}

fn step() -> impl Strategy<Value = Step> {
    let extent = prop_oneof![
        (0..DISK_BYTES, 1..3 * PAGE_SIZE),
        (0..DISK_BYTES / PAGE_SIZE, 1..6_usize)
            .prop_map(|(page, pages)| (page * PAGE_SIZE, pages * PAGE_SIZE)),
    ];
    let write =
        (extent, prop::option::weighted(0.7, any::<u64>())).prop_map(|((offset, len), seed)| {
            Step::Write {
                offset,
                len: len.min(DISK_BYTES - offset),
                seed,
            }
        });
    prop_oneof![4 => write, 2 => Just(Step::Capture), 1 => Just(Step::Commit)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_disk_and_its_snapshots_read_like_a_byte_array(
        steps in prop::collection::vec(step(), 1..40),
        (start, size) in (0..DISK_BYTES, 0..3 * 4096_u32),
    ) {
        let test = TestStore::new();
        let (disk, mut model) = disk(&test, 0);
        let file = Served::new(Content::Disk(disk.clone()));
        let mut captured = None;
        for step in steps {
            match step {
                Step::Write { offset, len, seed } => {
                    let data = seed.map_or(vec![0; len], |seed| noise(seed, len));
                    file.write(offset as u64, &data).unwrap();
                    model[offset..offset + len].copy_from_slice(&data);
                }
                Step::Capture => captured = Some((disk.freeze(), model.clone())),
                Step::Commit => if let Some((frozen, then)) = captured.take() {
                    let changes = [ImageChange { image: Image::Disk, len: disk.len(), source: &frozen }];
                    let snapshot = test.store.write(test.draft(Some(&disk.base()), &changes)).unwrap().snapshot;
                    let mut stored = vec![1; DISK_BYTES];
                    snapshot.read(Image::Disk, 0, &mut stored).unwrap();
                    prop_assert!(stored == then, "the snapshot is not the disk as it was captured");
                    disk.rebase(snapshot);
                },
            }
            prop_assert!(file.read(0, u32::MAX).unwrap() == model);
            let end = DISK_BYTES.min(start + size as usize);
            prop_assert!(file.read(start as u64, size).unwrap() == model[start..end]);
        }
    }
}

#[test]
fn captures_that_are_never_committed_keep_each_page_once() {
    let test = TestStore::new();
    let (disk, _) = disk(&test, 0);
    for seed in 0..10 {
        disk.write(0, &noise(seed, DISK_BYTES)).unwrap();
        disk.freeze();
    }
    assert_eq!(disk.unsaved_bytes(), DISK_BYTES as u64);
}

#[test]
fn a_read_waits_for_a_bucket_that_is_away() {
    let test = TestStore::new();
    let (disk, bytes) = disk(&test, 0);
    let file = Served::new(Content::Disk(disk));
    let elsewhere = test.dir.path().join("elsewhere");
    std::fs::rename(test.bucket_dir(), &elsewhere).unwrap();
    std::thread::scope(|scope| {
        let reading = scope.spawn(|| file.read(0, u32::MAX));
        while file.trouble().is_none() && !reading.is_finished() {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        std::fs::rename(elsewhere, test.bucket_dir()).unwrap();
        assert!(reading.join().unwrap().unwrap() == bytes);
    });
}

#[test]
fn a_write_that_has_no_room_changes_nothing_and_fails_only_once_the_file_is_closed() {
    let test = TestStore::new();
    let (disk, bytes) = disk(&test, u64::MAX);
    let file = Served::new(Content::Disk(disk));
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| file.write(0, &[7; PAGE_SIZE]));
        assert!(file.read(0, u32::MAX).unwrap() == bytes);
        assert!(!writing.is_finished());
        file.close();
        assert!(writing.join().unwrap().is_err());
    });
}

#[test]
fn many_stalled_reads_hold_up_no_cached_one() {
    const STALLED: usize = 40;
    let test = TestStore::new();
    let bytes = noise(1, 256 * PAGE_SIZE);
    let root = test.write(None, &[(Image::Memory, &bytes)]).snapshot.root();
    let snapshot = test.fresh_node().open_snapshot(root).unwrap();
    snapshot.read(Image::Memory, 0, &mut [0; 1]).unwrap();
    let volumes = Volumes::mount(&test.dir.path().join("mnt"), space(&test, 0)).unwrap();
    let memory = volumes.memory(&snapshot);
    let read = |page: usize| {
        let mut dd = Command::new("dd");
        dd.arg(format!("if={}", memory.path().display()));
        dd.args(["bs=4096", "count=1", "status=none", &format!("skip={page}")]);
        let dd = dd.stdout(Stdio::piped()).spawn().unwrap();
        let expected = &bytes[page * PAGE_SIZE..][..PAGE_SIZE];
        move || dd.wait_with_output().unwrap().stdout == expected
    };

    let elsewhere = test.dir.path().join("elsewhere");
    std::fs::rename(test.bucket_dir(), &elsewhere).unwrap();
    let stalled: Vec<_> = (0..STALLED).map(|n| read(64 + 4 * n)).collect();
    while memory.first_reads().len() < STALLED {
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    assert!(read(0)());
    std::fs::rename(elsewhere, test.bucket_dir()).unwrap();
    assert!(stalled.into_iter().all(|finish| finish()));
    volumes.unmount();
}

#[test]
fn another_process_reads_memory_and_writes_only_the_disk() {
    let test = TestStore::new();
    let memory_bytes = noise(1, BASE_BYTES);
    let snapshot = test.write(None, &[(Image::Memory, &memory_bytes)]).snapshot;
    let (disk, mut disk_bytes) = disk(&test, 0);
    let volumes = Volumes::mount(&test.dir.path().join("mnt"), space(&test, 0)).unwrap();
    let (memory, disk) = (volumes.memory(&snapshot), volumes.disk(disk));
    let shell = |script, file: &Volume| {
        Command::new("sh")
            .args(["-c", script, "sh"])
            .arg(file.path())
            .output()
            .unwrap()
    };
    let overwrite = r#"printf thaw | dd of="$1" bs=4 seek=4094 oflag=seek_bytes conv=notrunc"#;

    assert!(!shell(overwrite, &memory).status.success());
    assert!(shell(r#"cat "$1""#, &memory).stdout == memory_bytes);
    assert_eq!(volumes.memory(&snapshot).path(), memory.path());

    assert!(shell(overwrite, &disk).status.success());
    disk_bytes[4094..4098].copy_from_slice(b"thaw");
    assert!(shell(r#"cat "$1""#, &disk).stdout == disk_bytes);
    volumes.unmount();
}
