//! This node's lease, and its watch over the others'.
//!
//! The holder counts its lease from before it asked, and a watcher from after it saw the renewal. Each
//! uses its own steady clock, so the holder always gives up first, whatever the wall clocks say.

use std::time::Duration;

use parking_lot::Mutex;

use super::watch::Watch;
use crate::catalog::{Catalog, CatalogError, Joined, Load, NodeMode, Registration, Term};
use crate::ids::SandboxId;

/// So a lease of 45 s outlasts any outage of 30 s.
const RENEWALS_PER_LEASE: u32 = 15;

pub struct Lease {
    catalog: Catalog,
    node: Registration,
    held: Mutex<Option<Held>>,
    watch: Mutex<Watch>,
}

struct Held {
    term: Term,
    /// On the clock's uptime.
    until: Duration,
    mode: NodeMode,
}

impl Lease {
    pub(super) fn new(catalog: Catalog, node: Registration) -> Self {
        Self {
            catalog,
            watch: Mutex::new(Watch::new(node.lease)),
            node,
            held: Mutex::new(None),
        }
    }

    pub fn renew_every(&self) -> Duration {
        self.node.lease / RENEWALS_PER_LEASE
    }

    /// The last term that this node began, which may have ended since.
    pub fn term(&self) -> Result<Term, CatalogError> {
        let held = self.held.lock();
        Ok(held.as_ref().ok_or(CatalogError::WrittenOff)?.term.clone())
    }

    /// Whether what was taken in `term` is certainly still this node's.
    pub fn holds(&self, term: &Term) -> bool {
        let held = self.held.lock();
        held.as_ref()
            .is_some_and(|held| held.term == *term && self.uptime() < held.until)
    }

    pub fn is_held(&self) -> bool {
        self.term().is_ok_and(|term| self.holds(&term))
    }

    pub fn mode(&self) -> NodeMode {
        self.held
            .lock()
            .as_ref()
            .map_or(NodeMode::Active, |held| held.mode)
    }

    /// Begins a term, and so ends any earlier one. It is `starting` for a process's first.
    pub async fn join(&self, load: &Load, starting: bool) -> Result<Joined, CatalogError> {
        self.lapse();
        let until = self.uptime() + self.node.lease;
        let joined = self.catalog.join(&self.node, load, starting).await?;
        if let Joined::Yes { term, mode, .. } = &joined {
            let (term, mode) = (term.clone(), *mode);
            *self.held.lock() = Some(Held { term, until, mode });
        }
        Ok(joined)
    }

    /// After [`CatalogError::WrittenOff`], the node must join again.
    pub async fn renew(&self, load: &Load) -> Result<(), CatalogError> {
        let (term, until) = (self.term()?, self.uptime() + self.node.lease);
        // A server that has vanished must not use up the lease before its successor is tried.
        let patience = (self.node.lease / 9).max(Duration::from_secs(3));
        let mode = self.catalog.renew(&term, load, patience).await;
        let mode = mode.inspect_err(|_| self.watch.lock().lose_contact())?;
        if let Some(held) = self.held.lock().as_mut().filter(|held| held.term == term) {
            (held.until, held.mode) = (held.until.max(until), mode);
        }
        Ok(())
    }

    /// Ends the term, and returns the sandboxes that the node still had.
    pub async fn leave(&self) -> Result<Vec<SandboxId>, CatalogError> {
        self.lapse();
        self.catalog.leave(&self.term()?).await
    }

    /// Writes off the nodes whose leases have certainly lapsed, and returns each with the sandboxes that it had.
    pub async fn watch_others(&self) -> Result<Vec<(String, Vec<SandboxId>)>, CatalogError> {
        let missed = self.catalog.missed_beats().await;
        let mut missed = missed.inspect_err(|_| self.watch.lock().lose_contact())?;
        missed.retain(|beat| beat.term.node != self.node.name);
        let lapsed = self.watch.lock().observe(self.uptime(), missed);
        let mut written_off = Vec::new();
        for beat in lapsed {
            match self.catalog.write_off(&beat).await {
                Ok(lost) => written_off.extend(lost.map(|lost| (beat.term.node, lost))),
                Err(error @ CatalogError::Unavailable(_)) => {
                    self.watch.lock().lose_contact();
                    return Err(error);
                }
                // A newer build may have left what only its like can read.
                Err(error) => {
                    tracing::error!(node = beat.term.node, %error, "cannot write off a node")
                }
            }
        }
        Ok(written_off)
    }

    fn lapse(&self) {
        if let Some(held) = &mut *self.held.lock() {
            held.until = Duration::ZERO;
        }
    }

    fn uptime(&self) -> Duration {
        self.catalog.clock().uptime()
    }
}
