//! Chooses the snapshot that a recovered sandbox wakes from.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::catalog::{SandboxRow, SnapshotKind, SnapshotRow};
use crate::ids::SnapshotId;

/// A snapshot of the sandbox that has a root of its own.
pub struct Candidate {
    pub id: SnapshotId,
    /// Its generation, and then its sequence: a fenced owner may have written on for long.
    pub order: (u64, u64),
    pub kind: SnapshotKind,
}

/// Returns what should be the head of `sandbox`, and the nearest to that which is `readable`.
pub fn choose(
    sandbox: &SandboxRow,
    mut candidates: Vec<Candidate>,
    readable: &BTreeMap<SnapshotId, SnapshotRow>,
) -> (Option<SnapshotId>, Option<SnapshotId>) {
    candidates.sort_by_key(|candidate| Reverse(candidate.order));
    // The row's own head stands, as after a rollback, unless that row's owner or a later one has
    // saved something else since.
    let root_of = |id| readable.get(&id).map(|row| row.root);
    let is_head = |candidate: &&Candidate| {
        sandbox.head.is_some_and(|head| {
            head == candidate.id
                || root_of(head).is_some_and(|root| root_of(candidate.id) == Some(root))
        })
    };
    let head_order = candidates.iter().find(is_head).map(|head| head.order);
    let is_newer = |candidate: &&Candidate| {
        candidate.order.0 >= sandbox.generation && Some(candidate.order) > head_order
    };

    let (full, disk): (Vec<_>, Vec<_>) = candidates
        .iter()
        .partition(|c| c.kind == SnapshotKind::Full);
    let (newer, older): (Vec<_>, Vec<_>) = full.into_iter().partition(is_newer);
    let ids = |candidates: Vec<&Candidate>| candidates.iter().map(|c| c.id).collect::<Vec<_>>();
    // A disk snapshot takes the place only of a head that has no memory either.
    let head_has_memory = (sandbox.head.and_then(|head| readable.get(&head)))
        .is_none_or(|head| head.kind == SnapshotKind::Full);
    let (newer_disk, disk) = disk
        .into_iter()
        .partition(|c| !head_has_memory && is_newer(c));
    let head = sandbox.head.into_iter().collect();
    let choices = [ids(newer), ids(newer_disk), head, ids(older), ids(disk)].concat();

    // A head is the sandbox's state even if its tenant has deleted it, but nothing falls back to such.
    let newest = choices.first().copied();
    let usable = |id: &SnapshotId| {
        readable
            .get(id)
            .is_some_and(|row| row.deleted_at.is_none() || Some(*id) == newest)
    };
    (newest, choices.into_iter().find(usable))
}
