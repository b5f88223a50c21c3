//! Tenants' secrets. Each is sealed under its tenant's data key, and only a gateway ever opens one.

use std::sync::Arc;

use zeroize::Zeroizing;

use super::Fleet;
use crate::catalog::{MOST_SECRETS, Secret, SecretChange, Unstored};
use crate::failure::{Code, Failure};
use crate::ids::TenantId;
use crate::net::policy::{NetworkPolicy, SealedSecret, SecretName};
use crate::store::Store;
use crate::vault::blocking;

/// Binds the sealed bytes to their name.
pub fn label(name: &SecretName) -> String {
    format!("secrets/{name}")
}

pub async fn unseal(store: &Store, secret: &SealedSecret) -> Result<Zeroizing<Vec<u8>>, Failure> {
    let (store, secret) = (store.clone(), secret.clone());
    blocking(move || store.unseal(secret.key, &label(&secret.name), &secret.sealed)).await
}

impl Fleet {
    pub async fn secrets(&self, tenant: TenantId) -> Result<Vec<Secret>, Failure> {
        Ok(self.catalog().secrets(tenant).await?)
    }

    pub async fn secret(&self, tenant: TenantId, name: &SecretName) -> Result<Secret, Failure> {
        let found = self
            .secrets(tenant)
            .await?
            .into_iter()
            .find(|secret| secret.name == *name);
        found.ok_or_else(|| Failure::not_found("secret", name))
    }

    /// Makes or rotates it. No request that begins after this returns gets an earlier value.
    pub async fn put_secret(
        self: &Arc<Self>,
        tenant: TenantId,
        name: &SecretName,
        value: Zeroizing<String>,
        change: &SecretChange,
    ) -> Result<Secret, Failure> {
        let key = self.host.vault.hold_key(tenant).await?;
        let (store, label) = (self.host.store.clone(), label(name));
        let sealed = blocking(move || store.seal(key.id, &label, value.as_bytes())).await?;
        let secret = self
            .catalog()
            .put_secret(tenant, name, &sealed, change)
            .await?;
        let secret = secret.map_err(|why| match why {
            Unstored::TooMany => Code::QuotaExceeded.because(format!(
                "a tenant may have {MOST_SECRETS} secrets: delete one first"
            )),
            Unstored::Exists => Code::Conflict.because(format!("there is a secret {name} already")),
            Unstored::Missing => Failure::not_found("secret", name),
        })?;
        self.enforce(tenant).await.map(|()| secret)
    }

    pub async fn delete_secret(
        self: &Arc<Self>,
        tenant: TenantId,
        name: &SecretName,
    ) -> Result<(), Failure> {
        let was_there = self.catalog().delete_secret(tenant, name).await?;
        // Also when it was not, since this may repeat a call that a node did not confirm.
        self.enforce(tenant).await?;
        was_there
            .then_some(())
            .ok_or_else(|| Failure::not_found("secret", name))
    }

    /// Catches a mistake early. The gateway checks again, since a secret can change afterwards.
    pub(super) async fn check_secrets_of(
        &self,
        tenant: TenantId,
        policy: Option<&NetworkPolicy>,
        within: &str,
    ) -> Result<(), Failure> {
        let Some(policy) = policy.filter(|policy| !policy.inject.is_empty()) else {
            return Ok(());
        };
        let secrets = self.secrets(tenant).await?;
        for (n, injection) in policy.inject.iter().enumerate() {
            let Some(name) = &injection.secret else {
                continue;
            };
            let problem = match secrets.iter().find(|secret| secret.name == *name) {
                Some(secret) if injection.is_within(secret.hosts.as_deref()) => continue,
                Some(_) => format!(
                    "the hosts of the secret {name} lack {}, or the port, which `http` needs there",
                    injection.host
                ),
                None => format!("there is no secret {name}"),
            };
            return Err(Failure::invalid(
                &format!("{within}inject[{n}].secret"),
                problem,
            ));
        }
        Ok(())
    }
}
