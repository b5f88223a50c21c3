//! What compaction finds, frees and leaves alone.

use std::fs;

use super::{MIB, edit, fetches, files_in, read_all, read_page, scattered};
use crate::store::compact::Rewritten;
use crate::store::testing::{Pages, TestStore, noise};
use crate::store::{Draft, Image, PAGE_SIZE, PackId, PageIndex, RootId, Snapshot, UploadId};

/// Rewrites every pack of `roots`.
fn compact(test: &TestStore, roots: &[&Snapshot]) -> Rewritten {
    let ids: Vec<_> = roots.iter().map(|root| root.root()).collect();
    let mut packs: Vec<_> = roots.iter().flat_map(|root| root.packs()).collect();
    packs.sort();
    packs.dedup();
    let survey = test.store.survey(test.key, &ids, &packs).unwrap();
    survey.rewrite(UploadId::generate(), &packs).unwrap()
}

fn bytes_of(packs: &[(PackId, u64)]) -> usize {
    let bytes: u64 = packs.iter().map(|(_, bytes)| bytes).sum();
    bytes.try_into().unwrap()
}

#[test]
fn a_survey_reads_no_pages_and_finds_what_the_roots_need_together() {
    let (test, bytes) = (TestStore::new(), noise(1, 4 * MIB));
    let first = test.write(None, &[(Image::Disk, &bytes)]).snapshot;
    let keeping = |kept: usize, seed| {
        let mut child = noise(seed, 4 * MIB);
        child[kept * MIB..][..MIB].copy_from_slice(&bytes[kept * MIB..][..MIB]);
        test.write(Some(&first), &[(Image::Disk, &child)]).snapshot
    };
    let roots = [keeping(0, 2), keeping(0, 3), keeping(2, 4)].map(|child| child.root());
    let gone: RootId = "0".repeat(40).parse().unwrap();
    let live_percent = |roots: &[RootId]| {
        let mut usage = Vec::new();
        let (_, fetched) = fetches(&test.store, || {
            let survey = test.store.survey(test.key, roots, &first.packs());
            usage = survey.unwrap().usage().to_vec();
        });
        assert!(fetched < MIB / 16);
        (usage[0].live_bytes * 100 + usage[0].bytes / 2) / usage[0].bytes
    };
    assert_eq!(live_percent(&[first.root()]), 100);
    assert_eq!(live_percent(&[roots[0], gone, roots[1]]), 25);
    assert_eq!(live_percent(&roots), 50);
}

#[test]
fn forks_still_share_their_pages_and_the_templates_stay_where_they_are() {
    let (test, disk, mut memory) = (TestStore::new(), noise(1, MIB), noise(2, MIB));
    let pages = Pages::of(&disk);
    let changes = [pages.change(Image::Disk, MIB as u64)];
    let template = test.store.write(Draft {
        key: test.shared_key,
        ..test.draft(None, &changes)
    });
    let template = template.unwrap().snapshot;
    let parent = test
        .write(Some(&template), &[(Image::Memory, &memory)])
        .snapshot;
    edit(&mut memory, 0..50, 0);
    let fork = test
        .write(Some(&parent), &[(Image::Memory, &memory)])
        .snapshot;

    let cached = test.store.cache_bytes();
    let rewritten = compact(&test, &[&template, &parent, &fork]);
    assert_eq!(test.store.cache_bytes(), cached);
    assert!(bytes_of(&rewritten.new_packs) < MIB + MIB / 32);
    let replaced = Vec::from_iter(rewritten.replacements.iter().map(|root| root.old));
    assert_eq!(replaced, [parent.root(), fork.root()]);
    let new = &rewritten.replacements[1];
    assert!(new.packs.contains(&template.packs()[0]));
    let snapshot = test.fresh_node().open_snapshot(new.new).unwrap();
    assert!(read_all(&snapshot, Image::Memory).unwrap() == memory);
    assert!(read_all(&snapshot, Image::Disk).unwrap() == disk);
}

#[test]
fn a_page_that_only_one_patch_needs_is_merged_with_it() {
    let (test, mut bytes) = (TestStore::new(), noise(1, MIB));
    let first = test.write(None, &[(Image::Disk, &bytes)]).snapshot;
    for (seed, page) in (2..).zip(bytes.chunks_mut(PAGE_SIZE)) {
        page[..1800].copy_from_slice(&noise(seed, 1800));
    }
    let second = test.write(Some(&first), &[(Image::Disk, &bytes)]).snapshot;
    let survey = test
        .store
        .survey(test.key, &[second.root()], &second.packs());
    let usage = survey.unwrap().usage().to_vec();
    assert!(usage.iter().map(|pack| pack.bytes).sum::<u64>() > MIB as u64 * 7 / 5);
    assert!(usage.iter().map(|pack| pack.live_bytes).sum::<u64>() < MIB as u64 * 11 / 10);

    let rewritten = compact(&test, &[&second]);
    assert!(bytes_of(&rewritten.new_packs) < MIB + MIB / 32);
    let snapshot = test
        .fresh_node()
        .open_snapshot(rewritten.replacements[0].new);
    assert!(read_all(&snapshot.unwrap(), Image::Disk).unwrap() == bytes);
}

