//! What a write adds to the bucket, and what it shares.

use std::fs;

use super::{MIB, count_references, edit, files_in, page_of, read_all, read_page, scattered};
use crate::store::testing::{Pages, TestStore, noise};
use crate::store::{Draft, Image, PAGE_SIZE, PageIndex, RootMeta, Snapshot};

#[test]
fn an_idle_checkpoint_is_two_objects_and_under_384_kib() {
    const PAGES: u64 = 512 << 8;
    let test = TestStore::new();
    // The worst case for leaves: full, and with no two neighbours in one frame.
    let disk = noise(1, 8 * MIB);
    let source = |page: u64| page_of(&disk, page.wrapping_mul(page) / 7 % 2048).to_vec();
    let busy: Vec<_> = scattered(PAGES, 400).collect();
    let leaves = busy
        .iter()
        .flat_map(|page| page / 64 * 64..page / 64 * 64 + 64);
    let memory = Pages(leaves.map(|page| (page, source(page))).collect());
    let on_disk = Pages::of(&disk);
    let changes = [
        memory.change(Image::Memory, PageIndex(PAGES).offset()),
        on_disk.change(Image::Disk, disk.len() as u64),
    ];
    let hot = scattered(PAGES, 3000).map(|page| (Image::Memory, PageIndex(page)));
    let template = test.store.write(Draft {
        hot: &hot.collect::<Vec<_>>(),
        ..test.draft(None, &changes)
    });
    let template = template.unwrap().snapshot;
    let objects = files_in(&test.bucket_dir()).len();

    let mut edited = Pages::default();
    for page in busy {
        let mut bytes = source(page);
        bytes[100..300].copy_from_slice(&noise(page + 2, 200));
        edited.0.insert(page, bytes);
    }
    let changes = [edited.change(Image::Memory, PageIndex(PAGES).offset())];
    let written = test.store.write(Draft {
        device_state: &noise(2, 8 << 10),
        ..test.draft(Some(&template), &changes)
    });
    let written = written.unwrap();
    assert!(written.added_bytes < 384 << 10, "{written:?}");
    assert_eq!(written.snapshot.version().contents.hot.len(), 3000);
    assert_eq!(files_in(&test.bucket_dir()).len(), objects + 2);
}

#[test]
fn a_checkpoint_that_changes_nothing_is_only_a_root() {
    let (test, mut bytes) = (TestStore::new(), noise(1, MIB));
    let first = test.write(None, &[(Image::Memory, &bytes)]).snapshot;
    edit(&mut bytes, 0..10, 0);
    let patched = test.write(Some(&first), &[(Image::Memory, &bytes)]);
    let again = test.write(Some(&patched.snapshot), &[(Image::Memory, &bytes)]);
    assert_eq!(again.new_packs, []);
}

#[test]
fn a_large_write_spans_packs_and_reports_their_sizes() {
    let (test, bytes) = (TestStore::new(), noise(1, 40 * MIB));
    let size = || -> u64 {
        let files = files_in(&test.bucket_dir());
        files.iter().map(|f| f.metadata().unwrap().len()).sum()
    };
    let before = size();
    let written = test.write(None, &[(Image::Disk, &bytes), (Image::Memory, &bytes)]);
    assert_eq!(written.added_bytes, size() - before);
    assert_eq!(written.logical_bytes, 80 * MIB as u64);
    assert!(written.added_bytes < 41 * MIB as u64);
    assert_eq!(written.new_packs.len(), 2);
    for (pack, len) in &written.new_packs {
        let file = test.bucket_dir().join(format!("packs/{pack}"));
        assert_eq!(fs::metadata(file).unwrap().len(), *len);
        assert!(*len < 33 * MIB as u64);
    }
    let snapshot = test.fresh_node().open_snapshot(written.snapshot.root());
    assert!(read_all(&snapshot.unwrap(), Image::Memory).unwrap() == bytes);
}

