//! The only files that a hypervisor can see.
//!
//! A jail is a small tmpfs, mounted in the hypervisor's mount namespace and nowhere
//! else. It goes with the process, needs nothing of the data directory's file system,
//! and adds nothing to the host's mount table. The node reaches it by a descriptor,
//! and so by paths that are short enough for a socket.

use std::ffi::{CStr, CString};
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::ptr;

use nix::errno::Errno;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, mknod};
use nix::unistd::{chdir, pivot_root};

use super::launch::{Launch, c_string};

/// Room for a kernel, an initramfs and Firecracker itself.
const SIZE: &CStr = c"512m";
/// Firecracker loads no more than 10 MB of device state.
const MOST_READ: u64 = 16 << 20;
/// The kernel's limit on the value of a mount's option.
const LONGEST_SOURCE: usize = 255;
const NONE: Option<&CStr> = None;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Read,
    Write,
}

pub struct Jail {
    tmpfs: OwnedFd,
    mount_point: PathBuf,
    /// The hypervisor's root, within the tmpfs.
    root: PathBuf,
}

impl Jail {
    /// Has `launch` mount an empty jail over `run_dir`, in a namespace of its own.
    pub fn new(launch: &mut Launch, run_dir: &Path, root: &Path) -> io::Result<Self> {
        let mount_point = path::absolute(run_dir)?;
        let jail = Self {
            tmpfs: detached_tmpfs(&mount_point)?,
            mount_point,
            root: root.into(),
        };
        fs::create_dir_all(jail.path(""))?;
        let (tmpfs, target) = (
            launch.keep(jail.tmpfs.as_fd())?,
            c_string(&jail.mount_point)?,
        );
        launch.step("mount the VM's jail", move || {
            unshare(CloneFlags::CLONE_NEWNS)?;
            mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
            let (from, flags) = (c"".as_ptr(), libc::MOVE_MOUNT_F_EMPTY_PATH);
            // SAFETY: the call only reads the two paths.
            Errno::result(unsafe {
                libc::syscall(
                    libc::SYS_move_mount,
                    tmpfs,
                    from,
                    libc::AT_FDCWD,
                    target.as_ptr(),
                    flags,
                )
            })
            .map(drop)
        });
        Ok(jail)
    }

    pub fn mount_point(&self) -> &Path {
        &self.mount_point
    }

