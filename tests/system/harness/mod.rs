//! Starts nodes and speaks to them as a user would.
//!
//! A test makes a [`Fleet`] of its own, starts [`Node`]s in it, and drives a
//! [`Sandbox`] through one of them. Dropping these undoes all that they started.

mod api;
mod catalog;
mod disk;
mod fleet;
mod hypervisor;
mod image;
pub mod internet;
mod keeper;
mod leftovers;
pub mod minio;
mod network;
mod node;
#[path = "../../../src/catalog/testing/postgres.rs"]
pub mod postgres;
mod proxy;
mod registry;
mod sandbox;
mod scratch;
mod stream;
mod wildcard;

use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

pub use api::{Api, Call, Json, Reply, failure, succeeded};
pub use catalog::Catalog;
pub use disk::SmallDisk;
pub use fleet::Fleet;
pub use hypervisor::Hypervisor;
pub use image::{Image, Layer};
pub use keeper::Keeper;
pub use network::Cut;
pub use node::{Launch, Node};
pub use proxy::Link;
pub use registry::{Access, Registry};
pub use sandbox::Sandbox;
pub use scratch::{is_stopped, mounts_under, vms_under};
pub use stream::{Event, Session, Socket, output};
pub use wildcard::Wildcard;

pub const BINARY: &str = env!("CARGO_BIN_EXE_thawbox");
/// The operator's key of every fleet.
pub const API_KEY: &str = "the-key-of-the-system-tests";
pub const MIB: u64 = 1 << 20;

/// Where `scripts/install-deps` puts the programs whose packages it does not install.
const UNPACKED: &str = "/opt/thawbox-unpacked";

/// Long enough that only a hang reaches it, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// Polls until `probe` has a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Endless bytes that do not compress, the same for the same seed.
pub fn noise(seed: &str) -> blake3::OutputReader {
    blake3::Hasher::new().update(seed.as_bytes()).finalize_xof()
}

/// The start of [`noise`].
pub fn noise_bytes(seed: &str, length: u64) -> Vec<u8> {
    let mut bytes = vec![0; usize::try_from(length).unwrap()];
    noise(seed).read_exact(&mut bytes).unwrap();
    bytes
}

/// An address for a server that cannot pick its own port and say which.
pub fn free_address() -> SocketAddr {
    // Below the range that the kernel hands out, so nothing takes it meanwhile.
    static NEXT_PORT: AtomicU16 = AtomicU16::new(20_000);
    wait_for("a free port", || {
        // Vault also listens on the port after the one that it is given.
        let port = NEXT_PORT.fetch_add(2, Ordering::Relaxed);
        TcpListener::bind(("127.0.0.1", port))
            .ok()?
            .local_addr()
            .ok()
    })
}

/// Runs a program of the host's that must succeed, and returns its standard output.
#[track_caller]
pub fn run(command: &mut Command) -> Vec<u8> {
    let ended = command.output().unwrap();
    let said = [&ended.stdout, &ended.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(ended.status.success(), "{command:?}: {}", said.concat());
    ended.stdout
}

/// Says that this test is skipped, past the test runner, which would hide it.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    let note = format!("SKIPPED {test}: {why}\n");
    nix::unistd::write(std::io::stderr(), note.as_bytes()).unwrap();
}

/// A path that `scripts/test` hands over in a variable.
fn provided(variable: &str) -> PathBuf {
    std::env::var_os(variable)
        .unwrap_or_else(|| {
            panic!("{variable} is not set: run these tests with `sudo scripts/test`")
        })
        .into()
}
