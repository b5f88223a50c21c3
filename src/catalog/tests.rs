use jiff::{SignedDuration, Timestamp};
use tempfile::TempDir;

use super::*;
use crate::failure::Code;
use crate::ids::{OperationId, TenantId};
use crate::store::testing::TestStore;
use crate::template::DEFAULT_SHAPE;
use crate::vmm::Fingerprint;

const LONG: SignedDuration = SignedDuration::from_hours(1);

/// A catalog with the live nodes `a` and `b`, and one sandbox whose create waits for `a`.
struct Scene {
    catalog: Catalog,
    store: TestStore,
    tenant: TenantId,
    sandbox: SandboxId,
    create: OperationId,
}

fn spec() -> SandboxSpec {
    SandboxSpec {
        name: "one".into(),
        template: "base:latest".into(),
        template_digest: "sha256:0".into(),
        shape: DEFAULT_SHAPE,
        env: Default::default(),
        metadata: Default::default(),
    }
}

fn on(tenant: TenantId, node: &str) -> Submission<'_> {
    Submission {
        tenant,
        request_id: "request",
        node,
        idempotency: None,
        part_of: None,
    }
}

impl Scene {
    async fn new() -> Self {
        let store = tokio::task::spawn_blocking(TestStore::new).await.unwrap();
        let catalog = Catalog::open(&store.dir.path().join("catalog.db"))
            .await
            .unwrap();
        let tenant = catalog.add_tenant("tenant", store.key).await.unwrap();
        let sandbox = SandboxId::generate();
        let create = catalog
            .submit_create(sandbox, &spec(), None, false, &on(tenant, "a"))
            .await
            .unwrap();
        let scene = Self {
            catalog,
            store,
            tenant,
            sandbox,
            create,
        };
        for node in ["a", "b"] {
            assert!(scene.lease(node, node, LONG).await);
        }
        scene
    }

    async fn lease(&self, node: &str, home: &str, period: SignedDuration) -> bool {
        let node = Registration {
            name: node,
            home,
            url: "http://127.0.0.1:1",
            fingerprints: &[],
        };
        self.catalog.lease(&node, period).await.unwrap()
    }

    async fn record(&self) -> Sandbox {
        self.catalog.sandbox(self.sandbox).await.unwrap().unwrap()
    }

    async fn start_next(&self, node: &str) -> Option<OperationId> {
        self.catalog
            .start_next(self.sandbox, node)
            .await
            .unwrap()
            .map(|operation| operation.id)
    }

    async fn finish(&self, operation: OperationId) {
        self.catalog
            .finish_operation(operation, &Err(Code::Internal.because("ended")))
            .await
            .unwrap();
    }

    async fn running_on_a(&self) -> Ownership {
        assert_eq!(self.start_next("a").await, Some(self.create));
        let owner = self
            .catalog
            .take(self.record().await.ownership(), "a", State::Running, true)
            .await;
        self.finish(self.create).await;
        owner.unwrap()
    }

