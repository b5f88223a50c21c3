//! Notes: what the catalog knows and no root says, kept in the bucket for recovery.
//!
//! The store seals and compresses a note, but does not look inside.

use super::format::object::{HEADER_LEN, Header, Object};
use super::format::wire::Malformed;
use super::{Listed, Store, StoreError};
use crate::ids::NoteId;
use crate::keys::KeyId;

impl Store {
    /// Stores a note under an id that is new. It is durable in the bucket when this returns.
    pub fn write_note(&self, id: NoteId, key: KeyId, contents: &[u8]) -> Result<(), StoreError> {
        let object = Object::Note(id);
        let sealer = self.keyring.sealer(object, Header::new(object, key))?;
        let compressed = zstd::bulk::compress(contents, 0).expect("any bytes compress");
        let mut bytes = sealer.header.as_bytes().to_vec();
        sealer.append(&mut bytes, &compressed);
        self.bucket.put(object, bytes.into()).wait()
    }

    pub fn read_note(&self, note: Listed<NoteId>) -> Result<Vec<u8>, StoreError> {
        let object = Object::Note(note.id);
        // By range, which gives a large note the time that it needs.
        let whole = 0..note.bytes.max(HEADER_LEN as u64);
        let bytes = self.bucket.get_range(object, whole).wait()?;
        let sealer = self
            .keyring
            .sealer(object, Header::parse(object, &bytes)?)?;
        let compressed = sealer.open(HEADER_LEN as u64, &bytes[HEADER_LEN..])?;
        zstd::decode_all(&compressed[..])
            .map_err(|_| Malformed("it does not decompress").within(object))
    }
}
