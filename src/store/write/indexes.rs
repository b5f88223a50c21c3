//! Loads the indexes of the packs that a write is most likely to repeat.
//!
//! An index that is missing or damaged is passed over, since that costs only bytes.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::keys::KeyId;
use crate::store::dedup::{self, IndexedPack};
use crate::store::format::object::Object;
use crate::store::format::pack::{PREAMBLE_LEN, PackIndex, PackInfo, PageHash};
use crate::store::format::root::PackTable;
use crate::store::{PackId, Store, StoreError};

/// A hint may cost two requests and 1 MiB, which a write of fewer pages cannot repay.
const PAGES_WORTH_HINTS: usize = 1024;
const MAX_HINTS: usize = 64;

/// How many indexes are fetched at once.
const BATCH: usize = 16;

/// Indexes the base's packs, then the hinted ones under `keys`, for a write of `pages` pages.
pub fn load(
    store: &Store,
    base: &PackTable,
    hints: &[PackId],
    keys: [KeyId; 2],
    pages: usize,
) -> Result<(), StoreError> {
    if pages == 0 {
        return Ok(());
    }
    let mut by_use: Vec<_> = base.values().collect();
    by_use.sort_by_key(|pack| Reverse(pack.references));
    let mut packs: Vec<_> = by_use.into_iter().map(|pack| pack.info).collect();
    if pages >= PAGES_WORTH_HINTS {
        let unknown = |id: &PackId| !base.contains_key(id) && !store.dedup.touch(*id);
        let hints: Vec<_> = hints
            .iter()
            .copied()
            .filter(unknown)
            .take(MAX_HINTS)
            .collect();
        let hinted = preambles(store, &hints)?.into_iter();
        packs.extend(hinted.filter(|info| keys.contains(&info.header.key())));
    }
    load_packs(store, packs)
}

/// Indexes as many of `packs` as fit, from the first on.
pub fn load_packs(store: &Store, mut packs: Vec<PackInfo>) -> Result<(), StoreError> {
    // More than fits would evict what was just loaded, and again at every checkpoint.
    let mut room = dedup::MAX_PAGES * 3 / 4;
    packs.retain(|info| {
        let left = room.checked_sub(info.index.len as usize / size_of::<PageHash>());
        room = left.unwrap_or(room);
        left.is_some() && !store.dedup.touch(info.id())
    });
    for batch in packs.chunks(BATCH) {
        optional(store.frames.prefetch(batch.iter().map(|info| info.index)))?;
        for info in batch {
            if let Some(index) = optional(read_index(store, info))? {
                let info = *info;
                store.dedup.insert(Arc::new(IndexedPack { info, index }));
            }
        }
    }
    Ok(())
}

fn preambles(store: &Store, packs: &[PackId]) -> Result<Vec<PackInfo>, StoreError> {
    let get = |id| {
        store
            .bucket
            .get_range(Object::Pack(id), 0..PREAMBLE_LEN as u64)
    };
    let requests: Vec<_> = packs.iter().map(|&id| (id, get(id))).collect();
    let mut found = Vec::new();
    for (id, request) in requests {
        let info = request.wait().and_then(|bytes| PackInfo::parse(id, &bytes));
        // Nothing vouches for a preamble until its index opens, and an empty range is no request.
        found.extend(optional(info)?.filter(|info| info.index.len > 0));
    }
    Ok(found)
}

pub fn read_index(store: &Store, info: &PackInfo) -> Result<PackIndex, StoreError> {
    let frame = store.frames.load(info.index, info.header)?;
    (frame.item(0))
        .and_then(|bytes| PackIndex::decode(info.id(), bytes))
        .map_err(|malformed| malformed.within(Object::Pack(info.id())))
}

/// An outage still ends the write, whose uploads would only meet it again.
fn optional<T>(result: Result<T, StoreError>) -> Result<Option<T>, StoreError> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.is_transient() => Err(error),
        Err(error) => {
            tracing::warn!(%error, "cannot deduplicate against a pack");
            Ok(None)
        }
    }
}
