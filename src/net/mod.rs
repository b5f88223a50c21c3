//! A VM's network: a namespace with one tap and no route out, and the gateway that stands in for one.
//!
//! The namespace has no name and is held only by file descriptors, so it cannot
//! outlive the processes that use it, and the host's own network is never touched.

mod authority;
mod capture;
mod gateway;
pub mod policy;
mod setup;
mod shaping;
mod stream;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, thread};

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::socket::{setsockopt, sockopt};
use tokio::net::TcpSocket;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::guest::protocol::GUEST_ADDRESS;
pub use authority::Authority;
pub use gateway::{
    Egress, EgressSettings, Entry, MayEndAbruptly, Records, SHORTEST_SECRET, StandIn, Unfetched,
    Verdict, is_websocket,
};
pub use setup::give_tap_to;
pub use stream::GuestStream;

/// Snapshots remember this name and both addresses, so they can never change.
pub const TAP: &str = "tap0";
const GUEST_MAC: [u8; 6] = [0x02, 0, 192, 0, 0, 2];
const GATEWAY_MAC: [u8; 6] = [0x02, 0, 192, 0, 0, 1];

/// How long sent bytes may go unacknowledged, as they do while a guest is paused.
/// This is the most that Linux allows, 24 days; its default is 15 minutes.
const UNACKNOWLEDGED_MS: u32 = i32::MAX.unsigned_abs();

/// What lies here unread when a guest leaves must still be in its journal, which keeps a few MiB.
const RECEIVE_BUFFER_BYTES: u32 = 256 << 10;

pub fn guest_mac() -> String {
    GUEST_MAC.map(|byte| format!("{byte:02x}")).join(":")
}

#[derive(Debug, thiserror::Error)]
pub enum NetError {
    #[error("cannot create a network namespace, which takes root: {0}")]
    Namespace(io::Error),
    #[error("cannot create a tap through /dev/net/tun (try `modprobe tun`): {0}")]
    Tap(io::Error),
    #[error("cannot configure a VM's network namespace: {0}")]
    Configure(io::Error),
    #[error(
        "cannot set up a VM's gateway, which takes the program `nft` (from nftables) and the kernel's nft_tproxy: {0}"
    )]
    Capture(io::Error),
}

pub struct Namespace {
    handle: Arc<File>,
    severed: CancellationToken,
    sent: Arc<AtomicU64>,
    /// Until a gateway takes them.
    inlets: parking_lot::Mutex<Option<capture::Inlets>>,
}

impl Namespace {
    pub async fn create() -> Result<Arc<Self>, NetError> {
        let runtime = tokio::runtime::Handle::current();
        let furnish = move || {
            let _reactor = runtime.enter();
            let handle = unshare(CloneFlags::CLONE_NEWNET)
                .map_err(io::Error::from)
                .and_then(|()| File::open("/proc/thread-self/ns/net"))
                .map_err(NetError::Namespace)?;
            setup::tune_kernel().map_err(NetError::Configure)?;
            setup::create_tap().map_err(NetError::Tap)?;
            let configuring = setup::configure_links().map_err(NetError::Configure)?;
            Ok((handle, configuring))
        };
        let furnished = on_own_thread(furnish).await;
        let (handle, configuring) = furnished.map_err(NetError::Namespace)??;
        configuring.await.map_err(NetError::Configure)?;
        let namespace = Self {
            handle: Arc::new(handle),
            severed: CancellationToken::new(),
            sent: Arc::default(),
            inlets: Default::default(),
        };
        let inlets = namespace.inside(capture::install).await;
        *namespace.inlets.lock() = Some(inlets.map_err(NetError::Capture)?);
        Ok(Arc::new(namespace))
    }

    /// Connects to a port of the guest. The tap holds the request for a guest
    /// that is paused or being restored. One that is booting may drop it, and
    /// is best asked again after a short timeout.
    pub async fn connect(&self, port: u16) -> io::Result<GuestStream> {
        let connecting = async {
            let socket = self.inside(TcpSocket::new_v4).await?;
            socket.set_nodelay(true)?;
            socket.set_recv_buffer_size(RECEIVE_BUFFER_BYTES)?;
            setsockopt(&socket, sockopt::TcpUserTimeout, &UNACKNOWLEDGED_MS)?;
            socket.connect((GUEST_ADDRESS, port).into()).await
        };
        let socket = self.severed.run_until_cancelled(connecting).await;
        let socket = socket.ok_or_else(stream::gone)??;
        Ok(GuestStream::new(socket, self.severed.clone()))
    }

    /// Fails every connection to the guest, now and from now on.
    pub fn sever(&self) {
        self.severed.cancel();
    }

