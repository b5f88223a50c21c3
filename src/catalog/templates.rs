//! Templates' releases, tags and booted snapshots. Where two nodes make the same one, the first stands.

use super::db::{Record, query};
use super::rows::Row;
use super::uploads::{self, Upload};
use super::{Catalog, Result, Shape};
use crate::store::RootId;

#[derive(Clone, Debug)]
pub struct Release {
    pub name: String,
    /// `sha256:` and 64 hex digits.
    pub digest: String,
    pub root: RootId,
    pub disk_mib: u32,
}

impl Release {
    /// `wanted`, with a disk that is large enough for this release.
    pub fn fit(&self, wanted: Shape) -> Shape {
        Shape {
            disk_mib: wanted.disk_mib.max(self.disk_mib),
            ..wanted
        }
    }
}

fn release(row: Record) -> Result<Release> {
    Ok(Release {
        name: row.text("name")?,
        digest: row.text("digest")?,
        root: row.text("root")?,
        disk_mib: row.number("disk_mib")?,
    })
}

impl Catalog {
    pub async fn tagged_release(&self, name: &str, tag: &str) -> Result<Option<Release>> {
        let row = query("SELECT releases.name, digest, root, disk_mib FROM tags JOIN releases USING (digest) WHERE tags.name = $1 AND tag = $2")
            .bind(name)
            .bind(tag);
        row.fetch_optional(&self.db).await?.map(release).transpose()
    }

    /// The release whose digest starts with `digest`, which holds no wildcard.
    pub async fn release(&self, digest: &str) -> Result<Option<Release>> {
        let row = query("SELECT name, digest, root, disk_mib FROM releases WHERE digest LIKE $1")
            .bind(format!("{digest}%"));
        row.fetch_optional(&self.db).await?.map(release).transpose()
    }

    /// Adds a release, and gives it `tag` unless another has that.
    pub async fn add_release(&self, release: &Release, tag: &str, upload: &Upload) -> Result<()> {
        let mut tx = self.begin().await?;
        uploads::commit(&mut tx, upload, None).await?;
        query("INSERT INTO releases (digest, name, root, disk_mib, created_at) VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING")
            .bind(&release.digest)
            .bind(&release.name)
            .bind(release.root.to_string())
            .bind(i64::from(release.disk_mib))
            .bind(self.now())
            .execute(&mut tx)
            .await?;
        query("INSERT INTO tags (name, tag, digest) VALUES ($1, $2, $3) ON CONFLICT DO NOTHING")
            .bind(&release.name)
            .bind(tag)
            .bind(&release.digest)
            .execute(&mut tx)
            .await?;
        tx.commit().await
    }

    pub async fn boot(&self, digest: &str, variant: &str) -> Result<Option<RootId>> {
        let row = query("SELECT root FROM boots WHERE digest = $1 AND variant = $2")
            .bind(digest)
            .bind(variant);
        row.fetch_optional(&self.db)
            .await?
            .map(|row| row.text("root"))
            .transpose()
    }

    pub async fn add_boot(
        &self,
        digest: &str,
        variant: &str,
        root: RootId,
        upload: &Upload,
    ) -> Result<()> {
        let mut tx = self.begin().await?;
        uploads::commit(&mut tx, upload, None).await?;
        query("INSERT INTO boots (digest, variant, root, created_at) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
            .bind(digest)
            .bind(variant)
            .bind(root.to_string())
            .bind(self.now())
            .execute(&mut tx)
            .await?;
        tx.commit().await
    }
}
