//! What the notes say that the catalog has not heard.
//!
//! A tombstone is dropped once its roots are gone. A complete note lists every sandbox, so its
//! silence about an older one still says that it was deleted.

use std::collections::{BTreeMap, HashSet};

use uuid::Uuid;

use crate::catalog::{Fixtures, Note, SandboxRow, SnapshotRow, Strangers};
use crate::ids::{NoteId, SandboxId, SnapshotId};

#[derive(Default)]
pub struct Hearsay<'a> {
    pub fixtures: Option<&'a Fixtures>,
    pub sandboxes: BTreeMap<SandboxId, &'a SandboxRow>,
    pub snapshots: BTreeMap<SnapshotId, &'a SnapshotRow>,
    /// The newest complete note, and whether it is later than the catalog.
    complete: Option<(NoteId, bool)>,
}

impl<'a> Hearsay<'a> {
    pub fn gather(notes: &'a [(NoteId, Result<Note, String>)], strangers: &Strangers) -> Self {
        let strange: HashSet<_> = strangers.notes.iter().collect();
        let readable = notes
            .iter()
            .filter_map(|(id, note)| Some((id, note.as_ref().ok()?)));
        let mut notes: Vec<_> = readable.collect();
        notes.sort_by_key(|(id, note)| (note.sequence, **id));
        let first = notes.iter().rposition(|(_, note)| note.complete);

        let mut hearsay = Self {
            complete: first.map(|at| (*notes[at].0, strange.contains(notes[at].0))),
            ..Self::default()
        };
        for (id, note) in &notes[first.unwrap_or(0)..] {
            if !strange.contains(id) || note.sequence < strangers.oldest_sequence {
                continue;
            }
            hearsay.fixtures = note.fixtures.as_ref().or(hearsay.fixtures);
            for row in &note.sandboxes {
                let known = hearsay.sandboxes.entry(row.id).or_insert(row);
                *known = later_sandbox(known, row);
            }
            for row in &note.snapshots {
                let known = hearsay.snapshots.entry(row.id).or_insert(row);
                if rank(row) >= rank(known) {
                    *known = row;
                }
            }
        }
        hearsay
    }

    /// Whether the complete note would have had the row with this id, had it still existed.
    pub fn has_forgotten(&self, id: Uuid) -> bool {
        self.complete.is_some_and(|(note, _)| id < Uuid::from(note))
    }

    /// The same, for a row that the catalog has.
    pub fn has_since_forgotten(&self, id: Uuid) -> bool {
        self.has_forgotten(id) && self.complete.is_some_and(|(_, later)| later)
    }
}

/// In a tie, `second`.
pub fn later_sandbox<'a>(first: &'a SandboxRow, second: &'a SandboxRow) -> &'a SandboxRow {
    std::cmp::max_by_key(first, second, |row| {
        (row.deleted, row.generation, row.revision)
    })
}

pub fn later_snapshot(told: &SnapshotRow, own: &SnapshotRow) -> SnapshotRow {
    // Nodes that ran on a restored catalog thin what they do not know to have been labelled.
    let thinned = own
        .deleted_at
        .zip(own.expires_at)
        .is_some_and(|(deleted, expired)| deleted >= expired);
    if thinned && own.label.is_none() && told.label.is_some() && told.deleted_at.is_none() {
        return SnapshotRow {
            revision: told.revision.max(own.revision) + 1,
            ..told.clone()
        };
    }
    std::cmp::max_by_key(told, own, |row| rank(row)).clone()
}

fn rank(row: &SnapshotRow) -> (bool, u64) {
    (row.deleted_at.is_some(), row.revision)
}
