//! Takes lifecycle calls: refuses at once what cannot work, and queues the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Fleet;
use super::placement::Need;
use crate::catalog::{
    Action, Idempotency, Metadata, Operation, Release, Sandbox, SandboxSpec, Shape, SnapshotRecord,
    State, Submission, Window,
};
use crate::failure::{Code, Failure};
use crate::ids::{OperationId, SandboxId, SnapshotId, TenantId};
use crate::sandbox::{Reservation, decide};
use crate::template::{DEFAULT_SHAPE, Reference};
use crate::vmm::Fingerprint;

/// One request that makes something.
pub struct Call {
    pub tenant: TenantId,
    pub request_id: String,
    pub idempotency: Option<Idempotency>,
}

impl Call {
    fn on<'a>(&'a self, node: &'a str) -> Submission<'a> {
        Submission {
            tenant: self.tenant,
            request_id: &self.request_id,
            node,
            idempotency: self.idempotency.as_ref(),
            part_of: None,
        }
    }
}

pub enum Origin {
    Template(Reference),
    Snapshot { id: SnapshotId, cold_boot: bool },
}

pub struct NewSandbox {
    pub origin: Origin,
    pub name: Option<String>,
    pub env: BTreeMap<String, String>,
    pub metadata: Metadata,
    pub shape: WantedShape,
    pub node: Option<String>,
}

