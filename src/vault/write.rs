//! Writes a root: register the upload, write packs and then the root, commit.
//!
//! A failure at any step leaves at worst garbage. The commit is never left in doubt: it is repeated
//! until the catalog says yes or no.

use std::sync::Arc;

use super::pins::Pin;
use super::{Vault, blocking};
use crate::catalog::{CatalogError, Term, Upload};
use crate::failure::Failure;
use crate::keys::KeyId;
use crate::store::{
    Draft, Image, ImageChange, PackId, PageIndex, PageSource, Priority, RootMeta, Snapshot, Written,
};

/// How many of a tenant's newest packs a large write is compared with.
const HINTED_PACKS: u32 = 64;

/// Each try forgets some collected packs, and may then find the same pages in others.
const MOST_TRIES: u32 = 16;

/// Whose root it is.
#[derive(Clone)]
pub struct Author {
    pub key: KeyId,
    pub tenant: String,
    pub sandbox: String,
    pub generation: u64,
}

/// What a root holds beyond its base.
#[derive(Clone, Default)]
pub struct Contents {
    pub base: Option<Arc<Snapshot>>,
    pub images: Vec<(Image, u64, Arc<dyn PageSource + Send>)>,
    /// The base's images that it leaves out.
    pub without: Vec<Image>,
    pub device_state: Vec<u8>,
    pub hot: Vec<(Image, PageIndex)>,
    pub gather_hot: bool,
    pub warm: Vec<(Image, PageIndex)>,
    /// Packs beside the base's that probably hold many of its pages.
    pub kin: Vec<PackId>,
    /// Whether a guest stands still until it is written.
    pub urgent: bool,
    /// Whether a guest is to start from it at once.
    pub awaited: bool,
    pub sequence: u64,
    /// Says what the root is to anyone who has the bucket but no catalog.
    pub attributes: serde_json::Value,
}

impl Vault {
    /// Writes `contents`, and has `commit` record them, which must be safe to repeat. The result is pinned.
    pub async fn write<F: Future<Output = Result<(), CatalogError>>>(
        &self,
        author: &Author,
        contents: Contents,
        commit: impl Fn(Upload) -> F,
    ) -> Result<Written, Failure> {
        let mut tries = 0;
        loop {
            tries += 1;
            let term = self.lease.term()?;
            let (written, upload, pin) =
                self.upload(&term, author.clone(), contents.clone()).await?;
            match self.catalog.insist(|| commit(upload.clone())).await {
                Ok(()) => {
                    self.pins.committed(term, upload);
                    self.adopt(&written.snapshot, pin);
                    return Ok(written);
                }
                Err(refusal) => {
                    let own = upload.new_packs.iter().map(|(pack, _)| *pack);
                    self.store.forget_packs(&own.collect::<Vec<_>>());
                    match refusal {
                        // The base is pinned, so these are packs that the write merely found pages in.
                        CatalogError::PacksGone(packs) if tries < MOST_TRIES => {
                            tracing::info!(
                                packs = packs.len(),
                                "writing again, without packs that are being collected"
                            );
                            self.store.forget_packs(&packs);
                            self.commit_again(&packs).await?;
                        }
                        refusal => return Err(refusal.into()),
                    }
                }
            }
        }
    }

    /// A standby that took over may lack the last commit. What stands on that could then never be saved again.
    async fn commit_again(&self, unknown: &[PackId]) -> Result<(), CatalogError> {
        // Their pins have kept them, unless their term has ended, and then the catalog refuses.
        for (term, upload) in self.pins.that_wrote(unknown) {
            self.catalog
                .register_upload(upload.id, upload.key, &term)
                .await?;
            tracing::error!(root = %upload.root, "the catalog has lost a commit; is its replication synchronous?");
            self.catalog.commit_upload(&upload).await?;
        }
        Ok(())
    }

    /// Writes a root that only its pin keeps, for a later one to build on.
    pub async fn write_interim(
        &self,
        author: &Author,
        contents: Contents,
    ) -> Result<Written, Failure> {
        let commit = |upload| async move { self.catalog.commit_upload(&upload).await };
        self.write(author, contents, commit).await
    }

    async fn upload(
        &self,
        term: &Term,
        author: Author,
        contents: Contents,
    ) -> Result<(Written, Upload, Arc<Pin>), Failure> {
        let (pin, key) = (self.new_pin(), author.key);
        self.catalog.register_upload(pin.id, key, term).await?;
        let recent = self.catalog.recent_packs(key, HINTED_PACKS).await?;
        let hints = [&contents.kin[..], &recent].concat();
        let (store, shared_key, writing) = (self.store.clone(), self.platform_key, pin.clone());
        let written = blocking(move || {
            let changes: Vec<_> = (contents.images.iter())
                .map(|(image, len, source)| ImageChange {
                    image: *image,
                    len: *len,
                    source: &**source,
                })
                .collect();
            let draft = Draft {
                upload: writing.id,
                key,
                shared_key,
                meta: RootMeta {
                    tenant: author.tenant,
                    sandbox: author.sandbox,
                    generation: author.generation,
                    sequence: contents.sequence,
                    attributes: contents.attributes,
                },
                base: contents.base.as_deref(),
                changes: &changes,
                without: &contents.without,
                device_state: &contents.device_state,
                hot: &contents.hot,
                gather_hot: contents.gather_hot,
                warm: &contents.warm,
                hurried: contents.urgent || contents.awaited,
                hints: &hints,
            };
            let priority = if contents.urgent {
                Priority::Suspend
            } else {
                Priority::Checkpoint
            };
            priority.apply(|| store.write(draft))
        })
        .await?;
        let upload = Upload {
            id: pin.id,
            key,
            root: written.snapshot.root(),
            root_bytes: written.snapshot.root_bytes(),
            new_packs: written.new_packs.clone(),
            needs: written.snapshot.packs(),
            logical_bytes: written.logical_bytes,
            added_bytes: written.added_bytes,
        };
        Ok((written, upload, pin))
    }
}
