//! Copies from this machine into a sandbox.
//!
//! A folder is made before what it holds, and stays writable until it is full.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::cli::client::refused_with;
use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::StatusCode;
use tokio_util::io::ReaderStream;
use walkdir::WalkDir;

use super::{Found, PARALLEL_FILES, Rules, guest_path};
use crate::cli::client::files::Files;
use crate::cli::client::replies::EntryKind;
use crate::cli::output::{self, Output};

const CHUNK_BYTES: usize = 256 << 10;
const OWNER_MAY_ALL: u32 = 0o700;

pub async fn copy(
    files: Files<'_>,
    source: &str,
    target: &str,
    rules: Rules,
    output: Output,
) -> Result<()> {
    let source_is = match fs::metadata(source)?.is_dir() {
        true => Found::Folder,
        false => Found::File,
    };
    let target_is = files.follow(target).await?.map(|entry| match entry.kind {
        EntryKind::Directory => Found::Folder,
        _ => Found::File,
    });
    let target = match rules.name_in_target((source, source_is), (target, target_is))? {
        Some(name) => guest_path(target, name),
        None => target.to_owned(),
    };
    match source_is {
        Found::Folder => copy_folder(files, source.as_ref(), &target, output).await,
        Found::File => copy_file(files, source.as_ref(), &target, output).await,
    }
}

async fn copy_folder(files: Files<'_>, source: &Path, target: &str, output: Output) -> Result<()> {
    let mut leaves = Vec::new();
    let mut read_only = Vec::new();
    for entry in WalkDir::new(source).sort_by_file_name() {
        let entry = entry?;
        let path = match entry.depth() {
            0 => target.to_owned(),
            _ => guest_path(target, utf8(entry.path().strip_prefix(source)?)?),
        };
        if entry.depth() > 0 && !entry.file_type().is_dir() {
            leaves.push((entry, path));
            continue;
        }
        let mode = mode(&fs::metadata(entry.path())?);
        let locks = mode & OWNER_MAY_ALL != OWNER_MAY_ALL && files.follow(&path).await?.is_none();
        let made = files.make_folder(&path, mode | OWNER_MAY_ALL).await?;
        output.json_only(&made.json)?;
        if locks {
            read_only.push((path, mode));
        }
    }

    let leaves = stream::iter(&leaves).map(Ok);
    let copied = leaves.try_for_each_concurrent(PARALLEL_FILES, async |(entry, path)| {
        let copied = copy_leaf(files, entry, path, output).await;
        copied.with_context(|| entry.path().display().to_string())
    });
    copied.await?;

    for (path, mode) in read_only.iter().rev() {
        files.change_mode(path, *mode).await?;
    }
    Ok(())
}

async fn copy_leaf(
    files: Files<'_>,
    entry: &walkdir::DirEntry,
    target: &str,
    output: Output,
) -> Result<()> {
    let source = entry.path();
    if entry.file_type().is_file() {
        copy_file(files, source, target, output).await
    } else if entry.file_type().is_symlink() {
        let link = fs::read_link(source)?;
        output.json_only(&files.make_link(target, utf8(&link)?).await?.json)
    } else {
        let source = source.display();
        output::note(format_args!("warning: skipped {source}, a special file"));
        Ok(())
    }
}

async fn copy_file(files: Files<'_>, source: &Path, target: &str, output: Output) -> Result<()> {
    let mode = mode(&fs::metadata(source)?);
    let write = async |path: &str| {
        let file = tokio::fs::File::open(source).await?;
        files
            .write(
                path,
                mode,
                reqwest::Body::wrap_stream(ReaderStream::with_capacity(file, CHUNK_BYTES)),
            )
            .await
    };
    let written = match write(target).await {
        // A read-only file, such as one of git's objects, replaces its own earlier copy.
        Err(refusal) if mode & 0o200 == 0 && refused_with(&refusal, StatusCode::FORBIDDEN) => {
            let beside = format!("{target}.thawbox-new");
            write(&beside).await.map_err(|_| refusal)?;
            files.rename(&beside, target).await
        }
        written => written,
    };
    output.json_only(&written?.json)
}

fn mode(metadata: &fs::Metadata) -> u32 {
    metadata.permissions().mode() & 0o777
}

fn utf8(path: &Path) -> Result<&str> {
    path.to_str()
        .with_context(|| format!("the API takes only UTF-8 names, and {path:?} is not one"))
}
