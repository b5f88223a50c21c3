//! Copies from a sandbox or a snapshot to this machine.
//!
//! Only the user's own words choose the target. Every name that the guest supplies goes through
//! [`Folder`], which keeps it inside.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};

use super::folder::Folder;
use super::{Found, PARALLEL_FILES, Rules, guest_path};
use crate::cli::client::files::Files;
use crate::cli::client::replies::{Entry, EntryKind, Reply};
use crate::cli::output::{self, Output};

/// Each level holds a descriptor open, and a guest could invent levels without end.
const MAX_DEPTH: usize = 256;

pub async fn copy(
    files: Files<'_>,
    source: &str,
    target: &str,
    rules: Rules,
    output: Output,
) -> Result<()> {
    let entry = files.follow(source).await?;
    let entry = entry.context("there is no such file or folder")?;
    ensure!(entry.kind != EntryKind::Other, "it is a special file");
    let source_is = match entry.kind {
        EntryKind::Directory => Found::Folder,
        _ => Found::File,
    };
    let target_is = match fs::metadata(target) {
        Ok(metadata) if metadata.is_dir() => Some(Found::Folder),
        Ok(_) => Some(Found::File),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error.into()),
    };
    let name = rules.name_in_target((source, source_is), (target, target_is))?;

    let download = Download { files, output };
    // A link to a file stands for that file, which is then replaced only once it is whole.
    let is_device = ["/dev/", "/proc/"]
        .iter()
        .any(|folder| target.starts_with(folder));
    let linked = fs::canonicalize(target)
        .ok()
        .filter(|real| !is_device && real.is_file());
    let target = linked.as_deref().unwrap_or(Path::new(target));
    match (name, target_is) {
        (Some(name), _) => {
            let folder = Folder::open(target)?;
            download.entry(source, &entry, &folder, name, 0).await
        }
        (None, Some(Found::Folder)) => download.contents(source, &Folder::open(target)?, 0).await,
        // The likes of /dev/stdout are there to be written to, not replaced.
        (None, Some(Found::File)) if !fs::symlink_metadata(target)?.is_file() => {
            let file = File::options().write(true).truncate(true).open(target)?;
            download.bytes(source, &file).await?;
            output.json_only(&entry.json)
        }
        (None, _) => {
            let name = target.file_name().and_then(|name| name.to_str());
            let name = name.context("the target has no name")?;
            let parent = target.parent().filter(|path| !path.as_os_str().is_empty());
            let folder = Folder::open(parent.unwrap_or(".".as_ref()))?;
            download.entry(source, &entry, &folder, name, 0).await
        }
    }
}

struct Download<'a> {
    files: Files<'a>,
    output: Output,
}

impl Download<'_> {
    async fn entry(
        &self,
        source: &str,
        entry: &Reply<Entry>,
        folder: &Folder,
        name: &str,
        depth: usize,
    ) -> Result<()> {
        match entry.kind {
            EntryKind::File => {
                let partial = folder.start_file(name)?;
                self.bytes(source, partial.file()).await?;
                partial.finish(entry.mode)?;
            }
            EntryKind::Directory => {
                ensure!(depth < MAX_DEPTH, "folders nest over {MAX_DEPTH} deep");
                let (inner, is_new) = folder.enter(name)?;
                Box::pin(self.contents(source, &inner, depth + 1)).await?;
                if is_new {
                    inner.set_mode(entry.mode)?;
                }
            }
            EntryKind::Symlink => {
                let target = entry.symlink_target.as_deref();
                folder.link(name, target.context("a link has no target")?)?;
            }
            EntryKind::Other => {
                output::note(format_args!("warning: skipped {source}, a special file"));
                return Ok(());
            }
        }
        self.output.json_only(&entry.json)
    }

    async fn contents(&self, source: &str, folder: &Folder, depth: usize) -> Result<()> {
        let entries = self.files.list(source).await?;
        let (folders, leaves): (Vec<_>, Vec<_>) = entries
            .iter()
            .partition(|entry| entry.kind == EntryKind::Directory);
        for (entries, at_once) in [(leaves, PARALLEL_FILES), (folders, 1)] {
            let entries = stream::iter(entries).map(Ok);
            let copied = entries.try_for_each_concurrent(at_once, async |entry| {
                let source = guest_path(source, &entry.name);
                self.entry(&source, entry, folder, &entry.name, depth).await
            });
            copied.await?;
        }
        Ok(())
    }

    async fn bytes(&self, source: &str, mut file: &File) -> Result<()> {
        let mut response = self.files.read(source).await?;
        let broken = || format!("{source} broke off");
        while let Some(chunk) = response.chunk().await.with_context(broken)? {
            file.write_all(&chunk).map_err(output::write_failure)?;
        }
        Ok(())
    }
}
