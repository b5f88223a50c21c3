use super::*;
use crate::store::{Replacement, Rewritten, RootId};

on_both!(
    a_root_is_doomed_only_once_nothing_needs_it,
    a_pack_is_doomed_only_if_it_has_stayed_condemned_by_the_same_sweep,
    an_object_is_abandoned_once_its_upload_is_over_without_it,
    a_replacement_lasts_as_long_as_what_it_replaces_and_takes_its_snapshots,
    a_tombstone_is_pruned_only_well_after_its_root,
);

const DAY: u64 = 86_400;

/// A checkpoint whose upload has left no pin.
async fn saved(scene: &Scene, owner: Ownership) -> (SnapshotId, Upload) {
    let snapshot = scene.snapshot(SnapshotReason::Checkpoint);
    let (catalog, upload) = (&scene.catalog, scene.upload(&scene.a, &[]).await);
    let contents = NewSnapshot::Uploaded(&upload);
    catalog
        .commit_snapshot(owner, &snapshot, contents, None)
        .await
        .unwrap();
    catalog.unpin(&[upload.id]).await.unwrap();
    (snapshot.id, upload)
}

async fn note_all(scene: &Scene) {
    for table in ["snapshots", "sandboxes"] {
        let write = query(format!("UPDATE {table} SET noted = revision"));
        write.execute(&scene.catalog.db).await.unwrap();
    }
}

/// Says whether the root was doomed, which a scan must have foretold.
async fn doom(scene: &Scene, root: RootId, horizon: Timestamp) -> bool {
    let rows = scene.catalog.scan_roots(None, horizon, true).await.unwrap();
    let held = |row: &collection::RootRow| match row.id == root {
        true => row.wanted,
        false => row.replaced_by == Some(root) && !row.deleting,
    };
    let doomed = scene.catalog.doom_roots(&[root], horizon).await.unwrap() == [root];
    assert_eq!(doomed, !rows.iter().any(held));
    doomed
}

async fn a_root_is_doomed_only_once_nothing_needs_it(scene: Scene) {
    let (catalog, owner, never) = (&scene.catalog, scene.running_on_a().await, Timestamp::MAX);
    let before = scene.now();
    let (snapshot, Upload { root, .. }) = saved(&scene, owner).await;
    scene.pass(1);
    catalog.delete_snapshot(snapshot).await.unwrap();
    note_all(&scene).await;
    assert!(!doom(&scene, root, never).await, "it is a head");

    let (second, unnoted) = saved(&scene, owner).await;
    let (_, head) = saved(&scene, owner).await;
    assert!(
        !doom(&scene, unnoted.root, never).await,
        "it is not deleted"
    );
    catalog.delete_snapshot(second).await.unwrap();
    assert!(!doom(&scene, unnoted.root, never).await, "it is not noted");
    assert!(!doom(&scene, root, before).await, "it is in its grace");
    scene.submit(Action::Rollback { snapshot }, "a").await;
    assert!(!doom(&scene, root, never).await, "an operation names it");
    scene
        .finish(&scene.start_next(&scene.a).await.unwrap())
        .await;
    let pin = UploadId::generate();
    catalog
        .pin(pin, &scene.b, Pinned::Root(root))
        .await
        .unwrap();
    assert!(!doom(&scene, root, never).await, "it is pinned");
    catalog.unpin(&[pin]).await.unwrap();
    assert_eq!(catalog.keys_to_survey(never).await.unwrap(), []);
    assert!(doom(&scene, root, never).await);

    let late = catalog.pin(UploadId::generate(), &scene.b, Pinned::Snapshot(snapshot));
    assert!(matches!(late.await, Err(CatalogError::Collected(_))));
    note_all(&scene).await;
    assert!(doom(&scene, unnoted.root, never).await);
    catalog
        .forget_roots(&[root, unnoted.root, head.root])
        .await
        .unwrap();
    let left = catalog.scan_needs(None, Some(scene.key)).await.unwrap();
    assert_eq!((left.len(), &left[0].packs), (1, &head.needs));
    assert_eq!(catalog.keys_to_survey(before).await.unwrap(), [scene.key]);
    catalog.surveyed(scene.key).await.unwrap();
    assert_eq!(catalog.keys_to_survey(never).await.unwrap(), []);
}

