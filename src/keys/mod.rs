//! Data keys, and the providers that wrap them.
//!
//! A data key leaves memory only wrapped, and no type that holds key bytes prints them.

mod master;
mod seal;

use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use zeroize::Zeroizing;

pub use master::MasterKey;
pub use seal::{SEAL_OVERHEAD, SealingKey};

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("cannot {action} the master key file {}: {cause}", path.display())]
    File {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
    #[error("the master key file {} must hold 64 hex digits and nothing else", path.display())]
    MalformedFile { path: PathBuf },
    #[error("wrong master key: it does not unwrap data key {0}")]
    WrongMasterKey(KeyId),
    #[error("a key id is 32 hex digits")]
    MalformedId,
}

/// The public name of a data key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyId(pub [u8; 16]);

impl KeyId {
    pub fn generate() -> Self {
        Self(crate::ids::random_name())
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for KeyId {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        hex::FromHex::from_hex(text)
            .map(Self)
            .map_err(|_| KeyError::MalformedId)
    }
}

/// The key of one tenant, or of the platform. It seals nothing itself: each object has a subkey.
#[derive(Clone)]
pub struct DataKey(Zeroizing<[u8; 32]>);

impl DataKey {
    pub fn generate() -> Self {
        Self(random_secret())
    }

    /// The subkey of the object called `name`.
    pub fn subkey(&self, name: &str) -> SealingKey {
        let subkey = Zeroizing::new(*blake3::keyed_hash(&self.0, name.as_bytes()).as_bytes());
        SealingKey::new(&subkey)
    }
}

/// Whatever guards data keys at rest. Its methods may block.
pub trait KeyProvider: Send + Sync {
    /// Recorded beside each wrapped key, so that a reader knows whom to ask.
    fn name(&self) -> &'static str;

    fn wrap_key(&self, id: KeyId, key: &DataKey) -> Result<Vec<u8>, KeyError>;

    fn unwrap_key(&self, id: KeyId, wrapped: &[u8]) -> Result<DataKey, KeyError>;
}

fn random_secret() -> Zeroizing<[u8; 32]> {
    let mut secret = Zeroizing::new([0; 32]);
    aws_lc_rs::rand::fill(secret.as_mut()).expect("the system has a source of randomness");
    secret
}