#[test]
fn a_root_that_missed_a_rewrite_shares_its_pages_again_after_the_next() {
    let (test, bytes) = (TestStore::new(), noise(1, MIB));
    let first = test.write(None, &[(Image::Disk, &bytes)]).snapshot;
    let early = compact(&test, &[&first]);
    let late = test.write(Some(&first), &[]).snapshot;
    let roots = [early.replacements[0].new, late.root()];
    let packs = [first.packs()[0], early.new_packs[0].0];
    let survey = test.store.survey(test.key, &roots, &packs).unwrap();
    let rewritten = survey.rewrite(UploadId::generate(), &packs[..1]).unwrap();
    assert!(bytes_of(&rewritten.new_packs) < PAGE_SIZE);
    let snapshot = test
        .fresh_node()
        .open_snapshot(rewritten.replacements[0].new);
    assert!(read_all(&snapshot.unwrap(), Image::Disk).unwrap() == bytes);
}

#[test]
fn a_replacement_still_wakes_with_one_request() {
    let test = TestStore::new();
    let hot = Vec::from_iter(scattered(2048, 100).map(|page| (Image::Memory, PageIndex(page))));
    let suspended = [1, 2].map(|seed| {
        let pages = Pages::of(&noise(seed, 8 * MIB));
        let changes = [pages.change(Image::Memory, 8 * MIB as u64)];
        let draft = Draft {
            hot: &hot,
            gather_hot: true,
            ..test.draft(None, &changes)
        };
        test.store.write(draft).unwrap().snapshot
    });
    for replacement in compact(&test, &[&suspended[0], &suspended[1]]).replacements {
        let node = test.fresh_node();
        let snapshot = node.open_snapshot(replacement.new).unwrap();
        let (requests, bytes) = fetches(&node, || {
            snapshot.prefetch_hot().unwrap();
            for (_, page) in &hot {
                read_page(&snapshot, page.0);
            }
        });
        assert_eq!(requests, 1);
        assert!(bytes < 110 * PAGE_SIZE);
    }
}

#[test]
fn patches_against_a_hot_run_survive_a_rewrite_with_or_without_the_root_before() {
    let (test, mut bytes) = (TestStore::new(), noise(1, MIB));
    let hot = Vec::from_iter((0..64).map(|page| (Image::Memory, PageIndex(page))));
    let suspend = |base: Option<&Snapshot>, pages: &Pages| {
        let written = test.store.write(Draft {
            hot: &hot,
            gather_hot: true,
            ..test.draft(base, &[pages.change(Image::Memory, MIB as u64)])
        });
        written.unwrap()
    };
    let first = suspend(None, &Pages::of(&bytes)).snapshot;
    let second = suspend(Some(&first), &edit(&mut bytes, 10..30, 0));
    assert!(second.added_bytes < PAGE_SIZE as u64, "{second:?}");
    for roots in [&[&*first, &second.snapshot][..], &[&second.snapshot]] {
        let replacements = compact(&test, roots).replacements;
        let replacement = replacements
            .iter()
            .find(|one| one.old == second.snapshot.root());
        let node = test.fresh_node();
        let snapshot = node.open_snapshot(replacement.unwrap().new).unwrap();
        snapshot.prefetch_hot().unwrap();
        let read_hot = || (0..64).for_each(|page| drop(read_page(&snapshot, page)));
        assert_eq!(fetches(&node, read_hot), (0, 0));
        assert!(read_all(&snapshot, Image::Memory).unwrap() == bytes);
    }
}

#[test]
fn a_damaged_pack_stops_a_rewrite_before_any_root_is_written() {
    let test = TestStore::new();
    let snapshot = test.write(None, &[(Image::Disk, &noise(1, MIB))]).snapshot;
    let (packs, roots) = (snapshot.packs(), test.bucket_dir().join("roots"));
    let path = test.bucket_dir().join(format!("packs/{}", packs[0]));
    let mut bytes = fs::read(&path).unwrap();
    bytes[MIB / 2] ^= 1;
    fs::write(path, bytes).unwrap();
    let survey = test.store.survey(test.key, &[snapshot.root()], &packs);
    let refusal = survey.unwrap().rewrite(UploadId::generate(), &packs);
    assert!(refusal.unwrap_err().to_string().contains("is corrupt"));
    assert_eq!(files_in(&roots).len(), 1);
}
