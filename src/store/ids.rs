//! The names of uploads and of the objects that they make.
//!
//! A name is never reused. It begins with its upload's id, so that an object which no commit
//! claims can be traced to the upload that left it.

use std::fmt;
use std::str::FromStr;

use hex::FromHex;

use crate::ids::random_name;

#[derive(Debug, thiserror::Error)]
#[error("expected {0}")]
pub struct MalformedName(&'static str);

/// One snapshot's upload, which the catalog learns of before any object is written.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UploadId([u8; 16]);

impl UploadId {
    pub fn generate() -> Self {
        Self(random_name())
    }

    /// Names the root and the first pack of one attempt at this upload.
    ///
    /// Ordinals start at random, so that a request which an earlier attempt left on the wire
    /// cannot overwrite an object of this one.
    pub(super) fn attempt(self) -> (RootId, PackId) {
        let name = with_ordinal(&self.0, u32::from_be_bytes(random_name()));
        (RootId(name), PackId(name))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackId(pub(super) [u8; 20]);

impl PackId {
    pub fn upload(self) -> UploadId {
        upload_of(self.0)
    }

    pub(super) fn next(self) -> Self {
        Self(successor(self.0))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RootId(pub(super) [u8; 20]);

impl RootId {
    pub fn upload(self) -> UploadId {
        upload_of(self.0)
    }

    pub(super) fn next(self) -> Self {
        Self(successor(self.0))
    }
}

fn successor([upload @ .., a, b, c, d]: [u8; 20]) -> [u8; 20] {
    with_ordinal(&upload, u32::from_be_bytes([a, b, c, d]).wrapping_add(1))
}

fn upload_of([upload @ .., _, _, _, _]: [u8; 20]) -> UploadId {
    UploadId(upload)
}

fn with_ordinal(upload: &[u8; 16], ordinal: u32) -> [u8; 20] {
    let mut name = [0; 20];
    name[..16].copy_from_slice(upload);
    name[16..].copy_from_slice(&ordinal.to_be_bytes());
    name
}

macro_rules! hex_text {
    ($name:ident, $expected:literal) => {
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = MalformedName;

            fn from_str(text: &str) -> Result<Self, MalformedName> {
                FromHex::from_hex(text)
                    .map(Self)
                    .map_err(|_| MalformedName($expected))
            }
        }
    };
}

hex_text!(UploadId, "an upload id of 32 hex digits");
hex_text!(PackId, "a pack id of 40 hex digits");
hex_text!(RootId, "a root id of 40 hex digits");
