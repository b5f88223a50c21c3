//! A live VM with its network and volumes.

mod brake;
mod footing;
mod save;
mod start;
mod warm_pages;

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

pub use brake::Brake;
pub use save::{Purpose, Unsaved, WORTH_SPILLING};

use crate::failure::{Code, Failure};
use crate::guest::protocol::{AGENT_PORT, Request};
use crate::guest::{Agent, AgentError};
use crate::net::Namespace;
use crate::store::{Image, PageIndex};
use crate::vault::Author;
use crate::vmm::{Fingerprint, Vm};
use crate::volume::Volume;
use footing::Footing;

/// For what is worth asking of a guest, but not worth failing for.
const COURTESY_DEADLINE: Duration = Duration::from_secs(10);

pub struct Machine {
    vm: Arc<dyn Vm>,
    brake: Arc<Brake>,
    fingerprint: Fingerprint,
    on: Footing,
    author: Author,
    /// The connection of the last hand-over, which saves a pooled VM's next one its handshake.
    standby: parking_lot::Mutex<Option<Agent>>,
    roots_written: u64,
    spilled_bytes: u64,
    /// Whether it is paused, with all its files on its disk.
    synced: bool,
}

impl Machine {
    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    pub fn author(&self) -> &Author {
        &self.author
    }

    pub fn brake(&self) -> Arc<Brake> {
        self.brake.clone()
    }

    /// Has a running guest write its files to its disk, which is all that a cold boot would keep. Says whether it did.
    pub async fn sync(&self) -> bool {
        let syncing = timeout(COURTESY_DEADLINE, async {
            self.agent().await?.perform(&Request::Sync).await
        });
        let synced = matches!(syncing.await, Ok(Ok(())));
        if !synced {
            tracing::warn!("the guest did not sync its files; they are safe in its memory");
        }
        synced
    }

    pub fn is_synced(&self) -> bool {
        self.synced
    }

    pub async fn agent(&self) -> Result<Agent, AgentError> {
        Ok(Agent::new(Box::new(
            self.on.network.connect(AGENT_PORT).await?,
        )))
    }

    pub fn network(&self) -> Arc<Namespace> {
        self.on.network.clone()
    }

    pub fn unsaved(&self) -> Arc<Unsaved> {
        self.on.unsaved.clone()
    }

    /// Whether a read has failed, or waits for the bucket.
    pub fn is_troubled(&self) -> bool {
        self.on.volumes().any(Volume::is_troubled)
    }

    /// The pages that it needed first.
    pub fn hot_pages(&self) -> Vec<(Image, PageIndex)> {
        self.on.volumes().flat_map(Volume::first_reads).collect()
    }

    /// A paused guest cannot sync, should a snapshot of it be wanted later.
    pub async fn sync_and_pause(&mut self) -> Result<(), Failure> {
        let synced = self.sync().await;
        self.pause().await?;
        self.synced = synced;
        Ok(())
    }

    pub async fn pause(&self) -> Result<(), Failure> {
        let _commanding = self.brake.commanding();
        self.vm
            .pause()
            .await
            .map_err(|error| self.on.explain(error.into()))
    }

    pub async fn resume(&mut self) -> Result<(), Failure> {
        let _commanding = self.brake.commanding();
        self.synced = false;
        self.vm.resume().await?;
        // A guest that does not answer runs all the same, only late.
        let setting = timeout(COURTESY_DEADLINE, async {
            self.agent().await?.set_clock().await
        });
        if !matches!(setting.await, Ok(Ok(()))) {
            tracing::warn!("the guest did not take the time after a pause");
        }
        Ok(())
    }

    /// Waits for the VM to die, and says why it did. Cancel-safe.
    pub async fn ended(&self) -> String {
        self.on
            .explain(Code::OperationFailed.because(self.vm.ended().await))
            .message
    }

    pub async fn stop(self) {
        // The guest must be past noticing before its waiting requests fail.
        self.brake.set_held(true);
        self.on.disk.close();
        self.vm.kill().await;
    }
}
