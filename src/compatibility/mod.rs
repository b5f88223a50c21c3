//! What a release stored opens whole in every later one.
//!
//! `tests/fixtures/format-N` is a small fleet as the first build of format version N left it: its
//! bucket, master key and catalog, and what that build read from them. `writing` makes one, and
//! `tests` opens a copy of each. A fixture that was released never changes: if a test here fails,
//! mend the build. `docs/formats.md` says how to add a version.

#![allow(clippy::unwrap_used)]

mod agent;
mod fixture;
mod guest;
mod images;
mod likeness;
mod node;
mod tests;
mod texts;
mod view;
mod writing;

use std::path::{Path, PathBuf};

/// The format versions that have a fixture. The last is the one that this build writes.
const VERSIONS: &[u16] = &[1];

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}
