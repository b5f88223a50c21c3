//! Gives a sandbox a VM on this node: from a pool, a template or a snapshot.

use super::host::Author;
use super::machine::Machine;
use super::memory::Reservation;
use super::task::{Live, Task, insist};
use crate::catalog::{Outcome, Sandbox, Setback, SetbackReason, State};
use crate::failure::Failure;
use crate::ids::OperationId;
use crate::volume::Claim;

impl Task {
    /// `memory` is there if this node took the request, and reserved it then.
    pub async fn start(
        &mut self,
        record: &Sandbox,
        operation: OperationId,
        cold_boot: bool,
        memory: Option<Reservation>,
    ) -> Result<Outcome, Failure> {
        let host = self.node.host.clone();
        let state = if record.state == State::Creating {
            State::Creating
        } else {
            State::Restoring
        };
        let emulated = host.hypervisors.preferred().emulated();
        let ownership = insist(|| {
            host.catalog
                .take(record.ownership(), &host.node, state, emulated)
        })
        .await?;
        let starting = async {
            host.make_room(Claim::Growth)?;
            let memory = memory.map_or_else(|| host.memory.reserve(record.spec.shape, 1), Ok)?;
            let author = Author {
                key: host.catalog.data_key(record.tenant).await?,
                tenant: record.tenant.to_string(),
                sandbox: self.id.to_string(),
                generation: ownership.generation,
            };
            let machine = match record.head {
                Some(_) => self.start_head(record, author, cold_boot).await?,
                None => self.start_template(record, author, operation).await?,
            };
            Ok::<_, Failure>(Live {
                machine,
                memory,
                ownership,
                state: State::Running,
                held: false,
            })
        };
        match starting.await {
            Ok(live) => {
                self.live = Some(live);
                let running = self.enter(State::Running).await;
                self.node.surroundings.population_changed();
                running
            }
            Err(failure) => {
                let setback = Setback {
                    reason: SetbackReason::StartFailed,
                    message: failure.to_string(),
                };
                insist(|| host.catalog.give_up(ownership, &setback)).await?;
                Err(failure)
            }
        }
    }

    async fn start_head(
        &self,
        record: &Sandbox,
        author: Author,
        cold_boot: bool,
    ) -> Result<Machine, Failure> {
        let (host, head) = (&self.node.host, self.head(record).await?);
        let _turn = self.node.starts.acquire().await;
        if cold_boot {
            return Machine::boot(host, author, head.shape, host.open(head.root).await?).await;
        }
        let hypervisor = host.hypervisor_for(&head.fingerprint).await?;
        Machine::restore(
            host,
            hypervisor,
            author,
            head.shape,
            host.open(head.root).await?,
        )
        .await
    }

    async fn start_template(
        &self,
        record: &Sandbox,
        author: Author,
        operation: OperationId,
    ) -> Result<Machine, Failure> {
        let (host, surroundings) = (&self.node.host, &self.node.surroundings);
        if let Some(warm) = surroundings.warm_machine(&record.spec) {
            match warm.assign(author.clone()).await {
                Ok(machine) => return Ok(machine),
                Err(failure) => tracing::warn!(error = %failure, "a warm VM did not start"),
            }
        }
        let root = surroundings
            .booted_template(&record.spec, operation)
            .await?;
        let _turn = self.node.starts.acquire().await;
        Machine::restore(
            host,
            &**host.hypervisors.preferred(),
            author,
            record.spec.shape,
            host.open(root).await?,
        )
        .await
    }
}
