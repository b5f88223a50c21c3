//! Objects that the catalog has no row for.
//!
//! An upload is registered before its first object is written. So the bucket is listed first and
//! the catalog asked afterwards: an object whose upload is over by then will never be claimed, and
//! a root whose upload is unknown was written under a later catalog than this one.

use super::{CollectError, Pass, Result};
use crate::catalog::{SCAN_PAGE, Standing};
use crate::store::{Listed, Named, PackId, RootId, StoreError};

#[derive(Default)]
pub struct Orphans {
    roots: Vec<Listed<RootId>>,
    packs: Vec<Listed<PackId>>,
}

impl Pass<'_> {
    /// Changes nothing. Fails if the catalog is behind the bucket.
    pub(super) async fn find_orphans(&self) -> Result<Orphans> {
        let (catalog, mut orphans) = (self.catalog(), Orphans::default());
        let roots = self.unclaimed(|ids| async move { catalog.standing_of_roots(&ids).await });
        for (root, standing) in roots.await? {
            if standing == Standing::Unknown {
                // Since the listing, another pass may have deleted it and forgotten its upload.
                match self
                    .blocking(move |store| store.open_snapshot(root.id))
                    .await
                {
                    Err(StoreError::Missing(object)) if object == root.id.object() => continue,
                    Err(error) if error.is_transient() => return Err(error.into()),
                    _ => return Err(CollectError::Behind(format!("roots/{}", root.id))),
                }
            }
            orphans.roots.push(root);
        }
        let packs = self.unclaimed(|ids| async move { catalog.standing_of_packs(&ids).await });
        orphans.packs = packs.await?.into_iter().map(|(pack, _)| pack).collect();
        orphans.roots.retain(|root| root.modified <= self.horizon);
        orphans.packs.retain(|pack| pack.modified <= self.horizon);
        Ok(orphans)
    }

    pub(super) async fn delete_orphans(&mut self, orphans: Orphans) -> Result<()> {
        if let Some(until) = self.catalog().remains_kept_until().await? {
            self.report.problems.push(format!(
                "orphans stay until {until:.0}, since they include what the last recovery could not restore"
            ));
            return Ok(());
        }
        self.delete_listed(&orphans.roots).await?;
        self.delete_listed(&orphans.packs).await
    }

    async fn delete_listed<I: Named + Send + 'static>(
        &mut self,
        objects: &[Listed<I>],
    ) -> Result<()> {
        for batch in objects.chunks(SCAN_PAGE as usize) {
            self.delete(batch.iter().map(|object| object.id).collect())
                .await?;
            self.report
                .orphans
                .add(batch.iter().map(|object| object.bytes));
        }
        Ok(())
    }

    async fn unclaimed<I, F>(
        &self,
        standings: impl Fn(Vec<I>) -> F,
    ) -> Result<Vec<(Listed<I>, Standing)>>
    where
        I: Named + Send + 'static,
        F: Future<Output = std::result::Result<Vec<Standing>, crate::catalog::CatalogError>>,
    {
        let (mut listing, mut unclaimed) = (self.vault.store.list::<I>(), Vec::new());
        loop {
            let page;
            (page, listing) = self.blocking(move |_| (listing.next(), listing)).await;
            let Some(page) = page.transpose()? else {
                return Ok(unclaimed);
            };
            for batch in page.chunks(SCAN_PAGE as usize) {
                let standings = standings(batch.iter().map(|object| object.id).collect()).await?;
                let objects = batch.iter().copied().zip(standings);
                unclaimed.extend(objects.filter(|(_, standing)| *standing != Standing::Claimed));
            }
        }
    }
}
