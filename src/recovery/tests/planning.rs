//! Whose word stands, with no catalog and no bucket.

use jiff::Timestamp;

use super::{AUTOMATIC, fingerprint};
use crate::catalog::testing::spec;
use crate::catalog::{
    Holdings, Note, Restoration, SandboxRow, SnapshotKind, SnapshotReason, SnapshotRow, Strangers,
};
use crate::ids::{NoteId, SandboxId, SnapshotId, TenantId};
use crate::keys::KeyId;
use crate::recovery::claim::Claim;
use crate::recovery::plan::plan;
use crate::recovery::survey::{FoundRoot, Survey};
use crate::store::{Listed, RootId, UploadId};

const THEN: Timestamp = Timestamp::constant(1000, 0);
const NOW: Timestamp = Timestamp::constant(2000, 0);

/// A bucket and a catalog that tell of one sandbox.
struct World {
    sandbox: SandboxRow,
    survey: Survey,
    holdings: Holdings,
}

struct Planned {
    restoration: Restoration,
    losses: Vec<String>,
    changed: usize,
}

fn new_root() -> RootId {
    format!("{}00000000", UploadId::generate()).parse().unwrap()
}

impl World {
    fn new() -> Self {
        let sandbox = SandboxRow {
            id: SandboxId::generate(),
            tenant: TenantId::generate(),
            revision: 1,
            deleted: false,
            spec: spec(),
            generation: 1,
            epoch: 0,
            head: None,
            emulated: true,
            created_at: THEN,
        };
        let (survey, holdings) = Default::default();
        Self {
            sandbox,
            survey,
            holdings,
        }
    }

    fn save(&mut self, generation: u64, sequence: u64) -> SnapshotRow {
        self.save_as(
            SnapshotKind::Full,
            SnapshotReason::Checkpoint,
            (generation, sequence),
        )
    }

    fn save_as(
        &mut self,
        kind: SnapshotKind,
        reason: SnapshotReason,
        order: (u64, u64),
    ) -> SnapshotRow {
        let snapshot = SnapshotRow {
            id: SnapshotId::generate(),
            tenant: self.sandbox.tenant,
            sandbox: self.sandbox.id,
            revision: 0,
            root: new_root(),
            kind,
            reason,
            label: None,
            fingerprint: fingerprint(),
            node: "a".into(),
            logical_bytes: 0,
            added_bytes: 0,
            created_at: THEN,
            expires_at: (reason == AUTOMATIC).then_some(THEN),
            deleted_at: None,
        };
        self.add_root(snapshot.clone(), order, Vec::new());
        snapshot
    }

    fn add_root(
        &mut self,
        snapshot: SnapshotRow,
        (generation, sequence): (u64, u64),
        replaces: Vec<RootId>,
    ) {
        let sandbox = SandboxRow {
            generation,
            revision: 0,
            ..self.sandbox.clone()
        };
        self.survey.roots.push(FoundRoot {
            listed: Listed {
                id: snapshot.root,
                bytes: 1,
                modified: THEN,
            },
            key: KeyId([1; 16]),
            replaces,
            packs: Vec::new(),
            flaw: None,
            release_settings: None,
            claim: Some(Box::new(Claim {
                sequence,
                sandbox,
                snapshot,
            })),
        });
    }

    fn damage(&mut self, root: RootId) {
        let found = self
            .survey
            .roots
            .iter_mut()
            .find(|found| found.listed.id == root);
        found.unwrap().flaw = Some("a pack is missing".into());
    }

    /// Adds a note that the catalog does not know, of the sandbox as it stands.
    fn note(&mut self, snapshots: &[SnapshotRow]) -> &mut Note {
        let note = Note {
            sequence: self.survey.notes.len() as u64 + 1,
            sandboxes: vec![self.sandbox.clone()],
            snapshots: snapshots.into(),
            ..Note::default()
        };
        self.survey.notes.push((NoteId::generate(), Ok(note)));
        self.survey.notes.last_mut().unwrap().1.as_mut().unwrap()
    }

    fn back_up(&mut self, snapshots: &[SnapshotRow]) {
        self.holdings.sandboxes = vec![self.sandbox.clone()];
        self.holdings.snapshots = snapshots.into();
    }

