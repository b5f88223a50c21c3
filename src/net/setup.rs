//! Furnishes a new network namespace.
//!
//! Everything here acts on the namespace of the calling thread, which must
//! already have left the host's.

use std::fs::{self, File};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use nix::net::if_::if_nametoindex;
use rtnetlink::packet_route::route::{RouteScope, RouteType};
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder};

use super::{GATEWAY_MAC, GUEST_MAC};
use crate::guest::protocol::{GATEWAY_ADDRESS, GUEST_ADDRESS, PREFIX_LENGTH};

const TAP: &str = "tap0";

nix::ioctl_write_ptr_bad!(attach_tap, libc::TUNSETIFF, libc::ifreq);
nix::ioctl_write_int_bad!(set_persistent, libc::TUNSETPERSIST);

pub fn tune_kernel() -> io::Result<()> {
    let set = |name, value| fs::write(format!("/proc/sys/net/{name}"), value);
    // Every refused datagram is answered, however many there are.
    set("ipv4/icmp_ratemask", "0")?;
    // All addresses are local here, and none should seem to be reachable.
    set("ipv4/icmp_echo_ignore_all", "1")?;
    // Every connection has the same two addresses, so ports would run out.
    set("ipv4/tcp_tw_reuse", "1")?;
    match set("ipv6/conf/all/disable_ipv6", "1") {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

pub fn create_tap() -> io::Result<File> {
    let tap = File::options()
        .read(true)
        .write(true)
        .open("/dev/net/tun")?;
    // The header lets segments of 64 KiB cross the tap whole.
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_flags: flags.try_into().map_err(io::Error::other)?,
        },
    };
    for (slot, byte) in request.ifr_name.iter_mut().zip(TAP.bytes()) {
        *slot = libc::c_char::from_ne_bytes([byte]);
    }
    // SAFETY: the kernel reads and updates one `ifreq`, which outlives the call.
    unsafe { attach_tap(tap.as_raw_fd(), &raw mut request) }?;
    // A persistent tap goes with its namespace, in the background. Any other is
    // removed by its last `close`, which would block for tens of milliseconds.
    // SAFETY: this request takes an integer and touches none of our memory.
    unsafe { set_persistent(tap.as_raw_fd(), 1) }?;
    Ok(tap)
}

/// Opens the namespace's netlink socket. The future may then run on any thread.
pub fn configure_links() -> io::Result<impl Future<Output = io::Result<()>> + Send> {
    let (loopback, tap) = (if_nametoindex("lo")?, if_nametoindex(TAP)?);
    let (connection, netlink, _) = rtnetlink::new_connection()?;
    Ok(async move {
        tokio::select! {
            result = configure(&netlink, loopback, tap) => result.map_err(io::Error::other),
            () = connection => Err(io::Error::other("the netlink socket closed")),
        }
    })
}

async fn configure(netlink: &Handle, loopback: u32, tap: u32) -> Result<(), rtnetlink::Error> {
    for link in [
        LinkUnspec::new_with_index(loopback),
        LinkUnspec::new_with_index(tap).address(GATEWAY_MAC.to_vec()),
    ] {
        netlink.link().set(link.up().build()).execute().await?;
    }
    let address = netlink
        .address()
        .add(tap, GATEWAY_ADDRESS.into(), PREFIX_LENGTH);
    address.execute().await?;
    // A paused guest answers no ARP, which would fail its connections.
    let neighbour = netlink.neighbours().add(tap, GUEST_ADDRESS.into());
    neighbour.link_layer_address(&GUEST_MAC).execute().await?;
    // Every other address ends here, where nothing listens, so the guest is
    // refused at once. "No route" errors would do the same, but the kernel sends
    // only one a second, by a limit that is not the namespace's to change.
    let dead_end = RouteMessageBuilder::<Ipv4Addr>::new()
        .kind(RouteType::Local)
        .scope(RouteScope::Host)
        .output_interface(loopback);
    netlink.route().add(dead_end.build()).execute().await
}
