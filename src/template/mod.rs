//! Templates. A release is a disk, a kernel and settings; what a create restores is that
//! release, booted once for each shape, hypervisor and agent.

mod attending;
pub mod base;
mod boot;
mod build;
mod import;
mod inputs;
mod instruction;
pub mod interpreter;
mod process;
mod recipe;
mod reference;
mod startup;
mod transcript;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;
use serde_json::{Value, json};

pub use inputs::check_input_size;

pub use build::Builder;
pub use instruction::{Instruction, in_login_shell};
pub use recipe::{Recipe, Source, Step};
pub use reference::{LATEST, Reference, Version, check_name, check_tag};

use crate::catalog::{CatalogError, Owner, Release, ReleaseSettings, Shape};
use crate::failure::{Code, Failure};
use crate::sandbox::Host;
use crate::shares::Shares;
use crate::store::{KeyHold, RootId, Snapshot};
use crate::units::MIB;
use crate::vault::Author;

pub const BASE: &str = "base";
pub const DEFAULT_USER: &str = "user";
pub const DEFAULT_SHAPE: Shape = Shape {
    vcpu: 1,
    memory_mib: 512,
    disk_mib: 4096,
};

/// The host name of a guest that is no sandbox yet.
const GUEST_NAME: &str = "template";

/// For one tenant's creates, on one node.
const BOOTS_AT_ONCE: usize = 4;

/// Held for a boot. It keeps when the last one failed, and why.
type Turn = tokio::sync::Mutex<Option<(Instant, Failure)>>;

pub struct Templates {
    host: Arc<Host>,
    /// Lets creates that need the same boot share it, or its failure.
    booting: Mutex<HashMap<String, Weak<Turn>>>,
    /// Apart from a tenant's share of starts, since a start command may take half an hour.
    boots: Shares,
}

impl Release {
    /// What its sandboxes get unless they ask for another.
    pub fn shape(&self) -> Shape {
        self.settings.shape.unwrap_or(DEFAULT_SHAPE)
    }
}

impl Templates {
    pub fn new(host: Arc<Host>) -> Self {
        Self {
            host,
            booting: Mutex::default(),
            boots: Shares::new(BOOTS_AT_ONCE),
        }
    }

    /// As `viewer` sees it: its own template, or else a shared one.
    pub async fn find(
        &self,
        viewer: Owner,
        reference: &Reference,
    ) -> Result<Option<Release>, Failure> {
        let (catalog, name) = (&self.host.catalog, &reference.name);
        Ok(match &reference.version {
            Version::Tag(tag) => catalog.tagged_release(viewer, name, tag).await?,
            Version::Digest(digest) => catalog.named_release(viewer, name, digest).await?,
        })
    }

    fn new_release(
        &self,
        owner: Owner,
        name: &str,
        root: RootId,
        disk_bytes: u64,
        settings: &ReleaseSettings,
    ) -> Release {
        // A root never changes and its id is never reused, so the id stands for its content.
        let digest = digest(&SHA256, root.to_string().as_bytes());
        Release {
            owner,
            name: name.into(),
            digest: format!("sha256:{}", hex::encode(digest)),
            root,
            settings: settings.clone(),
            disk_mib: disk_bytes.div_ceil(MIB).try_into().unwrap_or(u32::MAX),
            added_bytes: 0,
            created_at: self.host.catalog.clock().now(),
        }
    }

    async fn open_release(&self, digest: &str) -> Result<Arc<Snapshot>, Failure> {
        let root = || async {
            let release = self.host.catalog.release(digest).await?;
            Ok(release.map(|release| release.root))
        };
        let opened = self.open(root).await?;
        opened.ok_or_else(|| Failure::not_found("template", digest))
    }

    /// Opens the root that `find` gives. Compaction may replace that before it is pinned.
    async fn open<F: Future<Output = Result<Option<RootId>, CatalogError>>>(
        &self,
        find: impl Fn() -> F,
    ) -> Result<Option<Arc<Snapshot>>, Failure> {
        let mut missed = None;
        loop {
            let root = self.host.catalog.insist(&find).await?;
            let Some(root) = root.filter(|root| missed != Some(*root)) else {
                return Ok(None);
            };
            match self.host.vault.open_root(root).await {
                Err(gone) if gone.code == Code::NotFound => missed = Some(root),
                opened => return opened.map(Some),
            }
        }
    }

    /// Who writes `owner`'s templates, and a tenant's key.
    async fn author(&self, owner: Owner) -> Result<(Author, Option<KeyHold>), Failure> {
        let hold = match owner {
            Some(tenant) => Some(self.host.vault.hold_key(tenant).await?),
            None => None,
        };
        let author = Author {
            key: (hold.as_ref()).map_or(self.host.vault.platform_key, |hold| hold.id),
            tenant: owner.map(String::from).unwrap_or_default(),
            sandbox: GUEST_NAME.into(),
            generation: 0,
        };
        Ok((author, hold))
    }
}

/// What a release's root says of itself. A recovery takes the settings from here.
pub fn release_attributes(name: &str, settings: &ReleaseSettings) -> Value {
    json!({ "kind": "release", "template": name, "settings": settings })
}

/// Drops `work`, with its VMs, once the key is revoked.
async fn unless_revoked<T>(
    key: Option<&KeyHold>,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    tokio::select! {
        biased;
        Some(why) = async { Some(key?.revoked().await) } => Err(why.into()),
        done = work => done,
    }
}
