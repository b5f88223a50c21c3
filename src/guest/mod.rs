//! The guest agent, as the node sees it.

pub mod initramfs;
pub mod protocol;
