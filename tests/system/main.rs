//! Tests of the real binary, with real guests. Run them with `scripts/test`.

#![allow(clippy::unwrap_used)]

#[allow(dead_code, unused_imports)]
mod harness;

mod cli;
mod commands;
mod compatibility;
mod files;
mod fork;
mod forwarding;
mod guest;
mod input;
mod lifecycle;
mod operating;
mod paging;
mod snapshots;
mod streams;
mod wake;