#[test]
fn a_huge_sparse_image_reads_back() {
    const PAGES: u64 = 1 << 28;
    let (test, bytes) = (TestStore::new(), noise(1, 16 * MIB));
    // Enough leaves to be stored in several rounds, and three pages in each, so that batches
    // end inside one.
    let place = |i: u64| i / 3 * 64 * 3001 + i % 3;
    let pages = Pages(
        (0..4096)
            .map(|i| (place(i), page_of(&bytes, i).to_vec()))
            .collect(),
    );
    let changes = [pages.change(Image::Memory, PageIndex(PAGES).offset())];
    for hot in [&[][..], &[(Image::Memory, PageIndex(place(7)))]] {
        let written = test.store.write(Draft {
            hot,
            gather_hot: true,
            ..test.draft(None, &changes)
        });
        let root = written.unwrap().snapshot.root();
        let snapshot = test.fresh_node().open_snapshot(root).unwrap();
        for (index, page) in &pages.0 {
            assert!(read_page(&snapshot, *index) == *page);
        }
        assert!(read_page(&snapshot, PAGES - 1) == [0; PAGE_SIZE]);
    }
}

#[test]
fn another_node_shares_the_pages_of_hinted_packs() {
    let (test, file) = (TestStore::new(), noise(1, 8 * MIB));
    let first = test.write(None, &[(Image::Disk, &file)]);
    let cached = scattered(1 << 15, 2048).zip(file.chunks(PAGE_SIZE).map(Vec::from));
    let (memory, disk) = (Pages(cached.collect()), Pages::of(&file));
    let changes = [
        memory.change(Image::Memory, 128 * MIB as u64),
        disk.change(Image::Disk, file.len() as u64),
    ];
    let gone = "0".repeat(40).parse().unwrap();
    let second = test.fresh_node().write(Draft {
        hints: &[gone, first.new_packs[0].0],
        ..test.draft(None, &changes)
    });
    assert!(second.unwrap().added_bytes < file.len() as u64 / 100);
}

#[test]
fn memory_shares_the_pages_of_a_template_that_another_node_wrote() {
    let (test, disk) = (TestStore::new(), noise(1, MIB));
    let pages = Pages::of(&disk);
    let changes = [pages.change(Image::Disk, MIB as u64)];
    let template = test.store.write(Draft {
        key: test.shared_key,
        ..test.draft(None, &changes)
    });
    let node = test.fresh_node();
    let base = node
        .open_snapshot(template.unwrap().snapshot.root())
        .unwrap();
    let changes = [pages.change(Image::Memory, MIB as u64)];
    let written = node.write(test.draft(Some(&base), &changes)).unwrap();
    assert!(written.added_bytes < 2048);

    let snapshot = test.fresh_node().open_snapshot(written.snapshot.root());
    assert!(read_all(&snapshot.unwrap(), Image::Memory).unwrap() == disk);
}

#[test]
fn tenants_share_nothing_even_when_told_to() {
    let (test, bytes) = (TestStore::new(), noise(1, 4 * MIB));
    let theirs = test.write(None, &[(Image::Disk, &bytes)]);
    let pages = Pages::of(&bytes);
    let changes = [pages.change(Image::Disk, bytes.len() as u64)];
    let hints = [theirs.new_packs[0].0];
    for node in [test.store.clone(), test.fresh_node()] {
        let key = node.create_key("another tenant").unwrap();
        let draft = |base| Draft {
            key,
            hints: &hints,
            ..test.draft(base, &changes)
        };
        assert!(node.write(draft(None)).unwrap().added_bytes > bytes.len() as u64);
        let refusal = node.write(draft(Some(&theirs.snapshot))).unwrap_err();
        assert!(refusal.to_string().contains("another tenant's key"));
    }
}

#[test]
fn a_patch_is_always_against_a_plain_page() {
    let (test, mut bytes) = (TestStore::new(), noise(1, PAGE_SIZE));
    let mut snapshot = test.write(None, &[(Image::Memory, &bytes)]).snapshot;
    let entry = |snapshot: &Snapshot| {
        let tree = &snapshot.version().contents.trees[&Image::Memory];
        snapshot
            .version()
            .reader()
            .entries(tree, [PageIndex(0)])
            .unwrap()[0]
            .unwrap()
    };
    let mut plain = vec![entry(&snapshot).at];
    for round in 0..16 {
        bytes[round * 256..][..256].copy_from_slice(&noise(round as u64 + 2, 256));
        snapshot = test
            .write(Some(&snapshot), &[(Image::Memory, &bytes)])
            .snapshot;
        match entry(&snapshot).base {
            Some(base) => assert_eq!(Some(&base), plain.last()),
            None => plain.push(entry(&snapshot).at),
        }
        assert!(snapshot.version().contents.packs.len() <= 2);
        assert!(read_page(&snapshot, 0) == bytes);
    }
    assert_eq!(plain.len(), 3, "a page that has drifted by half is rebased");
}