    /// What the gateway has sent out for this VM.
    pub fn sent_bytes(&self) -> u64 {
        self.sent.load(Ordering::Relaxed)
    }

    /// The namespace itself, for a hypervisor to join.
    pub fn handle(&self) -> BorrowedFd<'_> {
        self.handle.as_fd()
    }

    /// Slows what is sent to the guest, for a hypervisor that cannot.
    pub async fn limit_rate_to_guest(&self, bytes_per_second: u64) -> io::Result<()> {
        let runtime = tokio::runtime::Handle::current();
        let opening = self.inside(move || {
            let _reactor = runtime.enter();
            shaping::limit(bytes_per_second)
        });
        opening.await?.await
    }

    /// A socket stays in the namespace in which it was opened.
    async fn inside<T: Send + 'static>(
        &self,
        open: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let handle = Arc::clone(&self.handle);
        on_own_thread(move || {
            setns(handle, CloneFlags::CLONE_NEWNET)?;
            open()
        })
        .await?
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        self.sever();
    }
}

/// A pooled thread must never change namespace: its next job would inherit it.
async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let (done, result) = oneshot::channel();
    thread::Builder::new()
        .name("netns".into())
        .spawn(move || drop(done.send(work())))?;
    result.await.map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::TcpListener;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[test]
    fn the_tap_is_as_snapshots_of_version_1_remember_it() {
        assert_eq!((TAP, &*guest_mac()), ("tap0", "02:00:c0:00:00:02"));
        assert_eq!(GATEWAY_MAC, [2, 0, 192, 0, 0, 1]);
    }

    #[tokio::test]
    async fn the_only_route_leads_to_the_tap_and_ipv6_is_off() {
        let namespace = Namespace::create().await.unwrap();
        let table = |name: &'static str, header_lines| {
            namespace.inside(move || {
                let text = std::fs::read_to_string(format!("/proc/thread-self/net/{name}"))?;
                let rows = text.lines().skip(header_lines);
                let keys = rows.filter_map(|row| row.split_whitespace().next());
                Ok(keys.map(String::from).collect::<Vec<_>>())
            })
        };
        let routes = table("route", 1).await.unwrap();
        let outward: Vec<_> = routes.iter().filter(|device| *device != "lo").collect();
        assert_eq!(outward, ["tap0"]);
        assert!(table("if_inet6", 0).await.unwrap_or_default().is_empty());
    }

    #[tokio::test]
    async fn a_rate_limit_is_a_token_bucket_on_the_tap() {
        let namespace = Namespace::create().await.unwrap();
        namespace.limit_rate_to_guest(5_000_000).await.unwrap();
        let show = || {
            std::process::Command::new("tc")
                .args(["qdisc", "show", "dev", TAP])
                .output()
        };
        let shown = String::from_utf8(namespace.inside(show).await.unwrap().stdout).unwrap();
        assert!(
            shown.contains("tbf") && shown.contains("rate 40Mbit"),
            "{shown}"
        );
    }

    #[tokio::test]
    async fn a_server_on_the_host_is_out_of_reach() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        let namespace = Namespace::create().await.unwrap();
        let attempt = namespace.inside(move || std::net::TcpStream::connect(address));
        let error = attempt.await.unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    }

    #[tokio::test]
    async fn a_connect_goes_to_the_guests_mac_and_waits_until_severed() {
        let namespace = Namespace::create().await.unwrap();
        let opening = namespace.inside(|| Ok(File::from(setup::open_tap()?)));
        let mut tap = opening.await.unwrap();
        let guest = async {
            let first_frame = on_own_thread(move || {
                let mut frame = [0; 256];
                tap.read(&mut frame).map(|_| frame)
            });
            let frame = first_frame.await.unwrap().unwrap();
            namespace.sever();
            frame
        };
        let (connected, frame) = tokio::join!(namespace.connect(80), guest);
        let after_virtio_header = &frame[10..];
        assert_eq!(after_virtio_header[..12], [GUEST_MAC, GATEWAY_MAC].concat());
        let error = connected.err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::ConnectionAborted);
    }

    #[tokio::test]
    async fn dropping_the_namespace_wakes_a_blocked_reader_and_writer() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = tokio::net::TcpStream::connect(server.local_addr().unwrap());
        let namespace = Namespace::create().await.unwrap();
        let stream = GuestStream::new(socket.await.unwrap(), namespace.severed.clone());
        let (mut reader, mut writer) = tokio::io::split(stream);
        let reading = tokio::spawn(async move { reader.read_u8().await });
        let writing = tokio::spawn(async move { writer.write_all(&vec![0; 64 << 20]).await });
        tokio::task::yield_now().await;
        drop(namespace);
        assert!(reading.await.unwrap().is_err());
        assert!(writing.await.unwrap().is_err());
    }
}
