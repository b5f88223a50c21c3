//! A local folder that takes names from a guest.
//!
//! Nothing done through it lands outside: a name is one path component, every call is relative to
//! an open descriptor, and no link is ever followed.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{self, AtFlags, OFlag};
use nix::sys::stat::{self, Mode};
use nix::unistd::{self, UnlinkatFlags};

const FOLDER: OFlag = OFlag::O_DIRECTORY.union(OFlag::O_CLOEXEC);

pub struct Folder {
    descriptor: OwnedFd,
    /// For messages alone.
    path: PathBuf,
}

/// A file that takes its name only when it is whole, and is removed otherwise.
pub struct PartialFile<'a> {
    file: File,
    staged: Staged<'a>,
}

impl Folder {
    /// Opens a folder that the user named, through any links.
    pub fn open(path: &Path) -> Result<Self> {
        let descriptor = fcntl::open(path, FOLDER | OFlag::O_PATH, Mode::empty());
        Ok(Self {
            descriptor: descriptor.map_err(cannot_write(path))?,
            path: path.into(),
        })
    }

    /// Opens the folder `name`, and says whether it had to be made.
    pub fn enter(&self, name: &str) -> Result<(Self, bool)> {
        let path = self.path_of(name)?;
        let is_new = match stat::mkdirat(&self.descriptor, name, Mode::S_IRWXU) {
            Err(Errno::EEXIST) => false,
            made => made.map(|()| true).map_err(cannot_write(&path))?,
        };
        let flags = FOLDER | OFlag::O_NOFOLLOW;
        match fcntl::openat(&self.descriptor, name, flags, Mode::empty()) {
            Ok(descriptor) => Ok((Self { descriptor, path }, is_new)),
            Err(Errno::ENOTDIR | Errno::ELOOP) => {
                bail!("{} is a file or a link, not a folder", path.display())
            }
            Err(error) => Err(cannot_write(&path)(error)),
        }
    }

    pub fn set_mode(&self, mode: u32) -> Result<()> {
        stat::fchmod(&self.descriptor, plain(mode)).map_err(cannot_write(&self.path))
    }

    pub fn start_file(&self, name: &str) -> Result<PartialFile<'_>> {
        let staged = self.stage(name)?;
        let flags = OFlag::O_WRONLY | OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        let private = Mode::S_IRUSR | Mode::S_IWUSR;
        let file = fcntl::openat(&self.descriptor, &*staged.temporary, flags, private);
        let file = file.map_err(cannot_write(&staged.path))?.into();
        Ok(PartialFile { file, staged })
    }

    pub fn link(&self, name: &str, target: &str) -> Result<()> {
        let staged = self.stage(name)?;
        unistd::symlinkat(target, &self.descriptor, &*staged.temporary)
            .map_err(cannot_write(&staged.path))?;
        staged.rename()
    }

    fn stage(&self, name: &str) -> Result<Staged<'_>> {
        let path = self.path_of(name)?;
        if let Ok(old) = stat::fstatat(&self.descriptor, name, AtFlags::AT_SYMLINK_NOFOLLOW) {
            ensure!(
                matches!(old.st_mode & libc::S_IFMT, libc::S_IFREG | libc::S_IFLNK),
                "{} is a folder or a special file, and will not be replaced",
                path.display()
            );
        }
        Ok(Staged {
            folder: self,
            temporary: format!(".thawbox-{:016x}", rand::random::<u64>()),
            name: name.into(),
            path,
        })
    }

    fn path_of(&self, name: &str) -> Result<PathBuf> {
        ensure!(
            !matches!(name, "" | "." | "..") && !name.contains(['/', '\0']),
            "the sandbox lists {name:?}, which no file can be named"
        );
        Ok(self.path.join(name))
    }
}

impl PartialFile<'_> {
    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn finish(self, mode: u32) -> Result<()> {
        stat::fchmod(&self.file, plain(mode)).map_err(cannot_write(&self.staged.path))?;
        self.staged.rename()
    }
}

/// A temporary name, since a rename replaces a link where a write would follow it.
struct Staged<'a> {
    folder: &'a Folder,
    temporary: String,
    name: String,
    path: PathBuf,
}

impl Staged<'_> {
    fn rename(self) -> Result<()> {
        let folder = &self.folder.descriptor;
        fcntl::renameat(folder, &*self.temporary, folder, &*self.name)
            .map_err(cannot_write(&self.path))
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        // After the rename there is nothing to remove.
        let folder = &self.folder.descriptor;
        let _ = unistd::unlinkat(folder, &*self.temporary, UnlinkatFlags::NoRemoveDir);
    }
}

/// A guest must not be able to plant a setuid program.
fn plain(mode: u32) -> Mode {
    Mode::from_bits_truncate(mode & 0o777)
}

fn cannot_write(path: &Path) -> impl Fn(Errno) -> anyhow::Error {
    |errno| anyhow!("cannot write {}: {}", path.display(), errno.desc())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// A folder to copy into, and beside it `outside/kept`.
    fn scene() -> (tempfile::TempDir, Folder) {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("outside")).unwrap();
        fs::write(root.path().join("outside/kept"), "kept").unwrap();
        let (folder, _) = Folder::open(root.path()).unwrap().enter("target").unwrap();
        (root, folder)
    }

    #[test]
    fn a_name_that_is_not_one_component_is_refused() {
        let (root, folder) = scene();
        let absolute = root.path().join("outside/kept");
        for name in [
            "",
            ".",
            "..",
            "../outside",
            "a\0",
            absolute.to_str().unwrap(),
        ] {
            assert!(folder.enter(name).is_err(), "{name}");
            assert!(folder.start_file(name).is_err(), "{name}");
            assert!(folder.link(name, "anywhere").is_err(), "{name}");
        }
    }

    #[test]
    fn a_link_is_never_entered_or_written_through() {
        let (root, folder) = scene();
        folder.link("folder", "../outside").unwrap();
        folder.link("file", "../outside/kept").unwrap();
        assert!(folder.enter("folder").is_err());
        let partial = folder.start_file("file").unwrap();
        partial.file().write_all(b"new").unwrap();
        partial.finish(0o644).unwrap();
        let read = |path| fs::read_to_string(root.path().join(path)).unwrap();
        assert_eq!([read("target/file"), read("outside/kept")], ["new", "kept"]);
    }

    #[test]
    fn a_file_loses_its_setuid_bit() {
        let (root, folder) = scene();
        folder.start_file("su").unwrap().finish(0o6755).unwrap();
        let metadata = fs::metadata(root.path().join("target/su")).unwrap();
        assert_eq!(metadata.permissions().mode() & 0o7777, 0o755);
    }

    #[test]
    fn an_unfinished_file_leaves_nothing() {
        let (root, folder) = scene();
        drop(folder.start_file("half").unwrap());
        assert_eq!(fs::read_dir(root.path().join("target")).unwrap().count(), 0);
    }
}