#[test]
fn a_page_that_returns_to_its_base_needs_no_patch() {
    let (test, bytes) = (TestStore::new(), noise(1, PAGE_SIZE));
    let base = test.write(None, &[(Image::Memory, &bytes)]);
    let mut edited = bytes.clone();
    edited[2000] ^= 1;
    let patched = test.write(Some(&base.snapshot), &[(Image::Memory, &edited)]);
    assert!(patched.added_bytes < 1024);
    assert!(read_page(&patched.snapshot, 0) == edited);
    // Now only the patched entry leads to the base.
    test.store.forget_packs(&[base.new_packs[0].0]);
    let back = test.write(Some(&patched.snapshot), &[(Image::Memory, &bytes)]);
    assert!(back.added_bytes < 1024);
    assert!(read_page(&back.snapshot, 0) == bytes);
}

#[test]
fn a_write_that_is_hurried_is_compressed_less() {
    let text = include_bytes!("writing.rs");
    let pages = Pages::of(text);
    let added = [false, true].map(|hurried| {
        let test = TestStore::new();
        let written = test.store.write(Draft {
            hurried,
            ..test.draft(None, &[pages.change(Image::Disk, text.len() as u64)])
        });
        written.unwrap().added_bytes
    });
    assert!(added[0] < added[1], "{added:?}");
}

#[test]
fn a_root_drops_a_pack_once_nothing_in_it_is_needed() {
    let test = TestStore::new();
    let first = test.write(None, &[(Image::Disk, &noise(1, MIB))]);
    let second = test.write(Some(&first.snapshot), &[(Image::Disk, &noise(2, MIB))]);
    let needed = Vec::from_iter(second.snapshot.version().contents.packs.keys().copied());
    assert_eq!(needed, [second.new_packs[0].0]);

    let zeroed = test.write(Some(&second.snapshot), &[(Image::Disk, &vec![0; MIB])]);
    assert!(zeroed.snapshot.version().contents.packs.is_empty());
    assert!(count_references(&zeroed.snapshot).is_empty());
    assert_eq!((zeroed.new_packs.len(), zeroed.logical_bytes), (0, 0));
}

#[test]
fn a_dropped_image_takes_its_packs_and_its_hot_pages_with_it() {
    let (test, disk) = (TestStore::new(), noise(1, MIB));
    let first = test.write(None, &[(Image::Disk, &disk)]);
    let mut memory = [disk.clone(), noise(2, MIB)].concat();
    let second = test.write(Some(&first.snapshot), &[(Image::Memory, &memory)]);
    let edited = edit(&mut memory, 200..300, 0);
    let changes = [edited.change(Image::Memory, memory.len() as u64)];
    let full = test.store.write(Draft {
        hot: &[(Image::Memory, PageIndex(3)), (Image::Disk, PageIndex(4))],
        gather_hot: true,
        ..test.draft(Some(&second.snapshot), &changes)
    });
    let full = full.unwrap().snapshot;
    let draft = |changes| Draft {
        without: &[Image::Memory],
        ..test.draft(Some(&full), changes)
    };
    let root = test.store.write(draft(&[])).unwrap().snapshot.root();

    let snapshot = test.fresh_node().open_snapshot(root).unwrap();
    assert_eq!(snapshot.image_len(Image::Memory), None);
    assert!(read_all(&snapshot, Image::Disk).unwrap() == disk);
    assert!(!snapshot.packs().contains(&second.new_packs[0].0));
    let root = &snapshot.version().contents;
    let listed = root.packs.iter().map(|(id, pack)| (*id, pack.references));
    assert_eq!(count_references(&snapshot), listed.collect());
    assert_eq!(root.hot, [(Image::Disk, PageIndex(4))]);
    assert!(root.hot_runs.is_empty());
    let refusal = test.store.write(draft(&changes)).unwrap_err().to_string();
    assert!(refusal.ends_with("both changes and drops the memory image"));
}

