//! One file of the mount: what it holds, and how long a request waits.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::disk::{Disk, IoFault};
use super::first_reads::FirstReads;
use crate::store::{Image, PageIndex, Snapshot, StoreError};

const SHORTEST_WAIT: Duration = Duration::from_millis(20);
const LONGEST_WAIT: Duration = Duration::from_millis(500);

pub enum Content {
    Memory(Arc<Snapshot>),
    Disk(Arc<Disk>),
}

/// The request cannot be answered; the log says why.
#[derive(Debug)]
pub struct Failed;

pub struct Served {
    pub content: Content,
    first_reads: Mutex<FirstReads>,
    trouble: Mutex<Option<Arc<StoreError>>>,
    closed: AtomicBool,
}

impl Served {
    pub fn new(content: Content) -> Self {
        let image = match content {
            Content::Memory(_) => Image::Memory,
            Content::Disk(_) => Image::Disk,
        };
        Self {
            content,
            first_reads: Mutex::new(FirstReads::new(image)),
            trouble: Mutex::default(),
            closed: AtomicBool::new(false),
        }
    }

    pub fn len(&self) -> u64 {
        match &self.content {
            Content::Memory(snapshot) => snapshot.image_len(Image::Memory).unwrap_or(0),
            Content::Disk(disk) => disk.len(),
        }
    }

    pub fn first_reads(&self) -> Vec<(Image, PageIndex)> {
        self.first_reads.lock().pages()
    }

    pub fn trouble(&self) -> Option<Arc<StoreError>> {
        self.trouble.lock().take()
    }

    pub fn is_troubled(&self) -> bool {
        self.trouble.lock().is_some()
    }

    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }

    /// Returns fewer bytes only at the end of the file.
    pub fn read(&self, offset: u64, size: u32) -> Result<Vec<u8>, Failed> {
        let left = u32::try_from(self.len().saturating_sub(offset)).unwrap_or(u32::MAX);
        let size = size.min(left);
        let noted = self.first_reads.lock().note(offset, size);
        let mut out = vec![0; size as usize];
        self.insist(|| match &self.content {
            Content::Memory(snapshot) => Ok(snapshot.read(Image::Memory, offset, &mut out)?),
            Content::Disk(disk) => disk.read(offset, &mut out),
        })?;
        if noted {
            self.first_reads.lock().found(offset, &out);
        }
        Ok(out)
    }

    pub fn write(&self, offset: u64, data: &[u8]) -> Result<(), Failed> {
        match &self.content {
            Content::Disk(disk) if offset.saturating_add(data.len() as u64) <= disk.len() => {
                self.insist(|| disk.write(offset, data))
            }
            _ => Err(Failed),
        }
    }

    /// Repeats `attempt` for as long as its fault can pass.
    fn insist(&self, mut attempt: impl FnMut() -> Result<(), IoFault>) -> Result<(), Failed> {
        let mut wait = SHORTEST_WAIT;
        while let Err(fault) = attempt() {
            let passing = match &fault {
                IoFault::Store(error) => can_pass(error),
                IoFault::Local(error) => {
                    matches!(
                        error.kind(),
                        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
                    ) || matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
                }
            };
            if !passing {
                tracing::error!(error = %fault, "a guest's I/O failed");
            } else if wait == SHORTEST_WAIT {
                tracing::warn!(error = %fault, "a guest's I/O is waiting");
            }
            if let IoFault::Store(error) = fault {
                *self.trouble.lock() = Some(Arc::new(error));
            }
            if !passing || self.closed.load(Ordering::Relaxed) {
                return Err(Failed);
            }
            std::thread::sleep(wait);
            wait = LONGEST_WAIT.min(wait * 2);
        }
        if wait > SHORTEST_WAIT {
            self.trouble.lock().take_if(|error| can_pass(error));
        }
        Ok(())
    }
}

/// A rotated key or an edited policy can be mended, but a guest that has died cannot.
fn can_pass(error: &StoreError) -> bool {
    error.is_transient()
        || error.locked_key().is_some()
        || matches!(error, StoreError::Denied { .. })
}

/// The mount's files. Each is named by its inode number, which is never reused.
#[derive(Default)]
pub struct Files {
    added: AtomicU64,
    by_inode: RwLock<HashMap<u64, Arc<Served>>>,
}

impl Files {
    pub fn add(&self, file: Arc<Served>) -> u64 {
        let inode = fuser::INodeNo::ROOT.0 + 1 + self.added.fetch_add(1, Ordering::Relaxed);
        self.by_inode.write().insert(inode, file);
        inode
    }

    pub fn get(&self, inode: u64) -> Option<Arc<Served>> {
        self.by_inode.read().get(&inode).cloned()
    }

    pub fn remove(&self, inode: u64) {
        self.by_inode.write().remove(&inode);
    }
}
