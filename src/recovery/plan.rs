//! Decides what a recovered catalog holds. It does no I/O.
//!
//! Three sources speak of a row: the catalog, the notes that it has not issued, and the roots. A
//! deletion in any of them is final. Otherwise the later word stands.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde::Serialize;
use uuid::Uuid;

use super::claim::Claim;
use super::heads::{self, Candidate};
use super::hearsay::{Hearsay, later_sandbox, later_snapshot};
use super::locked;
use super::survey::{FoundRoot, Survey};
use crate::catalog::{
    FIRST_TENANT, Holdings, Restoration, SandboxRow, SnapshotKind, SnapshotReason, SnapshotRow,
    Strangers, WholeRoot,
};
use crate::ids::{SandboxId, SnapshotId, TenantId};
use crate::store::RootId;

/// Generations and epochs that left neither a root nor a note are unknown, and none may be used again.
const LEAP: u64 = 1 << 20;

#[derive(Debug, Default, Serialize)]
pub struct Report {
    /// How many the catalog holds afterwards.
    pub sandboxes: usize,
    pub snapshots: usize,
    /// How many rows of either were added, changed or removed, but for tombstones whose roots are gone.
    pub changed: usize,
    pub losses: Vec<Loss>,
}

/// Something that cannot be restored.
#[derive(Debug, Serialize)]
pub struct Loss {
    /// A sandbox, a snapshot, a template, a tenant or an object.
    pub what: String,
    pub why: String,
}

pub fn plan(
    holdings: &Holdings,
    survey: &Survey,
    strangers: &Strangers,
    now: jiff::Timestamp,
) -> (Restoration, Report) {
    let hearsay = Hearsay::gather(&survey.notes, strangers);
    let told = hearsay.fixtures.into_iter().chain([&holdings.fixtures]);
    let mut planner = Planner {
        locked: told
            .flat_map(|fixtures| locked::tenants(survey, fixtures))
            .collect(),
        hearsay,
        roots: Roots::new(&survey.roots),
        holdings,
        now,
        restoration: Restoration::default(),
        report: Report::default(),
    };
    let damaged_notes = survey
        .notes
        .iter()
        .filter(|(id, _)| strangers.notes.contains(id));
    for (id, note) in damaged_notes {
        if let Err(problem) = note {
            let why = format!("{problem}; any deletion or label that only it told of is undone");
            planner.lose(format!("notes/{id}"), why);
        }
    }
    for (id, problem) in &survey.unreadable_roots {
        planner.lose(format!("roots/{id}"), problem);
    }
    let mut sandboxes = planner.sandboxes();
    let snapshots = planner.snapshots(&sandboxes);
    planner.heads(&mut sandboxes, &snapshots);
    planner.lost_branches(&sandboxes, &snapshots);
    planner.fixtures(&sandboxes);
    planner.objects(survey);
    locked::keep_objects(survey, &mut planner.restoration);
    for locked in &survey.locked {
        let tenant = planner.restoration.fixtures.tenant_with(locked.key);
        let what = tenant.map_or_else(|| format!("keys/{}", locked.key), String::from);
        let why = "all of its data is kept: recover again once the key can be used";
        planner.lose(what, format!("{}; {why}", locked.why));
    }

    let Planner {
        restoration,
        mut report,
        ..
    } = planner;
    report.sandboxes = sandboxes
        .values()
        .filter(|sandbox| !sandbox.deleted)
        .count();
    report.snapshots = snapshots
        .values()
        .filter(|row| row.deleted_at.is_none())
        .count();
    report.changed += restoration.sandboxes.len() + restoration.snapshots.len();
    (restoration, report)
}

/// The roots in the bucket. Those that compaction made from one original count once.
struct Roots<'a> {
    originals: HashMap<RootId, RootId>,
    /// By their original: the latest that is whole, if any is.
    best: HashMap<RootId, &'a FoundRoot>,
    /// A snapshot may have several originals, if its upload was repeated.
    of_snapshot: BTreeMap<SnapshotId, (&'a FoundRoot, &'a Claim)>,
}

