//! Writes the "newc" archives that Linux unpacks as its initramfs.
//!
//! Entries carry no time and no owner, so equal contents give equal bytes.

use std::collections::BTreeSet;

const DIRECTORY: usize = 0o040_755;
const REGULAR: usize = 0o100_000;
const CHARACTER_DEVICE: usize = 0o020_600;

/// Paths are relative to the root. Their parent folders are added as needed.
#[derive(Default)]
pub struct Archive {
    bytes: Vec<u8>,
    directories: BTreeSet<String>,
}

impl Archive {
    pub fn directory(&mut self, path: &str) {
        if self.directories.insert(path.to_owned()) {
            self.entry(path, DIRECTORY, (0, 0), &[]);
        }
    }

    pub fn file(&mut self, path: &str, permissions: usize, contents: &[u8]) {
        self.entry(path, REGULAR | permissions, (0, 0), contents);
    }

    pub fn character_device(&mut self, path: &str, major: usize, minor: usize) {
        self.entry(path, CHARACTER_DEVICE, (major, minor), &[]);
    }

    /// Another archive may directly follow the result.
    pub fn finish(mut self) -> Vec<u8> {
        self.entry("TRAILER!!!", 0, (0, 0), &[]);
        self.bytes
    }

    fn entry(&mut self, path: &str, mode: usize, (major, minor): (usize, usize), data: &[u8]) {
        if let Some((parent, _)) = path.rsplit_once('/') {
            self.directory(parent);
        }
        let (inode, uid, gid, links, mtime, checksum) = (self.bytes.len(), 0, 0, 1, 0, 0);
        let (size, name_size) = (data.len(), path.len() + 1);
        self.bytes.extend_from_slice(b"070701");
        for field in [
            inode, mode, uid, gid, links, mtime, size, 0, 0, major, minor, name_size, checksum,
        ] {
            self.bytes.extend(format!("{field:08x}").bytes());
        }
        self.padded(format!("{path}\0").as_bytes());
        self.padded(data);
    }

    fn padded(&mut self, data: &[u8]) {
        self.bytes.extend_from_slice(data);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(mut rest: &[u8]) -> Vec<(String, usize, Vec<u8>)> {
        let mut found = Vec::new();
        while !rest.is_empty() {
            assert_eq!(&rest[..6], b"070701");
            let field = |n: usize| {
                usize::from_str_radix(str::from_utf8(&rest[6 + 8 * n..][..8]).unwrap(), 16).unwrap()
            };
            let name = str::from_utf8(&rest[110..][..field(11) - 1]).unwrap();
            let data = (110 + field(11)).next_multiple_of(4);
            found.push((name.to_owned(), field(1), rest[data..][..field(6)].to_vec()));
            rest = &rest[(data + field(6)).next_multiple_of(4)..];
        }
        found
    }

    #[test]
    fn folders_come_once_and_before_what_they_hold() {
        let mut archive = Archive::default();
        archive.file("a/b/one", 0o755, b"12345");
        archive.character_device("a/two", 5, 1);
        assert_eq!(
            entries(&archive.finish()),
            [
                ("a".into(), 0o040_755, vec![]),
                ("a/b".into(), 0o040_755, vec![]),
                ("a/b/one".into(), 0o100_755, b"12345".to_vec()),
                ("a/two".into(), 0o020_600, vec![]),
                ("TRAILER!!!".into(), 0, vec![]),
            ]
        );
    }
}
