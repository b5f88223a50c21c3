//! A store, a catalog and a master key that belong to one test.
//!
//! A first start imports and boots the template, which is slow. So one seed
//! fleet does that once in a run, and each test gets a copy of it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use walkdir::WalkDir;

use super::minio::{self, Minio};
use super::node::{Launch, Node};
use super::proxy::Proxy;
use super::scratch::{Scratch, run_dir};
use super::{API_KEY, Hypervisor, provided};

static SEED: LazyLock<PathBuf> = LazyLock::new(|| {
    let fleet = Fleet::empty();
    assert!(fleet.start("seed").stop().success());
    let seed = run_dir().join("seed");
    fs::rename(fleet.shared_dir(), &seed).unwrap();
    seed
});

pub struct Fleet {
    s3: Option<(Proxy, Minio)>,
    scratch: Arc<Scratch>,
}

impl Fleet {
    /// A fleet over a directory store that already has the template.
    pub fn new() -> Self {
        let fleet = Self::empty();
        for (name, source) in files_under(&SEED) {
            let copy = fleet.shared_dir().join(&name);
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            if name.starts_with("store") {
                // Objects never change, so tests can share them.
                fs::hard_link(source, copy).unwrap();
            } else {
                fs::copy(source, copy).unwrap();
            }
        }
        fleet
    }

    /// The same over MinIO, which nodes reach through [`Fleet::proxy`].
    pub fn on_s3() -> Self {
        let mut fleet = Self::new();
        let minio = Minio::start(fleet.dir());
        minio.upload(files_under(&fleet.store_dir()));
        fs::remove_dir_all(fleet.store_dir()).unwrap();
        fleet.s3 = Some((Proxy::start(minio.address), minio));
        fleet
    }

    /// A fleet that no node has started yet.
    pub fn empty() -> Self {
        // Tests add addresses and mounts, which must not be the host's.
        let routes = fs::read_to_string("/proc/net/route").unwrap();
        assert!(
            routes.lines().count() <= 1,
            "this is not a private network: run these tests with `sudo scripts/test`"
        );
        let fleet = Self {
            s3: None,
            scratch: Arc::new(Scratch::new()),
        };
        fs::create_dir(fleet.shared_dir()).unwrap();
        fleet
    }

    /// A folder for the test's own files.
    pub fn dir(&self) -> &Path {
        self.scratch.path()
    }

    pub fn data_dir(&self, node: &str) -> PathBuf {
        self.dir().join(node)
    }

    pub fn store_dir(&self) -> PathBuf {
        self.shared_dir().join("store")
    }

    pub fn master_key_file(&self) -> PathBuf {
        self.shared_dir().join("master.key")
    }

    fn shared_dir(&self) -> PathBuf {
        self.dir().join("shared")
    }

    /// The size of each object in a directory store.
    pub fn objects(&self) -> BTreeMap<PathBuf, u64> {
        files_under(&self.store_dir())
            .map(|(_, path)| (path.clone(), path.metadata().unwrap().len()))
            .collect()
    }

    pub fn proxy(&self) -> &Proxy {
        &self.s3.as_ref().expect("the fleet is not on S3").0
    }

    /// Starts a node and waits until it is ready.
    pub fn start(&self, name: &str) -> Node {
        self.node(name).start()
    }

    /// A node of this fleet, with options that the test may still change.
    pub fn node(&self, name: &str) -> Launch {
        let catalog = self.shared_dir().join("catalog.db");
        let hypervisor = Hypervisor::under_test();
        let mut launch = Launch::new(self.scratch.clone(), name, self.data_dir(name))
            .env("THAWBOX_ADMIN_KEY", API_KEY)
            .flag("listen", "127.0.0.1:0")
            // Warm VMs would take the cores, and be counted among a test's own.
            .flag("pool-limit", "0")
            .flag("catalog", format!("sqlite://{}", catalog.display()))
            .flag("master-key-file", self.master_key_file())
            .flag("base-image-dir", provided("THAWBOX_TEST_BASE_IMAGE"))
            .flag("vmm", hypervisor.name());
        for (variable, program) in hypervisor.variables() {
            launch = launch.env(variable, program);
        }
        match &self.s3 {
            None => launch.flag("store", format!("file://{}", self.store_dir().display())),
            Some((proxy, _)) => launch
                .flag("store", format!("s3://{}/{}", minio::BUCKET, minio::PREFIX))
                .flag("s3-endpoint", format!("http://{}", proxy.address))
                .flag("s3-region", minio::REGION)
                .env("AWS_ACCESS_KEY_ID", minio::USER)
                .env("AWS_SECRET_ACCESS_KEY", minio::PASSWORD),
        }
    }

    /// A node that puts the bucket in the host name.
    pub fn virtual_hosted_node(&self, name: &str) -> Launch {
        let port = self.proxy().address.port();
        self.node(name)
            .flag("s3-endpoint", format!("http://{}:{port}", minio::DOMAIN))
            .env("THAWBOX_S3_VIRTUAL_HOSTED", "true")
            .resolving(format!("{}.{}", minio::BUCKET, minio::DOMAIN))
    }
}

/// Each file's path within `dir`, and its whole path.
fn files_under(dir: &Path) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let entries = WalkDir::new(dir).into_iter().map(Result::unwrap);
    entries
        .filter(|entry| entry.file_type().is_file())
        .map(move |file| {
            (
                file.path().strip_prefix(dir).unwrap().into(),
                file.into_path(),
            )
        })
}
