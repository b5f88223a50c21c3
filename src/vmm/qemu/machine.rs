//! The machine that a guest sees, as QEMU's command line.
//!
//! A snapshot restores only into the devices that it was taken from, so changing
//! them strands every snapshot.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use tokio::process::Command;

use super::small_pages;
use crate::net::GUEST_MAC;
use crate::vmm::VmSpec;

pub const PROGRAM: &str = "qemu-system-x86_64";
/// Raised by any change to how a guest boots, so that templates boot again.
pub const REVISION: u32 = 1;
pub const MACHINE: &str = "microvm";
/// The oldest model with x86-64-v2, which numpy needs, and AES. Under emulation,
/// wider vectors only make guests slower.
pub const EMULATED_CPU: &str = "Westmere-v1,+rdrand";

/// qboot lives in writable memory of its own, just below 4 GiB.
pub const FIRMWARE_BYTES: usize = 64 << 10;
pub const FIRMWARE_ADDRESS: u64 = (1 << 32) - FIRMWARE_BYTES as u64;

/// Zeroing freed pages keeps them out of snapshots, but makes the kernel write
/// all of its memory at boot.
const ZERO_FREED_PAGES_UP_TO_MIB: u32 = 2048;

#[derive(Clone, Copy)]
pub enum Accelerator {
    Kvm,
    /// An emulated guest reads the host's time-stamp counter.
    Tcg {
        tsc_khz: u128,
    },
}

pub enum Start<'a> {
    Boot {
        kernel: &'a Path,
        initramfs: &'a Path,
    },
    Restore {
        memory: &'a Path,
    },
}

/// The VM starts paused, and speaks QMP on the socket `monitor`.
pub fn command(
    accelerator: Accelerator,
    spec: &VmSpec,
    start: &Start<'_>,
    monitor: BorrowedFd<'_>,
) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(["-S", "-nodefaults", "-no-user-config", "-no-reboot"]);
    let mut option = |name: &str, value: OsString| {
        command.arg(name).arg(value);
    };
    let (accelerator_options, cpu) = match accelerator {
        Accelerator::Kvm => ("kvm", "host"),
        Accelerator::Tcg { .. } => ("tcg,tb-size=128", EMULATED_CPU),
    };
    let (monitor, tap) = (monitor.as_raw_fd(), spec.network.tap().as_raw_fd());
    let mac = GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":");
    // Debian's kernel finds virtio-mmio devices only through ACPI.
    let board = "acpi=on,rtc=on,pcie=off,usb=off,memory-backend=ram,suppress-vmdesc=on";
    let sandbox = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";
    // A write that finds the node's disk full stops the guest, and is retried.
    let errors = "werror=enospc,rerror=report";
    for (name, value) in [
        ("-machine", &*format!("{MACHINE},{board}")),
        ("-bios", "qboot.rom"),
        ("-accel", accelerator_options),
        ("-cpu", cpu),
        ("-smp", &spec.vcpu.to_string()),
        ("-m", &format!("{}M", spec.memory_mib)),
        ("-sandbox", sandbox),
        ("-display", "none"),
        ("-chardev", &format!("socket,id=monitor,fd={monitor}")),
        ("-mon", "chardev=monitor,mode=control"),
        ("-chardev", "stdio,id=console,signal=off"),
        ("-serial", "chardev:console"),
        // This aid for Windows XP would bring an option ROM with it.
        ("-global", "apic-common.vapic=off"),
        ("-global", "virtio-mmio.force-legacy=off"),
        (
            "-device",
            &format!("virtio-blk-device,drive=disk,discard=off,write-zeroes=off,{errors}"),
        ),
        ("-netdev", &format!("tap,id=net,fd={tap}")),
        (
            "-device",
            &format!("virtio-net-device,netdev=net,mac={mac}"),
        ),
    ] {
        option(name, value.into());
    }
    // A flush would gain nothing: only snapshots outlive the node.
    let disk = "driver=file,node-name=disk,locking=off,cache.direct=off,cache.no-flush=on";
    option("-blockdev", with_path(disk, "filename", &spec.disk));

    let ram = format!("id=ram,size={}M", spec.memory_mib);
    let ram = format!("{ram},share=off,reserve=off,merge=off,dump=off");
    match *start {
        Start::Boot { kernel, initramfs } => {
            option("-object", format!("memory-backend-ram,{ram}").into());
            option("-kernel", kernel.into());
            option("-initrd", initramfs.into());
            option("-append", kernel_line(accelerator, spec.memory_mib).into());
        }
        Start::Restore { memory } => {
            let backend = format!("memory-backend-file,{ram}");
            option("-object", with_path(&backend, "mem-path", memory));
            option("-incoming", "defer".into());
            small_pages::impose(&mut command);
        }
    }
    command
}

fn kernel_line(accelerator: Accelerator, memory_mib: u32) -> String {
    // The watchdog would dirty an idle guest's pages, and one huge page would
    // fetch and dirty 2 MiB for the sake of a byte.
    let mut line =
        "console=ttyS0 quiet panic=-1 reboot=t nowatchdog transparent_hugepage=madvise".to_owned();
    if memory_mib <= ZERO_FREED_PAGES_UP_TO_MIB {
        line += " init_on_free=1";
    }
    if let Accelerator::Tcg { tsc_khz } = accelerator {
        // On a busy host, an emulated kernel hangs while it calibrates its timers.
        line += &format!(" tsc_early_khz={tsc_khz} tsc=reliable no_timer_check mitigations=off");
    }
    line
}

/// In a list of options, QEMU reads two commas as one that belongs to the value.
fn with_path(options: &str, key: &str, path: &Path) -> OsString {
    let mut bytes = format!("{options},{key}=").into_bytes();
    for &byte in path.as_os_str().as_bytes() {
        bytes.push(byte);
        if byte == b',' {
            bytes.push(byte);
        }
    }
    OsString::from_vec(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comma_in_a_path_starts_no_new_option() {
        let options = with_path("a=1", "file", "/x,share=on".as_ref());
        assert_eq!(options, "a=1,file=/x,,share=on");
    }
}