impl<'a> Roots<'a> {
    fn new(found: &'a [FoundRoot]) -> Self {
        let mut worst_first: Vec<_> = found.iter().collect();
        worst_first.sort_by_key(|root| (root.flaw.is_none(), root.replaces.len(), root.listed.id));
        let (mut originals, mut best, mut of_snapshot) =
            (HashMap::new(), HashMap::new(), BTreeMap::new());
        for root in worst_first {
            let original = *root.replaces.first().unwrap_or(&root.listed.id);
            let chain = root.replaces.iter().chain([&root.listed.id]);
            originals.extend(chain.map(|id| (*id, original)));
            best.insert(original, root);
            of_snapshot.extend(
                root.claim
                    .as_deref()
                    .map(|claim| (claim.snapshot.id, (root, claim))),
            );
        }
        Self {
            originals,
            best,
            of_snapshot,
        }
    }

    fn standing_for(&self, root: RootId) -> Option<&'a FoundRoot> {
        Some(self.best[self.originals.get(&root)?])
    }

    fn holding(&self, snapshot: &SnapshotRow) -> Option<&'a FoundRoot> {
        let own = self.of_snapshot.get(&snapshot.id).map(|(root, _)| *root);
        let roots = self.standing_for(snapshot.root).into_iter().chain(own);
        roots.min_by_key(|root| root.flaw.is_some())
    }
}

struct Planner<'a> {
    holdings: &'a Holdings,
    hearsay: Hearsay<'a>,
    /// The tenants whose roots cannot be read now.
    locked: HashSet<TenantId>,
    roots: Roots<'a>,
    now: jiff::Timestamp,
    restoration: Restoration,
    report: Report,
}

type Sandboxes = BTreeMap<SandboxId, SandboxRow>;
type Snapshots = BTreeMap<SnapshotId, SnapshotRow>;