    fn plan(&self) -> Planned {
        let strangers = Strangers {
            notes: self.survey.notes.iter().map(|(id, _)| *id).collect(),
            oldest_sequence: 0,
        };
        let (restoration, report) = plan(&self.holdings, &self.survey, &strangers, NOW);
        let losses = report.losses.into_iter().map(|loss| loss.what).collect();
        Planned {
            restoration,
            losses,
            changed: report.changed,
        }
    }
}

impl Planned {
    fn sandbox(&self) -> &SandboxRow {
        &self.restoration.sandboxes[0].0
    }

    fn visible(&self) -> Vec<SnapshotId> {
        let snapshots = self.restoration.snapshots.iter();
        snapshots
            .filter(|row| row.deleted_at.is_none())
            .map(|row| row.id)
            .collect()
    }
}

fn tombstone(snapshot: &SnapshotRow) -> SnapshotRow {
    SnapshotRow {
        deleted_at: Some(NOW),
        revision: snapshot.revision + 1,
        ..snapshot.clone()
    }
}

#[test]
fn the_head_is_the_full_snapshot_of_the_last_owner_however_long_a_fenced_one_wrote() {
    let mut world = World::new();
    world.save(3, 1);
    let newest = world.save(3, 2);
    world.save(1, 99);
    world.save_as(SnapshotKind::Disk, SnapshotReason::Checkpoint, (3, 3));
    let planned = world.plan();
    assert_eq!(planned.sandbox().head, Some(newest.id));
    assert!(planned.sandbox().generation > 3 && planned.losses.is_empty());
}

#[test]
fn what_nodes_on_a_backup_passed_over_is_kept_and_listed() {
    let mut world = World::new();
    let backed_up = world.save(1, 1);
    let passed_over = world.save_as(SnapshotKind::Full, AUTOMATIC, (1, 500));
    let since = world.save(3, 1);
    (world.sandbox.generation, world.sandbox.head) = (3, Some(since.id));
    world.back_up(&[backed_up, since]);
    let planned = world.plan();
    assert_eq!(planned.losses, [world.sandbox.id.to_string()]);
    let restored = &planned.restoration.snapshots[0];
    assert_eq!((restored.id, restored.expires_at), (passed_over.id, None));
}

#[test]
fn a_rollback_stands_until_something_is_saved_after_it() {
    let mut world = World::new();
    let target = world.save(1, 1);
    world.save(1, 2);
    (world.sandbox.generation, world.sandbox.head) = (3, Some(target.id));
    world.note(&[]);
    assert_eq!(world.plan().sandbox().head, Some(target.id));
    let after = world.save(3, 1);
    assert_eq!(world.plan().sandbox().head, Some(after.id));
}

#[test]
fn a_disk_snapshot_follows_only_a_head_without_memory() {
    let mut world = World::new();
    let full = world.save(1, 1);
    let [older, newer] = [1, 3].map(|n| world.save_as(SnapshotKind::Disk, AUTOMATIC, (n, 2)));
    for (noted, expected) in [(full.id, full.id), (older.id, newer.id)] {
        (world.sandbox.generation, world.sandbox.head) = (3, Some(noted));
        world.note(&[]);
        assert_eq!(world.plan().sandbox().head, Some(expected));
    }
}

#[test]
fn a_broken_head_falls_back_to_the_newest_snapshot_that_is_whole_and_not_deleted() {
    let mut world = World::new();
    let [oldest, deleted, broken] = [1, 2, 3].map(|sequence| world.save(1, sequence));
    world.note(&[tombstone(&deleted)]);
    world.damage(broken.root);
    let planned = world.plan();
    assert_eq!(
        (planned.sandbox().head, planned.visible()),
        (Some(oldest.id), vec![oldest.id])
    );
    assert_eq!(
        planned.losses,
        [broken.id.to_string(), world.sandbox.id.to_string()]
    );
}

