use super::*;
use crate::catalog::Load;
use crate::catalog::testing::{Database, registration};
use crate::store::testing::{Pages, TestStore, noise};
use crate::store::{Image, PAGE_SIZE, Snapshot, Written};

async fn vault() -> (Vault, TestStore) {
    let test = tokio::task::block_in_place(TestStore::new);
    let catalog = Catalog::open(&Database::Sqlite.create(test.dir.path())).await;
    let vault = Vault::new(
        catalog.unwrap(),
        test.store.clone(),
        test.shared_key,
        registration("a", "a"),
    );
    vault.lease.join(&Load::default(), true).await.unwrap();
    (vault, test)
}

/// Writes `base` with one more page.
async fn write(
    vault: &Vault,
    test: &TestStore,
    base: Option<&Arc<Snapshot>>,
    page: u64,
) -> Result<Written, Failure> {
    let author = Author {
        key: test.key,
        tenant: "tenant".into(),
        sandbox: "sandbox".into(),
        generation: 1,
    };
    let pages = Pages([(page, noise(page, PAGE_SIZE))].into());
    let contents = Contents {
        base: base.cloned(),
        images: vec![(Image::Disk, 1 << 20, Arc::new(pages))],
        ..Contents::default()
    };
    vault.write_interim(&author, contents).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_goes_on_from_a_commit_that_the_catalog_has_lost() {
    let (vault, test) = vault().await;
    let first = write(&vault, &test, None, 0).await.unwrap().snapshot;
    vault.catalog.lose_commit(first.root()).await;

    let second = write(&vault, &test, Some(&first), 1)
        .await
        .unwrap()
        .snapshot;
    let reopened = vault.open_root(second.root()).await.unwrap();
    let mut bytes = vec![0; 2 * PAGE_SIZE];
    tokio::task::block_in_place(|| reopened.read(Image::Disk, 0, &mut bytes)).unwrap();
    assert!(bytes == [noise(0, PAGE_SIZE), noise(1, PAGE_SIZE)].concat());
}

#[tokio::test(flavor = "multi_thread")]
async fn what_was_collected_after_a_write_off_is_not_taken_for_a_lost_commit() {
    let (vault, test) = vault().await;
    let stale = write(&vault, &test, None, 0).await.unwrap().snapshot;
    vault.lease.join(&Load::default(), false).await.unwrap();
    vault.catalog.lose_commit(stale.root()).await;

    assert!(write(&vault, &test, Some(&stale), 1).await.is_err());
    assert!(vault.open_root(stale.root()).await.is_err());
}
