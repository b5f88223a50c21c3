//! Random families of snapshots, held against plain byte arrays.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::{count_references, read_all};
use crate::store::testing::{Pages, TestStore, noise};
use crate::store::{Draft, Image, PAGE_SIZE, PageIndex, Snapshot, Store, UploadId};

#[derive(Clone, Debug)]
enum Edit {
    /// Few seeds, so that pages repeat.
    Fill {
        seed: u64,
        pages: usize,
    },
    Poke {
        offset: usize,
        byte: u8,
    },
    Zero {
        pages: usize,
    },
    /// Reports the page as changed, though it is not.
    Touch,
}

#[derive(Clone, Debug)]
struct Step {
    parent: Index,
    image: Image,
    growth: usize,
    edits: Vec<(Index, Edit)>,
    hot: Vec<(Image, PageIndex)>,
    gather_hot: bool,
    on_fresh_node: bool,
}

type Images = BTreeMap<Image, Vec<u8>>;
type Family = Vec<(Arc<Snapshot>, Images)>;

fn step() -> impl Strategy<Value = Step> {
    let image = || prop_oneof![Just(Image::Memory), Just(Image::Disk)];
    let edit = prop_oneof![
        3 => (0..4_u64, 1..90_usize).prop_map(|(seed, pages)| Edit::Fill { seed, pages }),
        6 => (0..PAGE_SIZE, any::<u8>()).prop_map(|(offset, byte)| Edit::Poke { offset, byte }),
        1 => (1..300_usize).prop_map(|pages| Edit::Zero { pages }),
        1 => Just(Edit::Touch),
    ];
    // The largest growth takes a tree from one level to three.
    let growth = prop_oneof![12 => Just(0), 8 => 0..100 * PAGE_SIZE, 1 => Just(4100 * PAGE_SIZE)];
    let edits = prop::collection::vec((any::<Index>(), edit), 0..12);
    let hot = prop::collection::vec((image(), (0..150_u64).prop_map(PageIndex)), 0..30);
    // Only a run that is well used is kept, and patched against.
    let dense = |image| (0..100).map(move |page| (image, PageIndex(page)));
    let dense = Vec::from_iter(dense(Image::Memory).chain(dense(Image::Disk)));
    let hot = prop_oneof![hot, Just(dense)];
    let choices = any::<(Index, bool, bool)>();
    (image(), growth, edits, hot, choices).prop_map(
        |(image, growth, edits, hot, (parent, gather_hot, on_fresh_node))| Step {
            parent,
            image,
            growth,
            edits,
            hot,
            gather_hot,
            on_fresh_node,
        },
    )
}

/// Applies the step to `bytes`, and returns the pages that it touched.
fn apply(step: &Step, bytes: &mut Vec<u8>) -> Pages {
    bytes.extend_from_slice(&vec![0; step.growth]);
    let mut touched = Vec::new();
    for (page, edit) in &step.edits {
        if bytes.is_empty() {
            break;
        }
        let first = page.index(bytes.len().div_ceil(PAGE_SIZE));
        let (offset, data) = match *edit {
            Edit::Fill { seed, pages } => (0, noise(seed, pages * PAGE_SIZE)),
            Edit::Poke { offset, byte } => (offset, vec![byte]),
            Edit::Zero { pages } => (0, vec![0; pages * PAGE_SIZE]),
            Edit::Touch => (1, Vec::new()),
        };
        let start = (first * PAGE_SIZE + offset).min(bytes.len());
        let end = (start + data.len()).min(bytes.len());
        bytes[start..end].copy_from_slice(&data[..end - start]);
        touched.extend(first..end.div_ceil(PAGE_SIZE));
    }
    let page = |index| bytes.chunks(PAGE_SIZE).nth(index).unwrap().to_vec();
    Pages(touched.into_iter().map(|i| (i as u64, page(i))).collect())
}

fn verify(node: &Store, written: &Snapshot, images: &Images, window: (Index, usize)) {
    let snapshot = node.open_snapshot(written.root()).unwrap();
    assert_eq!(snapshot.version().contents, written.version().contents);
    snapshot.prefetch_hot().unwrap();
    let mut stored_pages = 0;
    for (&image, bytes) in images {
        let start = window.0.index(bytes.len() + 10);
        let mut part = vec![0xff; window.1];
        snapshot.read(image, start as u64, &mut part).unwrap();
        let mut expected = bytes.get(start..).unwrap_or_default().to_vec();
        expected.resize(window.1, 0);
        assert!(part == expected, "{image} differs at {start}");

        assert!(read_all(&snapshot, image).unwrap() == *bytes);

        let (mut exported, mut end) = (vec![0; bytes.len()], 0);
        let mut sink = |offset: u64, extent: &[u8]| {
            let start = usize::try_from(offset).unwrap();
            assert!(start >= end);
            end = start + extent.len();
            exported[start..end].copy_from_slice(extent);
            Ok(())
        };
        snapshot.export(image, &mut sink).unwrap();
        assert!(exported == *bytes);

        let is_stored = |page: &&[u8]| **page != [0; PAGE_SIZE][..page.len()];
        stored_pages += bytes.chunks(PAGE_SIZE).filter(is_stored).count();
    }
    assert_eq!(snapshot.logical_bytes(), (stored_pages * PAGE_SIZE) as u64);
    let root = &snapshot.version().contents;
    let listed = root.packs.iter().map(|(id, pack)| (*id, pack.references));
    assert_eq!(BTreeMap::from_iter(listed), count_references(&snapshot));
}

