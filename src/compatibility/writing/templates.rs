//! The shared template, and what it has in common with a tenant's.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Writer;
use crate::catalog::{Owner, PoolKey, PoolSize, Release, ReleaseSettings, Upload};
use crate::compatibility::guest::BOOT_VARIANT;
use crate::compatibility::images::{Images, page};
use crate::compatibility::node::fingerprint;
use crate::store::{Image, PAGE_SIZE, PageIndex, RootId, Snapshot};
use crate::template::{BASE, DEFAULT_SHAPE, LATEST, release_attributes};
use crate::units::MIB;
use crate::vault::{Author, Contents};

impl Writer<'_> {
    pub(super) async fn base_template(&mut self) -> Release {
        let (vault, catalog) = (&self.node.vault, self.node.catalog());
        let mut images = Images::default();
        // A tree of four levels. Its first pages fill a whole leaf, and several frames.
        images.resize(Image::Disk, 4096 * MIB);
        images.fill(
            Image::Disk,
            (0..70).chain([5000, 300_000, (1 << 20) - 1]),
            1,
        );
        // It ends within a page.
        images.resize(Image::Kernel, 2 * PAGE_SIZE as u64 + 100);
        images.fill(Image::Kernel, 0..3, 2);
        images.pages(Image::Kernel).get_mut(&2).unwrap()[100..].fill(0);
        images.resize(Image::Modules, PAGE_SIZE as u64);
        images.fill(Image::Modules, [0], 3);

        let (author, settings) = (self.author(None), ReleaseSettings::default());
        let contents = Contents {
            attributes: release_attributes(BASE, &settings),
            ..images.contents(None)
        };
        let release = |root| self.release(None, BASE, root, &settings);
        let commit = |upload: Upload| async move {
            let release = release(upload.root);
            catalog.add_release(&release, LATEST, &upload).await
        };
        let disk = vault.write(&author, contents, commit).await.unwrap();
        let release = release(disk.snapshot.root());
        self.expect("release of base", &images);

        let (contents, digest) = (self.boot(&release, &disk.snapshot), &release.digest);
        let commit =
            |upload: Upload| async move { catalog.add_boot(digest, BOOT_VARIANT, &upload).await };
        vault.write(&author, contents, commit).await.unwrap();
        let pool = PoolKey {
            owner: None,
            template: "base:latest".into(),
            shape: DEFAULT_SHAPE,
        };
        let size = PoolSize { min: 1, max: 4 };
        catalog.set_pool_size(&pool, size).await.unwrap();
        release
    }

    pub(super) fn boot(&mut self, release: &Release, disk: &Arc<Snapshot>) -> Contents {
        let mut images = Images::read(disk);
        images.resize(Image::Memory, 512 * MIB);
        images.fill(Image::Memory, (0..20).chain([4096, 131_071]), 4);
        // Memory repeats the disk, and itself.
        let cached = images.pages(Image::Disk)[&5].clone();
        let repeats = [(100, cached), (101, page(5)), (200, page(5))];
        images.pages(Image::Memory).extend(repeats);
        images.device_state = b"the devices after a boot".into();
        self.expect(format!("boot of {}", release.name), &images);
        Contents {
            hot: ([4096, 100].into_iter().chain(0..20))
                .map(|at| (Image::Memory, PageIndex(at)))
                .collect(),
            gather_hot: release.owner.is_none(),
            sequence: 2,
            attributes: boot_attributes(release),
            ..images.contents(Some(disk))
        }
    }

    pub(super) fn author(&self, owner: Owner) -> Author {
        Author {
            key: owner.map_or(self.node.vault.platform_key, |_| self.tenant.key),
            tenant: owner.map(String::from).unwrap_or_default(),
            sandbox: "template".into(),
            generation: 0,
        }
    }

    pub(super) fn release(
        &self,
        owner: Owner,
        name: &str,
        root: RootId,
        settings: &ReleaseSettings,
    ) -> Release {
        Release {
            owner,
            name: name.into(),
            digest: format!("sha256:{}", blake3::hash(name.as_bytes())),
            root,
            settings: settings.clone(),
            disk_mib: 4096,
            added_bytes: 1000,
            created_at: self.node.tick(),
        }
    }
}

fn boot_attributes(release: &Release) -> Value {
    json!({
        "kind": "boot",
        "template": release.name,
        "template_digest": release.digest,
        "shape": DEFAULT_SHAPE,
        "fingerprint": fingerprint(),
    })
}
