//! A real MinIO on loopback, with one bucket.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3Builder;
use parking_lot::Mutex;
use reqwest::Method;

use super::{Api, provided, wait_until};

pub const BUCKET: &str = "sessions";
pub const PREFIX: &str = "fleet";
pub const DOMAIN: &str = "minio.test";
pub const REGION: &str = "us-east-1";
pub const USER: &str = "thawbox";
pub const PASSWORD: &str = "the-password-of-the-system-tests";

pub struct Minio {
    pub address: SocketAddr,
    dir: PathBuf,
    child: Mutex<Option<Child>>,
}

impl Minio {
    pub fn start(dir: &Path) -> Self {
        // MinIO takes a folder on its drive for a bucket.
        fs::create_dir_all(dir.join("minio").join(BUCKET)).unwrap();
        let minio = Self {
            address: super::free_address(),
            dir: dir.into(),
            child: Mutex::default(),
        };
        minio.start_again();
        minio
    }

    /// As in a crash.
    pub fn stop(&self) {
        if let Some(mut child) = self.child.lock().take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    pub fn start_again(&self) {
        let Self { address, dir, .. } = self;
        let log = File::create(dir.join("minio.log")).unwrap();
        let child = Command::new(provided("THAWBOX_MINIO"))
            .args(["server", "--quiet", "--address", &address.to_string()])
            .arg(dir.join("minio"))
            .env_clear()
            .env("HOME", dir)
            .envs([
                ("MINIO_ROOT_USER", USER),
                ("MINIO_ROOT_PASSWORD", PASSWORD),
                ("MINIO_DOMAIN", DOMAIN),
                ("MINIO_UPDATE", "off"),
                ("MINIO_BROWSER", "off"),
            ])
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap();
        let mut slot = self.child.lock();
        let child = slot.insert(child);
        let api = Api::new(&format!("http://{address}"), "");
        wait_until("MinIO to be ready", || {
            assert_eq!(child.try_wait().unwrap(), None, "MinIO exited");
            let health = api.anonymous(Method::GET, "/minio/health/cluster").send();
            health.is_ok_and(|reply| reply.status() == 200)
        });
    }

    fn client(&self) -> impl ObjectStoreExt {
        AmazonS3Builder::new()
            .with_endpoint(format!("http://{}", self.address))
            .with_allow_http(true)
            .with_region(REGION)
            .with_bucket_name(BUCKET)
            .with_access_key_id(USER)
            .with_secret_access_key(PASSWORD)
            .with_unsigned_payload(true)
            .build()
            .unwrap()
    }

    /// Begins a multipart upload, and never ends it.
    pub fn abandon_upload(&self, name: &str) {
        let (bucket, key) = (self.client(), format!("{PREFIX}/{name}").into());
        let runtime = tokio::runtime::Runtime::new().unwrap();
        drop(runtime.block_on(bucket.put_multipart(&key)).unwrap());
    }

    /// Stores each file under its name.
    pub fn upload(&self, files: impl Iterator<Item = (PathBuf, PathBuf)>) {
        let bucket = self.client();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        for (name, file) in files {
            let key = format!("{PREFIX}/{}", name.display()).into();
            let upload = bucket.put(&key, fs::read(file).unwrap().into());
            runtime.block_on(upload).unwrap();
        }
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.stop();
    }
}
