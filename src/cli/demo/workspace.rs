//! The demo's folder: the store, catalog and master key that its nodes share, and their own data.
//!
//! It is unmounted and removed when dropped, so it must outlive the nodes.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, umount2};

use crate::cli::output;

const LOG_LINES: usize = 12;

pub struct Workspace {
    path: PathBuf,
    key: String,
    /// Whether dropping it still has to remove it.
    owned: bool,
}

impl Workspace {
    pub fn create(parent: &Path) -> Result<Self> {
        let made = fs::create_dir_all(parent)
            .and_then(|()| parent.canonicalize())
            .and_then(|parent| tempfile::TempDir::with_prefix_in("thawbox-demo-", parent));
        let made = made.with_context(|| format!("cannot make a folder in {}", parent.display()))?;
        let workspace = Self {
            path: made.keep(),
            key: hex::encode(rand::random::<[u8; 20]>()),
            owned: true,
        };
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        fs::set_permissions(&workspace.path, private)?;
        Ok(workspace)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The fleet's API key.
    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn log(&self, node: &str) -> PathBuf {
        self.path.join(format!("{node}.log"))
    }

    /// Shows the end of each node's log, which is about to be removed.
    pub fn show_logs(&self) {
        for node in ["A", "B"] {
            let log = fs::read_to_string(self.log(node)).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            if !lines.is_empty() {
                let end = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n  ");
                output::note(format_args!("the end of node {node}'s log:\n  {end}"));
            }
        }
    }

    pub fn keep(mut self) {
        self.owned = false;
    }

    pub fn remove(mut self) -> Result<()> {
        self.owned = false;
        self.clear()
    }

    fn clear(&self) -> Result<()> {
        // A node that was killed leaves its mount behind.
        let table = fs::read("/proc/self/mounts").context("cannot list mounts")?;
        for mount in mount_points(&table).rev() {
            if mount.starts_with(&self.path) {
                umount2(&mount, MntFlags::MNT_DETACH)
                    .with_context(|| format!("cannot unmount {}", mount.display()))?;
            }
        }
        fs::remove_dir_all(&self.path)
            .with_context(|| format!("cannot remove {}", self.path.display()))
    }
}

impl Drop for Workspace {
    fn drop(&mut self) {
        if self.owned
            && let Err(error) = self.clear()
        {
            output::error(&error);
        }
    }
}

fn mount_points(table: &[u8]) -> impl DoubleEndedIterator<Item = PathBuf> {
    let lines = table.split(|&byte| byte == b'\n');
    let fields = lines.filter_map(|line| line.split(|&byte| byte == b' ').nth(1));
    fields.map(|field| {
        // The kernel writes each space, tab, newline and backslash as `\` and three octal digits.
        let mut pieces = field.split(|&byte| byte == b'\\');
        let mut path = pieces.next().unwrap_or_default().to_vec();
        for (digits, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
            path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
            path.extend(rest);
        }
        OsString::from_vec(path).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_with_a_space_is_read_back() {
        let table = b"proc /proc proc rw 0 0\nthawbox /var/a\\040b\\134/c fuse rw 0 0\n";
        let points: Vec<_> = mount_points(table).collect();
        assert_eq!(points, [Path::new("/proc"), Path::new(r"/var/a b\/c")]);
    }
}
