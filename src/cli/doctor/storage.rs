//! The doctor's checks of where a node keeps things: its folder, the catalog, the bucket, the key.
//!
//! A folder that is missing is not made: the nearest one that exists is tried in its place.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use url::Url;

use super::{Problem, Verdict};
use crate::catalog::{Catalog, Location};
use crate::cli::config::Settings;
use crate::ids::FleetId;
use crate::keys::MasterKey;
use crate::store::{self, Bucket, BucketConfig, CacheConfig, Store, StoreError};
use crate::units::format_size;

pub fn data_dir(settings: &Settings) -> Verdict {
    let dir = settings.data_dir.display();
    let disk = writable(&settings.data_dir, "--data-dir").and_then(|existing| {
        let unmeasured = |error| format!("cannot measure {}: {error}", existing.display());
        statfs(existing).map_err(|error| Problem::new(unmeasured(error), "give another --data-dir"))
    });
    let disk = match disk {
        Ok(disk) => disk,
        Err(problem) => return Verdict::Failure(problem),
    };
    let free = disk.blocks_available() * disk.block_size().unsigned_abs();
    let has = format!("{dir} has {} free", format_size(free));
    if free < settings.min_free_space {
        let least = format_size(settings.min_free_space);
        Verdict::Failure(Problem::new(
            format!("{has}, and below {least} a node refuses to create sandboxes"),
            "free some space, give another --data-dir, or lower --min-free-space",
        ))
    } else if disk.filesystem_type() == TMPFS_MAGIC {
        Verdict::Warning(Problem::new(
            format!("{has}, but in memory, which guests' disk writes would use up"),
            "give a --data-dir on a disk",
        ))
    } else {
        Verdict::Good(has)
    }
}

pub async fn catalog(settings: &Settings) -> Result<String, Problem> {
    match &settings.catalog {
        Location::Sqlite(file) => catalog_file(file),
        server => match Catalog::reach(server).await {
            Ok(()) => Ok(format!("{server} answers")),
            Err(error) => Err(Problem::new(
                format!("{server}: {error}"),
                "check the host, user, password and `sslrootcert` in --catalog",
            )),
        },
    }
}

fn catalog_file(file: &Path) -> Result<String, Problem> {
    const MAGIC: &[u8] = b"SQLite format 3\0";

    // SQLite keeps its journal beside the file.
    writable(file.parent().unwrap_or(file), "--catalog")?;
    let mut start = Vec::new();
    let opened = File::options().read(true).write(true).open(file);
    let read = opened.and_then(|file| file.take(MAGIC.len() as u64).read_to_end(&mut start));
    let file = file.display();
    let mend = "give --catalog the fleet's SQLite file, or a new one";
    match read {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(format!("{file} can be created")),
        Err(error) => Err(Problem::new(format!("cannot use {file}: {error}"), mend)),
        Ok(_) if start.is_empty() || start == MAGIC => Ok(format!("{file} can be written")),
        Ok(_) => Err(Problem::new(format!("{file} is not a database"), mend)),
    }
}

/// What the bucket was found to hold.
pub enum Contents {
    Unknown,
    Nothing,
    Fleet(Bucket, FleetId),
}

pub async fn bucket(settings: &Settings) -> (Verdict, Contents) {
    let checked = async {
        let verified = store::check_bucket(&settings.bucket).await;
        let verified = verified.map_err(|problem| Problem::new(problem.what, problem.mend))?;
        let mend = "give --store the fleet's own store, or an empty one";
        let contents = contents(&settings.bucket).await;
        Ok((verified, contents.map_err(|e| Problem::new(e, mend))?))
    };
    match checked.await {
        Ok((verified, contents)) => (Verdict::Good(verified), contents),
        Err(problem) => (Verdict::Failure(problem), Contents::Unknown),
    }
}

async fn contents(config: &BucketConfig) -> Result<Contents, StoreError> {
    let url = Url::parse(&config.url).ok();
    let directory = url.filter(|url| url.scheme() == "file");
    let directory = directory.and_then(|url| url.to_file_path().ok());
    // To connect would make the directory.
    if directory.is_some_and(|directory| !directory.exists()) {
        return Ok(Contents::Nothing);
    }
    let bucket = Bucket::connect(config)?;
    let fleet = bucket.fleet_id().await?;
    Ok(fleet.map_or(Contents::Nothing, |fleet| Contents::Fleet(bucket, fleet)))
}

pub async fn master_key(settings: &Settings, contents: Contents) -> Verdict {
    const MEND: &str = "copy the fleet's key there, or name it with --master-key-file";
    let path = &settings.master_key_file;
    let file = path.display();
    let key = match path.try_exists() {
        Ok(false) => None,
        _ => match MasterKey::load(path) {
            Ok(key) => Some(key),
            Err(error) => return Verdict::Failure(Problem::new(error, MEND)),
        },
    };
    let verdict = match (key, contents) {
        (Some(key), Contents::Fleet(bucket, fleet)) => match open(bucket, key, fleet).await {
            Ok(()) => Verdict::Good(format!("{file} opens the store of {fleet}")),
            Err(error) => Verdict::Failure(Problem::new(format!("{file}: {error:#}"), MEND)),
        },
        (Some(_), _) => Verdict::Good(format!("{file} holds a key")),
        (None, Contents::Nothing) if matches!(settings.catalog, Location::Postgres(_)) => {
            Verdict::Failure(Problem::new(
                format!("{file} is missing, and a node on PostgreSQL never makes one"),
                "put the same 64 hex digits there on every node, as from `openssl rand -hex 32`",
            ))
        }
        (None, Contents::Nothing) => writable(path.parent().unwrap_or(path), "--master-key-file")
            .map(|_| format!("{file} will be created, since the store is empty"))
            .into(),
        (None, Contents::Fleet(..)) => Verdict::Failure(Problem::new(
            format!("{file} is missing, and the store holds data that only it opens"),
            MEND,
        )),
        (None, Contents::Unknown) => Verdict::Warning(Problem::new(
            format!("{file} is missing, and is created only if the store is empty"),
            "mend the bucket, and check again",
        )),
    };
    let is_open = path.metadata().is_ok_and(|key| key.mode() & 0o007 != 0);
    match verdict {
        Verdict::Good(what) if is_open => Verdict::Warning(Problem::new(
            format!("{what}, but its mode lets in every user"),
            format!("run `chmod 600 {file}`"),
        )),
        verdict => verdict,
    }
}

/// Opens the store with a cache of its own, since a running node may be using the real one.
async fn open(bucket: Bucket, key: MasterKey, fleet: FleetId) -> anyhow::Result<()> {
    let dir = tempfile::tempdir()?;
    let cache = CacheConfig {
        dir: dir.path().into(),
        max_bytes: 0,
    };
    Store::open(bucket, key, fleet, cache).await?;
    Ok(())
}

/// Returns `dir` or, if that is yet to be made, the folder that it would be made under.
fn writable<'a>(dir: &'a Path, flag: &str) -> Result<&'a Path, Problem> {
    let existing = dir.ancestors().find(|dir| dir.exists()).unwrap_or(dir);
    match tempfile::tempfile_in(existing) {
        Ok(_) => Ok(existing),
        Err(error) => Err(Problem::new(
            format!("cannot write in {}: {}", existing.display(), error.kind()),
            format!("make it a folder that can be written, or give another {flag}"),
        )),
    }
}
