//! What outlasts the loss of the catalog, since the bucket and the master key tell of it.

use serde_json::{Value, json};
use tokio::task::block_in_place;

use super::{Unlisted, fields, releases, sandboxes, snapshots, tenants};
use crate::catalog::{Sandbox, Tenant};
use crate::compatibility::node::Node;
use crate::fleet::{SandboxKeys, api_key_digest, unseal_secret};

pub async fn lasting(node: &Node, unlisted: &Unlisted) -> Value {
    let (catalog, mut all) = (node.catalog(), json!({}));
    let mut seen = Vec::new();
    for one in tenants(node).await {
        seen.push(tenant(node, &one).await);
    }
    all["tenants"] = seen.into();
    for key in &unlisted.api_keys {
        let found = catalog.credentials(vec![api_key_digest(key)]).await;
        all["api_keys"][key] = json!(found.unwrap().pop().map(|found| json!({
            "key": fields!(found.key; id, tenant, name, role, created_by, created_at, expires_at, revoked_at),
            "valid": found.key.check(catalog.clock().now()).is_ok(),
        })));
    }
    let pools = catalog.pool_sizes().await.unwrap().into_iter();
    all["pools"] = pools
        .map(|(key, size)| json!([key.owner, key.template, key.shape, size.min, size.max]))
        .collect();
    let erasures = catalog.holdings().await.unwrap().fixtures.erasures();
    all["erased"] = erasures.iter().map(|it| json!(it.tenant)).collect();
    all
}

async fn tenant(node: &Node, tenant: &Tenant) -> Value {
    let (catalog, id) = (node.catalog(), tenant.id);
    let mut all = fields!(tenant; id, name, state, quotas, created_at);
    let wrapping = block_in_place(|| node.vault.store.wrapping(tenant.key)).unwrap();
    all["key"] = json!({
        "id": tenant.key.to_string(),
        "number": wrapping.number,
        "newest": catalog.newest_wrapping(tenant.key).await.unwrap(),
        "access": wrapping.access(),
    });
    all["network_cap"] = json!(catalog.network_cap(id).await.unwrap());
    all["secrets"] = json!(catalog.secrets(id).await.unwrap());
    for template in catalog.templates(id, "", 100).await.unwrap() {
        let policy = catalog.template_policy(id, &template.name).await.unwrap();
        all["templates"][&template.name] = json!({ "tags": template.tags, "policy": policy });
    }
    for release in releases(node, tenant).await {
        if release.owner.is_some() || tenant.name == crate::catalog::FIRST_TENANT {
            all["releases"][&release.digest] =
                fields!(release; owner, name, settings, disk_mib, added_bytes, created_at);
        }
    }
    let mut seen = Vec::new();
    for one in sandboxes(node, tenant).await {
        seen.push(sandbox(node, &one).await);
    }
    all["sandboxes"] = seen.into();
    all["snapshots"] = (snapshots(node, tenant).await.iter())
        .map(|it| fields!(it; id, sandbox, shape, kind, reason, label, fingerprint, node, logical_bytes, created_at, expires_at))
        .collect();
    all
}

async fn sandbox(node: &Node, sandbox: &Sandbox) -> Value {
    let mut all = fields!(sandbox; id, spec, head, created_at);
    // Clients keep these for as long as the sandbox lasts.
    let tokens = SandboxKeys::new(&node.master).tokens(sandbox.id);
    all["tokens"] = fields!(tokens; access, traffic);
    let governed = node.catalog().network_rules(&[sandbox.id]).await.unwrap();
    all["policy_source"] = json!(governed[0].source);
    for secret in &governed[0].rules.secrets {
        let value = unseal_secret(&node.vault.store, secret).await.unwrap();
        all["secrets"][secret.name.to_string()] = str::from_utf8(&value).unwrap().into();
    }
    all
}
