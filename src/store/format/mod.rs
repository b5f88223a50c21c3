//! The stored form of everything, with no I/O.
//!
//! A change here is a change to `docs/formats.md`.

pub mod frame;
pub mod node;
pub mod object;
pub mod pack;
pub mod root;
pub mod wire;
