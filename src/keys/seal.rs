//! Authenticated encryption: AES-256-GCM, laid out as nonce, ciphertext, tag.
//!
//! Nonces are random, so sealing twice under one name, as rewrapping a key does, stays safe.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};

/// How much longer sealed bytes are than plain ones.
pub const SEAL_OVERHEAD: usize = NONCE_LEN + 16;

pub struct SealingKey(LessSafeKey);

impl SealingKey {
    pub(super) fn new(key: &[u8; 32]) -> Self {
        let key = UnboundKey::new(&AES_256_GCM, key).expect("an AES-256 key is 32 bytes");
        Self(LessSafeKey::new(key))
    }

    /// Appends `plain` to `out`, sealed so that it opens only with the same `context`.
    pub fn seal(&self, context: &[u8], plain: &[u8], out: &mut Vec<u8>) {
        let nonce: [u8; NONCE_LEN] = rand::random();
        out.reserve(plain.len() + SEAL_OVERHEAD);
        out.extend_from_slice(&nonce);
        let start = out.len();
        out.extend_from_slice(plain);
        let tag = self
            .0
            .seal_in_place_separate_tag(
                Nonce::assume_unique_for_key(nonce),
                Aad::from(context),
                &mut out[start..],
            )
            .expect("the input is far below GCM's limit of 64 GiB");
        out.extend_from_slice(tag.as_ref());
    }

    /// `None` unless the key, the context and every bit of `sealed` are as they were.
    pub fn open(&self, context: &[u8], sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let mut plain = rest.to_vec();
        let opened = self.0.open_in_place(nonce, Aad::from(context), &mut plain);
        let len = opened.ok()?.len();
        plain.truncate(len);
        Some(plain)
    }
}
