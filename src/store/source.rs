//! Where the pages of a new snapshot come from.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use super::format::wire::narrow;
use super::{PAGE_SIZE, Page, PageIndex};

/// The changed pages of one image. They must hold still while they are written.
pub trait PageSource: Sync {
    /// In ascending order. A page may turn out to be zero, or the same as before.
    fn pages(&self) -> Vec<PageIndex>;

    fn read(&self, index: PageIndex, page: &mut Page) -> io::Result<()>;

    /// Reads consecutive pages, all of which it has.
    fn read_run(&self, first: PageIndex, pages: &mut [Page]) -> io::Result<()> {
        let mut numbered = (first.0..).map(PageIndex).zip(pages);
        numbered.try_for_each(|(index, page)| self.read(index, page))
    }
}

/// The pages of a sparse file that are not holes. The last is padded with zeros.
pub struct FileSource {
    file: File,
    len: u64,
    pages: Vec<PageIndex>,
}

impl FileSource {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        let mut pages = Vec::new();
        let mut next = 0;
        while let Some(data) = seek(&file, PageIndex(next).offset(), Whence::SeekData)? {
            let hole = seek(&file, data, Whence::SeekHole)?.unwrap_or(len);
            next = hole.div_ceil(PAGE_SIZE as u64);
            pages.extend((PageIndex::containing(data).0..next).map(PageIndex));
        }
        Ok(Self { file, len, pages })
    }

    pub fn len(&self) -> u64 {
        self.len
    }
}

impl PageSource for FileSource {
    fn pages(&self) -> Vec<PageIndex> {
        self.pages.clone()
    }

    fn read(&self, index: PageIndex, page: &mut Page) -> io::Result<()> {
        let inside = self.len.saturating_sub(index.offset());
        let (bytes, padding) = page.split_at_mut(narrow(inside.min(PAGE_SIZE as u64)));
        padding.fill(0);
        self.file.read_exact_at(bytes, index.offset())
    }
}

/// `None` when the file has no such place from `offset` on.
fn seek(file: &File, offset: u64, whence: Whence) -> io::Result<Option<u64>> {
    match lseek(file, offset.cast_signed(), whence) {
        Ok(found) => Ok(Some(found.cast_unsigned())),
        Err(Errno::ENXIO) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_are_skipped_and_the_last_page_is_padded() {
        let file = tempfile::NamedTempFile::new().unwrap();
        assert_eq!(FileSource::open(file.path()).unwrap().pages(), []);

        let last = PageIndex(1 << 16);
        file.as_file().write_all_at(b"first", 0).unwrap();
        file.as_file().write_all_at(b"last", last.offset()).unwrap();
        let source = FileSource::open(file.path()).unwrap();
        assert_eq!(source.len(), last.offset() + 4);
        let pages = source.pages();
        assert!(pages.starts_with(&[PageIndex(0)]) && pages.ends_with(&[last]));
        assert!(!pages.contains(&PageIndex(1 << 15)));

        let mut page = [0xff; PAGE_SIZE];
        source.read(last, &mut page).unwrap();
        assert!(page.starts_with(b"last") && page.ends_with(&[0; PAGE_SIZE - 4]));
    }
}
