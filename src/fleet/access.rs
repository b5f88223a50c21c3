//! API keys: making them, finding them and revoking them.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use super::Fleet;
use super::founding::create_key;
use crate::catalog::{ApiKey, Caller, Credential, FIRST_TENANT, Role, Tenant, Window};
use crate::failure::{Code, Failure};
use crate::ids::{ApiKeyId, TenantId};

const SHORTEST_KEY: usize = 16;

pub struct NewApiKey {
    pub name: String,
    pub role: Role,
    pub expires_in: Option<Duration>,
}

/// A key is long and random, so a fast hash is enough.
pub fn digest(key: &str) -> String {
    blake3::hash(key.as_bytes()).to_string()
}

/// E2B's older SDKs insist on this form.
fn generate() -> String {
    format!("e2b_{}", hex::encode(rand::random::<[u8; 20]>()))
}

impl Fleet {
    /// Finds a key that is no longer valid too. [`Fleet::admit`] refuses it.
    pub async fn credential(&self, key: &str) -> Result<Credential, Failure> {
        self.lookups
            .find(digest(key))
            .await?
            .ok_or_else(ApiKey::unknown)
    }

    /// Also returns the key itself, which nothing keeps.
    pub async fn create_api_key(
        &self,
        by: Caller,
        tenant: &Tenant,
        new: NewApiKey,
    ) -> Result<(ApiKey, String), Failure> {
        by.require(new.role)?;
        // So that no freeze or erase can lock the operators out.
        if new.role == Role::Operator && tenant.name != FIRST_TENANT {
            return Err(Failure::invalid(
                "role",
                format!("only the tenant {FIRST_TENANT} has operators"),
            ));
        }
        let mut record = self.describe_key(tenant.id, &new.name, new.role);
        record.created_by = Some(by.key);
        let expires_at = new
            .expires_in
            .map(|life| record.created_at.checked_add(life));
        record.expires_at = expires_at
            .transpose()
            .map_err(|_| Failure::invalid("expires_in", "it is too long"))?;
        let key = generate();
        self.catalog().add_api_key(&digest(&key), &record).await?;
        self.keep_notes().await;
        Ok((record, key))
    }

    pub async fn api_keys(&self, tenant: TenantId, window: Window) -> Result<Vec<ApiKey>, Failure> {
        Ok(self.catalog().api_keys(tenant, window).await?)
    }

    pub async fn revoke_api_key(
        &self,
        by: Caller,
        tenant: TenantId,
        id: ApiKeyId,
    ) -> Result<ApiKey, Failure> {
        let revoked = self.catalog().revoke_api_key(tenant, id, by).await?;
        self.keep_notes().await;
        Ok(revoked)
    }

    /// Makes `given` an operator's key, unless the fleet knows it already. A fleet that would have no
    /// key at all gets one, written to `file`.
    pub async fn ensure_admin_key(
        &self,
        given: Option<String>,
        file: &Path,
    ) -> Result<(), Failure> {
        let (key, name) = match given {
            Some(key)
                if key.len() >= SHORTEST_KEY && key.bytes().all(|byte| byte.is_ascii_graphic()) =>
            {
                (key, "THAWBOX_ADMIN_KEY")
            }
            Some(_) => {
                let problem = format!(
                    "expected at least {SHORTEST_KEY} visible ASCII characters, with no spaces"
                );
                return Err(Failure::invalid("THAWBOX_ADMIN_KEY", problem));
            }
            None if self.catalog().has_api_keys().await? => return Ok(()),
            None => {
                let key = generate();
                write_private(file, &key).map_err(|error| {
                    Code::Internal.because(format!("cannot write {}: {error}", file.display()))
                })?;
                tracing::info!(file = %file.display(), "generated the fleet's first API key");
                (key, "admin.key")
            }
        };
        let tenant = match self.catalog().tenant_named(FIRST_TENANT).await? {
            Some(tenant) => tenant,
            None => {
                let data_key = create_key(&self.host.store, FIRST_TENANT).await?;
                self.catalog().add_tenant(FIRST_TENANT, data_key).await?
            }
        };
        let record = self.describe_key(tenant, name, Role::Operator);
        self.catalog().add_api_key(&digest(&key), &record).await?;

        let known = self.credential(&key).await?;
        let usable = known.key.check(record.created_at);
        if let Err(failure) = usable.and(known.caller().require(Role::Operator)) {
            tracing::warn!(error = %failure, "{name} is not an operator's key: start with a new value to add one");
        }
        Ok(())
    }

    fn describe_key(&self, tenant: TenantId, name: &str, role: Role) -> ApiKey {
        ApiKey {
            id: ApiKeyId::generate(),
            tenant,
            name: name.into(),
            role,
            created_by: None,
            created_at: self.catalog().clock().now(),
            expires_at: None,
            revoked_at: None,
        }
    }
}

fn write_private(file: &Path, line: &str) -> std::io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
    writeln!(draft, "{line}")?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    Ok(())
}
