//! The page store.

/// The unit of deduplication, in bytes.
pub const PAGE_SIZE: usize = 4096;

/// The bytes of one page.
pub type Page = [u8; PAGE_SIZE];

/// A page's position in an image, counted in pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageIndex(pub u64);

impl PageIndex {
    /// The page that holds the byte at `offset`.
    pub fn containing(offset: u64) -> Self {
        Self(offset / PAGE_SIZE as u64)
    }

    /// The byte offset at which this page starts.
    pub fn offset(self) -> u64 {
        self.0 * PAGE_SIZE as u64
    }
}
