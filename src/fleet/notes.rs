//! When this node writes the bucket's notes.
//!
//! A caller waits for its change to be noted, but not for long: while the bucket is away the change
//! stands, and its note follows.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::Mutex;

use super::Fleet;
use crate::failure::Failure;
use crate::recovery::{self, Notes, Verification};
use crate::vault::Vault;

pub const NOTE_EVERY: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(5);

pub struct NoteKeeper {
    notes: Notes,
    asked: AtomicU64,
    /// How many had asked when the last flush began.
    served: Mutex<u64>,
}

impl NoteKeeper {
    pub fn new(vault: &Vault) -> Self {
        Self {
            notes: Notes::new(vault),
            asked: AtomicU64::new(0),
            served: Mutex::new(0),
        }
    }

    /// Notes what has changed so far. A burst of callers shares one note.
    pub async fn keep(self: &Arc<Self>) {
        let keeper = self.clone();
        let flush = tokio::spawn(async move {
            if let Err(error) = keeper.flush().await {
                tracing::warn!(%error, "cannot write a note to the bucket yet");
            }
        });
        let _ = tokio::time::timeout(PATIENCE, flush).await;
    }

    async fn flush(&self) -> Result<(), Failure> {
        let ours = self.asked.fetch_add(1, Ordering::SeqCst);
        let mut served = self.served.lock().await;
        if *served > ours {
            return Ok(());
        }
        *served = self.asked.load(Ordering::SeqCst);
        self.notes.flush().await
    }
}

impl Fleet {
    pub async fn verify(&self) -> Result<Verification, Failure> {
        recovery::verify(&self.host.vault).await
    }

    pub(super) async fn note_what_is_due(self: Arc<Self>) -> Result<(), Failure> {
        if self.catalog().claim_chore("note", NOTE_EVERY).await? {
            self.notes.flush().await?;
        }
        Ok(())
    }
}