    /// Where the node finds what the hypervisor calls `name`.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.below(format!("/proc/self/fd/{}", self.tmpfs.as_raw_fd()), name)
    }

    /// Nobody else can enter the jail, so the mode need not name its user.
    pub fn put(&self, name: &str, contents: &[u8], access: Access) -> io::Result<()> {
        self.make_parents(name.as_ref())?;
        fs::write(self.path(name), contents)?;
        let mode = if access == Access::Write {
            0o666
        } else {
            0o444
        };
        fs::set_permissions(self.path(name), Permissions::from_mode(mode))
    }

    /// Reads what the hypervisor wrote, which may be a link, a pipe or huge.
    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = File::options()
            .read(true)
            .custom_flags(flags)
            .open(self.path(name))?;
        let found = file.metadata()?;
        if !found.is_file() || found.len() > MOST_READ {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut contents = Vec::new();
        file.take(MOST_READ).read_to_end(&mut contents)?;
        Ok(contents)
    }

    /// Frees a file that the hypervisor is done with. It would go with the jail anyway.
    pub fn discard(&self, name: &str) {
        let _ = fs::remove_file(self.path(name));
    }

    /// Adds a device of the host's, under the same name.
    pub fn device(&self, name: &str) -> io::Result<()> {
        self.make_parents(name.as_ref())?;
        let number = fs::metadata(name)?.rdev();
        mknod(&self.path(name), SFlag::S_IFCHR, Mode::empty(), number)?;
        fs::set_permissions(self.path(name), Permissions::from_mode(0o666))
    }

    /// Shows the file `source` as `name`. Only the launched process touches `source`.
    pub fn bind_file(
        &self,
        launch: &mut Launch,
        source: &Path,
        name: &str,
        access: Access,
    ) -> io::Result<()> {
        self.put(name, &[], Access::Read)?;
        self.bind(launch, source, name.as_ref(), access)
    }

    /// Shows a folder of the host's under the same name, read-only, without the mounts below it.
    pub fn bind_folder(&self, launch: &mut Launch, folder: &Path) -> io::Result<()> {
        self.make_parents(&folder.join("any"))?;
        self.bind(launch, folder, folder, Access::Read)
    }

    /// Makes `name` a file that is served through the returned `/dev/fuse`, once launched.
    pub fn fuse_file(&self, launch: &mut Launch, name: &str) -> io::Result<OwnedFd> {
        self.put(name, &[], Access::Read)?;
        let device = File::options().read(true).write(true).open("/dev/fuse")?;
        let (fd, target) = (launch.keep(device.as_fd())?, self.target(name)?);
        let options = c_string(format!(
            "fd={fd},rootmode=100000,user_id=0,group_id=0,allow_other"
        ))?;
        launch.step(format!("mount {name} in the VM's jail"), move || {
            let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
            mount(
                Some(c"thawbox"),
                &*target,
                Some(c"fuse"),
                flags,
                Some(&*options),
            )
        });
        Ok(device.into())
    }

    /// Makes the jail the root and lets go of the host's mounts, as Firecracker's jailer does itself.
    pub fn enter(&self, launch: &mut Launch) -> io::Result<()> {
        let root = self.target("")?;
        launch.step("enter the VM's jail", move || {
            chdir(&*root)?;
            // The old root ends up on top of the new one.
            pivot_root(c".", c".")?;
            umount2(c".", MntFlags::MNT_DETACH)?;
            chdir(c"/")
        });
        Ok(())
    }

    fn bind(
        &self,
        launch: &mut Launch,
        source: &Path,
        name: &Path,
        access: Access,
    ) -> io::Result<()> {
        let (from, to) = (c_string(source)?, self.target(name)?);
        launch.step(
            format!("bind {} into the VM's jail", source.display()),
            move || {
                mount(Some(&*from), &*to, NONE, MsFlags::MS_BIND, NONE)?;
                if access == Access::Write {
                    return Ok(());
                }
                let inert = MsFlags::MS_RDONLY | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
                mount(
                    NONE,
                    &*to,
                    NONE,
                    MsFlags::MS_BIND | MsFlags::MS_REMOUNT | inert,
                    NONE,
                )
            },
        );
        Ok(())
    }

    /// Where the launched process finds `name` before it enters.
    fn target(&self, name: impl AsRef<Path>) -> io::Result<CString> {
        c_string(self.below(&self.mount_point, name))
    }

    fn below(&self, top: impl AsRef<Path>, name: impl AsRef<Path>) -> PathBuf {
        let name = name.as_ref();
        top.as_ref()
            .join(&self.root)
            .join(name.strip_prefix("/").unwrap_or(name))
    }

    /// They get their mode whatever the node's umask.
    fn make_parents(&self, name: &Path) -> io::Result<()> {
        for folder in name.ancestors().skip(1) {
            fs::create_dir_all(self.path(folder))?;
            fs::set_permissions(self.path(folder), Permissions::from_mode(0o755))?;
        }
        Ok(())
    }
}

/// Its source is `run_dir`, so that a hypervisor's mount table says whose it is.
fn detached_tmpfs(run_dir: &Path) -> io::Result<OwnedFd> {
    const CLOSE_ON_EXEC: u32 = 1;
    const SET_STRING: u32 = 1;
    const CREATE: u32 = 6;
    const NO_SET_UID: u32 = 2;

    let own = |result| {
        let fd = RawFd::try_from(Errno::result(result)?).map_err(io::Error::other)?;
        // SAFETY: both callers pass a descriptor that is new, so nothing else owns it.
        io::Result::Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    };
    let source = run_dir.as_os_str().as_bytes();
    let source = CString::new(&source[..source.len().min(LONGEST_SOURCE)])?;
    // SAFETY: the call only reads the name.
    let context =
        own(unsafe { libc::syscall(libc::SYS_fsopen, c"tmpfs".as_ptr(), CLOSE_ON_EXEC) })?;
    let fd = context.as_raw_fd();
    for (command, key, value) in [
        (SET_STRING, c"source".as_ptr(), source.as_ptr()),
        (SET_STRING, c"size".as_ptr(), SIZE.as_ptr()),
        (SET_STRING, c"mode".as_ptr(), c"755".as_ptr()),
        (CREATE, ptr::null(), ptr::null()),
    ] {
        // SAFETY: the call only reads the strings, of which `CREATE` takes none.
        Errno::result(unsafe { libc::syscall(libc::SYS_fsconfig, fd, command, key, value, 0) })?;
    }
    // SAFETY: the call takes three integers and touches none of our memory.
    own(unsafe { libc::syscall(libc::SYS_fsmount, fd, CLOSE_ON_EXEC, NO_SET_UID) })
}
