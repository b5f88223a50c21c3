//! What a node lends to every sandbox, and the one way that they write to the bucket.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::memory::Memory;
use crate::catalog::{Catalog, Upload};
use crate::failure::{Code, Failure};
use crate::guest::initramfs::AgentArchive;
use crate::keys::KeyId;
use crate::store::{
    Draft, Image, ImageChange, PageIndex, PageSource, RootId, RootMeta, Snapshot, Store, Written,
};
use crate::vmm::{self, Hypervisors};
use crate::volume::{Claim, NoRoom, Volumes};

/// How many of a tenant's newest packs a large write is compared with.
const HINTED_PACKS: u32 = 64;

pub struct Host {
    pub node: String,
    pub catalog: Catalog,
    pub store: Store,
    /// Whether the store is a directory on the volumes' disk, where a spill needs room before it makes any.
    pub store_shares_disk: bool,
    pub volumes: Volumes,
    pub hypervisors: Hypervisors,
    pub memory: Memory,
    pub agent: AgentArchive,
    /// Holds a folder for each VM.
    pub vms_dir: PathBuf,
    /// Seals shared templates.
    pub platform_key: KeyId,
}

/// Whose root it is.
#[derive(Clone)]
pub struct Author {
    pub key: KeyId,
    pub tenant: String,
    pub sandbox: String,
    pub generation: u64,
}

/// What a root holds beyond its base.
#[derive(Default)]
pub struct Contents {
    pub base: Option<Arc<Snapshot>>,
    pub images: Vec<(Image, u64, Arc<dyn PageSource + Send>)>,
    pub device_state: Vec<u8>,
    pub hot: Vec<(Image, PageIndex)>,
    pub gather_hot: bool,
    pub sequence: u64,
    /// Says what the root is to anyone who has the bucket but no catalog.
    pub attributes: serde_json::Value,
}

impl Host {
    pub async fn open(&self, root: RootId) -> Result<Arc<Snapshot>, Failure> {
        let store = self.store.clone();
        blocking(move || store.open_snapshot(root)).await
    }

    /// Registers an upload and writes it. It counts for nothing until the caller commits it.
    pub async fn write(
        &self,
        author: &Author,
        contents: Contents,
    ) -> Result<(Written, Upload), Failure> {
        let upload = self.catalog.register_upload(author.key, &self.node).await?;
        let hints = self.catalog.recent_packs(author.key, HINTED_PACKS).await?;
        let (store, shared_key) = (self.store.clone(), self.platform_key);
        let Author {
            key,
            tenant,
            sandbox,
            generation,
        } = author.clone();
        let written = blocking(move || {
            let changes: Vec<_> = (contents.images.iter())
                .map(|(image, len, source)| ImageChange {
                    image: *image,
                    len: *len,
                    source: &**source,
                })
                .collect();
            store.write(Draft {
                upload,
                key,
                shared_key,
                meta: RootMeta {
                    tenant,
                    sandbox,
                    generation,
                    sequence: contents.sequence,
                    attributes: contents.attributes,
                },
                base: contents.base.as_deref(),
                changes: &changes,
                without: &[],
                device_state: &contents.device_state,
                hot: &contents.hot,
                gather_hot: contents.gather_hot,
                hints: &hints,
            })
        })
        .await?;
        let packs = written.new_packs.clone();
        Ok((written, Upload { id: upload, packs }))
    }

    /// Whether there is room for `claim`, once the cache has given up what it must.
    pub fn make_room(&self, claim: Claim) -> Result<(), NoRoom> {
        let space = self.volumes.space();
        let growth = space.allow(Claim::Growth);
        self.store.set_cache_filling(growth.is_ok());
        if let Err(no_room) = growth {
            tokio::task::block_in_place(|| self.store.evict_cache(no_room.shortfall()));
        }
        space.allow(claim)
    }

    /// Ends the VMs that have a folder in `vms_dir`, whoever started them.
    pub fn clear_vms(vms_dir: &Path) -> io::Result<()> {
        std::fs::create_dir_all(vms_dir)?;
        std::fs::read_dir(vms_dir)?.try_for_each(|entry| vmm::clear_leftovers(&entry?.path()))
    }
}

/// Runs the store's blocking calls away from the async runtime.
pub async fn blocking<T: Send + 'static, E: Into<Failure> + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, Failure> {
    let span = tracing::Span::current();
    let done = tokio::task::spawn_blocking(move || span.in_scope(work)).await;
    done.map_err(|panic| Code::Internal.because(panic))?
        .map_err(Into::into)
}
