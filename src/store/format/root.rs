//! The root: one object that names everything a snapshot is made of.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::frame::{self, Effort, FrameRef, Location};
use super::locations::Table;
use super::node::FANOUT_BITS;
use super::object::{HEADER_LEN, Sealer};
use super::pack::{PREAMBLE_LEN, PackInfo};
use super::wire::{Malformed, Reader, put_blob, put_count, put_number};
use crate::store::{PAGE_SIZE, PackId, PageIndex, RootId, StoreError};

/// The largest image: a tree of seven levels.
pub const MAX_IMAGE_LEN: u64 = 1 << 54;

/// A hot list's entry keeps this many bits for its image.
const IMAGE_BITS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Image {
    Memory = 0,
    Disk = 1,
    Kernel = 2,
    Modules = 3,
}

impl Image {
    fn from_code(code: u64) -> Result<Self, Malformed> {
        match code {
            0 => Ok(Self::Memory),
            1 => Ok(Self::Disk),
            2 => Ok(Self::Kernel),
            3 => Ok(Self::Modules),
            _ => Err(Malformed("it names an unknown image")),
        }
    }
}

impl fmt::Display for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Kernel => "kernel",
            Self::Modules => "modules",
        })
    }
}

/// Whose snapshot a root is. The store only keeps it, so that a lost catalog can be rebuilt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RootMeta {
    pub tenant: String,
    pub sandbox: String,
    pub generation: u64,
    pub sequence: u64,
    pub attributes: serde_json::Value,
}

/// One image's tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tree {
    pub len: u64,
    /// How many pages are not zero.
    pub stored_pages: u64,
    /// Absent when every page is zero.
    pub top: Option<Location>,
}

impl Tree {
    pub fn pages(&self) -> u64 {
        self.len.div_ceil(PAGE_SIZE as u64)
    }