async fn a_pack_is_doomed_only_if_it_has_stayed_condemned_by_the_same_sweep(scene: Scene) {
    let (catalog, owner) = (&scene.catalog, scene.running_on_a().await);
    let packs = saved(&scene, owner).await.1.needs;
    let [ours, theirs] = [(); 2].map(|()| UploadId::generate());
    let dooms = async |sweep| catalog.doom_packs(&packs, sweep).await.unwrap() == packs;
    catalog.condemn_packs(&packs, ours).await.unwrap();
    catalog
        .commit_upload(&scene.upload(&scene.a, &packs).await)
        .await
        .unwrap();
    assert!(!dooms(ours).await);
    catalog.condemn_packs(&packs, theirs).await.unwrap();
    assert!(!dooms(ours).await, "our scan missed that commit");
    catalog.spare_packs(&packs).await.unwrap();
    assert!(!dooms(theirs).await);

    catalog.forget_packs(&packs).await.unwrap();
    catalog.condemn_packs(&packs, ours).await.unwrap();
    assert!(dooms(ours).await);
    catalog.spare_packs(&packs).await.unwrap();
    catalog.forget_packs(&packs).await.unwrap();
    let left = catalog.scan_packs(None, None).await.unwrap();
    assert!(left.len() == 1 && left[0].id != packs[0]);
}

async fn an_object_is_abandoned_once_its_upload_is_over_without_it(scene: Scene) {
    use Standing::{Abandoned, Claimed, Unknown};
    let catalog = &scene.catalog;
    let (lost, kept) = (
        scene.upload(&scene.a, &[]).await,
        scene.upload(&scene.b, &[]).await,
    );
    let other = |upload: UploadId| format!("{upload}ffffffff").parse().unwrap();
    let roots = [
        lost.root,
        kept.root,
        other(kept.id),
        other(UploadId::generate()),
    ];
    let standings = async || catalog.standing_of_roots(&roots).await.unwrap();
    assert_eq!(standings().await, [Claimed, Claimed, Claimed, Unknown]);
    catalog.commit_upload(&kept).await.unwrap();
    scene.lose_a().await;
    assert_eq!(standings().await, [Abandoned, Claimed, Abandoned, Unknown]);
    let packs = [lost.needs[0], kept.needs[0]];
    assert_eq!(
        catalog.standing_of_packs(&packs).await.unwrap(),
        [Abandoned, Claimed]
    );
}

async fn replace(scene: &Scene, old: RootId) -> Option<RootId> {
    let upload = scene.upload(&scene.b, &[]).await;
    let rewritten = Rewritten {
        new_packs: upload.new_packs,
        replacements: vec![Replacement {
            old,
            new: upload.root,
            bytes: 1,
            packs: upload.needs,
        }],
    };
    let committed = scene
        .catalog
        .commit_replacements(upload.id, scene.key, &rewritten);
    committed.await.unwrap().then_some(upload.root)
}

async fn a_replacement_lasts_as_long_as_what_it_replaces_and_takes_its_snapshots(scene: Scene) {
    let (catalog, owner, never) = (&scene.catalog, scene.running_on_a().await, Timestamp::MAX);
    let (snapshot, Upload { root, .. }) = saved(&scene, owner).await;
    let second = replace(&scene, root).await.unwrap();
    assert_eq!(replace(&scene, root).await, None);
    let third = replace(&scene, second).await.unwrap();
    for root in [root, second, third] {
        assert!(!doom(&scene, root, never).await);
    }
    catalog.follow_replacements(1).await.unwrap();
    let pinned = catalog.pin(UploadId::generate(), &scene.a, Pinned::Snapshot(snapshot));
    assert_eq!(pinned.await.unwrap(), third);
    assert!(!doom(&scene, second, never).await);
    assert!(doom(&scene, root, never).await && doom(&scene, second, never).await);
    assert_eq!(catalog.keys_to_survey(never).await.unwrap(), []);
}

async fn a_tombstone_is_pruned_only_well_after_its_root(scene: Scene) {
    let (catalog, owner) = (&scene.catalog, scene.running_on_a().await);
    let (snapshot, Upload { root, .. }) = saved(&scene, owner).await;
    let unfinished = scene.upload(&scene.a, &[]).await;
    catalog.unpin(&[unfinished.id]).await.unwrap();
    catalog.delete_snapshot(snapshot).await.unwrap();
    catalog.delete_sandbox(owner).await.unwrap();
    note_all(&scene).await;
    let prune_after = async |days| {
        scene.pass(days * DAY);
        catalog.prune(scene.now()).await.unwrap()
    };
    assert_eq!(prune_after(6).await, 0);
    assert_eq!(prune_after(2).await, 1);
    assert!(catalog.operation(scene.create).await.unwrap().is_none());

    assert!(doom(&scene, root, Timestamp::MAX).await);
    catalog.forget_roots(&[root]).await.unwrap();
    assert_eq!(prune_after(0).await, 1, "only its upload");
    assert_eq!(prune_after(2).await, 2);
    assert!(catalog.sandbox(scene.sandbox).await.unwrap().is_none());
    let standing = async || catalog.standing_of_roots(&[unfinished.root]).await.unwrap()[0];
    assert_eq!(standing().await, Standing::Abandoned);
    assert_eq!(prune_after(30).await, 1);
    assert_eq!(standing().await, Standing::Unknown);
}