#[test]
fn a_forgotten_pack_is_not_shared_even_if_it_is_hinted() {
    let (test, bytes) = (TestStore::new(), noise(1, 4 * MIB));
    let gone = [test.write(None, &[(Image::Disk, &bytes)]).new_packs[0].0];
    let pages = Pages::of(&bytes);
    let changes = [pages.change(Image::Disk, bytes.len() as u64)];
    let copy = test.fresh_node().write(test.draft(None, &changes)).unwrap();
    let (kept, _) = copy.new_packs[0];
    let packs_with = |hints| {
        let draft = Draft {
            hints,
            ..test.draft(None, &changes)
        };
        test.store.write(draft).unwrap().snapshot.packs()
    };
    let hints = [kept];
    assert!(packs_with(&hints).contains(&gone[0]));

    test.store.forget_packs(&gone);
    let packs = packs_with(&gone);
    assert!(packs.contains(&kept) && !packs.contains(&gone[0]));
}

#[test]
fn a_root_keeps_its_lineage_and_device_state_sealed() {
    let test = TestStore::new();
    let secret = noise(1, 64);
    let parent = test.write(None, &[(Image::Kernel, &secret)]).snapshot;
    let meta = RootMeta {
        tenant: "a tenant".into(),
        sandbox: "a sandbox".into(),
        generation: 3,
        sequence: 9,
        attributes: serde_json::json!({"vcpus": 2}),
    };
    let written = test.store.write(Draft {
        meta: meta.clone(),
        device_state: &secret,
        ..test.draft(Some(&parent), &[])
    });
    let root = written.unwrap().snapshot.root().to_string();
    let read = test
        .fresh_node()
        .open_snapshot(root.parse().unwrap())
        .unwrap();
    assert_eq!(read.version().contents.meta, meta);
    assert_eq!(read.version().contents.parent, Some(parent.root()));
    assert_eq!(read.device_state(), secret);
    assert_eq!(read.image_len(Image::Kernel), Some(64));
    assert_eq!(read.image_len(Image::Disk), None);

    for file in files_in(test.dir.path()) {
        let bytes = fs::read(file.path()).unwrap();
        assert!(!bytes.windows(16).any(|window| *window == secret[20..36]));
    }
}

#[test]
fn what_a_source_holds_past_the_end_of_an_image_is_not_kept() {
    let (test, page) = (TestStore::new(), Pages::of(&[7; PAGE_SIZE]));
    let short = [page.change(Image::Memory, 10)];
    let base = test.store.write(test.draft(None, &short)).unwrap().snapshot;
    let nothing = Pages::default();
    let longer = [nothing.change(Image::Memory, 12)];
    let grown = test.store.write(test.draft(Some(&base), &longer)).unwrap();
    let bytes = read_all(&grown.snapshot, Image::Memory).unwrap();
    assert_eq!(bytes, [7, 7, 7, 7, 7, 7, 7, 7, 7, 7, 0, 0]);
}

#[test]
fn a_draft_that_contradicts_itself_or_its_base_is_refused() {
    let test = TestStore::new();
    let base = test.write(None, &[(Image::Disk, &noise(1, 9000))]).snapshot;
    let pages = Pages::of(&noise(2, 2 * PAGE_SIZE));
    let refusal = |images: &[(Image, u64)]| {
        let changes = images.iter().map(|&(image, len)| pages.change(image, len));
        let changes: Vec<_> = changes.collect();
        let refused = test.store.write(test.draft(Some(&base), &changes));
        refused.unwrap_err().to_string()
    };
    assert!(refusal(&[(Image::Disk, 8192)]).ends_with("cannot go from 9000 to 8192 bytes"));
    assert!(refusal(&[(Image::Memory, 4096)]).ends_with("out of order or range"));
    assert!(refusal(&[(Image::Disk, 9000); 2]).ends_with("names the disk image twice"));
}