    /// The number of levels, leaves included.
    pub fn height(&self) -> u32 {
        let bits = u64::BITS - self.pages().saturating_sub(1).leading_zeros();
        bits.div_ceil(FANOUT_BITS).max(1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NeededPack {
    pub info: PackInfo,
    /// How many locations in the trees lie in this pack. Counting lets a checkpoint see that a
    /// pack is no longer needed without walking the nodes that it did not change.
    pub references: u64,
}

pub type PackTable = BTreeMap<PackId, NeededPack>;

/// Neighbouring frames of one pack.
pub type Run = Vec<FrameRef>;

/// The JSON that a root begins with.
#[derive(Serialize, Deserialize)]
struct Preface {
    #[serde(flatten)]
    meta: RootMeta,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    replaces: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Root {
    pub meta: RootMeta,
    /// The roots with the same contents that compaction made this one from, the original first.
    pub replaces: Vec<RootId>,
    pub parent: Option<RootId>,
    pub packs: PackTable,
    pub trees: BTreeMap<Image, Tree>,
    pub hot: Vec<(Image, PageIndex)>,
    /// Where hot pages and their nodes have been gathered. No two lie in one pack.
    pub hot_runs: Vec<Run>,
    /// The end of the last pack that was written for this root: its top nodes, and its newest pages.
    pub tail: Run,
    pub device_state: Vec<u8>,
}

impl Root {
    /// Forgets the runs whose packs it does not need, which may so be deleted.
    pub fn drop_stale_runs(&mut self) {
        let is_needed = |run: &Run| {
            run.first()
                .is_some_and(|f| self.packs.contains_key(&f.pack))
        };
        self.hot_runs.retain(is_needed);
        if !is_needed(&self.tail) {
            self.tail.clear();
        }
    }

    pub fn seal(&self, sealer: &Sealer) -> Vec<u8> {
        let mut object = sealer.header.as_bytes().to_vec();
        sealer.append(
            &mut object,
            &frame::compress(&self.encode(), Effort::Thorough),
        );
        object
    }

    /// `object` must begin with the header that `sealer` was made from.
    pub fn open(sealer: &Sealer, object: &[u8]) -> Result<Self, StoreError> {
        let compressed = sealer.open(HEADER_LEN as u64, &object[HEADER_LEN..])?;
        frame::decompress(&compressed)
            .and_then(|body| Self::decode(&body))
            .map_err(|malformed| malformed.within(sealer.object))
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        let preface = Preface {
            meta: self.meta.clone(),
            replaces: self.replaces.iter().map(RootId::to_string).collect(),
        };
        let meta = serde_json::to_vec(&preface).expect("the metadata has only string keys");
        put_blob(&mut out, &meta);
        out.push(self.parent.is_some().into());
        out.extend(self.parent.iter().flat_map(|parent| parent.0));

        put_count(&mut out, self.packs.len());
        for (id, pack) in &self.packs {
            out.extend_from_slice(&id.0);
            out.extend_from_slice(&pack.info.preamble());
            put_number(&mut out, pack.references);
        }

        let mut table = Table::default();
        put_count(&mut out, self.trees.len());
        for (image, tree) in &self.trees {
            put_number(&mut out, *image as u64);
            put_number(&mut out, tree.len);
            put_number(&mut out, tree.stored_pages);
            out.push(tree.top.is_some().into());
            if let Some(top) = tree.top {
                table.put(&mut out, top, 1);
            }
        }

        put_count(&mut out, self.hot.len());
        let mut previous = 0;
        for &(image, PageIndex(page)) in &self.hot {
            let step = page.abs_diff(previous) << 1 | u64::from(page < previous);
            put_number(&mut out, step << IMAGE_BITS | image as u64);
            previous = page;
        }

        put_count(&mut out, self.hot_runs.len());
        for run in self.hot_runs.iter().chain([&self.tail]) {
            put_run(&mut out, run);
        }

        put_blob(&mut out, &self.device_state);
        out
    }

    fn decode(body: &[u8]) -> Result<Self, Malformed> {
        let reader = &mut Reader(body);
        let mut table = Table::default();
        let Preface { meta, replaces } = serde_json::from_slice(reader.blob()?)
            .map_err(|_| Malformed("its metadata lacks a field"))?;
        let replaces: Result<_, _> = replaces.iter().map(|id| id.parse()).collect();
        Ok(Self {
            meta,
            replaces: replaces.map_err(|_| Malformed("what it replaces is not a root"))?,
            parent: optional(reader, |reader| reader.array().map(RootId))?,
            packs: reader.list(needed_pack)?,
            trees: reader.list(|reader| tree(reader, &mut table))?,
            hot: hot_list(reader)?,
            hot_runs: reader.list(run)?,
            tail: run(reader)?,
            device_state: reader.blob()?.to_vec(),
        })
    }
}

fn optional<T>(
    reader: &mut Reader<'_>,
    value: impl FnOnce(&mut Reader<'_>) -> Result<T, Malformed>,
) -> Result<Option<T>, Malformed> {
    (reader.byte()? != 0).then(|| value(reader)).transpose()
}

fn needed_pack(reader: &mut Reader<'_>) -> Result<(PackId, NeededPack), Malformed> {
    let id = PackId(reader.array()?);
    let info = PackInfo::parse(id, reader.bytes(PREAMBLE_LEN)?)
        .map_err(|_| Malformed("it lists a pack of an unknown format"))?;
    let references = reader.number()?;
    Ok((id, NeededPack { info, references }))
}

fn tree(reader: &mut Reader<'_>, table: &mut Table) -> Result<(Image, Tree), Malformed> {
    let image = Image::from_code(reader.number()?)?;
    let tree = Tree {
        len: reader.number()?,
        stored_pages: reader.number()?,
        top: optional(reader, |reader| table.read(reader, 1))?,
    };
    if tree.len > MAX_IMAGE_LEN {
        return Err(Malformed("an image is too long"));
    }
    Ok((image, tree))
}

fn hot_list(reader: &mut Reader<'_>) -> Result<Vec<(Image, PageIndex)>, Malformed> {
    let mut page = 0_u64;
    reader.list(|reader| {
        let number: u64 = reader.number()?;
        let step = number >> IMAGE_BITS;
        page = match step & 1 {
            0 => page.wrapping_add(step >> 1),
            _ => page.wrapping_sub(step >> 1),
        };
        let image = Image::from_code(number % (1 << IMAGE_BITS))?;
        Ok((image, PageIndex(page)))
    })
}

fn put_run(out: &mut Vec<u8>, run: &Run) {
    put_count(out, run.len());
    if let Some(first) = run.first() {
        out.extend_from_slice(&first.pack.0);
        put_number(out, first.offset.into());
    }
    for frame in run {
        put_number(out, frame.len.into());
    }
}

fn run(reader: &mut Reader<'_>) -> Result<Run, Malformed> {
    let count: usize = reader.number()?;
    let mut run = Vec::new();
    if count > 0 {
        let pack = PackId(reader.array()?);
        let mut offset: u32 = reader.number()?;
        for _ in 0..count {
            let len = reader.number()?;
            run.push(FrameRef { pack, offset, len });
            offset = offset.saturating_add(len);
        }
    }
    Ok(run)
}
