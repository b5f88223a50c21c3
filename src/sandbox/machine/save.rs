//! How a machine becomes a snapshot.
//!
//! Captured memory and disk writes are kept until a commit holds them, so a save
//! that fails at any point leaves the machine whole.

use std::io;
use std::sync::Arc;

use serde_json::json;

use super::Machine;
use super::warm_pages::WarmPages;
use crate::failure::{Code, Failure};
use crate::store::{Image, Page, PageIndex, Snapshot};
use crate::units::MIB;
use crate::vault::Contents;
use crate::vmm::PageSink;
use crate::volume::{Claim, Disk, Frozen, StripedPages, Volume};

/// Less than this frees too little to be worth a root in the bucket.
pub const WORTH_SPILLING: u64 = MIB;

/// What a snapshot is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// It will probably never wake, so it should add as little as it can.
    Keep,
    /// It will wake, perhaps far from its cache, so its hot pages are stored together.
    Wake,
}

/// What only this node has.
pub struct Unsaved {
    pub(super) disk: Arc<Disk>,
    pub(super) memory: Arc<StripedPages>,
    pub(super) warm: WarmPages,
}

impl Unsaved {
    pub fn bytes(&self) -> u64 {
        self.disk.unsaved_bytes() + self.memory.bytes()
    }
}

impl PageSink for Unsaved {
    fn put(&self, first: PageIndex, pages: &[Page]) -> io::Result<()> {
        self.warm.note(first, pages);
        self.memory.put(first, pages, Claim::Capture)
    }
}

/// The device state and the disk of one pause. Its memory is in [`Unsaved`].
pub struct Capture {
    device_state: Vec<u8>,
    disk: Frozen,
}

impl Machine {
    /// Pauses for a capture, after a sync if that is wanted.
    pub async fn settle(&mut self, sync: bool, leaving: bool) -> Result<(), Failure> {
        // Both wait for the guest's writes, so those get the room that is kept for captures. A guest
        // that stays would take all of it, sync after sync.
        let disk = self.on.unsaved.disk.clone();
        if leaving {
            disk.set_claim(Claim::Capture);
        }
        let synced = sync && self.sync().await;
        disk.set_claim(Claim::Capture);
        let paused = self.pause().await;
        disk.set_claim(Claim::DiskWrite);
        self.synced |= synced && paused.is_ok();
        paused
    }

    /// Takes the state of a paused guest. What does not fit on the disk at once goes to the bucket in parts.
    pub async fn capture(&mut self) -> Result<Capture, Failure> {
        loop {
            self.make_room_to_capture().await?;
            let _commanding = self.brake.commanding();
            match self
                .vm
                .capture(self.on.unsaved.clone())
                .await
                .map_err(Failure::from)
            {
                Ok(device_state) => {
                    return Ok(Capture {
                        device_state,
                        disk: self.on.unsaved.disk.freeze(),
                    });
                }
                Err(full)
                    if full.code == Code::CapacityUnavailable
                        && self.on.unsaved.bytes() >= WORTH_SPILLING =>
                {
                    self.spill().await?;
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Worth calling before a pause too, which would hang behind a write that waits for room.
    pub async fn make_room_to_capture(&mut self) -> Result<(), Failure> {
        if self.on.host.make_room(Claim::DiskWrite).is_err()
            && self.on.unsaved.bytes() >= WORTH_SPILLING
        {
            // There may be room for the capture all the same.
            if let Err(failure) = self.spill().await
                && self.on.host.make_room(Claim::Capture).is_err()
            {
                return Err(failure);
            }
        }
        Ok(self.on.host.make_room(Claim::Capture)?)
    }

    /// What to write for a capture. Once that is committed, pass it to [`Self::committed`].
    pub fn contents(&mut self, capture: Capture, purpose: Purpose) -> Contents {
        let warm = self.on.unsaved.warm.rank().into_iter();
        // Other tenants' reads must not decide what this one stores.
        let own = self.on.volumes().filter(|volume| !volume.is_shared());
        Contents {
            device_state: capture.device_state,
            warm: warm.map(|page| (Image::Memory, page)).collect(),
            hot: own.flat_map(Volume::first_reads).collect(),
            gather_hot: purpose == Purpose::Wake,
            ..self.changes(capture.disk)
        }
    }

    /// The disk as it is now, with no memory. It needs no pause, since freezing it is one step.
    pub fn disk_contents(&mut self) -> Contents {
        let disk = self.on.unsaved.disk.freeze();
        let mut contents = self.changes(disk);
        contents
            .images
            .retain(|(image, ..)| *image != Image::Memory);
        contents.without = vec![Image::Memory];
        contents
    }

    /// What spills have written since the last snapshot.
    pub fn spilled_bytes(&self) -> u64 {
        self.spilled_bytes
    }

    /// Lets go of what `snapshot` now holds.
    pub fn committed(&mut self, snapshot: Arc<Snapshot>) {
        // Freeing a large file takes a while.
        tokio::task::block_in_place(|| {
            self.on.unsaved.disk.rebase(snapshot);
            self.on.unsaved.memory.clear();
        });
        self.spilled_bytes = 0;
    }

    /// Frees the node's disk of what is unsaved, with no need for a pause or for room.
    /// The root that takes it has no device state: it can never wake, but the next snapshot builds on it.
    pub async fn spill(&mut self) -> Result<(), Failure> {
        if self.on.host.store_shares_disk {
            self.on
                .host
                .volumes
                .space()
                .allow_copy(self.on.unsaved.bytes())?;
        }
        let disk = self.on.unsaved.disk.freeze();
        let contents = Contents {
            attributes: json!({ "kind": "spill" }),
            urgent: true,
            ..self.changes(disk)
        };
        let written = self
            .on
            .host
            .vault
            .write_interim(&self.author, contents)
            .await?;
        let spilled_bytes = self.spilled_bytes + written.added_bytes;
        self.committed(written.snapshot);
        self.spilled_bytes = spilled_bytes;
        Ok(())
    }

    fn changes(&mut self, disk: Frozen) -> Contents {
        self.roots_written += 1;
        let unsaved = &self.on.unsaved;
        Contents {
            base: Some(unsaved.disk.base()),
            images: vec![
                (
                    Image::Memory,
                    u64::from(self.on.shape.memory_mib) * MIB,
                    unsaved.memory.clone(),
                ),
                (Image::Disk, unsaved.disk.len(), Arc::new(disk)),
            ],
            sequence: self.roots_written,
            ..Contents::default()
        }
    }
}
