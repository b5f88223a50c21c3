//! Compaction: moves what is still needed out of packs that are mostly dead.
//!
//! A [`Survey`] says how much of some packs a set of roots needs. A rewrite copies that much of the
//! chosen ones into new packs, and writes a replacement for each root that needed them. It deletes
//! nothing, and a root that was left out of the survey only keeps its old packs alive.
//!
//! Both go through the trees of all the roots together, a level at a time and in stored order. So
//! a shared node is read once, what was shared stays shared, and requests are few and large. They
//! keep a few dozen bytes for each node and each moved item, and only a batch of contents.

mod items;
mod nodes;
mod outputs;
mod rewrite;
mod survey;

use std::sync::Arc;

pub use rewrite::{Replacement, Rewritten};
pub use survey::{PackUsage, Survey};

use super::cache::Cache;
use super::format::frame::Location;
use super::format::node::Node;
use super::format::root::PackTable;
use super::frames::Frames;
use super::tree::TreeReader;
use super::{PackId, RootId, Store, StoreError};
use crate::keys::KeyId;

/// How many items are fetched, and held, at a time.
const BATCH: usize = 1024;

/// How many roots are fetched or uploaded at once.
const PARALLEL_ROOTS: usize = 16;

impl Store {
    /// Finds how much `roots` need of `packs`, which go from the oldest, reading only nodes and
    /// indexes. It passes over packs that are not under `key`, and roots that have left the bucket.
    pub fn survey(
        &self,
        key: KeyId,
        roots: &[RootId],
        packs: &[PackId],
    ) -> Result<Survey, StoreError> {
        Survey::take(self.aside(), key, roots, packs)
    }

    /// The same bucket behind small caches of its own, which leave the node's to its guests.
    fn aside(&self) -> Self {
        let (bucket, keyring) = (self.bucket.clone(), self.keyring.clone());
        let cache = Arc::new(Cache::in_memory());
        Self {
            frames: Arc::new(Frames::new(bucket, keyring, cache.clone())),
            cache,
            dedup: Arc::default(),
            ..self.clone()
        }
    }
}

fn reader<'a>(store: &'a Store, packs: &'a PackTable) -> TreeReader<'a> {
    let frames = &*store.frames;
    TreeReader { frames, packs }
}

fn read_nodes(reader: TreeReader<'_>, batch: &[Location]) -> Result<Vec<Arc<Node>>, StoreError> {
    reader.frames.prefetch(batch.iter().map(|at| at.frame))?;
    batch.iter().map(|at| reader.node(*at)).collect()
}
