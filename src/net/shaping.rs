//! Limits the rate at which a tap carries bytes to its guest, with a token bucket qdisc.
//!
//! Only the node's own sockets send there, and a full queue slows them instead of
//! losing their data.

use std::io;

use futures::StreamExt;
use nix::net::if_::if_nametoindex;
use rtnetlink::packet_core::{
    DefaultNla, NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NLM_F_REQUEST, NetlinkMessage,
    NetlinkPayload,
};
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::packet_route::tc::{TcAttribute, TcHandle, TcMessage, TcOption};

use super::TAP;

/// From `linux/pkt_sched.h`.
const TCA_TBF_PARMS: u16 = 1;
const TCA_TBF_RATE64: u16 = 4;
const TCA_TBF_BURST: u16 = 6;
const LINK_LAYER_ETHERNET: u8 = 1;

/// Holds a few of the largest segments, which a smaller bucket would have to cut up.
const LEAST_BURST: u32 = 256 << 10;

/// Opens a netlink socket in the calling thread's namespace. The future may then run on any thread.
pub fn limit(bytes_per_second: u64) -> io::Result<impl Future<Output = io::Result<()>> + Send> {
    let mut qdisc = TcMessage::with_index(if_nametoindex(TAP)?.cast_signed());
    qdisc.header.parent = TcHandle::ROOT;
    qdisc.attributes = vec![
        TcAttribute::Kind("tbf".into()),
        TcAttribute::Options(options(bytes_per_second)),
    ];
    let mut request = NetlinkMessage::from(RouteNetlinkMessage::NewQueueDiscipline(qdisc));
    request.header.flags = NLM_F_REQUEST | NLM_F_ACK | NLM_F_CREATE | NLM_F_REPLACE;
    let (connection, mut netlink, _) = rtnetlink::new_connection()?;
    let mut replies = netlink.request(request).map_err(io::Error::other)?;
    Ok(async move {
        let _open = netlink;
        tokio::select! {
            reply = replies.next() => match reply.map(|reply| reply.payload) {
                Some(NetlinkPayload::Error(error)) if error.code.is_some() => Err(error.to_io()),
                _ => Ok(()),
            },
            () = connection => Err(io::Error::other("the netlink socket closed")),
        }
    })
}

fn options(rate: u64) -> Vec<TcOption> {
    let short_rate = u32::try_from(rate).unwrap_or(u32::MAX);
    let burst = LEAST_BURST.max(short_rate / 10);
    // `struct tc_tbf_qopt`: the rate, an unused peak rate, and the queue's length in bytes.
    let mut parameters = vec![0; 36];
    parameters[1] = LINK_LAYER_ETHERNET;
    parameters[8..12].copy_from_slice(&short_rate.to_ne_bytes());
    parameters[24..28].copy_from_slice(&(4 * burst).to_ne_bytes());
    let options = [
        (TCA_TBF_PARMS, parameters),
        (TCA_TBF_RATE64, rate.to_ne_bytes().into()),
        (TCA_TBF_BURST, burst.to_ne_bytes().into()),
    ];
    options
        .map(|(kind, value)| TcOption::Other(DefaultNla::new(kind, value)))
        .into()
}
