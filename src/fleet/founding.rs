//! Pairs a catalog, a bucket and a master key, which are worth nothing apart.
//!
//! Several nodes may found a fleet at once. The catalog settles each race, since
//! a bucket cannot.

use std::path::Path;

use crate::catalog::Catalog;
use crate::failure::{Code, Failure};
use crate::ids::FleetId;
use crate::keys::{KeyId, MasterKey};
use crate::sandbox::blocking;
use crate::store::{Bucket, CacheConfig, Store};

const FLEET_ID: &str = "fleet_id";
const PLATFORM_KEY: &str = "platform_key";

/// Opens the store, founding the fleet if both it and the catalog are new. Also returns the platform's key.
pub async fn found(
    catalog: &Catalog,
    bucket: Bucket,
    master_key_file: &Path,
    may_create_key: bool,
    cache: CacheConfig,
) -> Result<(Store, MasterKey, KeyId), Failure> {
    let refuse = |message: String| Err(Code::FailedPrecondition.because(message));
    // A founder writes these three in the opposite order, so none of them can look ahead of another.
    let platform_key: Option<KeyId> = catalog.setting(PLATFORM_KEY).await?;
    let in_bucket = bucket.fleet_id().await?;
    match (in_bucket, catalog.setting::<FleetId>(FLEET_ID).await?) {
        (Some(fleet), None) => {
            return refuse(format!(
                "the store belongs to {fleet}, but the catalog is empty: give --catalog that fleet's catalog or, if it is lost, run `thawbox admin recover`"
            ));
        }
        (None, Some(fleet)) if platform_key.is_some() => {
            return refuse(format!(
                "the catalog belongs to {fleet}, but the store is empty: give --store that fleet's store"
            ));
        }
        _ => {}
    }

    let master = match (master_key_file.try_exists().unwrap_or(true), in_bucket) {
        (true, _) => MasterKey::load(master_key_file),
        (false, None) if may_create_key => MasterKey::create(master_key_file),
        // Nodes on several hosts would each make their own.
        (false, None) => {
            let file = master_key_file.display();
            return refuse(format!(
                "there is no master key at {file}, and a node on PostgreSQL never makes one: \
                 put the same 64 hex digits there on every node, as from `openssl rand -hex 32`"
            ));
        }
        (false, Some(_)) => {
            let file = master_key_file.display();
            return refuse(format!(
                "the store is in use, but its master key is not at {file}: give --master-key-file the fleet's key"
            ));
        }
    };
    let master = master.map_err(|error| Code::FailedPrecondition.because(error))?;
    if in_bucket.is_none() {
        let check = hex::encode(master.derive("thawbox 2026-12 founding check"));
        if catalog.settle("founding_key_check", check.clone()).await? != check {
            return refuse("wrong master key: this catalog was begun with another".into());
        }
    }

    let fleet = catalog.settle(FLEET_ID, FleetId::generate()).await?;
    let store = Store::open(bucket, master.clone(), fleet, cache).await?;
    let platform_key = match platform_key {
        Some(key) => key,
        None => {
            catalog
                .settle(PLATFORM_KEY, create_key(&store, "platform").await?)
                .await?
        }
    };
    Ok((store, master, platform_key))
}

pub(super) async fn create_key(store: &Store, owner: &'static str) -> Result<KeyId, Failure> {
    let store = store.clone();
    blocking(move || store.create_key(owner)).await
}
