//! Keeps in the bucket what the catalog knows and no root says.
//!
//! A row counts as noted only once its note is durable, and a note is deleted only once a complete
//! one with a higher number is. So any step may fail, or run on several nodes at once.

use super::blocking;
use crate::catalog::{Catalog, Note};
use crate::failure::{Code, Failure};
use crate::ids::NoteId;
use crate::keys::KeyId;
use crate::store::{Listed, Named, Priority, Store, StoreError};
use crate::vault::Vault;

#[derive(Clone)]
pub struct Notes {
    pub catalog: Catalog,
    pub store: Store,
    /// The platform's.
    pub key: KeyId,
}

impl Notes {
    pub fn new(vault: &Vault) -> Self {
        Self {
            catalog: vault.catalog.clone(),
            store: vault.store.clone(),
            key: vault.platform_key,
        }
    }

    /// Writes all that is due, which is one object unless thousands of rows are.
    pub async fn flush(&self) -> Result<(), Failure> {
        loop {
            let id = NoteId::generate();
            let Some(note) = self.catalog.draft_note(id).await? else {
                return Ok(());
            };
            // A client may be waiting for it.
            self.write(id, &note, Priority::Suspend).await?;
            self.catalog.note_written(&note).await?;
            if !note.is_full() {
                return Ok(());
            }
        }
    }

    /// A note that a later catalog wrote, if there is one, as after a restore from a backup.
    pub async fn ahead(&self) -> Result<Option<NoteId>, Failure> {
        self.first_ahead(&list(&self.store).await?).await
    }

    /// Replaces the notes by one that says what still matters. Does nothing while any is ahead.
    pub async fn fold(&self) -> Result<(), Failure> {
        let old = list(&self.store).await?;
        if old.len() < 2 || self.first_ahead(&old).await?.is_some() {
            return Ok(());
        }
        let id = NoteId::generate();
        let note = self.catalog.draft_complete_note(id).await?;
        // The database may have failed over, to a replica that lagged, while it was being read.
        if self.first_ahead(&old).await?.is_some() {
            return Ok(());
        }
        self.write(id, &note, Priority::Collection).await?;
        let old: Vec<_> = old.iter().map(|note| note.id).collect();
        blocking(&self.store, Priority::Collection, move |store| {
            store.delete(&old)
        })
        .await??;
        Ok(self.catalog.forget_notes_before(note.sequence).await?)
    }

    async fn first_ahead(&self, listed: &[Listed<NoteId>]) -> Result<Option<NoteId>, Failure> {
        let ids: Vec<_> = listed.iter().map(|note| note.id).collect();
        let strangers = self.catalog.strangers(&ids).await?;
        for note in listed
            .iter()
            .filter(|note| strangers.notes.contains(&note.id))
        {
            match read(&self.store, *note).await? {
                // Folded since the listing, or before it arrived.
                None => {}
                Some(Ok(late)) if late.sequence < strangers.oldest_sequence => {}
                Some(_) => return Ok(Some(note.id)),
            }
        }
        Ok(None)
    }

    async fn write(&self, id: NoteId, note: &Note, priority: Priority) -> Result<(), Failure> {
        let json = serde_json::to_vec(note).map_err(|error| Code::Internal.because(error))?;
        let key = self.key;
        Ok(blocking(&self.store, priority, move |store| {
            store.write_note(id, key, &json)
        })
        .await??)
    }
}

pub async fn list(store: &Store) -> Result<Vec<Listed<NoteId>>, Failure> {
    Ok(blocking(store, Priority::Collection, super::survey::list).await??)
}

/// `None` if it is gone, and otherwise the note or what is wrong with it.
pub async fn read(
    store: &Store,
    note: Listed<NoteId>,
) -> Result<Option<Result<Note, String>>, Failure> {
    let json = blocking(store, Priority::Collection, move |store| {
        store.read_note(note)
    });
    Ok(Some(match json.await? {
        Ok(json) => serde_json::from_slice(&json)
            .map_err(|error| format!("notes/{} is malformed: {error}", note.id)),
        Err(StoreError::Missing(object)) if object == note.id.object() => return Ok(None),
        Err(error) => Err(super::survey::damage(error)?),
    }))
}
