//! Takes lifecycle calls: refuses at once what cannot work, and queues the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Fleet;
use crate::catalog::{
    Action, Idempotency, Metadata, Operation, Sandbox, SandboxSpec, Shape, State, Submission,
    Window,
};
use crate::failure::{Code, Failure};
use crate::ids::{OperationId, SandboxId, SnapshotId, TenantId};
use crate::sandbox::decide;
use crate::template::{DEFAULT_SHAPE, Reference};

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
        }
    }
}

pub enum Origin {
    Template(Reference),
    Snapshot(SnapshotId),
}

pub struct NewSandbox {
    pub origin: Origin,
    pub name: Option<String>,
    pub env: BTreeMap<String, String>,
    pub metadata: Metadata,
    pub vcpu: Option<u32>,
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
    pub node: Option<String>,
}

impl NewSandbox {
    fn shape(&self, default: Shape) -> Shape {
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
        let (inherited, head) = match &new.origin {
            Origin::Template(reference) => (self.template_spec(reference, &new).await?, None),
            Origin::Snapshot(snapshot) => (
                self.snapshot_spec(call.tenant, *snapshot, &new).await?,
                Some(*snapshot),
            ),
        };
        let node = self.destination(new.node.as_deref()).await?;
        let id = SandboxId::generate();
        let mut spec = SandboxSpec {
            name: new.name.unwrap_or_else(|| id.to_string()),
            metadata: new.metadata,
            ..inherited
        };
        spec.env.extend(new.env);
        let operation = self
            .catalog()
            .submit_create(id, &spec, head, &call.on(node))
            .await?;
        self.peers.call_on(node);
        Ok(operation)
    }

    async fn template_spec(
        &self,
        reference: &Reference,
        new: &NewSandbox,
    ) -> Result<SandboxSpec, Failure> {
        let Some(release) = self.templates.find(reference).await? else {
            return Err(match self.preparing.lock().as_deref() {
                Some(progress) => Code::ServiceUnavailable
                    .because(format!("node {} is not ready: {progress}", self.node())),
                None => Failure::not_found("template", reference).at("template"),
            });
        };
        let shape = new.shape(DEFAULT_SHAPE);
        Ok(SandboxSpec {
            name: String::new(),
            template: reference.to_string(),
            template_digest: release.digest,
            shape: Shape {
                disk_mib: shape.disk_mib.max(release.disk_mib),
                ..shape
            },
            env: BTreeMap::new(),
            metadata: Metadata::new(),
        })
    }

    async fn snapshot_spec(
        &self,
        tenant: TenantId,
        id: SnapshotId,
        new: &NewSandbox,
    ) -> Result<SandboxSpec, Failure> {
        let snapshot = self
            .snapshot(tenant, id)
            .await
            .map_err(|failure| failure.at("snapshot"))?;
        if new.shape(snapshot.shape) != snapshot.shape {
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
        action: Action,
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
            if action != Action::Delete {
                return Err(Code::ServiceUnavailable.because(format!(
                    "{id} is on node {node}, which is down: start that node again, or create a sandbox from one of its snapshots"
                )));
            }
            self.catalog()
                .write_off(node, Some(id), &format!("node {node} is down"))
                .await?;
            owner = None;
        }
        let node = match &action {
            Action::Wake { node: None } if owner.is_some() => self.node(),
            Action::Wake { node } => self.destination(node.as_deref()).await?,
            Action::Fork { snapshot, node, .. } => {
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
                self.destination(node.as_deref().or(owner)).await?
            }
            _ => self.node(),
        };
        let operation = self.catalog().submit(id, &action, &call.on(node)).await?;
        self.peers.call_on(owner.unwrap_or(node));
        Ok(operation)
    }

    /// The node for a new VM. Another node's refusal comes later, as the operation's.
    async fn destination<'a>(&'a self, wanted: Option<&'a str>) -> Result<&'a str, Failure> {
        let Some(node) = wanted.filter(|node| *node != self.node()) else {
            self.admit()?;
            return Ok(self.node());
        };
        match self.catalog().node(node).await? {
            Some(found) if found.alive => Ok(node),
            Some(_) => Err(Code::ServiceUnavailable.because(format!("node {node} is down"))),
            None => Err(Failure::not_found("node", node).at("node")),
        }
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
