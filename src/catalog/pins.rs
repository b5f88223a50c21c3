//! Pins: the roots that nodes read, and the uploads that they write.
//!
//! A pin's id is never used again, so a removal that arrives late cannot undo a newer pin.

use super::db::{Transaction, query};
use super::rows::Row;
use super::{Catalog, CatalogError, Result, Term, leases};
use crate::ids::SnapshotId;
use crate::store::{RootId, UploadId};

#[derive(Clone, Copy)]
pub enum Pinned {
    /// Whichever root it has now.
    Snapshot(SnapshotId),
    Root(RootId),
}

pub struct Pin {
    pub id: UploadId,
    /// Its root, and the one to move to.
    pub replaced: Option<(RootId, RootId)>,
}

impl Catalog {
    pub async fn pin(&self, id: UploadId, term: &Term, what: Pinned) -> Result<RootId> {
        let (root, name) = match what {
            Pinned::Snapshot(id) => ("(SELECT root FROM snapshots WHERE id = $1)", id.to_string()),
            Pinned::Root(id) => ("$1", id.to_string()),
        };
        let mut tx = self.begin_hasty().await?;
        leases::confirm(&mut tx, term).await?;
        let live = query(format!(
            "SELECT id FROM roots WHERE id = {root} AND state = 'live'"
        ));
        let live = live.bind(&name).fetch_optional(&mut tx).await?;
        let root = live.ok_or(CatalogError::Collected(name))?.text("id")?;
        insert(&mut tx, id, term, Some(root)).await?;
        tx.commit().await?;
        Ok(root)
    }

    /// Finds none once the term has ended, since the name may be another process's by then.
    pub async fn pins(&self, term: &Term) -> Result<Vec<Pin>> {
        let rows = query(
            "SELECT p.id, p.root, r.replaced_by FROM pins p
             JOIN nodes n ON n.name = p.node AND n.term = $2 LEFT JOIN roots r ON r.id = p.root
             WHERE p.node = $1",
        );
        let rows = rows
            .bind(&term.node)
            .bind(term.number)
            .fetch_all(&self.db)
            .await?;
        rows.iter()
            .map(|row| {
                Ok(Pin {
                    id: row.text("id")?,
                    replaced: row.maybe_text("root")?.zip(row.maybe_text("replaced_by")?),
                })
            })
            .collect()
    }

    pub async fn unpin(&self, pins: &[UploadId]) -> Result<()> {
        let ids: Vec<_> = pins.iter().map(UploadId::to_string).collect();
        let mut tx = self.begin_hasty().await?;
        query("DELETE FROM pins WHERE id = ANY($1)")
            .bind(ids)
            .execute(&mut tx)
            .await?;
        tx.commit().await
    }
}

pub(super) async fn insert(
    tx: &mut Transaction,
    id: UploadId,
    term: &Term,
    root: Option<RootId>,
) -> Result<()> {
    query("INSERT INTO pins (id, node, root) VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET root = COALESCE($3, pins.root)")
        .bind(id.to_string())
        .bind(&term.node)
        .bind(root.map(|root| root.to_string()))
        .execute(tx)
        .await?;
    Ok(())
}
