//! The kernel's side of the mount.
//!
//! Requests run on threads of their own, never the async runtime's, and one
//! thread is always left to take the next, however many are stalled.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, UNIX_EPOCH};

use fuser::{
    Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, MountOption, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty, ReplyEntry,
    ReplyOpen, ReplyWrite, Request, WriteFlags,
};

use super::scrub::{LONGEST_WRITE, SINK, Sink};
use super::served::{Content, Failed, Files};
use crate::keys::wipe_stack;

pub const THREADS: usize = 8;
/// A file's attributes never change.
const VALID_FOR: Duration = Duration::from_secs(3600);

pub fn mount(
    mount_point: &Path,
    files: Arc<Files>,
    sink: Arc<Sink>,
) -> io::Result<fuser::BackgroundSession> {
    let mut config = fuser::Config::default();
    config.n_threads = Some(THREADS);
    // Each hypervisor is a user of its own. The root folder's mode keeps all of them
    // out, with everybody else, so a file is reached only where it is bound into a jail.
    config.acl = fuser::SessionACL::All;
    config.mount_options = vec![
        MountOption::DefaultPermissions,
        MountOption::FSName("thawbox".into()),
        MountOption::NoAtime,
        MountOption::NoDev,
        MountOption::NoSuid,
    ];
    fuser::spawn_mount(
        Mount {
            files,
            sink,
            busy: AtomicUsize::new(0),
        },
        mount_point,
        &config,
    )
}

struct Mount {
    files: Arc<Files>,
    sink: Arc<Sink>,
    busy: AtomicUsize,
}

impl Mount {
    fn attributes(&self, inode: INodeNo) -> Option<FileAttr> {
        let (kind, perm, size) = if inode == INodeNo::ROOT {
            (FileType::Directory, 0o700, 0)
        } else if inode == SINK {
            (FileType::RegularFile, 0o200, LONGEST_WRITE.into())
        } else {
            (FileType::RegularFile, 0o666, self.files.get(inode.0)?.len())
        };
        Some(FileAttr {
            ino: inode,
            size,
            blocks: size / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 4096,
            flags: 0,
        })
    }

    /// Runs work that may stall: here, which is fastest, unless this is the last free thread.
    /// Only then is the request's `data` copied.
    fn run(&self, data: &[u8], work: impl FnOnce(&[u8]) + Send + 'static) {
        // Pages pass through the stack.
        self.dispatch(data, |data: &[u8]| {
            work(data);
            wipe_stack();
        });
    }

    fn dispatch<W: FnOnce(&[u8]) + Send + 'static>(&self, data: &[u8], work: W) {
        let last = self.busy.fetch_add(1, Ordering::Relaxed) + 1 >= THREADS;
        // The work is handed over only once the thread exists: dropping it would fail the request.
        let helper = last.then(|| {
            let (give, take) = mpsc::channel::<(W, Vec<u8>)>();
            std::thread::Builder::new()
                .spawn(move || take.recv().map(|(work, data)| work(&data)))
                .map(|_| give)
        });
        match helper {
            Some(Ok(give)) => drop(give.send((work, data.to_vec()))),
            _ => work(data),
        }
        self.busy.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Filesystem for Mount {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // A guest's page faults are scattered. Reading around each would fetch six times as much.
        let _ = config.set_max_readahead(1);
        // Reads that the kernel sends in the background, as for huge pages, share one allowance.
        // At its default, 16 that have stalled would hold up every other guest's.
        let _ = config.set_max_background(u16::MAX);
        let _ = config.set_max_write(LONGEST_WRITE);
        Ok(())
    }

    fn lookup(&self, _: &Request, _parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let inode = name
            .to_str()
            .and_then(|name| name.parse().ok())
            .map(INodeNo);
        match inode
            .filter(|inode| *inode != INodeNo::ROOT)
            .and_then(|inode| self.attributes(inode))
        {
            Some(attributes) => reply.entry(&VALID_FOR, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(inode) {
            Some(attributes) => reply.attr(&VALID_FOR, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    /// Memory may be opened for writing too, as QEMU before 8.2 insists even for a private mapping.
    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        if inode == SINK {
            return reply.opened(
                FileHandle(0),
                FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH,
            );
        }
        let Some(file) = self.files.get(inode.0) else {
            return reply.error(Errno::ENOENT);
        };
        let caching = match file.content {
            Content::Memory(_) => FopenFlags::FOPEN_KEEP_CACHE,
            // Every write must reach the overlay before a capture, whether or not the hypervisor flushes.
            Content::Disk(_) => FopenFlags::FOPEN_DIRECT_IO,
        };
        reply.opened(FileHandle(0), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let file = self.files.get(inode.0).ok_or(Failed);
        self.run(&[], move |_| {
            match file.and_then(|file| file.read(offset, size)) {
                Ok(bytes) => reply.data(&bytes),
                Err(Failed) => reply.error(Errno::EIO),
            }
        });
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        if inode == SINK {
            self.sink.take(data.len());
            return reply.written(data.len().try_into().unwrap_or(0));
        }
        let file = self.files.get(inode.0).ok_or(Failed);
        self.run(data, move |data| {
            match (
                file.and_then(|file| file.write(offset, data)),
                data.len().try_into(),
            ) {
                (Ok(()), Ok(written)) => reply.written(written),
                _ => reply.error(Errno::EIO),
            }
        });
    }

    /// An overlay does not outlive its node, so syncing it would promise nothing. Snapshots do that.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }
}
