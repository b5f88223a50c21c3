//! This build opens a copy of every fixture.

use tempfile::TempDir;
use tokio_rustls::rustls::RootCertStore;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::crypto::aws_lc_rs::default_provider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, UnixTime};

use super::fixture::{Fixture, Record};
use super::guest::{Guest, submission};
use super::likeness::assert_keeps;
use super::node::{self, MASTER_KEY, Node};
use super::{VERSIONS, view};
use crate::catalog::testing::Database;
use crate::catalog::{Action, SnapshotKind, SnapshotReason};
use crate::keys::MasterKey;
use crate::net::Authority;
use crate::recovery::{Recovery, verify};
use crate::store::Image;
use crate::store::testing::{TestStore, open};

/// A node of this build, which has joined a copy of a fixture's fleet.
struct Upgraded {
    node: Node,
    record: Record,
    dir: TempDir,
}

impl Upgraded {
    async fn new(fixture: &Fixture, database: Database) -> Self {
        let dir = fixture.copy();
        let location = database.create(dir.path());
        fixture.catalog().load(&location).await;
        let catalog = node::catalog(&location, 1).await;
        Self {
            node: Node::start("new", dir.path(), catalog).await,
            record: fixture.record(),
            dir,
        }
    }

    /// From a node with an empty cache.
    async fn assert_whole(&self) {
        let node = Node::start("cold", self.dir.path(), self.node.catalog().clone()).await;
        assert_keeps(&view::images(&node).await, &self.record.images);
        let verification = verify(&node.vault).await.unwrap();
        assert!(
            verification.snapshots > 0
                && verification.damage.is_empty()
                && verification.unread.is_empty(),
            "{verification:?}"
        );
    }
}

/// Makes a test for each database of each `async fn` that takes a fixture and a database.
macro_rules! on_both {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            use super::{Database, Fixture};

            #[tokio::test(flavor = "multi_thread")]
            async fn on_sqlite() {
                for fixture in Fixture::all() {
                    super::$name(&fixture, Database::Sqlite).await;
                }
            }

            #[tokio::test(flavor = "multi_thread")]
            async fn on_postgres() {
                for fixture in Fixture::all() {
                    super::$name(&fixture, Database::Postgres).await;
                }
            }
        }
    )+};
}

on_both!(
    every_image_has_its_recorded_hash_and_verification_is_clean,
    rows_api_keys_secrets_and_tokens_read_as_they_did,
    a_sandbox_wakes_and_is_saved_on_top_and_the_collector_takes_nothing_needed,
    the_bucket_alone_rebuilds_the_catalog,
);

async fn every_image_has_its_recorded_hash_and_verification_is_clean(
    fixture: &Fixture,
    database: Database,
) {
    Upgraded::new(fixture, database).await.assert_whole().await;
}

async fn rows_api_keys_secrets_and_tokens_read_as_they_did(fixture: &Fixture, database: Database) {
    let Upgraded { node, record, .. } = &Upgraded::new(fixture, database).await;
    let unlisted = &record.unlisted;
    assert_keeps(&view::lasting(node, unlisted).await, &record.lasting);
    assert_keeps(&view::history(node, unlisted).await, &record.history);
}

async fn a_sandbox_wakes_and_is_saved_on_top_and_the_collector_takes_nothing_needed(
    fixture: &Fixture,
    database: Database,
) {
    let mut fleet = Upgraded::new(fixture, database).await;
    let (node, catalog) = (&fleet.node, fleet.node.catalog());
    let tenant = node.tenant("acme").await.id;
    let sleeper = catalog.oldest_sandboxes(tenant, None, 1).await.unwrap()[0].id;
    let wake = Action::Wake {
        node: None,
        cold_boot: false,
    };
    let by = submission(tenant, "new");
    catalog.submit(sleeper, &wake, &by).await.unwrap();
    let mut guest = Guest::start(node, sleeper).await;
    for (seed, reason) in [
        (100, SnapshotReason::Checkpoint),
        (101, SnapshotReason::Suspend),
    ] {
        guest.images.fill(Image::Disk, [2, 500_000], seed);
        for page in guest.images.pages(Image::Memory).values_mut().step_by(2) {
            page[0] = page[0].wrapping_add(1);
        }
        let (snapshot, images) = guest.save(SnapshotKind::Full, reason).await;
        fleet.record.images[snapshot.id.to_string()] = images.hashes();
    }
    drop(guest);

    let report = node.collect().await;
    assert!(
        report.packs.count > 0 && report.problems.is_empty(),
        "{report:?}"
    );
    fleet.assert_whole().await;
}

async fn the_bucket_alone_rebuilds_the_catalog(fixture: &Fixture, database: Database) {
    let (dir, record) = (fixture.copy(), fixture.record());
    let catalog = node::catalog(&database.create(dir.path()), 1).await;
    let fleet = node::bucket(dir.path()).fleet_id().await.unwrap().unwrap();
    let store = tokio::task::block_in_place(|| open(dir.path(), fleet, MASTER_KEY, "cache", 0));
    let recovery = Recovery {
        catalog: &catalog,
        store: &store.unwrap(),
        fleet,
        dry_run: false,
        progress: &|_| {},
    };
    let report = recovery.run().await.unwrap();
    // One sandbox had no snapshot yet.
    assert!(report.losses.len() == 1, "{report:?}");

    let node = Node::start("new", dir.path(), catalog).await;
    let lasting = view::lasting(&node, &record.unlisted).await;
    assert_keeps(&lasting, &record.lasting);
    Upgraded { node, record, dir }.assert_whole().await;
}

#[test]
fn no_released_migration_has_been_edited() {
    for fixture in Fixture::all() {
        assert!(
            fixture.catalog().has_our_migrations(),
            "the migrations no longer begin with schema.sql of {}: undo the edit, and add a migration",
            fixture.dir().display()
        );
    }
}

#[test]
fn the_version_that_this_build_writes_has_a_fixture() {
    let fleet = std::fs::read(TestStore::new().bucket_dir().join("fleet")).unwrap();
    assert_eq!(fleet[8..10], VERSIONS.last().unwrap().to_le_bytes());
}

#[test]
fn a_guest_trusts_the_gateway_by_the_certificate_that_it_was_given() {
    for fixture in Fixture::all() {
        let given = CertificateDer::from_pem_slice(fixture.record().authority.as_bytes());
        let mut roots = RootCertStore::empty();
        roots.add(given.unwrap()).unwrap();
        let guest =
            WebPkiServerVerifier::builder_with_provider(roots.into(), default_provider().into());

        let master = MasterKey::load(&fixture.dir().join(MASTER_KEY)).unwrap();
        let leaf = Authority::new(&master).unwrap().certify("example.com");
        let (leaf, name) = (leaf.unwrap(), "example.com".try_into().unwrap());
        let guest = guest.build().unwrap();
        let verdict = guest.verify_server_cert(&leaf.cert[0], &[], &name, &[], UnixTime::now());
        verdict.unwrap();
    }
}
