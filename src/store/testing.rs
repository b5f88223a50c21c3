//! A store over a temporary directory, for the tests of this module and of those above it.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use tempfile::TempDir;

pub use super::keyring::testing::{FakeVault, Mood};
use super::{
    Bucket, BucketConfig, CacheConfig, Draft, Image, ImageChange, PAGE_SIZE, Page, PageIndex,
    PageSource, RootMeta, Snapshot, Store, StoreError, UploadId, Written,
};
use crate::ids::FleetId;
use crate::keys::{KeyId, MasterKey};

pub struct TestStore {
    pub store: Store,
    /// A tenant's key.
    pub key: KeyId,
    pub shared_key: KeyId,
    pub fleet: FleetId,
    pub dir: TempDir,
}

impl TestStore {
    pub fn new() -> Self {
        let (dir, fleet) = (tempfile::tempdir().unwrap(), FleetId::generate());
        let store = open(dir.path(), fleet, "master.key", "cache", 1 << 30).unwrap();
        Self {
            key: store.create_key("tenant").unwrap(),
            shared_key: store.create_key("platform").unwrap(),
            store,
            fleet,
            dir,
        }
    }

    /// Renaming this directory takes the bucket away.
    pub fn bucket_dir(&self) -> PathBuf {
        self.dir.path().join("bucket")
    }

    /// Another node on the same bucket, with an empty cache.
    pub fn fresh_node(&self) -> Store {
        let cache = format!("cache-{}", UploadId::generate());
        open(self.dir.path(), self.fleet, "master.key", &cache, 1 << 30).unwrap()
    }

    /// A checkpoint under the tenant's key, with nothing else set.
    pub fn draft<'a>(
        &self,
        base: Option<&'a Snapshot>,
        changes: &'a [ImageChange<'a>],
    ) -> Draft<'a> {
        Draft {
            upload: UploadId::generate(),
            key: self.key,
            shared_key: self.shared_key,
            meta: RootMeta::default(),
            base,
            changes,
            without: &[],
            device_state: &[],
            hot: &[],
            gather_hot: false,
            warm: &[],
            hurried: false,
            hints: &[],
        }
    }

    /// Writes a snapshot that is `base` with each of these images replaced.
    pub fn write(&self, base: Option<&Snapshot>, images: &[(Image, &[u8])]) -> Written {
        let sources: Vec<_> = images.iter().map(|(_, bytes)| Pages::of(bytes)).collect();
        let changes: Vec<_> = (images.iter().zip(&sources))
            .map(|((image, bytes), source)| source.change(*image, bytes.len() as u64))
            .collect();
        self.store.write(self.draft(base, &changes)).unwrap()
    }
}

/// Opens the bucket in `dir`, with the master key file and the cache of these names.
pub fn open(
    dir: &std::path::Path,
    fleet: FleetId,
    master: &str,
    cache: &str,
    max_bytes: u64,
) -> Result<Store, StoreError> {
    let bucket = Bucket::connect(&BucketConfig {
        url: format!("file://{}/bucket", dir.display()),
        ..BucketConfig::default()
    })?;
    let master = MasterKey::create(&dir.join(master))?;
    let cache = CacheConfig {
        dir: dir.join(cache),
        max_bytes,
    };
    let opening = Store::open(bucket, master, fleet, cache);
    futures::executor::block_on(tokio::task::unconstrained(opening))
}

/// Changed pages, held in memory.
#[derive(Default)]
pub struct Pages(pub BTreeMap<u64, Vec<u8>>);

impl Pages {
    /// Every page of `bytes`.
    pub fn of(bytes: &[u8]) -> Self {
        Self((0..).zip(bytes.chunks(PAGE_SIZE).map(Vec::from)).collect())
    }

    pub fn change(&self, image: Image, len: u64) -> ImageChange<'_> {
        ImageChange {
            image,
            len,
            source: self,
        }
    }
}

impl PageSource for Pages {
    fn pages(&self) -> Vec<PageIndex> {
        self.0.keys().copied().map(PageIndex).collect()
    }

    fn read(&self, index: PageIndex, page: &mut Page) -> io::Result<()> {
        let bytes = &self.0[&index.0];
        page[..bytes.len()].copy_from_slice(bytes);
        page[bytes.len()..].fill(0);
        Ok(())
    }
}

/// Incompressible bytes that depend only on `seed`.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    let mut hasher = blake3::Hasher::new();
    hasher.update(&seed.to_le_bytes());
    hasher.finalize_xof().fill(&mut bytes);
    bytes
}
