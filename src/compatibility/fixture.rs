//! A fixture's files. Tests only ever open a copy, since a node writes to its bucket.

use std::fs;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::TempDir;
use walkdir::WalkDir;

use super::node::{BUCKET, MASTER_KEY};
use super::view::Unlisted;
use super::{VERSIONS, fixtures};
use crate::catalog::testing::Dump;

const SCHEMA: &str = "schema.sql";
const ROWS: &str = "rows.sql";
const RECORD: &str = "record.json";

/// What the build that wrote a fixture knew of it.
#[derive(Serialize, Deserialize)]
pub struct Record {
    /// The hashes of what was given to the store, not of what was read back.
    pub images: Value,
    pub lasting: Value,
    pub history: Value,
    pub unlisted: Unlisted,
    /// The certificate that its guests were told to trust.
    pub authority: String,
}

pub struct Fixture(PathBuf);

impl Fixture {
    pub fn of(version: u16) -> Self {
        Self(fixtures().join(format!("format-{version}")))
    }

    pub fn all() -> impl Iterator<Item = Self> {
        VERSIONS.iter().copied().map(Self::of)
    }

    pub fn dir(&self) -> &Path {
        &self.0
    }

    pub fn record(&self) -> Record {
        serde_json::from_str(&self.read(RECORD)).unwrap()
    }

    pub fn catalog(&self) -> Dump {
        Dump {
            schema: self.read(SCHEMA),
            rows: self.read(ROWS),
        }
    }

    /// A folder with its bucket and its master key.
    pub fn copy(&self) -> TempDir {
        let dir = tempfile::tempdir().unwrap();
        copy_store(&self.0, dir.path());
        dir
    }

    /// Takes the bucket and the master key from `dir`.
    pub fn create(&self, dir: &Path, catalog: &Dump, record: &Record) {
        fs::create_dir(&self.0).unwrap();
        copy_store(dir, &self.0);
        let record = serde_json::to_string_pretty(record).unwrap() + "\n";
        for (name, text) in [
            (SCHEMA, &catalog.schema),
            (ROWS, &catalog.rows),
            (RECORD, &record),
        ] {
            fs::write(self.0.join(name), text).unwrap();
        }
    }

    fn read(&self, name: &str) -> String {
        let path = self.0.join(name);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }
}

fn copy_store(from: &Path, to: &Path) {
    let entries = [BUCKET, MASTER_KEY].map(|name| WalkDir::new(from.join(name)));
    for entry in entries.into_iter().flatten().map(Result::unwrap) {
        if entry.file_type().is_file() {
            let copy = to.join(entry.path().strip_prefix(from).unwrap());
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::copy(entry.path(), copy).unwrap();
        }
    }
}