fn grow(test: &TestStore, family: &mut Family, steps: &[Step]) {
    for step in steps {
        let node = if step.on_fresh_node {
            test.fresh_node()
        } else {
            test.store.clone()
        };
        // Recent parents make long chains, and having several makes forks.
        let recent = &family[family.len().saturating_sub(2)..];
        let parent = (!recent.is_empty()).then(|| step.parent.get(recent));
        let base = parent.map(|(base, _)| node.open_snapshot(base.root()).unwrap());
        let mut images = parent.map(|(_, images)| images.clone()).unwrap_or_default();

        let bytes = images.entry(step.image).or_default();
        let pages = apply(step, bytes);
        let changes = [pages.change(step.image, bytes.len() as u64)];
        let written = node.write(Draft {
            hot: &step.hot,
            gather_hot: step.gather_hot,
            ..test.draft(base.as_deref(), &changes)
        });
        family.push((written.unwrap().snapshot, images));
    }
}

/// Replaces the roots that need any pack that `picks` names, and deletes those packs.
fn compact(test: &TestStore, family: &mut Family, picks: &[Index]) {
    let roots: Vec<_> = family.iter().map(|(root, _)| root.root()).collect();
    let packs: BTreeSet<_> = family.iter().flat_map(|(root, _)| root.packs()).collect();
    let packs = Vec::from_iter(packs);
    let picks = picks.iter().filter(|_| !packs.is_empty());
    let chosen = Vec::from_iter(BTreeSet::from_iter(picks.map(|pick| *pick.get(&packs))));
    let places = distinct_places(family);
    let survey = test.store.survey(test.key, &roots, &packs).unwrap();
    let (needing, _) = survey.roots_needing(&chosen);
    let rewritten = survey.rewrite(UploadId::generate(), &chosen).unwrap();
    assert_eq!(needing, rewritten.replacements.len() as u64);
    for pack in &chosen {
        fs::remove_file(test.bucket_dir().join(format!("packs/{pack}"))).unwrap();
    }
    test.store.forget_packs(&chosen);
    for replacement in rewritten.replacements {
        let (old, _) = &family[roots.iter().position(|id| *id == replacement.old).unwrap()];
        let new = test.store.open_snapshot(replacement.new).unwrap();
        assert_eq!(
            (new.packs(), new.root_bytes()),
            (replacement.packs, replacement.bytes)
        );
        assert_eq!(new.replaces(), [old.replaces(), vec![old.root()]].concat());
        let (was, is) = (&old.version().contents, &new.version().contents);
        assert_eq!(
            (&was.meta, was.parent, &was.hot),
            (&is.meta, is.parent, &is.hot)
        );
        old.rebind(&new);
    }
    assert!(
        distinct_places(family) <= places,
        "what was shared still is"
    );
}

/// How many different nodes and page entries the family has.
fn distinct_places(family: &Family) -> usize {
    let mut seen = BTreeSet::new();
    for version in family.iter().map(|(snapshot, _)| snapshot.version()) {
        let mut stack: Vec<_> = (version.contents.trees.values())
            .filter_map(|tree| Some((tree.top?, tree.height())))
            .collect();
        while let Some((at, height)) = stack.pop() {
            if seen.insert(at) && height > 0 {
                let node = version.reader().node(at).unwrap();
                stack.extend(node.0.iter().flatten().map(|child| (child.at, height - 1)));
            }
        }
    }
    seen.len()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_snapshot_of_a_family_reads_back_on_an_empty_node(
        steps in prop::collection::vec(step(), 1..12),
        window in (any::<Index>(), 0..3 * PAGE_SIZE),
    ) {
        let test = TestStore::new();
        let mut family = Family::new();
        grow(&test, &mut family, &steps);
        let node = test.fresh_node();
        for (snapshot, images) in family.iter().rev() {
            verify(&node, snapshot, images, window);
        }
    }

    #[test]
    fn a_family_reads_back_after_any_packs_are_compacted_away(
        rounds in prop::collection::vec(
            (
                prop::collection::vec(step(), 2..6),
                prop::collection::vec(any::<Index>(), 0..3),
                prop::collection::vec(any::<Index>(), 1..5),
            ),
            1..4,
        ),
        window in (any::<Index>(), 0..3 * PAGE_SIZE),
    ) {
        let (test, mut family) = (TestStore::new(), Family::new());
        for (steps, deleted, picks) in &rounds {
            grow(&test, &mut family, steps);
            for index in deleted.iter().take(family.len() - 1) {
                family.remove(index.index(family.len()));
            }
            compact(&test, &mut family, picks);
        }
        let node = test.fresh_node();
        for (snapshot, images) in &family {
            verify(&node, snapshot, images, window);
        }
    }
}
