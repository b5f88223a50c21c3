use super::*;

async fn listed(scene: &Scene) -> Vec<SnapshotId> {
    let window = Window {
        before: None,
        limit: 100,
    };
    let found = scene
        .catalog
        .snapshots(scene.tenant, Some(scene.sandbox), None, window);
    found
        .await
        .unwrap()
        .iter()
        .rev()
        .map(|snapshot| snapshot.id)
        .collect()
}

async fn set_pack(scene: &Scene, pack: PackId, state: &str) {
    let write = query("UPDATE packs SET state = $2 WHERE id = $1").bind(pack.to_string());
    write.bind(state).execute(&scene.catalog.db).await.unwrap();
}

on_both!(
    thinning_spares_the_explicit_the_labelled_and_the_head,
    a_rollback_keeps_the_present_and_moves_the_head_in_one_step,
    a_disk_snapshot_replaces_only_a_head_that_has_no_memory,
    a_commit_revives_a_condemned_pack_and_is_refused_for_one_that_is_going,
);

async fn thinning_spares_the_explicit_the_labelled_and_the_head(scene: Scene) {
    let owner = scene.running_on_a().await;
    let explicit = scene.checkpoint(owner).await;
    let roll = async || {
        scene
            .commit(owner, SnapshotReason::Rolling, None)
            .await
            .unwrap()
    };
    let (_plain, labelled, head) = (roll().await, roll().await, roll().await);
    scene
        .catalog
        .label_snapshot(labelled, Some("keep"))
        .await
        .unwrap();
    assert_eq!(scene.catalog.thin().await.unwrap(), 0);

    scene.pass(10);
    assert_eq!(scene.catalog.thin().await.unwrap(), 1);
    assert_eq!(listed(&scene).await, [explicit, labelled, head]);
    let next = roll().await;
    scene.pass(1);
    scene.catalog.thin().await.unwrap();
    assert_eq!(listed(&scene).await, [explicit, labelled, next]);
    scene.catalog.delete_sandbox(owner).await.unwrap();
    assert_eq!(listed(&scene).await, [explicit, labelled]);
}

async fn a_rollback_keeps_the_present_and_moves_the_head_in_one_step(scene: Scene) {
    let owner = scene.running_on_a().await;
    let (earlier, then) = (scene.checkpoint(owner).await, scene.now());
    scene.pass(60);
    let back_to = |snapshot| {
        let departure = Departure {
            back_to: Some(snapshot),
            ..Departure::default()
        };
        scene.commit(owner, SnapshotReason::Rollback, Some(departure))
    };
    assert!(matches!(
        back_to(SnapshotId::generate()).await,
        Err(CatalogError::Collected(_))
    ));
    assert_eq!(scene.record().await.state, State::Running);

    let present = back_to(earlier).await.unwrap();
    let record = scene.record().await;
    assert_eq!(
        (record.head, record.last_durable_at, record.epoch),
        (Some(earlier), Some(then), 1)
    );
    assert_eq!(listed(&scene).await, [earlier, present]);
}

async fn a_disk_snapshot_replaces_only_a_head_that_has_no_memory(scene: Scene) {
    let owner = scene.running_on_a().await;
    let disk = async || {
        let (mut disk, upload) = (
            scene.snapshot(SnapshotReason::Checkpoint),
            scene.upload(&scene.a, &[]).await,
        );
        disk.kind = SnapshotKind::Disk;
        scene
            .catalog
            .commit_snapshot(owner, &disk, NewSnapshot::Uploaded(&upload), None)
            .await
            .unwrap();
        disk.id
    };
    for _ in 0..2 {
        assert_eq!(Some(disk().await), scene.record().await.head);
    }
    let full = scene.checkpoint(owner).await;
    disk().await;
    assert_eq!(scene.record().await.head, Some(full));
}

async fn a_commit_revives_a_condemned_pack_and_is_refused_for_one_that_is_going(scene: Scene) {
    let first = scene.upload(&scene.a, &[]).await;
    scene.catalog.commit_upload(&first).await.unwrap();
    let pack = first.needs[0];

    set_pack(&scene, pack, "condemned").await;
    scene
        .catalog
        .commit_upload(&scene.upload(&scene.a, &[pack]).await)
        .await
        .unwrap();
    let condemned = query("SELECT 1 FROM packs WHERE state <> 'live'");
    assert!(!condemned.finds_any(&scene.catalog.db).await.unwrap());

    set_pack(&scene, pack, "deleting").await;
    let late = scene.upload(&scene.a, &[pack]).await;
    let refusal = scene.catalog.commit_upload(&late).await;
    assert!(matches!(refusal, Err(CatalogError::PacksGone(gone)) if gone == [pack]));
    let pin = scene
        .catalog
        .pin(UploadId::generate(), &scene.a, Pinned::Root(late.root))
        .await;
    assert!(matches!(pin, Err(CatalogError::Collected(_))));
}
