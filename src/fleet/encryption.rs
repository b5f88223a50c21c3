//! What wraps a tenant's data key, and changes of that. None touches a pack.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use parking_lot::Mutex;

use super::Fleet;
use crate::catalog::Tenant;
use crate::failure::{Code, Failure};
use crate::keys::{KeyError, KeyId};
use crate::store::{StoreError, Wrapper, Wrapping};
use crate::vault::blocking;

/// Keys are tended once in this many intervals between checks.
pub(super) const CHECKS_PER_TENDING: u32 = 10;
const TENDED_AT_ONCE: usize = 16;

pub struct Encryption {
    pub wrapping: Arc<Wrapping>,
    pub standing: KeyStanding,
}

/// What the key's service says now, and why.
pub enum KeyStanding {
    Available,
    Revoked(String),
    Unreachable(String),
}

/// The keys that this node is changing. A flood of calls would each take a thread while a service hangs.
#[derive(Default)]
pub(super) struct KeyChanges(Mutex<HashSet<KeyId>>);

struct Turn<'a>(&'a KeyChanges, KeyId);

impl KeyChanges {
    fn begin(&self, key: KeyId) -> Option<Turn<'_>> {
        let is_free = self.0.lock().insert(key);
        is_free.then(|| Turn(self, key))
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}

impl Fleet {
    pub async fn encryption(&self, tenant: &Tenant) -> Result<Encryption, Failure> {
        let (store, key) = (self.host.store.clone(), tenant.key);
        let checked = self.check_key(key).await;
        let standing = match checked.as_ref().map_err(|error| &**error) {
            Ok(()) => KeyStanding::Available,
            Err(StoreError::Key(KeyError::Revoked { cause, .. })) => {
                KeyStanding::Revoked(cause.clone())
            }
            Err(StoreError::Key(KeyError::Unreachable { cause, .. })) => {
                KeyStanding::Unreachable(cause.clone())
            }
            Err(error) => return Err(error.into()),
        };
        let wrapping = blocking(move || store.wrapping(key)).await?;
        Ok(Encryption { wrapping, standing })
    }

    /// The change goes on if the caller does not wait for it.
    pub async fn wrap_anew(
        self: &Arc<Self>,
        tenant: Tenant,
        wrapper: Wrapper,
    ) -> Result<Encryption, Failure> {
        if let Wrapper::Own(access) = &wrapper
            && !self.host.store.key_policy().allows(&access.endpoint)
        {
            let problem = "it is not a key service of this fleet: its operator lists those with --key-service";
            return Err(Failure::invalid("endpoint", problem));
        }
        let fleet = self.clone();
        let change = tokio::spawn(async move {
            fleet.change_key(&tenant, wrapper).await?;
            fleet.encryption(&tenant).await.map_err(|failure| {
                failure.code.because(format!(
                    "the change was made, but cannot be shown: {failure}"
                ))
            })
        });
        change
            .await
            .map_err(|panic| Code::Internal.because(panic))?
    }

    async fn change_key(&self, tenant: &Tenant, wrapper: Wrapper) -> Result<(), Failure> {
        let (catalog, key) = (self.catalog(), tenant.key);
        let overtaken = || {
            Code::Conflict.because(
                "the tenant's key is being changed by another call: look at it, and try again",
            )
        };
        let _turn = self.key_changes.begin(key).ok_or_else(overtaken)?;
        let store = self.host.store.clone();
        let new = blocking(move || store.prepare_wrapping(key, wrapper)).await?;
        let number = catalog.begin_key_change(tenant, new.replaces).await?;
        let number = number.ok_or_else(overtaken)?;
        // So that a recovered catalog knows to tend the key.
        self.keep_notes().await;
        let store = self.host.store.clone();
        let replaced = blocking(move || store.replace_wrapping(key, &new, number)).await;
        let in_turn = if matches!(replaced, Ok(false)) {
            let withdrawn = catalog.withdraw_key_change(tenant, number).await;
            withdrawn.map(|()| false)
        } else {
            let end = || catalog.end_key_change(tenant, number);
            catalog.insist(end).await
        };
        // An erase that overlapped must not be undone.
        if let Ok(None) = catalog.insist(|| catalog.newest_wrapping(key)).await {
            self.forget_key(key).await?;
            return Err(Failure::not_found("tenant", tenant.id));
        }
        self.tell_of_key(key, None).await;
        // A write whose reply was lost may have landed, or may yet.
        let doubt = match (replaced, in_turn) {
            (Ok(true), Ok(true)) => return Ok(()),
            (Ok(false), _) => return Err(overtaken()),
            (Ok(true), Ok(false)) => overtaken(),
            (Err(failure), _) => failure,
            (_, Err(error)) => error.into(),
        };
        Err(doubt.code.because(format!(
            "the change may have taken effect, so keep both keys usable until a repeat succeeds: {doubt}"
        )))
    }

    /// Destroys an erased tenant's key, and has every node drop it with all that it opened.
    pub async fn forget_key(&self, key: KeyId) -> Result<(), Failure> {
        let store = self.host.store.clone();
        blocking(move || store.destroy_key(key)).await?;
        self.tell_of_key(key, None).await;
        Ok(())
    }

    /// One node does this for all, also for the keys that no node holds, whose tokens would expire.
    pub(super) async fn tend_keys_in_turn(self: Arc<Self>) -> Failure {
        let interval = self.host.store.key_policy().check_interval;
        let duty = move |fleet: Arc<Self>| fleet.tend_keys(interval * CHECKS_PER_TENDING);
        self.repeat("tend data keys", interval, duty).await
    }

    async fn tend_keys(self: Arc<Self>, every: Duration) -> Result<(), Failure> {
        if !self.catalog().claim_chore("tend_keys", every).await? {
            return Ok(());
        }
        let tend = |key| {
            let store = self.host.store.clone();
            async move {
                match blocking(move || store.tend_key(key)).await {
                    Ok(()) => {}
                    // As for any token that is not renewable.
                    Err(error) if error.code == Code::FailedPrecondition => {
                        tracing::debug!(%key, %error, "a key's credentials were not renewed");
                    }
                    Err(error) => tracing::warn!(%key, %error, "cannot tend a data key"),
                }
            }
        };
        futures::stream::iter(self.catalog().changed_keys().await?)
            .for_each_concurrent(TENDED_AT_ONCE, tend)
            .await;
        Ok(())
    }
}
