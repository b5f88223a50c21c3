//! Thawbox: sandboxes that suspend, wake and fork on any node.
//!
//! `docs/architecture.md` shows how the modules stand on each other.

mod api;
mod catalog;
mod cli;
mod clock;
mod collector;
#[cfg(test)]
mod compatibility;
mod failure;
mod fleet;
#[cfg(test)]
mod fuzzing;
mod guest;
mod ids;
mod keys;
mod net;
mod oci;
mod parallel;
mod pool;
mod recovery;
mod sandbox;
mod shares;
#[cfg(test)]
mod simulation;
mod store;
mod telemetry;
mod template;
mod tunnel;
mod units;
mod usage;
mod vault;
mod vmm;
mod volume;
mod words;

fn main() -> std::process::ExitCode {
    cli::main()
}
