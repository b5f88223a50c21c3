//! Data keys: wrapped in the bucket, and unwrapped in memory for a limited time.
//!
//! An expired key goes back to its provider, which is how a revocation takes hold. Its wrapped
//! form is kept, so that expiry does not make cached pages wait for the bucket.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::format::object::{Header, Object, Sealer, decode_record, encode_record};
use super::format::wire::Malformed;
use super::recent::Recent;
use super::{Bucket, StoreError};
use crate::keys::{DataKey, KeyId, KeyProvider};

const LIFETIME: Duration = Duration::from_secs(300);
const WRAPPED_KEYS: usize = 4096;

#[derive(Serialize, Deserialize)]
struct KeyRecord {
    owner: String,
    provider: String,
    wrapped: String,
}

pub struct Keyring {
    bucket: Bucket,
    provider: Box<dyn KeyProvider>,
    wrapped: Recent<KeyId, Vec<u8>>,
    /// Each key with the moment at which it expires.
    unwrapped: Mutex<HashMap<KeyId, (DataKey, Instant)>>,
}

impl Keyring {
    pub fn new(bucket: Bucket, provider: Box<dyn KeyProvider>) -> Self {
        Self {
            bucket,
            provider,
            wrapped: Recent::new(WRAPPED_KEYS),
            unwrapped: Mutex::default(),
        }
    }

    pub fn create(&self, owner: &str) -> Result<KeyId, StoreError> {
        let id = KeyId::generate();
        let wrapped = self.provider.wrap_key(id, &DataKey::generate())?;
        let record = KeyRecord {
            owner: owner.into(),
            provider: self.provider.name().into(),
            wrapped: hex::encode(&wrapped),
        };
        let object = Object::Key(id);
        let bytes = encode_record(Header::new(object, id), &record);
        self.bucket.put(object, bytes.into()).wait()?;
        self.wrapped.insert(id, wrapped, 1);
        Ok(id)
    }

    pub fn sealer(&self, object: Object, header: Header) -> Result<Sealer, StoreError> {
        let key = self.key(header.key(), Instant::now())?;
        Ok(Sealer::new(object, header, &key))
    }

    fn key(&self, id: KeyId, now: Instant) -> Result<DataKey, StoreError> {
        {
            let mut unwrapped = self.unwrapped.lock();
            match unwrapped.get(&id) {
                Some((key, expiry)) if now < *expiry => return Ok(key.clone()),
                _ => unwrapped.retain(|_, (_, expiry)| now < *expiry),
            }
        }
        let wrapped = self.wrapped.get(&id).map_or_else(|| self.fetch(id), Ok)?;
        // The key may have been wrapped anew, so a refusal sends the next try to the bucket.
        let key = self.provider.unwrap_key(id, &wrapped);
        let key = key.inspect_err(|_| self.wrapped.remove(&id))?;
        let entry = (key.clone(), now + LIFETIME);
        self.unwrapped.lock().insert(id, entry);
        Ok(key)
    }

    fn fetch(&self, id: KeyId) -> Result<Vec<u8>, StoreError> {
        let object = Object::Key(id);
        let record: KeyRecord = decode_record(object, &self.bucket.get(object).wait()?)?;
        if record.provider != self.provider.name() {
            let provider = record.provider;
            return Err(StoreError::UnknownProvider { key: id, provider });
        }
        let wrapped = hex::decode(record.wrapped)
            .map_err(|_| Malformed("the wrapped key is not hex").within(object))?;
        self.wrapped.insert(id, wrapped.clone(), 1);
        Ok(wrapped)
    }
}
