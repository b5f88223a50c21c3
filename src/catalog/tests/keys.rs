use super::*;

on_both!(changes_of_a_key_take_turns_and_an_abandoned_one_learns_that_it_lost);

async fn changes_of_a_key_take_turns_and_an_abandoned_one_learns_that_it_lost(scene: Scene) {
    let catalog = &scene.catalog;
    let tenant = &catalog.tenant("tenant").await.unwrap().unwrap();
    let begin = |present| async move { catalog.begin_key_change(tenant, present).await.unwrap() };
    assert_eq!(catalog.newest_wrapping(scene.key).await.unwrap(), Some(0));
    assert_eq!(catalog.changed_keys().await.unwrap(), []);
    assert_eq!(begin(0).await, Some(1));
    assert_eq!(begin(0).await, None);

    scene.micros.fetch_add(60_000_000, Ordering::Relaxed);
    assert_eq!(begin(0).await, Some(2));
    assert!(!catalog.end_key_change(tenant, 1).await.unwrap());
    assert!(catalog.end_key_change(tenant, 2).await.unwrap());
    // The bucket is ahead, as after a restore from a backup.
    assert_eq!(begin(7).await, Some(8));
    assert_eq!(catalog.newest_wrapping(scene.key).await.unwrap(), Some(8));
    assert_eq!(catalog.changed_keys().await.unwrap(), [scene.key]);
    let stranger = catalog.newest_wrapping(KeyId::generate());
    assert_eq!(stranger.await.unwrap(), None);
    let standing = catalog.key_standing(tenant.id).await.unwrap();
    assert_eq!(standing, Some((scene.key, false)));
}

on_both!(an_overtaken_change_leaves_the_number_of_the_wrapping_that_counts);

async fn an_overtaken_change_leaves_the_number_of_the_wrapping_that_counts(scene: Scene) {
    let catalog = &scene.catalog;
    let tenant = &catalog.tenant("tenant").await.unwrap().unwrap();
    let begin = |present| async move { catalog.begin_key_change(tenant, present).await.unwrap() };
    assert_eq!(begin(0).await, Some(1));
    assert!(catalog.end_key_change(tenant, 1).await.unwrap());
    assert_eq!(begin(0).await, Some(2));
    catalog.withdraw_key_change(tenant, 2).await.unwrap();
    assert_eq!(catalog.newest_wrapping(scene.key).await.unwrap(), Some(1));

    // One that has lost its turn leaves the next alone.
    assert_eq!(begin(1).await, Some(2));
    scene.micros.fetch_add(60_000_000, Ordering::Relaxed);
    assert_eq!(begin(1).await, Some(3));
    catalog.withdraw_key_change(tenant, 2).await.unwrap();
    assert_eq!(catalog.newest_wrapping(scene.key).await.unwrap(), Some(3));
    assert_eq!(begin(1).await, None);
}
