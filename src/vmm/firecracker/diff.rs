//! The file to which Firecracker writes a `Diff` snapshot's memory.
//!
//! It stores nothing: each write goes straight to the capture's sink, through FUSE.
//! So a capture takes no room on disk twice, adds nothing to the VM's memory, and
//! waits for no `fsync`.
//!
//! Firecracker forgets that its pages are dirty only once every write has succeeded,
//! and a write succeeds only once the sink has its pages. No failure can lose one.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyEmpty, ReplyOpen, ReplyWrite, Request,
    Session, SessionACL, TimeOrNow, WriteFlags,
};

use super::relay::Relay;

const LARGEST_WRITE: u32 = 1 << 20;

/// Answers on `device`, which must be mounted, until its mount goes.
pub fn serve(device: OwnedFd, relay: Arc<Relay>) -> io::Result<()> {
    let serving = move || {
        let config = fuser::Config::default();
        let session = Session::from_fd(DiffFile(relay), device, SessionACL::All, config);
        if let Err(error) = session.and_then(Session::run) {
            tracing::debug!(%error, "a VM's diff file closed");
        }
    };
    std::thread::Builder::new()
        .name("diff".into())
        .spawn(serving)
        .map(drop)
}

struct DiffFile(Arc<Relay>);

impl DiffFile {
    fn describe(&self, reply: ReplyAttr) {
        let attributes = FileAttr {
            ino: INodeNo::ROOT,
            size: self.0.memory_bytes(),
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind: FileType::RegularFile,
            perm: 0o222,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        };
        reply.attr(&Duration::from_secs(3600), &attributes);
    }
}

impl Filesystem for DiffFile {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // The buffer that a write has touched stays with the node for the VM's life.
        let _ = config.set_max_write(LARGEST_WRITE);
        Ok(())
    }

    fn getattr(&self, _: &Request, _: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.describe(reply);
    }

    /// Firecracker sets the length that the file already has.
    fn setattr(
        &self,
        _: &Request,
        _: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        _size: Option<u64>,
        _: Option<TimeOrNow>,
        _: Option<TimeOrNow>,
        _: Option<SystemTime>,
        _: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _: bool,
        reply: ReplyAttr,
    ) {
        self.describe(reply);
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.opened(
            FileHandle(0),
            FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH,
        );
    }

    fn write(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        match (self.0.forward(offset, data), data.len().try_into()) {
            (true, Ok(written)) => reply.written(written),
            _ => reply.error(Errno::EIO),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }
}
