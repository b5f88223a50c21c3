//! Keeps the collector from the roots that this node reads.
//!
//! A pin is in the catalog before its root is read, and until nothing here can read that any more.
//! It is known here before it is there, so a row that is not known here may always be removed.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Vault, blocking};
use crate::catalog::{Pinned, Term, Upload};
use crate::failure::Failure;
use crate::ids::SnapshotId;
use crate::store::{PackId, RootId, Snapshot, UploadId};

#[derive(Default)]
pub(super) struct Pins {
    /// Each with its upload and the term of that, if it has committed one.
    held: Mutex<HashMap<UploadId, Option<(Term, Upload)>>>,
    open: Mutex<Vec<Weak<Snapshot>>>,
}

impl Pins {
    pub fn committed(&self, term: Term, upload: Upload) {
        if let Some(held) = self.held.lock().get_mut(&upload.id) {
            *held = Some((term, upload));
        }
    }

    /// The committed uploads that are still pinned and that wrote any of `packs`.
    pub fn that_wrote(&self, packs: &[PackId]) -> Vec<(Term, Upload)> {
        let wrote = |upload: &Upload| {
            upload
                .new_packs
                .iter()
                .any(|(pack, _)| packs.contains(pack))
        };
        let held = self.held.lock();
        held.values()
            .flatten()
            .filter(|(_, upload)| wrote(upload))
            .cloned()
            .collect()
    }
}

pub struct Pin {
    pub id: UploadId,
    pins: Arc<Pins>,
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.pins.held.lock().remove(&self.id);
    }
}

impl Vault {
    pub async fn open_snapshot(&self, id: SnapshotId) -> Result<Arc<Snapshot>, Failure> {
        self.open(Pinned::Snapshot(id)).await
    }

    pub async fn open_root(&self, root: RootId) -> Result<Arc<Snapshot>, Failure> {
        self.open(Pinned::Root(root)).await
    }

    async fn open(&self, what: Pinned) -> Result<Arc<Snapshot>, Failure> {
        let pin = self.new_pin();
        let term = self.lease.term()?;
        let root = self
            .catalog
            .insist(|| self.catalog.pin(pin.id, &term, what))
            .await?;
        let store = self.store.clone();
        let snapshot = blocking(move || store.open_snapshot(root)).await?;
        self.adopt(&snapshot, pin);
        Ok(snapshot)
    }

    /// A pin that the caller has yet to put in the catalog.
    pub fn new_pin(&self) -> Arc<Pin> {
        let id = UploadId::generate();
        self.pins.held.lock().insert(id, None);
        Arc::new(Pin {
            id,
            pins: self.pins.clone(),
        })
    }

    pub(super) fn adopt(&self, snapshot: &Arc<Snapshot>, pin: Arc<Pin>) {
        snapshot.tie(pin);
        self.pins.open.lock().push(Arc::downgrade(snapshot));
    }

    /// Moves open snapshots off roots that compaction has replaced, and removes the pins that nothing needs.
    pub async fn tidy(&self) -> Result<(), Failure> {
        let pins = self.catalog.pins(&self.lease.term()?).await?;
        let replaced: HashMap<_, _> = pins.iter().filter_map(|pin| pin.replaced).collect();
        let rebound = self.rebind(&replaced).await;
        let mut unused: Vec<_> = pins.iter().map(|pin| pin.id).collect();
        unused.retain(|id| !self.pins.held.lock().contains_key(id));
        if !unused.is_empty() {
            self.catalog.unpin(&unused).await?;
        }
        rebound
    }

    /// One that fails keeps its root, and holds up no other.
    async fn rebind(&self, replaced: &HashMap<RootId, RootId>) -> Result<(), Failure> {
        let open = {
            let mut open = self.pins.open.lock();
            open.retain(|snapshot| snapshot.strong_count() > 0);
            open.clone()
        };
        let mut outcome = Ok(());
        for snapshot in open.iter().filter_map(Weak::upgrade) {
            if let Some(root) = replaced.get(&snapshot.root()) {
                let replacement = self.open_root(*root).await;
                outcome = outcome.and(replacement.map(|new| self.move_over(&snapshot, &new)));
            }
        }
        outcome
    }

    fn move_over(&self, snapshot: &Snapshot, replacement: &Snapshot) {
        // The next write would otherwise find its pages in the emptied packs, and have to begin again.
        let (mut emptied, kept) = (snapshot.packs(), replacement.packs());
        emptied.retain(|pack| kept.binary_search(pack).is_err());
        self.store.forget_packs(&emptied);
        snapshot.rebind(replacement);
    }
}
