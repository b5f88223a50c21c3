//! `net`.

pub struct Namespace;
