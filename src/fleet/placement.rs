//! Chooses the node for a new VM.
//!
//! What is known of other nodes is always a little old, so it only ranks them. The one that is chosen
//! sets the memory aside itself before the request is accepted, or the next is tried.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::admission::{Admission, Offer};
use super::peers::Peers;
use super::ranking::{fits_in, rank};
use super::requests::PeerRequest;
use crate::catalog::{Load, Node, NodeMode, NodeStatus, within_share};
use crate::failure::{Code, Failure};
use crate::ids::SandboxId;
use crate::sandbox::{Host, Need};

/// How long a burst of requests shares one list of nodes, and one refusal from each.
const FRESH_FOR: Duration = Duration::from_millis(250);
/// How long a node that did not answer is passed over.
const SILENT_FOR: Duration = Duration::from_secs(3);
const ASK_DEADLINE: Duration = Duration::from_secs(10);
const ASKS_AT_ONCE: usize = 8;
/// How many nodes that seem full are asked all the same.
const LONG_SHOTS: usize = 3;

pub struct Placement {
    host: Arc<Host>,
    peers: Arc<Peers>,
    admission: Arc<Admission>,
    nodes: tokio::sync::Mutex<Option<(Instant, Arc<[Node]>)>>,
    heard: Mutex<HashMap<String, Heard>>,
    asking: Semaphore,
}

/// A node's last answer.
struct Heard {
    at: Instant,
    when: jiff::Timestamp,
    /// Absent if it gave none.
    load: Option<Load>,
}

impl Heard {
    /// Whether asking again would be in vain. `newest` may be of a renewal since this answer.
    fn still_stands(&self, newest: &Load, need: &Need, now: Instant) -> bool {
        let (answered, age) = (self.load.is_some(), now - self.at);
        if answered {
            age < FRESH_FOR && !fits_in(newest, need)
        } else {
            age < SILENT_FOR
        }
    }
}

impl Placement {
    pub fn new(host: Arc<Host>, peers: Arc<Peers>, admission: Arc<Admission>) -> Self {
        Self {
            host,
            peers,
            admission,
            nodes: Default::default(),
            heard: Mutex::default(),
            asking: Semaphore::new(ASKS_AT_ONCE),
        }
    }

    /// Returns a node that has set memory aside for the sandbox.
    pub async fn place(&self, need: &Need) -> Result<String, Failure> {
        if let Some(name) = &need.wanted {
            self.check_wanted(name, need).await?;
            return self.reserve(name, need).await.map(|()| name.clone());
        }
        let (mut tried, mut long_shots) = (Vec::new(), 0);
        let mut refusal: Option<(String, Failure)> = None;
        let (mut turn, mut unconfirmed) = (None, Some(Instant::now()));
        loop {
            let fleet = self.nodes().await?;
            let candidates = rank(&fleet, need, &self.host.node);
            let worth_asking = |node: &Node| {
                node.name == self.host.node
                    || !self.has_just_refused(node, need)
                        && (long_shots < LONG_SHOTS || fits_in(&node.load, need))
            };
            let Some(node) = candidates
                .iter()
                .find(|node| !tried.contains(&node.name) && worth_asking(node))
            else {
                // A node may have joined or been uncordoned just before this request.
                if let Some(began) = unconfirmed.take() {
                    self.nodes
                        .lock()
                        .await
                        .take_if(|(listed_at, _)| *listed_at < began);
                    continue;
                }
                return Err(match refusal {
                    Some((_, only)) if candidates.len() == 1 => only,
                    Some((name, one)) => Code::CapacityUnavailable
                        .because(format!("no node has room; on {name}, {one}")),
                    None if candidates.is_empty() => self.why_none(&fleet, need),
                    None => Code::CapacityUnavailable.because("no node has room"),
                });
            };
            let here = node.name == self.host.node;
            if !here && turn.is_none() {
                // Much may be heard during the wait, so the nodes are then ranked again.
                turn = Some(self.asking.acquire().await);
                continue;
            }
            long_shots += usize::from(!here && !fits_in(&node.load, need));
            tried.push(node.name.clone());
            match self.reserve(&node.name, need).await {
                Ok(()) => return Ok(node.name.clone()),
                Err(failure) if here || refusal.is_none() => {
                    refusal = Some((node.name.clone(), failure))
                }
                Err(_) => {}
            }
        }
    }

    pub async fn unplace(&self, node: &str, sandbox: SandboxId) {
        if node == self.host.node {
            return drop(self.host.memory.collect(sandbox));
        }
        let _turn = self.asking.acquire().await;
        // A node that is not told lets go by itself, a little later.
        let request = PeerRequest::Release { sandbox };
        if let Ok(load) = self.peers.ask(node, &request, ASK_DEADLINE).await {
            self.note(node, Some(load));
        }
    }