#[test]
fn a_compacted_snapshot_counts_once_and_takes_its_latest_whole_root() {
    let mut world = World::new();
    let original = world.save(1, 1);
    let sharing = SnapshotRow {
        id: SnapshotId::generate(),
        revision: 1,
        ..original.clone()
    };
    world.note(std::slice::from_ref(&sharing));
    let [second, third] = [new_root(), new_root()];
    let under = |root| SnapshotRow {
        root,
        ..original.clone()
    };
    world.add_root(under(second), (1, 1), vec![original.root]);
    world.add_root(under(third), (1, 1), vec![original.root, second]);
    world.survey.roots.remove(0);
    let roots = |world: &World| -> Vec<_> {
        world
            .plan()
            .restoration
            .snapshots
            .iter()
            .map(|row| row.root)
            .collect()
    };
    assert_eq!(roots(&world), [third; 2]);
    world.damage(third);
    assert_eq!(roots(&world), [second; 2]);
    assert!(world.plan().losses.is_empty());
}

#[test]
fn a_deleted_sandbox_keeps_only_its_checkpoints_whatever_a_fenced_owner_left() {
    let mut world = World::new();
    let checkpoint = world.save(1, 1);
    world.save_as(SnapshotKind::Full, AUTOMATIC, (9, 9));
    let alive = world.sandbox.clone();
    (world.sandbox.deleted, world.sandbox.revision) = (true, 2);
    world.note(&[]);
    world.note(&[]).sandboxes = vec![alive];
    let planned = world.plan();
    assert!(planned.sandbox().deleted && planned.sandbox().head.is_none());
    assert_eq!(planned.visible(), [checkpoint.id]);
}

#[test]
fn a_complete_notes_silence_buries_an_older_sandbox_but_not_a_newer_one() {
    let mut world = World::new();
    let orphan = world.save(1, 1);
    world.note(&[]);
    let complete = world.note(&[]);
    (complete.complete, complete.sandboxes) = (true, Vec::new());
    for backed_up in [false, true] {
        if backed_up {
            world.back_up(std::slice::from_ref(&orphan));
        }
        let planned = world.plan();
        assert!(planned.sandbox().deleted && planned.visible().is_empty());
    }

    world.sandbox.id = SandboxId::generate();
    let newer = world.save(1, 1);
    assert_eq!(world.plan().visible(), [newer.id]);
}

#[test]
fn a_backup_does_not_revive_a_snapshot_whose_shared_root_outlasted_its_tombstone() {
    let mut world = World::new();
    let original = world.save(1, 1);
    let sharing = SnapshotRow {
        id: SnapshotId::generate(),
        revision: 1,
        ..original.clone()
    };
    world.back_up(&[original, sharing.clone()]);
    world.note(&[]).complete = true;
    assert_eq!(world.plan().restoration.snapshots, [tombstone(&sharing)]);
}

#[test]
fn dropping_the_tombstone_of_a_collected_snapshot_counts_as_no_change() {
    let mut world = World::new();
    let head = world.save(1, 1);
    (world.sandbox.head, world.sandbox.generation) = (Some(head.id), 2);
    let rootless = SnapshotRow {
        id: SnapshotId::generate(),
        root: new_root(),
        ..head.clone()
    };
    for (row, changed) in [(tombstone(&rootless), 0), (rootless.clone(), 1)] {
        world.back_up(&[head.clone(), row]);
        let planned = world.plan();
        assert_eq!(planned.restoration.dropped_snapshots, [rootless.id]);
        assert_eq!(planned.changed, changed);
    }
}

#[test]
fn a_label_saves_a_snapshot_that_an_old_catalog_has_thinned() {
    let mut world = World::new();
    let [labelled, collected] =
        [1, 2].map(|n| world.save_as(SnapshotKind::Full, AUTOMATIC, (1, n)));
    world.save(1, 3);
    world.back_up(&[tombstone(&labelled), collected.clone()]);
    world.survey.roots.remove(1);
    world.note(&[SnapshotRow {
        label: Some("keep".into()),
        revision: 1,
        ..labelled.clone()
    }]);
    let planned = world.plan();
    assert!(planned.visible().contains(&labelled.id) && planned.losses.is_empty());
    assert_eq!(planned.restoration.dropped_snapshots, [collected.id]);
}
