//! Writes the fixture of the format version that this build stores.
//!
//! It plays a short life of a fleet through the real vault, catalog and collector, so that every kind
//! of object, run and patch, and nearly every table, has an example. `store::format` pins the rarer
//! spellings of a location.

mod builds;
mod logs;
mod operations;
mod sandboxes;
mod templates;
mod tenants;

use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::fixture::{Fixture, Record};
use super::node::{self, Node};
use super::view::{self, Unlisted};
use super::{VERSIONS, images::Images};
use crate::catalog::Tenant;
use crate::catalog::testing::{Database, Dump};
use crate::net::Authority;
use crate::recovery::Notes;

/// What is being written, and what a reader will have to be told of it.
struct Writer<'a> {
    node: &'a Node,
    /// The one that has templates and sandboxes.
    tenant: Tenant,
    images: Value,
    unlisted: Unlisted,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it writes into the repository, once for each format version"]
async fn write_the_fixture() {
    let fixture = Fixture::of(*VERSIONS.last().unwrap());
    assert!(
        !fixture.dir().exists(),
        "{} exists, and a fixture that was released must never change",
        fixture.dir().display()
    );
    let dir = tempfile::tempdir().unwrap();
    let catalog = node::catalog(&Database::Sqlite.create(dir.path()), 0).await;
    let node = Node::start("a", dir.path(), catalog.clone()).await;
    let doomed = Node::start("b", dir.path(), catalog.clone()).await;
    let mut unlisted = Unlisted::default();
    let mut writer = Writer {
        node: &node,
        tenant: tenants::add_all(&node, &mut unlisted).await,
        images: json!({}),
        unlisted,
    };
    let base = writer.base_template().await;
    writer.builds(&base).await;
    writer.sandboxes(&base, &doomed).await;
    let busy = writer.operations(&base).await;
    writer.logs(busy).await;
    writer.note().await;

    assert_eq!(view::images(&node).await, writer.images);
    let record = Record {
        lasting: view::lasting(&node, &writer.unlisted).await,
        history: view::history(&node, &writer.unlisted).await,
        authority: Authority::new(&node.master).unwrap().pem().into(),
        images: writer.images,
        unlisted: writer.unlisted,
    };
    node.vault.tidy().await.unwrap();
    fixture.create(dir.path(), &Dump::of(&catalog).await, &record);
}

impl Writer<'_> {
    fn expect(&mut self, name: impl ToString, images: &Images) {
        self.images[name.to_string()] = images.hashes();
    }

    async fn note(&self) {
        Notes::new(&self.node.vault).flush().await.unwrap();
    }

    /// Rewrites all of the tenant's packs, which the collector would not think worth it.
    async fn compact(&self) {
        let (vault, catalog, key) = (&self.node.vault, self.node.catalog(), self.tenant.key);
        let roots = catalog.scan_needs(None, Some(key)).await.unwrap();
        let current = roots.iter().filter(|root| root.current);
        let roots: Vec<_> = current.map(|root| root.id).collect();
        let packs = catalog.scan_packs(None, Some(key)).await.unwrap();
        let packs: Vec<_> = packs.iter().map(|pack| pack.id).collect();
        let (pin, term) = (vault.new_pin(), self.node.term());
        catalog.register_upload(pin.id, key, &term).await.unwrap();
        let rewrite = || (vault.store.survey(key, &roots, &packs)?).rewrite(pin.id, &packs);
        let rewritten = block_in_place(rewrite).unwrap();
        assert!(!rewritten.replacements.is_empty());
        let commit = catalog.commit_replacements(pin.id, key, &rewritten);
        assert!(commit.await.unwrap());
        catalog.follow_replacements(100).await.unwrap();
        vault.tidy().await.unwrap();
    }
}

/// For the types that are easier to write as JSON.
fn typed<T: serde::de::DeserializeOwned>(json: Value) -> T {
    serde_json::from_value(json).unwrap()
}
