//! What a pass did, or would do.

use serde::Serialize;
use utoipa::ToSchema;

use super::choice::Choice;

#[derive(Clone, Debug, Default, Serialize, ToSchema)]
#[schema(as = Collection)]
pub struct Report {
    /// If so, nothing has changed, and what concerns compaction is an estimate.
    pub dry_run: bool,
    pub grace_seconds: f64,
    /// All that was deleted, less what compaction wrote.
    pub freed_bytes: u64,
    /// Roots that nothing needed, those that compaction replaced among them.
    pub roots: Deleted,
    /// Packs that no root listed, those that compaction emptied among them.
    pub packs: Deleted,
    /// Objects of uploads that were never committed.
    pub orphans: Deleted,
    /// Objects that were never finished.
    pub stale_uploads: Deleted,
    pub compaction: Compaction,
    /// Rows that the catalog no longer needed. A dry run does not count them.
    pub pruned_rows: u64,
    /// What the pass had to leave out.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
#[schema(as = DeletedObjects)]
pub struct Deleted {
    pub count: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
pub struct Compaction {
    /// How many packs it emptied.
    pub packs: u64,
    /// How many roots it replaced.
    pub roots: u64,
    pub written_bytes: u64,
}

impl Deleted {
    pub(super) fn add(&mut self, sizes: impl Iterator<Item = u64>) {
        for bytes in sizes {
            self.count += 1;
            self.bytes += bytes;
        }
    }
}

impl Report {
    /// Counts a rewrite that a dry run does not make.
    pub(super) fn foresee(&mut self, choice: &Choice, roots: u64) {
        let packs = choice.packs.len() as u64;
        self.compaction.packs += packs;
        self.compaction.roots += roots;
        self.compaction.written_bytes += choice.live_bytes + choice.root_bytes;
        self.packs.count += packs;
        self.packs.bytes += choice.bytes;
        self.roots.count += roots;
        self.roots.bytes += choice.root_bytes;
    }

    pub(super) fn by_kind(&self) -> [(&'static str, Deleted); 4] {
        [
            ("root", self.roots),
            ("pack", self.packs),
            ("orphan", self.orphans),
            ("stale_upload", self.stale_uploads),
        ]
    }
}
