//! What QEMU finds in its jail: the host's programs, read-only, a few devices, and its VM's files.
//!
//! QEMU's own `-chroot` and `-runas` would leave it root while it reads a snapshot's
//! device state, and changed their names between releases. So it starts confined.

use std::path::Path;
use std::{fs, io};

use super::machine::{Accelerator, DISK, INITRAMFS, KERNEL, MEMORY, SAVED_STATE, Start};
use super::{Qemu, small_pages};
use crate::vmm::VmSpec;
use crate::vmm::confine::{Access, Jail, Launch};

const SYSTEM_FOLDERS: [&str; 3] = ["/usr", "/lib", "/lib64"];
/// The linker's index, and a setting without which QEMU refuses `reserve=off`.
const COPIED_FILES: [&str; 2] = ["/etc/ld.so.cache", "/proc/sys/vm/overcommit_memory"];

pub fn furnish(
    qemu: &Qemu,
    launch: &mut Launch,
    spec: &VmSpec,
    start: &Start<'_>,
) -> io::Result<Jail> {
    let jail = Jail::new(launch, &spec.run_dir, "".as_ref())?;
    let mut folders: Vec<_> = SYSTEM_FOLDERS.iter().map(Path::new).collect();
    // One in `/opt/qemu/bin` has its firmware and modules in `/opt/qemu`.
    let prefix = qemu
        .program
        .ancestors()
        .nth(2)
        .filter(|prefix| prefix.parent().is_some());
    folders.extend(
        prefix
            .or(qemu.program.parent())
            .filter(|own| *own != "/usr"),
    );
    for folder in folders.into_iter().filter(|folder| folder.exists()) {
        jail.bind_folder(launch, folder)?;
    }
    for file in COPIED_FILES {
        if let Ok(contents) = fs::read(file) {
            jail.put(file, &contents, Access::Read)?;
        }
    }
    for device in ["/dev/null", "/dev/urandom", "/dev/net/tun"] {
        jail.device(device)?;
    }
    if matches!(qemu.accelerator, Accelerator::Kvm) {
        jail.device("/dev/kvm")?;
    }
    jail.bind_file(launch, &spec.disk, DISK, Access::Write)?;
    jail.put(SAVED_STATE, &[], Access::Write)?;
    match *start {
        Start::Boot { kernel, initramfs } => {
            jail.put(KERNEL, &fs::read(kernel)?, Access::Read)?;
            jail.put(INITRAMFS, &fs::read(initramfs)?, Access::Read)?;
        }
        Start::Restore { memory } => {
            jail.bind_file(launch, memory, MEMORY, qemu.memory_access)?;
            launch.step("refuse QEMU huge pages", small_pages::install);
        }
    }
    jail.enter(launch)?;
    launch.leave_root();
    Ok(jail)
}