    /// The nodes that are not down, each with the newest load that is known of it.
    pub async fn nodes(&self) -> Result<Vec<Node>, Failure> {
        let listed = {
            let mut cached = self.nodes.lock().await;
            match cached.as_ref().filter(|(at, _)| at.elapsed() < FRESH_FOR) {
                Some((_, nodes)) => nodes.clone(),
                None => {
                    let asked_at = Instant::now();
                    // Every tenant waits for this one query.
                    let listing = within_share(None, self.host.catalog.present_nodes());
                    let nodes: Arc<[Node]> = listing.await?.into();
                    cached.insert((asked_at, nodes)).1.clone()
                }
            }
        };
        let (mut nodes, own) = (listed.to_vec(), self.admission.load());
        let mut heard = self.heard.lock();
        heard.retain(|_, heard| heard.at.elapsed() < SILENT_FOR);
        for node in &mut nodes {
            if node.name == self.host.node {
                (node.load, node.status) = (own.clone(), NodeStatus::Up);
            } else if let Some(Heard {
                load: Some(load),
                when,
                ..
            }) = heard.get(&node.name)
                && *when > node.last_seen_at
            {
                node.load = load.clone();
            }
        }
        Ok(nodes)
    }

    pub async fn forget_nodes(&self) {
        *self.nodes.lock().await = None;
    }

    /// Refuses a node that is not there, or that cannot restore the snapshot.
    pub async fn check_wanted(&self, name: &str, need: &Need) -> Result<(), Failure> {
        if name == self.host.node && need.saved.is_none() {
            return Ok(());
        }
        let node = self.host.catalog.node(name).await?;
        let node = node.ok_or_else(|| Failure::not_found("node", name).at("node"))?;
        if node.status == NodeStatus::Down {
            return Err(Code::ServiceUnavailable.because(format!("node {name} is down")));
        }
        match need.saved.as_ref().filter(|saved| !node.fits(saved)) {
            Some(saved) => Err(node.refuse(saved, &self.nodes().await?)),
            None => Ok(()),
        }
    }

    async fn reserve(&self, node: &str, need: &Need) -> Result<(), Failure> {
        let Need { sandbox, shape, .. } = *need;
        if node == self.host.node {
            return self
                .admission
                .offer(sandbox, shape)
                .refusal
                .map_or(Ok(()), Err);
        }
        let request = PeerRequest::Reserve { sandbox, shape };
        let offer = self.peers.ask::<Offer>(node, &request, ASK_DEADLINE).await;
        self.note(node, offer.as_ref().ok().map(|offer| offer.load.clone()));
        offer?.refusal.map_or(Ok(()), Err)
    }

    fn note(&self, node: &str, load: Option<Load>) {
        let (at, when) = (Instant::now(), jiff::Timestamp::now());
        self.heard
            .lock()
            .insert(node.into(), Heard { at, when, load });
    }

    fn has_just_refused(&self, node: &Node, need: &Need) -> bool {
        (self.heard.lock().get(&node.name))
            .is_some_and(|heard| heard.still_stands(&node.load, need, Instant::now()))
    }

    fn why_none(&self, fleet: &[Node], need: &Need) -> Failure {
        let others = || {
            fleet
                .iter()
                .filter(|node| need.leaving.as_ref() != Some(&node.name))
        };
        let misfit = need
            .saved
            .as_ref()
            .filter(|saved| !others().any(|node| node.fits(saved)));
        let nearest = others()
            .min_by_key(|node| (node.name != self.host.node, node.mode != NodeMode::Active));
        match misfit.zip(nearest) {
            Some((saved, node)) => node.refuse(saved, fleet),
            None => {
                Code::CapacityUnavailable.because("no node that could take it is up and uncordoned")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::template::DEFAULT_SHAPE;

    #[test]
    fn a_refusal_stands_for_a_moment_but_not_against_news_of_room() {
        let load = |reserved_mib| Load {
            open: true,
            capacity_mib: 10_000,
            reserved_mib,
            ..Load::default()
        };
        let (full, empty, at) = (load(10_000), load(0), Instant::now());
        let need = Need::new(SandboxId::generate(), DEFAULT_SHAPE, None);
        let when = jiff::Timestamp::UNIX_EPOCH;
        let [refusal, silence] = [Some(full.clone()), None].map(|load| Heard { at, when, load });
        assert!(refusal.still_stands(&full, &need, at));
        assert!(!refusal.still_stands(&empty, &need, at));
        assert!(!refusal.still_stands(&full, &need, at + FRESH_FOR));
        assert!(silence.still_stands(&empty, &need, at + FRESH_FOR));
        assert!(!silence.still_stands(&empty, &need, at + SILENT_FOR));
    }
}
