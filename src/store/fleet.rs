//! The fleet object, which ties a bucket to one catalog and one master key.
//!
//! A node with another of either stops here, before it writes what the others cannot read.

use serde::{Deserialize, Serialize};

use super::format::object::{Header, Object, decode_record, encode_record};
use super::{Bucket, StoreError};
use crate::ids::FleetId;
use crate::keys::{KeyId, MasterKey};

const CHECK_CONTEXT: &str = "thawbox 1 master key check";

#[derive(Serialize, Deserialize)]
struct FleetRecord {
    fleet: FleetId,
    master_key_check: String,
}

pub fn owner(bucket: &Bucket) -> Result<Option<FleetId>, StoreError> {
    match read(bucket) {
        Ok(record) => Ok(Some(record.fleet)),
        Err(StoreError::Missing(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

pub fn join(bucket: &Bucket, master: &MasterKey, fleet: FleetId) -> Result<(), StoreError> {
    let ours = FleetRecord {
        fleet,
        master_key_check: hex::encode(master.derive(CHECK_CONTEXT)),
    };
    let found = match read(bucket) {
        Err(StoreError::Missing(_)) => {
            let header = Header::new(Object::Fleet, KeyId([0; 16]));
            let object = encode_record(header, &ours);
            bucket.put(Object::Fleet, object.into()).wait()?;
            // Nodes that agree write the same bytes. One that does not may have written since.
            read(bucket)?
        }
        found => found?,
    };
    if found.fleet != fleet {
        return Err(StoreError::WrongFleet {
            bucket: bucket.url().into(),
            found: found.fleet,
            expected: fleet,
        });
    }
    if found.master_key_check != ours.master_key_check {
        let bucket = bucket.url().into();
        return Err(StoreError::WrongMasterKey { bucket });
    }
    Ok(())
}

fn read(bucket: &Bucket) -> Result<FleetRecord, StoreError> {
    decode_record(Object::Fleet, &bucket.get(Object::Fleet).wait()?)
}
