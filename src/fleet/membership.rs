//! Joining the fleet, keeping the lease, and leaving.

use std::time::Duration;

use jiff::SignedDuration;

use super::Fleet;
use crate::catalog::Registration;
use crate::failure::{Code, Failure};
use crate::ids::SandboxId;

const LEASE: SignedDuration = SignedDuration::from_secs(15);
const RENEW_EVERY: Duration = Duration::from_secs(3);

pub struct Identity {
    /// Stands for the node's data directory, which only one process can hold.
    pub home: String,
    /// Where other nodes reach it.
    pub url: String,
}

impl Fleet {
    async fn lease(&self, period: SignedDuration) -> Result<bool, Failure> {
        let (Identity { home, url }, fingerprints) = (&self.identity, &self.host.fingerprints());
        let node = Registration {
            name: self.node(),
            home,
            url,
            fingerprints,
        };
        Ok(self.catalog().lease(&node, period).await?)
    }

    fn name_taken(&self) -> Failure {
        Code::Conflict.because(format!(
            "another node is running as {}: give each its own --node-name",
            self.node()
        ))
    }

    /// Takes the node's name, and accounts for whatever ran under it before.
    pub async fn join(&self) -> Result<(), Failure> {
        // A holder that died with its data directory stops renewing. One that lives does not.
        let give_up_at = tokio::time::Instant::now() + LEASE.unsigned_abs() + RENEW_EVERY;
        while !self.lease(LEASE).await? {
            if tokio::time::Instant::now() > give_up_at {
                return Err(self.name_taken());
            }
            tracing::info!("waiting for the lease on this node's name to end");
            tokio::time::sleep(RENEW_EVERY).await;
        }
        self.write_off("stopped without saving it").await?;
        Ok(())
    }

    /// Returns only if another node has taken the name.
    pub(super) async fn keep_lease(&self) -> Failure {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            match self.lease(LEASE).await {
                Ok(true) => {}
                Ok(false) => return self.name_taken(),
                Err(failure) => tracing::warn!(error = %failure, "cannot renew the lease"),
            }
        }
    }

    /// Suspends every sandbox within `patience`, gives up the name, and returns those that were not saved.
    pub async fn leave(&self, patience: Duration) -> Result<Vec<SandboxId>, Failure> {
        let draining = async { tokio::join!(self.sandboxes.drain(patience), self.pools.empty()).0 };
        tokio::pin!(draining);
        tokio::select! {
            () = &mut draining => {}
            _taken = self.keep_lease() => draining.await,
        }
        self.host.volumes.unmount();
        // Whatever the catalog has under a name that was taken is the new holder's.
        if !self.lease(LEASE).await? {
            return Err(self.name_taken());
        }
        let unsaved = self.write_off("shut down before it could save it").await?;
        self.lease(SignedDuration::ZERO).await?;
        self.catalog().close().await;
        Ok(unsaved)
    }

    async fn write_off(&self, what_happened: &str) -> Result<Vec<SandboxId>, Failure> {
        let why = format!(
            "node {} {what_happened}; what it did after its newest snapshot is lost",
            self.node()
        );
        let lost = self.catalog().write_off(self.node(), None, &why).await?;
        for sandbox in &lost {
            tracing::error!(sandbox_id = %sandbox, "{why}");
        }
        Ok(lost)
    }
}
