use super::*;

on_both!(
    a_commit_from_a_stale_owner_is_refused,
    a_write_whose_reply_was_lost_can_be_repeated,
    operations_run_in_order_on_the_owner_and_then_on_the_node_they_name,
    operations_that_are_submitted_at_once_each_get_a_turn,
    racing_creates_with_one_idempotency_key_make_one_sandbox,
    a_chore_falls_to_one_node_in_each_period,
);

async fn a_commit_from_a_stale_owner_is_refused(scene: Scene) {
    let stale = scene.running_on_a().await;
    let kept = scene.checkpoint(stale).await;
    assert_eq!(scene.lose_a().await, [scene.sandbox]);

    let refusal = scene.commit(stale, SnapshotReason::Checkpoint, None).await;
    assert!(matches!(refusal, Err(CatalogError::StaleOwner(_))));
    assert!(
        scene
            .catalog
            .set_state(stale, State::Running, None)
            .await
            .is_err()
    );
    assert!(scene.catalog.delete_sandbox(stale).await.is_err());
    let record = scene.record().await;
    assert_eq!((record.state, record.head), (State::Suspended, Some(kept)));
}

async fn a_write_whose_reply_was_lost_can_be_repeated(scene: Scene) {
    let (catalog, last) = (&scene.catalog, scene.record().await.ownership());
    let unheard = scene.start_next(&scene.a).await.unwrap();
    let create = scene.start_next(&scene.a).await.unwrap();
    assert!(matches!(
        scene.take(&unheard).await,
        Err(CatalogError::StaleRun(_))
    ));

    let take = || catalog.take(last, Run::of(&create), true, false);
    let (first, second) = tokio::join!(take(), take());
    let owner = first.unwrap();
    assert_eq!(second.unwrap(), owner);

    let snapshot = scene.snapshot(SnapshotReason::Suspend);
    let (upload, departure) = (scene.upload(&scene.a, &[]).await, Departure::default());
    let contents = NewSnapshot::Uploaded(&upload);
    let commit = || catalog.commit_snapshot(owner, &snapshot, contents, Some(&departure));
    tokio::try_join!(commit(), commit()).unwrap();
    let suspended = scene.record().await.ownership();
    assert_eq!(suspended.generation, owner.generation + 1);
    let delete = || catalog.delete_sandbox(suspended);
    tokio::try_join!(delete(), delete()).unwrap();
}

async fn operations_run_in_order_on_the_owner_and_then_on_the_node_they_name(scene: Scene) {
    let owner = scene.running_on_a().await;
    let suspend = scene.submit(Action::Suspend, "b").await;
    let delete = scene.submit(Action::Delete, "b").await;

    assert!(scene.start_next(&scene.b).await.is_none());
    let started = scene.start_next(&scene.a).await.unwrap();
    assert_eq!(started.id, suspend);
    scene
        .commit(owner, SnapshotReason::Suspend, Some(Departure::default()))
        .await
        .unwrap();
    assert!(scene.start_next(&scene.b).await.is_none());
    scene.finish(&started).await;
    assert!(scene.start_next(&scene.a).await.is_none());
    assert_eq!(scene.catalog.due_on("b").await.unwrap(), [scene.sandbox]);
    assert_eq!(scene.start_next(&scene.b).await.unwrap().id, delete);
}

async fn operations_that_are_submitted_at_once_each_get_a_turn(scene: Scene) {
    scene.running_on_a().await;
    futures::future::join_all((0..16).map(|_| scene.submit(Action::Pause, "a"))).await;
    for _ in 0..16 {
        scene
            .finish(&scene.start_next(&scene.a).await.unwrap())
            .await;
    }
    assert!(scene.start_next(&scene.a).await.is_none());
}

async fn racing_creates_with_one_idempotency_key_make_one_sandbox(scene: Scene) {
    let key = Idempotency {
        key: "once".into(),
        request_digest: "same".into(),
    };
    let (spec, mut by) = (spec(), on(scene.tenant, "a"));
    by.idempotency = Some(&key);
    let create = |_| {
        scene
            .catalog
            .submit_create(SandboxId::generate(), &spec, None, &CREATE, &by)
    };
    let made = futures::future::try_join_all((0..6).map(create))
        .await
        .unwrap();
    assert_eq!(made, [made[0]; 6]);
    let window = Window {
        before: None,
        limit: 10,
    };
    assert_eq!(
        scene
            .catalog
            .sandboxes(scene.tenant, window)
            .await
            .unwrap()
            .len(),
        2
    );
}

async fn a_chore_falls_to_one_node_in_each_period(scene: Scene) {
    for _ in 0..2 {
        let claim = |_| scene.catalog.claim_chore("chore", Duration::from_secs(10));
        let claims = futures::future::try_join_all((0..6).map(claim))
            .await
            .unwrap();
        assert_eq!(claims.iter().filter(|won| **won).count(), 1);
        scene.pass(10);
    }
}
