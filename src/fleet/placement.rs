//! Chooses the node for a new VM, and refuses at once what that node cannot run.
//!
//! Only this node's room is known here. Another node's refusal comes later, as the operation's.

use super::Fleet;
use crate::catalog::Shape;
use crate::failure::{Code, Failure};
use crate::sandbox::Reservation;
use crate::vmm::Fingerprint;

pub(super) struct Need<'a> {
    /// The node that the caller asked for.
    pub wanted: Option<&'a str>,
    /// The node to use otherwise, if the snapshot fits there.
    pub usual: &'a str,
    /// Of the snapshot that is to be restored.
    pub saved: Option<Fingerprint>,
    pub shape: Shape,
    pub count: u32,
}

impl Fleet {
    /// Returns the node and, if that is this one, the memory that it has reserved.
    pub(super) async fn place(
        &self,
        need: Need<'_>,
    ) -> Result<(String, Option<Reservation>), Failure> {
        let mut name = need.wanted.unwrap_or(need.usual).to_owned();
        if name != self.node() || need.saved.is_some() {
            let fleet = self.catalog().nodes().await?;
            let node = fleet.iter().find(|node| node.name == name);
            let node = node.ok_or_else(|| Failure::not_found("node", &name).at("node"))?;
            if !node.alive && name != self.node() {
                return Err(Code::ServiceUnavailable.because(format!("node {name} is down")));
            }
            if let Some(saved) = need.saved.as_ref().filter(|saved| !node.fits(saved)) {
                let other = fleet
                    .iter()
                    .find(|other| need.wanted.is_none() && other.alive && other.fits(saved));
                name.clone_from(&other.ok_or_else(|| node.refuse(saved, &fleet))?.name);
            }
        }
        if name != self.node() {
            return Ok((name, None));
        }
        self.admit()?;
        Ok((
            name,
            Some(self.host.memory.reserve(need.shape, need.count)?),
        ))
    }
}
