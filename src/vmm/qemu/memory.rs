//! Finds the pages that a guest has changed, by looking into QEMU's process.
//!
//! A page that was ever written is anonymous memory; any other still belongs to
//! the snapshot's file, or is untouched. Only written pages are read, so a capture
//! fetches nothing. That set only grows, so digests tell what is new in it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::unix::fs::FileExt;
use std::sync::OnceLock;

use aws_lc_rs::aead::{AES_128_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use crate::parallel;
use crate::store::{PAGE_SIZE, Page, PageIndex};
use crate::vmm::{PageSink, VmError};

const PAGES_PER_SCAN: usize = crate::volume::STRIPE_PAGES;
const PAGES_PER_READ: usize = 64;

/// The top byte of a pagemap entry.
const PRESENT: u8 = 1 << 7;
const SWAPPED: u8 = 1 << 6;
const FILE_BACKED: u8 = 1 << 5;

static ZERO_PAGE: Page = [0; PAGE_SIZE];

/// A range of another process's memory.
#[derive(Clone, Copy)]
pub struct Region {
    pub pid: Pid,
    pub address: usize,
    pub bytes: usize,
}

impl Region {
    pub fn read_at(self, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        let (base, len) = (self.address + offset, buffer.len());
        let local = &mut [IoSliceMut::new(buffer)];
        let copied = process_vm_readv(self.pid, local, &[RemoteIoVec { base, len }])?;
        whole(copied, len)
    }

    pub fn overwrite(self, contents: &[u8]) -> io::Result<()> {
        let (base, len) = (self.address, self.bytes);
        let local = &[IoSlice::new(contents)];
        let copied = process_vm_writev(self.pid, local, &[RemoteIoVec { base, len }])?;
        whole(copied, len)
    }
}

fn whole(copied: usize, wanted: usize) -> io::Result<()> {
    if copied == wanted {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Content {
    /// Differs from whatever is read.
    Unknown,
    Zero,
    Digest([u8; 16]),
}

pub struct Tracker {
    guest: Guest,
    /// What the sink holds, for each scan's pages, by their place in it.
    accepted: Vec<HashMap<u16, Content>>,
}

struct Guest {
    /// QEMU's one RAM block, in which the hole below 4 GiB takes no room.
    ram: Region,
    /// Stays with this process even if its pid is reused, and then reads nothing.
    pagemap: File,
    /// What the sink holds for the pages that it was never offered.
    initial: Content,
    /// Digests are GMACs, which take a fraction of a hash's time. Neither they nor this key leave
    /// the process, so one nonce serves for all, and no guest can make two pages collide.
    key: LessSafeKey,
}

impl Tracker {
    pub fn new(ram: Region, starts_zeroed: bool) -> io::Result<Self> {
        let key = UnboundKey::new(&AES_128_GCM, &rand::random::<[u8; 16]>());
        let guest = Guest {
            ram,
            pagemap: File::open(format!("/proc/{}/pagemap", ram.pid))?,
            initial: if starts_zeroed {
                Content::Zero
            } else {
                Content::Unknown
            },
            key: LessSafeKey::new(key.expect("an AES-128 key is 16 bytes")),
        };
        let scans = (ram.bytes / PAGE_SIZE).div_ceil(PAGES_PER_SCAN);
        let accepted = vec![HashMap::new(); scans];
        Ok(Self { guest, accepted })
    }

    pub fn report_changes(&mut self, sink: &dyn PageSink) -> Result<(), VmError> {
        let starts = (0..).step_by(PAGES_PER_SCAN);
        let mut scans: Vec<_> = starts.zip(&mut self.accepted).collect();
        let failure = OnceLock::new();
        parallel::map(&mut scans, 1, |(start, accepted)| {
            if failure.get().is_none()
                && let Err(error) = self.guest.scan(*start, accepted, sink)
            {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Guest {
    fn scan(
        &self,
        start: usize,
        accepted: &mut HashMap<u16, Content>,
        sink: &dyn PageSink,
    ) -> Result<(), VmError> {
        let unreadable = VmError::host("read the guest's memory");
        let count = PAGES_PER_SCAN.min(self.ram.bytes / PAGE_SIZE - start);
        let written = self.written(start, count).map_err(&unreadable)?;
        let mut buffer = vec![ZERO_PAGE; written.len().min(PAGES_PER_READ)];
        for run in runs(&written).flat_map(|run| run.chunks(PAGES_PER_READ)) {
            let pages = &mut buffer[..run.len()];
            let read = self
                .ram
                .read_at(run[0] * PAGE_SIZE, pages.as_flattened_mut());
            read.map_err(&unreadable)?;
            self.offer(run[0], pages, accepted, sink)
                .map_err(VmError::Sink)?;
        }
        Ok(())
    }

    fn written(&self, first: usize, count: usize) -> io::Result<Vec<usize>> {
        let mut entries = vec![[0; 8]; count];
        let offset = (self.ram.address / PAGE_SIZE + first) as u64 * 8;
        self.pagemap
            .read_exact_at(entries.as_flattened_mut(), offset)?;
        let mut written = Vec::new();
        for (number, [.., flags]) in (first..).zip(entries) {
            if flags & (PRESENT | SWAPPED) != 0 && flags & FILE_BACKED == 0 {
                written.push(number);
            }
        }
        Ok(written)
    }

    /// Gives `sink` those of `pages` that differ from what it holds.
    fn offer(
        &self,
        first: usize,
        pages: &[Page],
        accepted: &mut HashMap<u16, Content>,
        sink: &dyn PageSink,
    ) -> io::Result<()> {
        let place = |at| u16::try_from((first + at) % PAGES_PER_SCAN).expect("a scan is short");
        let contents: Vec<_> = pages.iter().map(|page| self.content(page)).collect();
        let changed: Vec<_> = (0..pages.len())
            .filter(|&at| *accepted.get(&place(at)).unwrap_or(&self.initial) != contents[at])
            .collect();
        for run in runs(&changed) {
            let index = PageIndex((first + run[0]) as u64);
            let put = sink.put(index, &pages[run[0]..][..run.len()]);
            for &at in run {
                // A sink that failed may have kept any part of the run.
                let content = put.as_ref().map_or(Content::Unknown, |()| contents[at]);
                accepted.insert(place(at), content);
            }
            put?;
        }
        Ok(())
    }

    fn content(&self, page: &Page) -> Content {
        if *page == ZERO_PAGE {
            return Content::Zero;
        }
        let nonce = Nonce::assume_unique_for_key([0; NONCE_LEN]);
        let tag = (self.key).seal_in_place_separate_tag(nonce, Aad::from(page), &mut []);
        let tag = tag.expect("a page is far below GCM's limit");
        Content::Digest(tag.as_ref().try_into().expect("a tag is 16 bytes"))
    }
}

fn runs(ascending: &[usize]) -> impl Iterator<Item = &[usize]> {
    ascending.chunk_by(|a, b| a + 1 == *b)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::ptr;

    use parking_lot::Mutex;

    use super::*;

    const PAGES: usize = PAGES_PER_SCAN + 10;

    /// A private mapping in this process, of a file whose first page is not zero.
    fn mapping() -> Region {
        let (file, bytes) = (tempfile::tempfile().unwrap(), PAGES * PAGE_SIZE);
        file.write_all_at(b"snapshot", 0).unwrap();
        file.set_len(bytes as u64).unwrap();
        let (access, fd) = (libc::PROT_READ | libc::PROT_WRITE, file.as_raw_fd());
        // SAFETY: the kernel picks an unused address, and no reference is made to it.
        let at = unsafe { libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_PRIVATE, fd, 0) };
        assert_ne!(at, libc::MAP_FAILED);
        Region {
            pid: Pid::this(),
            address: at as usize,
            bytes,
        }
    }

    fn fill(ram: Region, number: usize, byte: u8) {
        let page = Region {
            address: ram.address + number * PAGE_SIZE,
            bytes: PAGE_SIZE,
            ..ram
        };
        page.overwrite(&[byte; PAGE_SIZE]).unwrap();
    }

    /// Keeps each page's number and first byte.
    struct Recorder(Mutex<Vec<(u64, u8)>>);

    impl PageSink for Recorder {
        fn put(&self, first: PageIndex, pages: &[Page]) -> io::Result<()> {
            let first_bytes = pages.iter().map(|page| page[0]);
            self.0.lock().extend((first.0..).zip(first_bytes));
            Ok(())
        }
    }

    struct Full;

    impl PageSink for Full {
        fn put(&self, _: PageIndex, _: &[Page]) -> io::Result<()> {
            Err(io::ErrorKind::StorageFull.into())
        }
    }

    fn changes(tracker: &mut Tracker) -> Vec<(u64, u8)> {
        let recorder = Recorder(Mutex::default());
        tracker.report_changes(&recorder).unwrap();
        let mut changes = recorder.0.into_inner();
        changes.sort_unstable();
        changes
    }

    #[test]
    fn a_page_is_reported_when_it_changes_and_not_when_read_or_rewritten() {
        let ram = mapping();
        let mut tracker = Tracker::new(ram, false).unwrap();
        ram.read_at(0, &mut [0; 8]).unwrap();
        for (number, byte) in [(3, 1), (4, 0), (PAGES - 1, 2)] {
            fill(ram, number, byte);
        }
        let last = PAGES as u64 - 1;
        assert_eq!(changes(&mut tracker), [(3, 1), (4, 0), (last, 2)]);
        fill(ram, 3, 1);
        fill(ram, 4, 5);
        assert_eq!(changes(&mut tracker), [(4, 5)]);
    }

    #[test]
    fn after_a_boot_a_zero_page_is_reported_only_if_it_was_something_else() {
        let ram = mapping();
        let mut tracker = Tracker::new(ram, true).unwrap();
        fill(ram, 1, 0);
        fill(ram, 2, 7);
        assert_eq!(changes(&mut tracker), [(2, 7)]);
        fill(ram, 2, 0);
        assert_eq!(changes(&mut tracker), [(2, 0)]);
    }

    #[test]
    fn a_page_that_the_sink_failed_on_is_reported_again_even_if_it_changed_back() {
        let ram = mapping();
        let mut tracker = Tracker::new(ram, true).unwrap();
        fill(ram, 1, 7);
        fill(ram, 5, 8);
        let failed = tracker.report_changes(&Full);
        assert!(matches!(failed, Err(VmError::Sink(_))));
        fill(ram, 1, 0);
        assert_eq!(changes(&mut tracker), [(1, 0), (5, 8)]);
    }
}
