//! A real MinIO on loopback, with one bucket.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3Builder;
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
    child: Child,
}

impl Minio {
    pub fn start(dir: &Path) -> Self {
        // MinIO takes a folder on its drive for a bucket.
        let drive = dir.join("minio");
        fs::create_dir_all(drive.join(BUCKET)).unwrap();
        let address = super::free_address();
        let log = File::create(dir.join("minio.log")).unwrap();
        let child = Command::new(provided("THAWBOX_MINIO"))
            .args(["server", "--quiet", "--address", &address.to_string()])
            .arg(drive)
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
        let mut minio = Self { address, child };
        let api = Api::new(&format!("http://{address}"), "");
        wait_until("MinIO to be ready", || {
            assert_eq!(minio.child.try_wait().unwrap(), None, "MinIO exited");
            let health = api.anonymous(Method::GET, "/minio/health/cluster").send();
            health.is_ok_and(|reply| reply.status() == 200)
        });
        minio
    }

    /// Stores each file under its name.
    pub fn upload(&self, files: impl Iterator<Item = (PathBuf, PathBuf)>) {
        let bucket = AmazonS3Builder::new()
            .with_endpoint(format!("http://{}", self.address))
            .with_allow_http(true)
            .with_region(REGION)
            .with_bucket_name(BUCKET)
            .with_access_key_id(USER)
            .with_secret_access_key(PASSWORD)
            .with_unsigned_payload(true)
            .build()
            .unwrap();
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
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