    async fn commit(&self, owner: Ownership, reason: SnapshotReason) -> Result<SnapshotId> {
        let text = String::new;
        let snapshot = SnapshotRecord {
            id: SnapshotId::generate(),
            tenant: self.tenant,
            sandbox: self.sandbox,
            shape: DEFAULT_SHAPE,
            root: tokio::task::block_in_place(|| self.store.write(None, &[]).snapshot.root()),
            reason,
            label: None,
            fingerprint: Fingerprint {
                hypervisor: text(),
                version: text(),
                accelerator: text(),
                cpu: text(),
            },
            logical_bytes: 0,
            added_bytes: 0,
            created_at: Timestamp::now(),
            deleted: false,
        };
        self.catalog
            .commit_snapshot(owner, &snapshot, None)
            .await
            .map(|()| snapshot.id)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_from_a_stale_owner_is_refused() {
    let scene = Scene::new().await;
    let stale = scene.running_on_a().await;
    let kept = scene
        .commit(stale, SnapshotReason::Checkpoint)
        .await
        .unwrap();
    assert_eq!(
        scene.catalog.write_off("a", None, "gone").await.unwrap(),
        [scene.sandbox]
    );

    let refusal = scene.commit(stale, SnapshotReason::Checkpoint).await;
    assert!(matches!(refusal, Err(CatalogError::StaleOwner(_))));
    assert!(
        scene
            .catalog
            .set_state(stale, State::Running, None)
            .await
            .is_err()
    );
    let record = scene.record().await;
    assert_eq!((record.state, record.head), (State::Suspended, Some(kept)));
}

#[tokio::test(flavor = "multi_thread")]
async fn only_one_of_two_nodes_takes_a_sandbox() {
    let scene = Scene::new().await;
    let last = scene.record().await.ownership();
    let take = |node| scene.catalog.take(last, node, State::Restoring, true);
    let (a, b) = tokio::join!(take("a"), take("b"));
    assert!(a.is_ok() != b.is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn operations_run_in_order_on_the_owner_and_then_on_the_node_they_name() {
    let scene = Scene::new().await;
    let owner = scene.running_on_a().await;
    let by = on(scene.tenant, "b");
    let suspend = scene
        .catalog
        .submit(scene.sandbox, &Action::Suspend, &by)
        .await
        .unwrap();
    let delete = scene
        .catalog
        .submit(scene.sandbox, &Action::Delete, &by)
        .await
        .unwrap();

    assert_eq!(scene.start_next("b").await, None);
    assert_eq!(scene.start_next("a").await, Some(suspend));
    scene.commit(owner, SnapshotReason::Suspend).await.unwrap();
    assert_eq!(scene.start_next("b").await, None);
    scene.finish(suspend).await;
    assert_eq!(scene.start_next("a").await, None);
    assert_eq!(scene.start_next("b").await, Some(delete));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_nodes_queue_is_taken_over_and_what_it_had_begun_fails() {
    let scene = Scene::new().await;
    assert_eq!(scene.start_next("a").await, Some(scene.create));
    let delete = scene
        .catalog
        .submit(scene.sandbox, &Action::Delete, &on(scene.tenant, "a"))
        .await
        .unwrap();
    assert!(scene.catalog.due_on("b").await.unwrap().is_empty());

    scene.lease("a", "a", SignedDuration::ZERO).await;
    assert_eq!(scene.catalog.due_on("b").await.unwrap(), [scene.sandbox]);
    assert_eq!(scene.start_next("b").await, Some(delete));
    let create = scene
        .catalog
        .operation(scene.create)
        .await
        .unwrap()
        .unwrap();
    assert!(create.outcome.unwrap().is_err());
    assert_eq!(scene.record().await.state, State::Failed);
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_queued_for_a_sandbox_that_lost_work_fails_but_for_a_delete() {
    let scene = Scene::new().await;
    let owner = scene.running_on_a().await;
    scene
        .commit(owner, SnapshotReason::Checkpoint)
        .await
        .unwrap();
    let by = on(scene.tenant, "b");
    let suspend = scene
        .catalog
        .submit(scene.sandbox, &Action::Suspend, &by)
        .await
        .unwrap();
    let delete = scene
        .catalog
        .submit(scene.sandbox, &Action::Delete, &by)
        .await
        .unwrap();
    scene
        .catalog
        .write_off("a", None, "its work is lost")
        .await
        .unwrap();

    let suspend = scene.catalog.operation(suspend).await.unwrap().unwrap();
    assert_eq!(
        suspend.outcome.unwrap().unwrap_err().message,
        "its work is lost"
    );
    assert_eq!(scene.start_next("b").await, Some(delete));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_copies_of_a_fork_whose_node_died_are_deleted() {
    let scene = Scene::new().await;
    scene.running_on_a().await;
    let fork = Action::Fork {
        count: 2,
        snapshot: None,
        node: None,
    };
    scene
        .catalog
        .submit(scene.sandbox, &fork, &on(scene.tenant, "a"))
        .await
        .unwrap();
    let by = Submission {
        part_of: scene.start_next("a").await,
        ..on(scene.tenant, "b")
    };
    let copy = SandboxId::generate();
    let create = scene
        .catalog
        .submit_create(copy, &spec(), None, false, &by)
        .await
        .unwrap();
    scene.catalog.write_off("a", None, "gone").await.unwrap();

    scene.finish(create).await;
    let next = scene.catalog.start_next(copy, "b").await.unwrap();
    assert_eq!(next.unwrap().action, Action::Delete);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_that_is_merely_late_keeps_the_operation_that_it_has_begun() {
    let scene = Scene::new().await;
    scene.running_on_a().await;
    scene
        .catalog
        .submit(scene.sandbox, &Action::Suspend, &on(scene.tenant, "a"))
        .await
        .unwrap();
    scene.start_next("a").await.unwrap();
    for (lapsed_for, stranded) in [(SignedDuration::ZERO, 0), (LONG, 1)] {
        scene.lease("a", "a", -lapsed_for).await;
        assert_eq!(
            scene.catalog.stranded_operations().await.unwrap().len(),
            stranded
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_name_passes_to_another_data_directory_only_once_its_lease_has_ended() {
    let scene = Scene::new().await;
    assert!(!scene.lease("a", "other", LONG).await);
    assert!(scene.lease("a", "a", SignedDuration::ZERO).await);
    assert!(scene.lease("a", "other", LONG).await);
    assert!(!scene.lease("a", "a", LONG).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_creates_with_one_idempotency_key_make_one_sandbox() {
    let scene = Scene::new().await;
    let key = Idempotency {
        key: "once".into(),
        request_digest: "same".into(),
    };
    let (spec, by) = (
        spec(),
        Submission {
            idempotency: Some(&key),
            ..on(scene.tenant, "a")
        },
    );
    let create = || {
        scene
            .catalog
            .submit_create(SandboxId::generate(), &spec, None, false, &by)
    };
    let (first, second) = tokio::join!(create(), create());
    assert_eq!(first.unwrap(), second.unwrap());
    let all = scene
        .catalog
        .sandboxes(
            scene.tenant,
            Window {
                before: None,
                limit: 10,
            },
        )
        .await;
    assert_eq!(all.unwrap().len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_start_at_once_agree_on_a_new_catalog() {
    for _ in 0..20 {
        let folder = TempDir::new().unwrap();
        let starts = (0..4_u8).map(|node| {
            let file = folder.path().join("catalog.db");
            tokio::spawn(async move { Catalog::open(&file).await?.settle("first", node).await })
        });
        let firsts = futures::future::try_join_all(starts).await.unwrap();
        let firsts: Vec<_> = firsts.into_iter().map(|first| first.unwrap()).collect();
        assert_eq!(firsts, [firsts[0]; 4]);
    }
}

#[tokio::test]
async fn a_catalog_from_a_later_release_is_refused() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("catalog.db");
    let catalog = Catalog::open(&file).await.unwrap();
    query("UPDATE settings SET value = '999' WHERE name = 'schema_version'")
        .execute(&catalog.pool)
        .await
        .unwrap();
    assert!(matches!(
        Catalog::open(&file).await,
        Err(CatalogError::TooNew(999))
    ));
}
