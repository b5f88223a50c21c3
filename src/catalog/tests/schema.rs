use super::*;
use crate::catalog::migrations::{MIGRATIONS, migrate};

const LATER: &str = "
    ALTER TABLE sandboxes ADD COLUMN later TEXT;
    ALTER TABLE snapshots ADD COLUMN later TEXT;
    ALTER TABLE operations ADD COLUMN later BIGINT NOT NULL DEFAULT 0;";

on_both!(
    nodes_that_start_at_once_agree_on_a_new_catalog,
    an_old_build_serves_and_starts_on_a_schema_that_newer_ones_migrated,
    a_migration_that_fails_leaves_the_old_schema,
    a_schema_that_shuts_this_build_out_is_refused,
);

async fn nodes_that_start_at_once_agree_on_a_new_catalog(scene: Scene) {
    for _ in 0..5 {
        let folder = TempDir::new().unwrap();
        let location = scene.database.create(folder.path());
        let starts = (0..4_u8).map(|node| {
            let location = location.clone();
            tokio::spawn(async move { Catalog::open(&location).await?.settle("first", node).await })
        });
        let firsts = futures::future::try_join_all(starts).await.unwrap();
        let firsts: Vec<_> = firsts.into_iter().map(|first| first.unwrap()).collect();
        assert_eq!(firsts, [firsts[0]; 4]);
    }
}

async fn an_old_build_serves_and_starts_on_a_schema_that_newer_ones_migrated(scene: Scene) {
    let owner = scene.running_on_a().await;
    scene.checkpoint(owner).await;
    let (newer, db) = ([MIGRATIONS, &[LATER]].concat(), Db::new(&scene.location, 4));
    futures::future::try_join_all((0..4).map(|_| migrate(&db, &newer)))
        .await
        .unwrap();

    let head = scene.checkpoint(owner).await;
    scene.submit(Action::Pause, "a").await;
    let restarted = Catalog::open(&scene.location).await.unwrap();
    assert_eq!(
        restarted
            .sandbox(scene.sandbox)
            .await
            .unwrap()
            .unwrap()
            .head,
        Some(head)
    );
    assert_eq!(
        restarted.setting("schema_version").await.unwrap(),
        Some(newer.len())
    );
}

async fn a_migration_that_fails_leaves_the_old_schema(scene: Scene) {
    let db = Db::new(&scene.location, 1);
    assert!(
        migrate(&db, &[MIGRATIONS, &[LATER, "NOT SQL"]].concat())
            .await
            .is_err()
    );
    migrate(&db, &[MIGRATIONS, &[LATER]].concat())
        .await
        .unwrap();
}

async fn a_schema_that_shuts_this_build_out_is_refused(scene: Scene) {
    let raise =
        query("UPDATE settings SET value = '999' WHERE name IN ('schema_version', 'schema_floor')");
    raise.execute(&scene.catalog.db).await.unwrap();
    assert!(matches!(
        Catalog::open(&scene.location).await,
        Err(CatalogError::TooNew(999))
    ));
}
