//! Templates.

pub mod base;