#[derive(Clone, Copy)]
pub struct WantedShape {
    pub vcpu: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl WantedShape {
    pub fn or(self, default: Shape) -> Shape {
        Shape {
            vcpu: self.vcpu.unwrap_or(default.vcpu),
            memory_mib: self.memory_mib.unwrap_or(default.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(default.disk_mib),
        }
    }
}

impl Fleet {
    pub async fn sandbox(&self, tenant: TenantId, id: SandboxId) -> Result<Sandbox, Failure> {
        let found = self.catalog().sandbox(id).await?;
        found
            .filter(|found| found.tenant == tenant && found.state != State::Deleted)
            .ok_or_else(|| Failure::not_found("sandbox", id))
    }

    pub async fn list_sandboxes(
        &self,
        tenant: TenantId,
        window: Window,
    ) -> Result<Vec<Sandbox>, Failure> {
        Ok(self.catalog().sandboxes(tenant, window).await?)
    }

    /// The operation once it has ended, or as it is after `patience`.
    pub async fn operation(
        &self,
        tenant: TenantId,
        id: OperationId,
        patience: Duration,
    ) -> Result<Operation, Failure> {
        let missing = || Failure::not_found("operation", id);
        self.catalog()
            .operation(id)
            .await?
            .filter(|found| found.tenant == tenant)
            .ok_or_else(missing)?;
        self.catalog()
            .await_operation(id, patience)
            .await?
            .ok_or_else(missing)
    }

    pub async fn create(&self, call: &Call, new: NewSandbox) -> Result<OperationId, Failure> {
        if let Some(earlier) = self
            .catalog()
            .replay(call.tenant, call.idempotency.as_ref())
            .await?
        {
            return Ok(earlier);
        }
        let (inherited, head, cold_boot) = match new.origin {
            Origin::Template(reference) => (
                self.template_spec(&reference, new.shape).await?,
                None,
                false,
            ),
            Origin::Snapshot { id, cold_boot } => {
                let snapshot = self
                    .snapshot(call.tenant, id)
                    .await
                    .map_err(|failure| failure.at("snapshot"))?;
                (
                    self.snapshot_spec(&snapshot, new.shape).await?,
                    Some(snapshot),
                    cold_boot,
                )
            }
        };
        let id = SandboxId::generate();
        let mut spec = SandboxSpec {
            name: new.name.unwrap_or_else(|| id.to_string()),
            metadata: new.metadata,
            ..inherited
        };
        spec.env.extend(new.env);
        let saved = head
            .as_ref()
            .filter(|_| !cold_boot)
            .map(|head| head.fingerprint.clone());
        let need = Need {
            wanted: new.node.as_deref(),
            usual: self.node(),
            saved,
            shape: spec.shape,
            count: 1,
        };
        let (node, memory) = self.place(need).await?;
        self.set_aside(id, memory);
        let head = head.map(|head| head.id);
        let submitted = self
            .catalog()
            .submit_create(id, &spec, head, cold_boot, &call.on(&node))
            .await;
        // A request that raced its own repeat has made no sandbox either.
        if submitted.is_err()
            || call.idempotency.is_some() && self.catalog().sandbox(id).await?.is_none()
        {
            self.host.memory.collect(id);
        }
        self.peers.call_on(&node);
        Ok(submitted?)
    }

    fn set_aside(&self, sandbox: SandboxId, memory: Option<Reservation>) {
        if let Some(memory) = memory {
            self.host.memory.set_aside(sandbox, memory);
        }
    }

    pub(super) async fn release(&self, reference: &Reference) -> Result<Release, Failure> {
        self.templates.find(reference).await?.ok_or_else(|| {
            match self.preparing.lock().as_deref() {
                Some(progress) => Code::ServiceUnavailable
                    .because(format!("node {} is not ready: {progress}", self.node())),
                None => Failure::not_found("template", reference).at("template"),
            }
        })
    }

    async fn template_spec(
        &self,
        reference: &Reference,
        shape: WantedShape,
    ) -> Result<SandboxSpec, Failure> {
        let release = self.release(reference).await?;
        Ok(SandboxSpec {
            name: String::new(),
            template: reference.to_string(),
            shape: release.fit(shape.or(DEFAULT_SHAPE)),
            template_digest: release.digest,
            env: BTreeMap::new(),
            metadata: Metadata::new(),
        })
    }

    async fn snapshot_spec(
        &self,
        snapshot: &SnapshotRecord,
        shape: WantedShape,
    ) -> Result<SandboxSpec, Failure> {
        if shape.or(snapshot.shape) != snapshot.shape {
            return Err(Failure::invalid(
                "resources",
                "a sandbox made from a snapshot keeps the snapshot's shape",
            ));
        }
        let source = self.catalog().sandbox(snapshot.sandbox).await?;
        Ok(source
            .ok_or_else(|| Failure::not_found("sandbox", snapshot.sandbox))?
            .spec)
    }

    pub async fn submit(
        &self,
        call: &Call,
        id: SandboxId,
        mut action: Action,
    ) -> Result<OperationId, Failure> {
        if let Some(earlier) = self
            .catalog()
            .replay(call.tenant, call.idempotency.as_ref())
            .await?
        {
            return Ok(earlier);
        }
        // Behind other operations, the state that this one will meet is not known yet.
        let queued = self.catalog().has_open_operations(id).await?;
        let sandbox = self.sandbox(call.tenant, id).await?;
        if !queued && !matches!(sandbox.state, State::Suspending | State::Restoring) {
            decide(id, sandbox.state, &action)?;
        }
        let mut owner = sandbox.owner.as_deref();
        if let Some(node) = owner
            && !self.is_alive(node).await?
        {
            self.go_on_without(node, id, &action).await?;
            owner = None;
        }
        // What a sandbox with an owner or a queue will be started from is not known yet either.
        let head = sandbox.head.filter(|_| owner.is_none() && !queued);
        let need = |wanted, saved, count| Need {
            wanted,
            usual: owner.unwrap_or(self.node()),
            saved,
            shape: sandbox.spec.shape,
            count,
        };
        let node = match &action {
            Action::Wake { node, cold_boot } if head.is_some() => {
                let saved = self.fingerprint(head.filter(|_| !cold_boot)).await?;
                let (node, memory) = self.place(need(node.as_deref(), saved, 1)).await?;
                self.set_aside(id, memory);
                node
            }
            Action::Wake {
                node: Some(node), ..
            } => self.place(need(Some(node), None, 0)).await?.0,
            Action::Fork {
                snapshot,
                node,
                count,
            } => {
                if let Some(snapshot) = *snapshot
                    && self
                        .snapshot(call.tenant, snapshot)
                        .await
                        .map_err(|failure| failure.at("snapshot"))?
                        .sandbox
                        != id
                {
                    return Err(Failure::invalid(
                        "snapshot",
                        format!("{snapshot} is not a snapshot of {id}"),
                    ));
                }
                // The fork reserves again when it runs, for as many sandboxes as it then makes.
                let saved = self.fingerprint(snapshot.or(head)).await?;
                let (placed, _memory) = self.place(need(node.as_deref(), saved, *count)).await?;
                action = Action::Fork {
                    snapshot: *snapshot,
                    node: Some(placed.clone()).filter(|_| node.is_some() || !queued),
                    count: *count,
                };
                placed
            }
            _ => self.node().into(),
        };
        let operation = self.catalog().submit(id, &action, &call.on(&node)).await?;
        self.peers.call_on(owner.unwrap_or(&node));
        Ok(operation)
    }

    /// Frees a sandbox from an owner that is down, if it is to be deleted. Anything else would
    /// silently lose what the sandbox did after its newest snapshot.
    pub(super) async fn go_on_without(
        &self,
        owner: &str,
        id: SandboxId,
        action: &Action,
    ) -> Result<(), Failure> {
        if *action != Action::Delete {
            return Err(Code::ServiceUnavailable.because(format!(
                "{id} is on node {owner}, which is down: start that node again, or create a sandbox from one of its snapshots"
            )));
        }
        self.catalog()
            .write_off(owner, Some(id), &format!("node {owner} is down"))
            .await?;
        Ok(())
    }

    async fn fingerprint(
        &self,
        snapshot: Option<SnapshotId>,
    ) -> Result<Option<Fingerprint>, Failure> {
        Ok(match snapshot {
            Some(id) => self
                .catalog()
                .snapshot(id)
                .await?
                .map(|snapshot| snapshot.fingerprint),
            None => None,
        })
    }

    async fn is_alive(&self, node: &str) -> Result<bool, Failure> {
        Ok(node == self.node()
            || self
                .catalog()
                .node(node)
                .await?
                .is_some_and(|found| found.alive))
    }
}
