//! The stored form of everything, with no I/O.
//!
//! A change here is a change to `docs/formats.md`.

pub mod frame;
mod locations;
pub mod node;
pub mod object;
pub mod pack;
pub mod patch;
pub mod root;
pub mod wire;
