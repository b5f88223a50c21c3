//! Images as files: one FUSE mount serves each snapshot's memory and each sandbox's disk.
//!
//! A guest cannot survive a failed read, so a request waits out a bucket that is
//! away or a disk that is full. Only damaged data fails it.

mod disk;
mod first_reads;
mod fuse;
mod page_file;
mod page_set;
mod scrub;
mod served;
mod space;
mod striped;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak, mpsc};

use nix::mount::{MntFlags, umount2};
use parking_lot::Mutex;

pub use disk::{Disk, Frozen};
pub use page_file::PageFile;
pub use space::{Claim, NoRoom, Space};
pub use striped::{STRIPE_PAGES, StripedPages};

use crate::store::{Image, PageIndex, RootId, Snapshot, StoreError};
use scrub::Sink;
use served::{Content, Files, Served};

/// How many templates' memory files stay open after their last VM, so that the next restore
/// finds its pages in the kernel's cache. A sandbox's would keep its root from being collected.
const RECENT_MEMORY_FILES: usize = 8;

pub struct Volumes {
    mount_point: PathBuf,
    space: Arc<Space>,
    files: Arc<Files>,
    memory: Mutex<MemoryFiles>,
    sink: Arc<Sink>,
    closed: mpsc::Sender<u64>,
    _session: fuser::BackgroundSession,
}

#[derive(Default)]
struct MemoryFiles {
    open: HashMap<RootId, Weak<Volume>>,
    recent: VecDeque<Arc<Volume>>,
}

impl Volumes {
    /// Mounts at `mount_point`, in place of any mount that a killed node left there.
    pub fn mount(mount_point: &Path, space: Arc<Space>) -> io::Result<Self> {
        detach(mount_point);
        std::fs::create_dir_all(mount_point)?;
        let files = Arc::new(Files::default());
        let sink = Arc::new(Sink::default());
        let session = fuse::mount(mount_point, files.clone(), sink.clone())?;
        Ok(Self {
            closed: scrub::evict_pages(session.notifier())?,
            _session: session,
            sink,
            mount_point: mount_point.into(),
            space,
            files,
            memory: Mutex::default(),
        })
    }

    /// Takes the mount away, even while a dying VM still has a file open.
    pub fn unmount(&self) {
        detach(&self.mount_point);
    }

    /// Overwrites what is left of guests' writes in the mount's own buffers. It blocks.
    pub fn scrub(&self) -> io::Result<()> {
        self.sink.flush(&self.mount_point, fuse::THREADS)
    }

    pub fn space(&self) -> &Arc<Space> {
        &self.space
    }

    /// The memory of `snapshot`. All its VMs get the same file, and so share its clean pages.
    pub fn memory(&self, snapshot: &Arc<Snapshot>) -> Arc<Volume> {
        let mut memory = self.memory.lock();
        if let Some(volume) = memory.open.get(&snapshot.root()).and_then(Weak::upgrade) {
            // The file's first reader may be a stale VM, whose hold on the root the fleet has dropped.
            if let Content::Memory(served) = &volume.served.content {
                served.rebind(snapshot);
            }
            return volume;
        }
        let volume = Arc::new(self.serve(Content::Memory(snapshot.clone())));
        if is_shared(snapshot) {
            memory.recent.push_front(volume.clone());
            memory.recent.truncate(RECENT_MEMORY_FILES);
        }
        memory.open.retain(|_, other| other.strong_count() > 0);
        memory.open.insert(snapshot.root(), Arc::downgrade(&volume));
        volume
    }

    pub fn disk(&self, disk: Arc<Disk>) -> Volume {
        self.serve(Content::Disk(disk))
    }

    fn serve(&self, content: Content) -> Volume {
        let served = Arc::new(Served::new(content));
        let inode = self.files.add(served.clone());
        Volume {
            path: self.mount_point.join(inode.to_string()),
            inode,
            served,
            files: self.files.clone(),
            closed: self.closed.clone(),
        }
    }
}

fn is_shared(snapshot: &Snapshot) -> bool {
    snapshot.meta().tenant.is_empty()
}

fn detach(mount_point: &Path) {
    while umount2(mount_point, MntFlags::MNT_DETACH).is_ok() {}
}

/// A file in the mount, which is there for as long as this value.
pub struct Volume {
    path: PathBuf,
    inode: u64,
    served: Arc<Served>,
    files: Arc<Files>,
    closed: mpsc::Sender<u64>,
}

impl Volume {
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The pages that were read first, in order: what a resume needs.
    pub fn first_reads(&self) -> Vec<(Image, PageIndex)> {
        self.served.first_reads()
    }

    /// Whether it is the memory of a template that all tenants' VMs read.
    pub fn is_shared(&self) -> bool {
        matches!(&self.served.content, Content::Memory(snapshot) if is_shared(snapshot))
    }

    /// Why a read last failed, or why one is waiting.
    pub fn trouble(&self) -> Option<Arc<StoreError>> {
        self.served.trouble()
    }

    pub fn is_troubled(&self) -> bool {
        self.served.is_troubled()
    }

    /// Fails the requests that wait, which would keep a killed hypervisor from ending.
    pub fn close(&self) {
        self.served.close();
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.close();
        self.files.remove(self.inode);
        let _ = self.closed.send(self.inode);
    }
}
