//! Deletes the roots that nothing needs, and then the packs that no root lists.
//!
//! A commit may begin to need any pack, by deduplicating against it. So a pack is condemned first,
//! and the roots are read again: an earlier commit shows there, and a later one revives the pack.
//! A row goes only after its object, so whatever an interrupted sweep leaves, the next one finishes.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{AT_ONCE, Pass, Result, scan};
use crate::catalog::PackState;
use crate::store::{PackId, RootId, UploadId};

impl Pass<'_> {
    pub(super) async fn sweep(&mut self) -> Result<()> {
        self.sweep_roots().await?;
        self.sweep_packs().await
    }

    async fn sweep_roots(&mut self) -> Result<()> {
        let (catalog, horizon, dry_run) = (self.catalog(), self.horizon, self.options.dry_run);
        let (mut sizes, mut doomed) = (BTreeMap::new(), Vec::new());
        let (mut unwanted, mut replaced) = (BTreeSet::new(), BTreeMap::new());
        // A real pass has noted the deletions by now.
        let page = |after| catalog.scan_roots(after, horizon, !dry_run);
        scan(page, |root| {
            if root.deleting {
                doomed.push(root.id);
            } else {
                unwanted.extend((!root.wanted).then_some(root.id));
                replaced.extend(root.replaced_by.map(|new| (root.id, new)));
            }
            sizes.extend((root.deleting || !root.wanted).then_some((root.id, root.bytes)));
            root.id
        })
        .await?;

        // A replacement can go only after the root that it replaces.
        loop {
            let held: HashSet<RootId> = replaced.values().copied().collect();
            let wave: Vec<_> = unwanted
                .extract_if(.., |root| !held.contains(root))
                .collect();
            if wave.is_empty() {
                break;
            }
            for batch in wave.chunks(AT_ONCE as usize) {
                let gone = match dry_run {
                    true => batch.to_vec(),
                    false => catalog.doom_roots(batch, horizon).await?,
                };
                for root in gone {
                    replaced.remove(&root);
                    doomed.push(root);
                }
            }
        }
        for batch in doomed.chunks(AT_ONCE as usize) {
            if dry_run {
                self.as_if_gone.extend(batch);
            } else {
                self.delete(batch.to_vec()).await?;
                catalog.forget_roots(batch).await?;
            }
            self.report.roots.add(batch.iter().map(|root| sizes[root]));
        }
        Ok(())
    }

    async fn sweep_packs(&mut self) -> Result<()> {
        let catalog = self.catalog();
        let mut packs = Vec::new();
        let page = |after| catalog.scan_packs(after, None);
        scan(page, |pack| {
            packs.push(pack);
            pack.id
        })
        .await?;
        let listed = self.mark().await?;
        let (mut doomed, mut suspects, mut spared) = (Vec::new(), Vec::new(), Vec::new());
        for pack in &packs {
            match (pack.state, listed.contains(&pack.id)) {
                (PackState::Deleting, _) => doomed.push(pack.id),
                (_, false) => suspects.push(pack.id),
                (PackState::Condemned, true) => spared.push(pack.id),
                (PackState::Live, true) => {}
            }
        }
        drop(listed);
        if self.options.dry_run {
            doomed.extend(suspects);
        } else {
            doomed.extend(self.try_packs(suspects, spared).await?);
        }

        let sizes: BTreeMap<_, _> = packs.iter().map(|pack| (pack.id, pack.bytes)).collect();
        for batch in doomed.chunks(AT_ONCE as usize) {
            if !self.options.dry_run {
                self.vault.store.forget_packs(batch);
                self.delete(batch.to_vec()).await?;
                catalog.forget_packs(batch).await?;
            }
            self.report.packs.add(batch.iter().map(|pack| sizes[pack]));
        }
        Ok(())
    }

    /// Returns the `suspects` that are doomed. The others are revived, as are the `spared`.
    async fn try_packs(
        &self,
        mut suspects: Vec<PackId>,
        mut spared: Vec<PackId>,
    ) -> Result<Vec<PackId>> {
        let (catalog, sweep, mut doomed) = (self.catalog(), UploadId::generate(), Vec::new());
        for batch in suspects.chunks(AT_ONCE as usize) {
            catalog.condemn_packs(batch, sweep).await?;
        }
        if !suspects.is_empty() {
            let listed = self.mark().await?;
            spared.extend(suspects.extract_if(.., |pack| listed.contains(pack)));
        }
        for batch in spared.chunks(AT_ONCE as usize) {
            catalog.spare_packs(batch).await?;
        }
        for batch in suspects.chunks(AT_ONCE as usize) {
            doomed.extend(catalog.doom_packs(batch, sweep).await?);
        }
        Ok(doomed)
    }

    /// The packs that any root lists. Even a doomed one counts, so that it leaves before them.
    async fn mark(&self) -> Result<HashSet<PackId>> {
        let mut listed = HashSet::new();
        let page = |after| self.catalog().scan_needs(after, None);
        scan(page, |root| {
            if !self.as_if_gone.contains(&root.id) {
                listed.extend(root.packs);
            }
            root.id
        })
        .await?;
        Ok(listed)
    }
}
