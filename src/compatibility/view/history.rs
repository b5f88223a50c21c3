//! What only the catalog holds.

use serde_json::{Value, json};

use super::{Unlisted, everything, fields, sandboxes, snapshots, tenants};
use crate::catalog::{
    AuditFilter, Build, BuildState, Hour, Idempotency, LogFilter, Tenant, Term, UsageWindow,
};
use crate::compatibility::images::Images;
use crate::compatibility::node::Node;
use crate::ids::OperationId;
use crate::store::RootId;
use crate::template::Recipe;

pub async fn history(node: &Node, unlisted: &Unlisted) -> Value {
    let (catalog, mut all) = (node.catalog(), json!({}));
    for tenant in tenants(node).await {
        add_tenant(&mut all, node, &tenant, unlisted).await;
    }
    for id in &unlisted.operations {
        let operation = catalog.operation(*id).await.unwrap().unwrap();
        all["operations"][id.to_string()] =
            fields!(operation; sandbox, action, attempt, outcome, completed_at);
    }
    for id in &unlisted.sessions {
        let session = catalog.session(*id).await.unwrap().unwrap();
        all["sessions"][id.to_string()] = fields!(session; sandbox, process, start, created_at);
    }
    for one in catalog.nodes().await.unwrap() {
        all["nodes"][&one.name] = fields!(one; url, version, fingerprints, mode, load);
    }
    let audit = catalog.audit_entries(AuditFilter::default(), everything());
    all["audit_log"] = json!(audit.await.unwrap());
    let anything = LogFilter::default();
    all["network_log"] = json!(catalog.network_log(&anything, everything()).await.unwrap());
    let window = UsageWindow {
        tenant: None,
        since: Hour(0),
        below: (Hour(i64::MAX), None),
        limit: 100,
    };
    all["usage"] = (catalog.usage(&window).await.unwrap().iter())
        .map(|row| {
            let used = fields!(row.amounts; vcpu_millis, mib_millis, egress_bytes, stored_bytes);
            json!([row.tenant, row.hour.start(), used])
        })
        .collect();
    all
}

async fn add_tenant(all: &mut Value, node: &Node, tenant: &Tenant, unlisted: &Unlisted) {
    let (catalog, id) = (node.catalog(), tenant.id);
    for sandbox in sandboxes(node, tenant).await {
        let mut seen = fields!(sandbox; state, setback, last_failover, owner, generation, epoch, last_durable_at, emulated);
        seen["timers"] = fields!(sandbox.timers; deadline, next_run, kept_until);
        all["sandboxes"][sandbox.id.to_string()] = seen;
    }
    for snapshot in snapshots(node, tenant).await {
        all["added_bytes"][snapshot.id.to_string()] = snapshot.added_bytes.into();
    }
    for one in catalog.builds(id, None, everything()).await.unwrap() {
        all["builds"][one.id.to_string()] = build(node, &one, unlisted).await;
    }
    for plan in &unlisted.build_plans {
        if let Some(found) = catalog.build_plan(id, *plan).await.unwrap() {
            all["build_plans"][plan.to_string()] = json!(found);
        }
    }
    for digest in &unlisted.inputs {
        if let Some(input) = catalog.use_input(id, digest).await.unwrap() {
            all["inputs"][digest] = json!([input.bytes, hashes(node, input.root).await]);
        }
    }
    for key in &unlisted.idempotency_keys {
        let repeat = Idempotency {
            key: key.clone(),
            request_digest: key.clone(),
        };
        let made = catalog.replay::<OperationId>(id, Some(&repeat)).await;
        if let Some(made) = made.unwrap() {
            all["idempotency_keys"][key] = json!(made);
        }
    }
}

async fn build(node: &Node, build: &Build, unlisted: &Unlisted) -> Value {
    let catalog = node.catalog();
    let mut all =
        fields!(build; template, tags, origin, shape, state, steps, digest, failure, completed_at);
    all["log"] = json!(catalog.build_log(build.id, 0, 100).await.unwrap());
    if build.state == BuildState::Building {
        // No node of a fixture has restarted.
        let term = Term {
            node: build.node.clone(),
            number: 1,
        };
        all["recipe"] = json!(catalog.recipe::<Recipe>(build.id, &term).await.unwrap());
        for key in &unlisted.cached_steps {
            let step = catalog.cached_step(build, key).await.unwrap().unwrap();
            all["cached_steps"][key] = hashes(node, step.root).await;
        }
    }
    all
}

async fn hashes(node: &Node, root: RootId) -> Value {
    Images::read(&node.vault.open_root(root).await.unwrap()).hashes()
}