impl Planner<'_> {
    fn lose(&mut self, what: impl ToString, why: impl ToString) {
        let (what, why) = (what.to_string(), why.to_string());
        self.report.losses.push(Loss { what, why });
    }

    /// Each as it was last spoken of.
    fn sandboxes(&self) -> Sandboxes {
        let mut rows = Sandboxes::new();
        for (_, Claim { sandbox, .. }) in self.roots.of_snapshot.values() {
            rows.entry(sandbox.id).or_insert_with(|| SandboxRow {
                deleted: self.hearsay.has_forgotten(Uuid::from(sandbox.id))
                    && !self.holdings.unrecovered.contains(&sandbox.tenant),
                generation: 0,
                ..sandbox.clone()
            });
        }
        let told = &self.hearsay.sandboxes;
        rows.extend(told.iter().map(|(id, row)| (*id, (*row).clone())));
        for own in &self.holdings.sandboxes {
            let row = match told.get(&own.id) {
                Some(told) => SandboxRow {
                    revision: own.revision.max(told.revision),
                    ..later_sandbox(told, own).clone()
                },
                None => SandboxRow {
                    deleted: own.deleted || self.hearsay.has_since_forgotten(own.id.into()),
                    ..own.clone()
                },
            };
            rows.insert(own.id, row);
        }
        rows
    }

    /// Returns those that can be read, deleted or not.
    fn snapshots(&mut self, sandboxes: &Sandboxes) -> Snapshots {
        let holdings = self.holdings;
        let own: HashMap<_, _> = holdings.snapshots.iter().map(|row| (row.id, row)).collect();
        let buried: HashSet<_> = holdings
            .sandboxes
            .iter()
            .filter(|row| row.deleted)
            .map(|row| row.id)
            .collect();
        let claimed = self
            .roots
            .of_snapshot
            .values()
            .map(|(_, claim)| &claim.snapshot);
        let all = claimed
            .chain(self.hearsay.snapshots.values().copied())
            .chain(&holdings.snapshots);
        let all: BTreeMap<_, _> = all.map(|row| (row.id, row)).collect();

        let mut readable = Snapshots::new();
        for (id, row) in all {
            let (own, told) = (own.get(&id).copied(), self.hearsay.snapshots.get(&id));
            let mut row = match own.zip(told) {
                Some((own, told)) => later_snapshot(told, own),
                None => row.clone(),
            };
            let sandbox = sandboxes.get(&row.sandbox);
            let automatic = row.reason != SnapshotReason::Checkpoint && row.label.is_none();
            let went_with_sandbox = told.is_none()
                && sandbox.is_some_and(|sandbox| sandbox.deleted)
                && match buried.contains(&row.sandbox) {
                    _ if holdings.unrecovered.contains(&row.tenant) => automatic,
                    // A catalog that has the deletion has whatever outlived it.
                    true => own.is_none(),
                    // Nothing outlives a sandbox whose tombstone has been dropped.
                    false => automatic || !self.hearsay.sandboxes.contains_key(&row.sandbox),
                };
            // Only a note tells of one that shares a root, which outlasts its tombstone.
            let forgotten = told.is_none()
                && !self.roots.of_snapshot.contains_key(&id)
                && self.hearsay.has_since_forgotten(id.into())
                && self.roots.standing_for(row.root).is_some();
            if row.deleted_at.is_none() && (went_with_sandbox || forgotten) {
                (row.deleted_at, row.revision) = (Some(self.now), row.revision + 1);
            }

            if self.locked.contains(&row.tenant) {
                let is_news = sandbox.is_some() && own != Some(&row);
                self.restoration.snapshots.extend(is_news.then_some(row));
                continue;
            }

            let root = self.roots.holding(&row).filter(|_| sandbox.is_some());
            let flaw = match root {
                Some(root) => root.flaw.clone(),
                None if sandbox.is_none() => Some("nothing tells of its sandbox".into()),
                None => Some(format!("roots/{} is gone or unreadable", row.root)),
            };
            let thinned = root.is_none()
                && row.label.is_none()
                && row.expires_at.is_some_and(|at| at <= self.now);
            if let Some(flaw) = flaw
                .as_ref()
                .filter(|_| row.deleted_at.is_none() && !thinned)
            {
                self.lose(id, format!("a snapshot of {}: {flaw}", row.sandbox));
            }
            // A tombstone matters for as long as there is a root to revive.
            let Some(root) = root.filter(|_| flaw.is_none() || row.deleted_at.is_some()) else {
                self.restoration.dropped_snapshots.extend(own.map(|_| id));
                self.report.changed += usize::from(own.is_some_and(|own| own.deleted_at.is_none()));
                continue;
            };
            row.root = root.listed.id;
            if own != Some(&row) {
                self.restoration.snapshots.push(row.clone());
            }
            readable.extend(flaw.is_none().then_some((id, row)));
        }
        readable
    }

    fn heads(&mut self, sandboxes: &mut Sandboxes, readable: &Snapshots) {
        let mut candidates = HashMap::<_, Vec<_>>::new();
        for (id, (_, claim)) in &self.roots.of_snapshot {
            candidates
                .entry(claim.sandbox.id)
                .or_default()
                .push(Candidate {
                    id: *id,
                    order: (claim.sandbox.generation, claim.sequence),
                    // A suspend that kept only the disk takes any head's place, as a full snapshot does.
                    kind: match claim.snapshot.reason {
                        SnapshotReason::Suspend => SnapshotKind::Full,
                        _ => claim.snapshot.kind,
                    },
                });
        }
        let holdings = self.holdings;
        let own: HashMap<_, _> = holdings.sandboxes.iter().map(|row| (row.id, row)).collect();
        for (id, row) in sandboxes {
            let (own, candidates) = (own.get(id), candidates.remove(id).unwrap_or_default());
            if own.is_some_and(|own| own.deleted) {
                continue;
            }
            if self.locked.contains(&row.tenant) {
                // Its generation must stay, to be compared with those of its roots.
                row.head = row.head.filter(|_| !row.deleted);
                self.restoration.sandboxes.push((row.clone(), None));
                continue;
            }
            let last_owner = candidates.iter().map(|candidate| candidate.order.0).max();
            let (newest, head) = heads::choose(row, candidates, readable);
            row.head = head.filter(|_| !row.deleted);
            let as_it_was = |own: &&SandboxRow| {
                !row.deleted
                    && !holdings.unsettled.contains(id)
                    && !holdings.unrecovered.contains(&row.tenant)
                    && (own.head, own.generation, own.revision)
                        == (row.head, row.generation, row.revision)
                    && last_owner < Some(own.generation)
            };
            if own.is_some_and(as_it_was) {
                continue;
            }
            match (newest, head) {
                _ if row.deleted => {}
                (None, _) => self.lose(id, "it never had a snapshot, or none is left"),
                (Some(_), None) => self.lose(id, "none of its snapshots can be read"),
                (Some(newest), Some(head)) if newest != head => {
                    self.lose(
                        id,
                        format!("{newest} cannot be read, so it goes back to {head}"),
                    );
                }
                _ => {}
            }
            row.generation = row.generation.max(last_owner.unwrap_or(0)) + LEAP;
            (row.epoch, row.revision) = (row.epoch + LEAP, row.revision + 1);
            let durable_at = row.head.map(|head| readable[&head].created_at);
            self.restoration.sandboxes.push((row.clone(), durable_at));
        }
    }

    /// Nodes that started on a backup have run its sandboxes on from old heads, at higher generations.
    /// The state that they passed over must not be thinned.
    fn lost_branches(&mut self, sandboxes: &Sandboxes, readable: &Snapshots) {
        let known: HashSet<_> = self.holdings.snapshots.iter().map(|row| row.id).collect();
        let mut latest = BTreeMap::new();
        for (id, (_, claim)) in &self.roots.of_snapshot {
            let unknown = readable
                .get(id)
                .filter(|row| !known.contains(id) && row.deleted_at.is_none());
            if let Some(row) = unknown.filter(|row| row.kind == SnapshotKind::Full) {
                let newest = latest.entry(row.sandbox).or_insert(((0, 0), *id));
                *newest = (*newest).max(((claim.sandbox.generation, claim.sequence), *id));
            }
        }
        for (sandbox, (_, id)) in latest {
            let head = sandboxes.get(&sandbox).and_then(|sandbox| sandbox.head);
            let Some(head) =
                head.filter(|head| known.contains(head) && readable[&id].expires_at.is_some())
            else {
                continue;
            };
            for row in self
                .restoration
                .snapshots
                .iter_mut()
                .filter(|row| row.id == id)
            {
                (row.expires_at, row.revision) = (None, row.revision + 1);
            }
            self.lose(sandbox, format!("it goes on from {head}, which lacks what {id} holds; roll it back to that if you want it"));
        }
    }

    fn fixtures(&mut self, sandboxes: &Sandboxes) {
        let mut fixtures = self.holdings.fixtures.clone();
        if let Some(later) = self.hearsay.fixtures {
            fixtures.overlay(later);
        }
        // With no note of its tenant, a root still has all that is needed.
        for (root, Claim { sandbox, .. }) in self.roots.of_snapshot.values() {
            if !fixtures.has_tenant(sandbox.tenant) {
                fixtures.add_tenant(sandbox.tenant, FIRST_TENANT, root.key, self.now);
            }
        }
        let homeless: HashSet<_> = (sandboxes.values())
            .filter(|sandbox| !fixtures.has_tenant(sandbox.tenant))
            .map(|sandbox| sandbox.id)
            .collect();
        let restoration = &mut self.restoration;
        restoration
            .sandboxes
            .retain(|(row, _)| !homeless.contains(&row.id));
        restoration
            .snapshots
            .retain(|row| !homeless.contains(&row.sandbox));
        for id in homeless {
            self.lose(id, "nothing tells of its tenant");
        }

        let whole = |root| {
            self.roots
                .standing_for(root)
                .filter(|root| root.flaw.is_none())
        };
        let resolve =
            |root| whole(root).map(|root| (root.listed.id, root.release_settings.clone()));
        for (name, root) in fixtures.resolve_roots(&self.locked, resolve) {
            self.lose(
                format!("template {name}"),
                format!("roots/{root}, or a pack of it, is gone or unreadable"),
            );
        }
        self.restoration.fixtures = fixtures;
    }

    fn objects(&mut self, survey: &Survey) {
        let restoration = &mut self.restoration;
        restoration.incomplete = !survey.unreadable_roots.is_empty()
            || survey.roots.iter().any(|root| root.flaw.is_some());
        let mut packs = BTreeMap::new();
        for root in survey.roots.iter().filter(|root| root.flaw.is_none()) {
            packs.extend(root.packs.iter().copied());
            restoration.roots.push(WholeRoot {
                listed: root.listed,
                key: root.key,
                snapshot: root.claim.as_ref().map(|claim| claim.snapshot.id),
                packs: root.packs.iter().map(|(id, _)| *id).collect(),
            });
        }
        restoration.packs = packs
            .into_iter()
            .map(|(id, key)| (survey.packs[&id], key))
            .collect();
        let readable = survey
            .roots
            .iter()
            .map(|root| (root.listed.id.upload(), Some(root.key)));
        let unreadable = survey
            .unreadable_roots
            .iter()
            .map(|(id, _)| (id.upload(), None));
        restoration.uploads = readable.chain(unreadable).collect();
        let sequence =
            |note: &Result<crate::catalog::Note, _>| note.as_ref().ok().map(|note| note.sequence);
        restoration.notes = survey
            .notes
            .iter()
            .map(|(id, note)| (*id, sequence(note)))
            .collect();
    }
}
