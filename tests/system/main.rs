//! Tests of the real binary, with real guests. Run them with `scripts/test`.

#![allow(clippy::unwrap_used)]

#[allow(dead_code, unused_imports)]
mod harness;

mod cli;
mod fork;
mod forwarding;
mod lifecycle;
mod snapshots;
mod wake;
