//! A small file system whose free space a test sets.

use std::fs::{self, File};
use std::path::PathBuf;

use nix::fcntl::posix_fallocate;
use nix::mount::{MsFlags, mount};
use nix::sys::statvfs::statvfs;

use super::{Fleet, wait_until};

/// It lies in the fleet's folder, and is unmounted with that.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(fleet: &Fleet, size: u64) -> Self {
        let dir = fleet.dir().join("disk");
        fs::create_dir(&dir).unwrap();
        let disk = Self(dir);
        disk.mount_with(MsFlags::empty(), size);
        disk
    }

    pub fn grow(&self, size: u64) {
        self.mount_with(MsFlags::MS_REMOUNT, size);
    }

    fn mount_with(&self, flags: MsFlags, size: u64) {
        let options = format!("size={size}");
        mount(
            Some("tmpfs"),
            &self.0,
            Some("tmpfs"),
            flags,
            Some(&*options),
        )
        .unwrap();
    }

    pub fn data_dir(&self) -> PathBuf {
        self.0.join("data")
    }

    pub fn free(&self) -> u64 {
        let usage = statvfs(&self.0).unwrap();
        usage.blocks_available() * usage.fragment_size()
    }

    /// Takes space, as another program on the host might, until `free` bytes are left.
    pub fn leave(&self, free: u64) {
        let ballast = File::options()
            .append(true)
            .create(true)
            .open(self.ballast())
            .unwrap();
        // The node may take or free some between the measure and the claim.
        wait_until("the disk to fill", || {
            let excess = self.free().saturating_sub(free).try_into().unwrap();
            let end = ballast.metadata().unwrap().len().try_into().unwrap();
            excess == 0 || posix_fallocate(&ballast, end, excess).is_ok()
        });
    }

    /// Gives back all that [`SmallDisk::leave`] took.
    pub fn release(&self) {
        fs::remove_file(self.ballast()).unwrap();
    }

    fn ballast(&self) -> PathBuf {
        self.0.join("ballast")
    }
}
