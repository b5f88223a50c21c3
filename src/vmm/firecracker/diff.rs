//! The file to which Firecracker writes a `Diff` snapshot's memory.
//!
//! It stores nothing: each write goes straight to the capture's sink, through FUSE.
//! So a capture takes no room on disk twice, adds nothing to the VM's memory, and
//! waits for no `fsync`.
//!
//! Firecracker forgets that its pages are dirty only once every write has succeeded,
//! and a write succeeds only once the sink has its pages. No failure can lose one.
//!
//! The few messages are spoken here because `fuser` would cost each VM a buffer of
//! 16 MiB. Their numbers and layouts are those of `linux/fuse.h`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::relay::Relay;

const LARGEST_WRITE: u32 = 256 << 10;
const REQUEST_HEADER: usize = 40;
const WRITE_HEADER: usize = 40;

const FORGET: u32 = 2;
const GET_ATTRIBUTES: u32 = 3;
const SET_ATTRIBUTES: u32 = 4;
const OPEN: u32 = 14;
const WRITE: u32 = 16;
const RELEASE: u32 = 18;
const FSYNC: u32 = 20;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;

const BIG_WRITES: u32 = 1 << 5;
const MAX_PAGES: u32 = 1 << 22;
const DIRECT_IO: u32 = 1;

/// Answers on `device`, which must be mounted, until its mount goes.
pub fn serve(device: OwnedFd, relay: Arc<Relay>) -> io::Result<()> {
    let serving = move || {
        let (device, mut buffer) = (File::from(device), vec![0; LARGEST_WRITE as usize + 4096]);
        loop {
            match exchange(&device, &mut buffer, &relay) {
                // The request was withdrawn, or the read interrupted.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => {}
                Err(error) => return tracing::debug!(%error, "a VM's diff file closed"),
                Ok(()) => {}
            }
        }
    };
    std::thread::Builder::new()
        .name("diff".into())
        .spawn(serving)
        .map(drop)
}

fn exchange(mut device: &File, buffer: &mut [u8], relay: &Relay) -> io::Result<()> {
    let length = device.read(buffer)?;
    let request = &buffer[..length];
    let (operation, id) = (
        u32::from_ne_bytes(field(request, 4)?),
        field::<8>(request, 8)?,
    );
    let outcome = match operation {
        FORGET | BATCH_FORGET | INTERRUPT => return Ok(()),
        INIT => Ok(structure(
            16,
            &[
                // Version 7.31, and the largest write in bytes and in pages.
                (0, 7),
                (1, 31),
                (3, BIG_WRITES | MAX_PAGES),
                (5, LARGEST_WRITE),
                (7, LARGEST_WRITE / 4096),
            ],
        )),
        // Firecracker sets the length that the file already has.
        GET_ATTRIBUTES | SET_ATTRIBUTES => {
            // The inode, its mode and its count of links, and then its size.
            let mut attributes = structure(26, &[(4, 1), (19, libc::S_IFREG | 0o222), (20, 1)]);
            attributes[24..32].copy_from_slice(&relay.memory_bytes().to_ne_bytes());
            Ok(attributes)
        }
        OPEN => Ok(structure(4, &[(2, DIRECT_IO)])),
        WRITE => {
            let offset = u64::from_ne_bytes(field(request, REQUEST_HEADER + 8)?);
            let size = u32::from_ne_bytes(field(request, REQUEST_HEADER + 16)?);
            match request.get(REQUEST_HEADER + WRITE_HEADER..) {
                Some(data) if relay.forward(offset, data) => Ok(structure(2, &[(0, size)])),
                _ => Err(libc::EIO),
            }
        }
        RELEASE | FSYNC | FLUSH => Ok(Vec::new()),
        _ => Err(libc::ENOSYS),
    };
    let (errno, body) = outcome.map_or_else(|errno| (errno, Vec::new()), |body| (0, body));
    let length = u32::try_from(16 + body.len()).map_err(io::Error::other)?;
    device.write_all(
        &[
            &length.to_ne_bytes()[..],
            &(-errno).to_ne_bytes(),
            &id,
            &body,
        ]
        .concat(),
    )
}

fn field<const N: usize>(request: &[u8], at: usize) -> io::Result<[u8; N]> {
    let bytes = request.get(at..).and_then(<[u8]>::first_chunk);
    bytes.copied().ok_or(io::ErrorKind::UnexpectedEof.into())
}

/// So many 32-bit words, all zero but those that are given by position.
fn structure(words: usize, given: &[(usize, u32)]) -> Vec<u8> {
    let mut structure = vec![[0; 4]; words];
    for &(position, value) in given {
        structure[position] = value.to_ne_bytes();
    }
    structure.into_flattened()
}

#[cfg(test)]
mod tests {
    use std::ffi::OsString;
    use std::time::Duration;

    use parking_lot::Mutex;

    use super::*;
    use crate::net::Namespace;
    use crate::store::{Page, PageIndex};
    use crate::vmm::confine::{Confinement, Jail};
    use crate::vmm::process::Process;
    use crate::vmm::{Options, PageSink, VmSpec};

    /// Keeps the numbers of pages full of `y` lines, and has no room from page 200 on.
    struct Sink(Mutex<Vec<u64>>);

    impl PageSink for Sink {
        fn put(&self, first: PageIndex, pages: &[Page]) -> io::Result<()> {
            if first.0 >= 200 {
                return Err(io::ErrorKind::StorageFull.into());
            }
            assert!(pages.as_flattened().chunks(2).all(|line| line == b"y\n"));
            self.0.lock().extend((first.0..).take(pages.len()));
            Ok(())
        }
    }

    #[tokio::test]
    async fn a_write_reaches_the_sink_and_fails_if_the_sink_refuses() {
        const SCRIPT: &str = r#"
            put() { yes | dd of="$0/diff" iflag=fullblock oflag=seek_bytes conv=fsync count=1 status=none "$@"; }
            put bs=400K seek=8K && ! put bs=4K seek=800K && stat -c %s "$0/diff"
        "#;
        let run_dir = tempfile::tempdir().unwrap();
        let spec = VmSpec {
            vcpu: 1,
            memory_mib: 128,
            disk: "unused".into(),
            network: Namespace::create().await.unwrap(),
            run_dir: run_dir.path().into(),
        };
        let confinement = Confinement::prepare(&Options::default(), true).unwrap();
        let mut launch = confinement.launch(&spec, 0).unwrap();
        let jail = Jail::new(&mut launch, &spec.run_dir, "".as_ref()).unwrap();
        let device = jail.fuse_file(&mut launch, "/diff").unwrap();
        let arguments = [OsString::from("-c"), SCRIPT.into(), run_dir.path().into()];
        let process =
            Process::spawn(launch, "/bin/sh".as_ref(), &arguments, &spec.run_dir).unwrap();
        let mounts = format!("/proc/{}/mounts", process.pid());
        while !std::fs::read_to_string(&mounts)
            .unwrap()
            .contains("/diff fuse")
        {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }

        let (relay, sink) = (
            Arc::new(Relay::new(5 << 30)),
            Arc::new(Sink(Mutex::default())),
        );
        let attached = relay.attach(sink.clone());
        serve(device, relay.clone()).unwrap();
        let report = process.ended().await;
        assert!(report.ends_with("console: 5368709120"), "{report}");
        assert_eq!(*sink.0.lock(), Vec::from_iter(2..102));
        assert_eq!(
            attached.refusal().unwrap().kind(),
            io::ErrorKind::StorageFull
        );
    }
}
