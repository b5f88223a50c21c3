//! Sandboxes and their snapshots, through a collection and two compactions.

use std::time::Duration;

use serde_json::json;

use super::{Writer, tenants, typed};
use crate::catalog::SnapshotKind::{self, Disk, Full};
use crate::catalog::SnapshotReason::{self, Checkpoint, Rolling, Suspend};
use crate::catalog::testing::spec;
use crate::catalog::{
    Action, DeadlineAction, Lifetime, NewSnapshot, Release, SandboxSpec, SnapshotRecord,
};
use crate::compatibility::guest::{Guest, submission};
use crate::compatibility::node::Node;
use crate::ids::{SandboxId, SnapshotId};
use crate::store::testing::noise;
use crate::store::{Image, PAGE_SIZE, PageIndex};

/// Pages of memory that do not compress, so that their next versions are stored as patches.
const PATCHED: std::ops::Range<u64> = 300..303;

impl Writer<'_> {
    /// A sandbox runs on `doomed` when that leaves the fleet.
    pub(super) async fn sandboxes(&mut self, base: &Release, doomed: &Node) {
        let (node, catalog) = (self.node, self.node.catalog());
        let mut guest = self.create(node, full_spec(base), None).await;
        let (sleeper, pages) = (guest.owner.sandbox, guest.images.pages(Image::Memory));
        pages.extend(PATCHED.map(|at| (at, noise(at, PAGE_SIZE))));
        guest.images.fill(Image::Memory, 1000..1040, 8);
        guest.images.fill(Image::Disk, [64, 70_000], 9);
        let parent = self.save(&mut guest, Full, Checkpoint).await;
        let labelled = catalog.label_snapshot(parent.id, Some("before"));
        labelled.await.unwrap();
        self.patch(&mut guest, 0).await;
        guest.images.fill(Image::Disk, [70_001], 10);
        self.save(&mut guest, Disk, Checkpoint).await;
        // It goes up and down, crosses images, has a page of zeros, and fills several frames.
        let memory = (1000..1040).chain([7, 50_000]);
        let memory = memory.map(|at| (Image::Memory, PageIndex(at)));
        guest.hot = memory.chain([(Image::Disk, PageIndex(64))]).collect();
        self.save(&mut guest, Full, Suspend).await;
        drop(guest);
        self.note().await;

        // This leaves replacements whose originals are gone, and a complete note.
        self.compact().await;
        node.collect().await;
        // This leaves replacements of replacements, beside what they replace.
        self.compact().await;

        let wake = Action::Wake {
            node: None,
            cold_boot: false,
        };
        let by = submission(self.tenant.id, "a");
        catalog.submit(sleeper, &wake, &by).await.unwrap();
        let mut guest = Guest::start(node, sleeper).await;
        let patched = self.patch(&mut guest, 1).await;
        self.share(&guest, patched).await;
        // Most hot pages stay in the run that has them, so the next root names two.
        guest.images.fill(Image::Memory, [1001, 2000], 11);
        // These become patches in the new run, against that one and the template's.
        for (at, changed) in [(3, 200..201), (5, 300..500), (6, 4090..4096), (1005, 1..2)] {
            guest.images.pages(Image::Memory).get_mut(&at).unwrap()[changed].fill(0xee);
        }
        guest.hot = [2000, 1001].map(|at| (Image::Memory, PageIndex(at))).into();
        self.save(&mut guest, Full, Suspend).await;
        self.note().await;

        let mut fork = self
            .create(doomed, plain_spec("fork", base), Some(parent.id))
            .await;
        fork.images.fill(Image::Disk, [1], 12);
        self.save(&mut fork, Full, Rolling).await;
        doomed.vault.lease.leave().await.unwrap();
        self.deleted(base).await;
    }

    pub(super) async fn create<'a>(
        &mut self,
        node: &'a Node,
        spec: SandboxSpec,
        head: Option<SnapshotId>,
    ) -> Guest<'a> {
        let (id, name) = (SandboxId::generate(), node.term().node);
        let create = Action::Create {
            node: Some(name.clone()),
            cold_boot: false,
        };
        let by = submission(self.tenant.id, &name);
        let submitted = node.catalog().submit_create(id, &spec, head, &create, &by);
        self.unlisted.operations.push(submitted.await.unwrap());
        Guest::start(node, id).await
    }

    async fn save(
        &mut self,
        guest: &mut Guest<'_>,
        kind: SnapshotKind,
        reason: SnapshotReason,
    ) -> SnapshotRecord {
        let (record, images) = guest.save(kind, reason).await;
        self.expect(record.id, &images);
        record
    }

    /// Changes a few bytes of some pages, and makes another one zero.
    async fn patch(&mut self, guest: &mut Guest<'_>, round: u8) -> SnapshotRecord {
        let pages = guest.images.pages(Image::Memory);
        for (_, page) in pages.range_mut(PATCHED) {
            page[usize::from(round) * 64..][..8].fill(round);
            page[1000..1150].fill(round);
            page[PAGE_SIZE - 1] ^= round;
        }
        pages.remove(&u64::from(10 + round));
        let record = self.save(guest, Full, Rolling).await;
        let has_patches = record.added_bytes < PAGE_SIZE as u64;
        assert!(has_patches, "{} bytes were added", record.added_bytes);
        record
    }

    /// A checkpoint that has no root of its own, so that only a note tells of it.
    async fn share(&mut self, guest: &Guest<'_>, same: SnapshotRecord) {
        let contents = NewSnapshot::Sharing(same.id);
        let hashes = self.images[same.id.to_string()].clone();
        let record = SnapshotRecord {
            id: SnapshotId::generate(),
            reason: Checkpoint,
            added_bytes: 0,
            created_at: self.node.tick(),
            expires_at: None,
            ..same
        };
        let catalog = self.node.catalog();
        let commit = catalog.commit_snapshot(guest.owner, &record, contents, None);
        commit.await.unwrap();
        self.images[record.id.to_string()] = hashes;
    }

    /// Its checkpoint outlives it. Its rolling one must stay deleted, though its root is in the bucket.
    async fn deleted(&mut self, base: &Release) {
        let mut guest = self
            .create(self.node, plain_spec("deleted", base), None)
            .await;
        self.save(&mut guest, Full, Checkpoint).await;
        guest.save(Full, Rolling).await;
        let deleted = self.node.catalog().delete_sandbox(guest.owner);
        deleted.await.unwrap();
    }
}

pub fn plain_spec(name: &str, base: &Release) -> SandboxSpec {
    SandboxSpec {
        name: name.into(),
        template_digest: base.digest.clone(),
        ports: Default::default(),
        defaults: Default::default(),
        ..spec()
    }
}

/// No field has its default.
fn full_spec(base: &Release) -> SandboxSpec {
    SandboxSpec {
        name: "sleeper".into(),
        template_digest: base.digest.clone(),
        env: typed(json!({"GREETING": "it's \"grüß\"\n"})),
        metadata: typed(json!({"text": "a", "number": -1, "flag": true})),
        policy: typed(json!({
            "checkpoint_interval": {"secs": 60, "nanos": 500_000_000},
            "idle_timeout": {"secs": 300, "nanos": 0},
            "idle_action": "delete",
        })),
        lifetime: Lifetime {
            run: Some(Duration::from_hours(12)),
            action: DeadlineAction::SuspendDisk,
            wake_on_use: true,
            retention: Some(Duration::from_hours(48)),
        },
        network: Some(tenants::policy()),
        ..spec()
    }
}
