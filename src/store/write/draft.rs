//! What a caller asks the store to write, and the checks that come before any upload.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::keys::KeyId;
use crate::store::format::frame::MAX_PLAIN_LEN;
use crate::store::format::root::{MAX_IMAGE_LEN, Root, Tree};
use crate::store::format::wire::narrow;
use crate::store::{
    Image, PackId, Page, PageIndex, PageSource, RootMeta, Snapshot, StoreError, UploadId,
};

/// Leaves room for the rest of the root.
const MAX_DEVICE_STATE: usize = MAX_PLAIN_LEN / 2;

pub struct ImageChange<'a> {
    pub image: Image,
    /// At least the base's length. What is added is zero, unless `source` has it.
    pub len: u64,
    pub source: &'a dyn PageSource,
}

pub struct Draft<'a> {
    pub upload: UploadId,
    pub key: KeyId,
    /// The platform's key, whose pages every tenant may share.
    pub shared_key: KeyId,
    pub meta: RootMeta,
    /// The parent. Its images that `changes` does not name are inherited.
    pub base: Option<&'a Snapshot>,
    pub changes: &'a [ImageChange<'a>],
    /// Images of the base that are not inherited.
    pub without: &'a [Image],
    pub device_state: &'a [u8],
    /// Pages newly seen to be needed by a resume, in order of first use.
    pub hot: &'a [(Image, PageIndex)],
    /// Whether to bring the hot pages and their nodes into runs, for a snapshot that will wake.
    pub gather_hot: bool,
    /// Pages that are only guessed to be needed. They are gathered too, but not inherited.
    pub warm: &'a [(Image, PageIndex)],
    /// Whether its time matters more than a few percent of its bytes.
    pub hurried: bool,
    /// The tenant's recent packs, most promising first, which a large write deduplicates against.
    pub hints: &'a [PackId],
}

#[derive(Debug)]
pub struct Written {
    pub snapshot: Arc<Snapshot>,
    /// Each with its size in bytes.
    pub new_packs: Vec<(PackId, u64)>,
    /// All bytes uploaded, the root's included.
    pub added_bytes: u64,
    pub logical_bytes: u64,
}

/// An `ImageChange` whose pages are known to be in order and inside the image.
pub struct Change<'a> {
    image: Image,
    len: u64,
    source: &'a dyn PageSource,
    pub pages: Vec<PageIndex>,
}

impl Change<'_> {
    /// Fills each of `pages` with the page that `indexes`, which ascend, has in its place.
    pub fn read(&self, indexes: &[PageIndex], mut pages: &mut [Page]) -> Result<(), StoreError> {
        let image = self.image;
        for run in indexes.chunk_by(|a, b| a.0 + 1 == b.0) {
            let pages = pages.split_off_mut(..run.len()).expect("each has a place");
            let read = self.source.read_run(run[0], pages);
            read.map_err(|cause| StoreError::Source { image, cause })?;
            // If the image grows later, what lay past its end must read as zeros.
            let bytes = pages.as_flattened_mut();
            let inside = (self.len - run[0].offset()).min(bytes.len() as u64);
            bytes[narrow::<usize, _>(inside)..].fill(0);
        }
        Ok(())
    }
}

/// A draft's images, checked against its base.
pub struct Plan<'a> {
    pub changes: BTreeMap<Image, Change<'a>>,
    /// The base's trees with their new lengths, and an empty one for each new image.
    pub trees: BTreeMap<Image, Tree>,
}

impl<'a> Draft<'a> {
    pub(super) fn plan(&self, base: &Root) -> Result<Plan<'a>, StoreError> {
        let invalid = |what: String| Err(StoreError::InvalidDraft(what));
        let mut keys = base.packs.values().map(|pack| pack.info.header.key());
        if let Some(key) = keys.find(|key| ![self.key, self.shared_key].contains(key)) {
            return invalid(format!("its base is under another tenant's key, {key}"));
        }
        if self.device_state.len() > MAX_DEVICE_STATE {
            return invalid(format!("its device state exceeds {MAX_DEVICE_STATE} bytes"));
        }
        let (mut changes, mut trees) = (BTreeMap::new(), base.trees.clone());
        trees.retain(|image, _| !self.without.contains(image));
        for &ImageChange { image, len, source } in self.changes {
            if self.without.contains(&image) {
                return invalid(format!("it both changes and drops the {image} image"));
            }
            let tree = trees.entry(image).or_default();
            if !(tree.len..=MAX_IMAGE_LEN).contains(&len) {
                let old = tree.len;
                return invalid(format!(
                    "the {image} image cannot go from {old} to {len} bytes"
                ));
            }
            tree.len = len;
            let pages = source.pages();
            let inside = pages.last().is_none_or(|last| last.0 < tree.pages());
            if !inside || !pages.is_sorted_by(|a, b| a < b) {
                return invalid(format!(
                    "the {image} image's pages are out of order or range"
                ));
            }
            let change = Change {
                image,
                len,
                source,
                pages,
            };
            if changes.insert(image, change).is_some() {
                return invalid(format!("it names the {image} image twice"));
            }
        }
        Ok(Plan { changes, trees })
    }
}
