//! Whether this node takes another sandbox, and what it tells the others of its room.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::catalog::{Load, NodeMode, Shape};
use crate::failure::{Code, Failure};
use crate::ids::SandboxId;
use crate::pool::Pools;
use crate::sandbox::Host;
use crate::volume::Claim;

pub struct Admission {
    host: Arc<Host>,
    pools: Arc<Pools>,
    /// What the node is still doing before it can create a sandbox.
    pub preparing: Mutex<Option<String>>,
    leaving: AtomicBool,
}

/// A node's answer to a request for room.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub refusal: Option<Failure>,
    pub load: Load,
}

impl Admission {
    pub fn new(host: Arc<Host>, pools: Arc<Pools>) -> Self {
        Self {
            host,
            pools,
            preparing: Mutex::new(Some("starting".into())),
            leaving: AtomicBool::new(false),
        }
    }

    pub fn begin_leaving(&self) {
        self.leaving.store(true, Ordering::Relaxed);
    }

    /// Whether the node is fit to serve. One that is merely full or cordoned is.
    pub fn check_health(&self) -> Result<(), Failure> {
        self.check_staying()?;
        Ok(self.host.make_room(Claim::Growth)?)
    }

    /// Whether it takes sandboxes at all.
    pub fn admit(&self) -> Result<(), Failure> {
        self.check_health()?;
        match self.host.vault.lease.mode() {
            NodeMode::Active => Ok(()),
            mode => {
                Err(Code::CapacityUnavailable.because(format!("node {} is {mode}", self.host.node)))
            }
        }
    }

    /// Sets memory aside for the sandbox, or keeps what it has set aside for a while longer.
    pub fn offer(&self, sandbox: SandboxId, shape: Shape) -> Offer {
        let memory = &self.host.memory;
        let reserved = self.admit().and_then(|()| {
            memory
                .collect(sandbox)
                .map_or_else(|| memory.reserve(shape), Ok)
        });
        Offer {
            refusal: reserved
                .map(|reservation| memory.set_aside(sandbox, reservation))
                .err(),
            load: self.load(),
        }
    }

    /// It never waits for the disk, since the lease's renewal carries it.
    pub fn load(&self) -> Load {
        let roomy = self.host.volumes.space().allow(Claim::Growth).is_ok();
        Load {
            open: roomy && self.check_staying().is_ok() && self.preparing.lock().is_none(),
            warm: self.pools.ready(),
            ..self.host.memory.load()
        }
    }

    fn check_staying(&self) -> Result<(), Failure> {
        match self.leaving.load(Ordering::Relaxed) {
            true => Err(Code::ServiceUnavailable
                .because(format!("node {} is shutting down", self.host.node))),
            false => Ok(()),
        }
    }
}
