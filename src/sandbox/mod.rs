//! One sandbox's lifecycle: a pure state machine, and the task that drives it.
//!
//! ```text
//! creating ─► running ◄─► paused
//!               ▲  │        │
//!       restoring  suspending          a lost VM: suspended at its newest
//!               │  ▼                   snapshot, or failed if it has none
//!             suspended
//! ```

mod causes;
mod fit;
mod fork;
mod host;
pub mod host_memory;
mod machine;
mod memory;
mod registry;
mod start;
mod state;
mod steps;
mod task;

pub use host::{Author, Contents, Host, blocking};
pub use machine::{Machine, Purpose};
pub use memory::{Memory, Reservation};
pub use registry::{Sandboxes, Surroundings};
pub use state::decide;
