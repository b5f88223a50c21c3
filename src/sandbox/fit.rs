//! Which nodes can restore a snapshot, and what to say where one cannot.

use super::host::Host;
use crate::catalog::{Node, NodeStatus};
use crate::failure::{Code, Failure};
use crate::vmm::{Fingerprint, Hypervisor};

impl Node {
    pub fn fits(&self, saved: &Fingerprint) -> bool {
        self.fingerprints
            .iter()
            .any(|own| own.misfit(saved).is_none())
    }

    /// Why this node does not fit, and what to do instead.
    pub fn refuse(&self, saved: &Fingerprint, fleet: &[Node]) -> Failure {
        let nearest = self.fingerprints.iter().min_by_key(|own| {
            (
                own.hypervisor != saved.hypervisor,
                own.version != saved.version,
            )
        });
        let why = nearest
            .and_then(|own| own.misfit(saved))
            .unwrap_or_default();
        let fitting: Vec<_> = fleet
            .iter()
            .filter(|node| node.status == NodeStatus::Up && node.fits(saved))
            .map(|node| node.name.as_str())
            .collect();
        let fitting = if fitting.is_empty() {
            "none that is up".into()
        } else {
            fitting.join(", ")
        };
        Code::FailedPrecondition.because(format!(
            "the snapshot does not fit node {}: {why}. Nodes that fit: {fitting}. \
             With `cold_boot`, any node boots its disk, and its processes are lost",
            self.name
        ))
    }
}

impl Host {
    pub async fn check_fits_somewhere(&self, saved: &Fingerprint) -> Result<(), Failure> {
        let Err(misfit) = self.hypervisor_for(saved).await else {
            return Ok(());
        };
        let fleet = self.catalog.present_nodes().await?;
        fleet
            .iter()
            .any(|node| node.fits(saved))
            .then_some(())
            .ok_or(misfit)
    }

    pub async fn hypervisor_for(&self, saved: &Fingerprint) -> Result<&dyn Hypervisor, Failure> {
        let fits = |hypervisor: &&std::sync::Arc<dyn Hypervisor>| {
            hypervisor.fingerprint().misfit(saved).is_none()
        };
        if let Some(hypervisor) = self.hypervisors.all().iter().find(fits) {
            return Ok(&**hypervisor);
        }
        let fleet = self.catalog.present_nodes().await?;
        let this = fleet.iter().find(|node| node.name == self.node);
        Err(this.map_or_else(
            || Failure::not_found("node", &self.node),
            |this| this.refuse(saved, &fleet),
        ))
    }
}
