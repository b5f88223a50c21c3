//! Tenants in every state, with their keys, secrets and network rules.

use std::time::Duration;

use serde_json::json;
use tokio::task::block_in_place;

use super::typed;
use crate::catalog::{
    ApiKey, Caller, FIRST_TENANT, Quotas, Role, SecretChange, Tenant, TenantState,
};
use crate::compatibility::node::Node;
use crate::compatibility::view::Unlisted;
use crate::fleet::{api_key_digest, secret_label};
use crate::ids::ApiKeyId;
use crate::net::policy::NetworkPolicy;
use crate::store::Wrapper;
use crate::store::testing::FakeVault;

/// It has every kind of rule, and every field.
pub fn policy() -> NetworkPolicy {
    typed(json!({
        "allow": ["api.example.com", "198.51.100.0/24:8000-8100", {"to": "*.example.org:443", "intercept": false}],
        "deny": ["203.0.113.7", "*:25"],
        "inject": [
            {
                "host": "api.example.com", "header": "authorization", "secret": "token", "prefix": "Bearer ",
                "suffix": ";", "port": 8443, "path_prefix": "/v1", "methods": ["GET"],
            },
            {"host": "*.example.net", "header": "x-team", "value": "blue", "scheme": "http"},
        ],
    }))
}

/// Returns the tenant that is to have templates and sandboxes.
pub async fn add_all(node: &Node, unlisted: &mut Unlisted) -> Tenant {
    let (catalog, store) = (node.catalog(), &node.vault.store);
    let operators = add(node, FIRST_TENANT, Quotas::default()).await;
    let quotas = Quotas {
        sandboxes: Some(50),
        vcpus: Some(64),
        memory_mib: Some(65_536),
        storage_bytes: Some(1 << 40),
        requests_per_second: Some(100),
        open_requests: Some(200),
    };
    let tenant = add(node, "acme", quotas).await;
    api_keys(node, &operators, &tenant, unlisted).await;
    secrets(node, &tenant).await;
    wrap_anew(node, &tenant, Wrapper::Master).await;
    let cap = typed(json!({"allow": ["*"], "deny": ["*.example.edu"]}));
    let capped = catalog.set_network_cap(tenant.id, Some(&cap));
    capped.await.unwrap();
    let policy = typed(json!({"allow": ["example.com"]}));
    let set = catalog.set_template_policy(tenant.id, "base", Some(&policy));
    set.await.unwrap();

    // Its key service ends with this process, so nothing may be stored under its key.
    let frozen = add(node, "frozen", Quotas::default()).await;
    wrap_anew(node, &frozen, FakeVault::start(store).wrapper()).await;
    let freeze = catalog.change_tenant(frozen.id, |it| it.state = TenantState::Frozen);
    freeze.await.unwrap();

    let erased = add(node, "erased", Quotas::default()).await;
    let erase = catalog.change_tenant(erased.id, |it| it.state = TenantState::Erasing);
    erase.await.unwrap();
    block_in_place(|| store.destroy_key(erased.key)).unwrap();
    catalog.erase_rows(erased.id).await.unwrap();
    catalog.end_erasure(erased.id).await.unwrap();
    tenant
}

async fn add(node: &Node, name: &str, quotas: Quotas) -> Tenant {
    node.tick();
    let key = block_in_place(|| node.vault.store.create_key(name)).unwrap();
    let added = node.catalog().add_tenant_with(name, key, quotas);
    added.await.unwrap()
}

async fn wrap_anew(node: &Node, tenant: &Tenant, wrapper: Wrapper) {
    let (catalog, store) = (node.catalog(), &node.vault.store);
    let new = block_in_place(|| store.prepare_wrapping(tenant.key, wrapper)).unwrap();
    let number = catalog.begin_key_change(tenant, new.replaces).await;
    let number = number.unwrap().unwrap();
    assert!(block_in_place(|| store.replace_wrapping(tenant.key, &new, number)).unwrap());
    assert!(catalog.end_key_change(tenant, number).await.unwrap());
}

async fn api_keys(node: &Node, operators: &Tenant, tenant: &Tenant, unlisted: &mut Unlisted) {
    let (catalog, now) = (node.catalog(), node.tick());
    let first = ApiKey {
        id: ApiKeyId::generate(),
        tenant: operators.id,
        name: "operator".into(),
        role: Role::Operator,
        created_by: None,
        created_at: now,
        expires_at: None,
        revoked_at: None,
    };
    let made = |name: &str, role| ApiKey {
        id: ApiKeyId::generate(),
        tenant: tenant.id,
        name: name.into(),
        role,
        created_by: Some(first.id),
        expires_at: Some(now + Duration::from_hours(24)),
        ..first.clone()
    };
    let (member, revoked) = (made("member", Role::Member), made("revoked", Role::Admin));
    for key in [&first, &member, &revoked] {
        let text = format!("the-key-called-{}", key.name);
        let digest = api_key_digest(&text);
        catalog.add_api_key(&digest, key).await.unwrap();
        unlisted.api_keys.push(text);
    }
    let by = Caller {
        tenant: first.tenant,
        key: first.id,
        role: first.role,
    };
    let revoking = catalog.revoke_api_key(tenant.id, revoked.id, by);
    revoking.await.unwrap();
}

async fn secrets(node: &Node, tenant: &Tenant) {
    let (catalog, store) = (node.catalog(), &node.vault.store);
    let change = SecretChange {
        exists: None,
        hosts: typed(json!(["api.example.com:8443"])),
        metadata: typed(json!({"owner": "o'brien"})),
    };
    for name in ["token", "deleted"] {
        let name = name.parse().unwrap();
        let seal = || store.seal(tenant.key, &secret_label(&name), b"not a real secret");
        let sealed = block_in_place(seal).unwrap();
        let put = catalog.put_secret(tenant.id, &name, &sealed, &change);
        put.await.unwrap().unwrap();
    }
    let deleted = "deleted".parse().unwrap();
    assert!(catalog.delete_secret(tenant.id, &deleted).await.unwrap());
}
