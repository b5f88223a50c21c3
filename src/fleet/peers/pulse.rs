//! Tells a quiet tunnel from a dead one.
//!
//! TCP cannot: the kernel of a frozen node still answers. So while a node has tunnels to or from a
//! peer, it holds one more connection to it, on which the peer sends a byte every second.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Fuse, FusedFuture};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::sync::watch;
use tokio::time::sleep;

use super::Peers;
use super::wire::{self, Opening};
use crate::guest::{Link, Use};

const BEAT: Duration = Duration::from_secs(1);

/// How many beats each watched node has missed in a row. They are counted, not timed, so that
/// a node that was itself frozen does not blame its peers.
pub type Pulses = Mutex<HashMap<String, watch::Sender<u32>>>;

/// A stream loses nothing by giving up early, since it attaches again.
fn beats_to_miss(purpose: Use) -> u32 {
    match purpose {
        Use::Stream => 5,
        Use::Transient => 30,
    }
}

pub async fn beat(peer: &mut impl Link) -> io::Result<()> {
    loop {
        peer.write_u8(0).await?;
        peer.flush().await?;
        sleep(BEAT).await;
    }
}

pub fn stopped() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "its node has stopped answering")
}

impl Peers {
    /// Makes `link` fail, instead of waiting, once `node` has fallen silent.
    pub(super) fn watched(
        self: &Arc<Self>,
        node: &str,
        link: Box<dyn Link>,
        purpose: Use,
    ) -> Box<dyn Link> {
        let silence = self.clone().silence(node.to_owned(), purpose);
        Box::new(Watched {
            link,
            silence: silence.boxed().fuse(),
        })
    }

    /// Ends once `node` has fallen silent.
    pub(super) async fn silence(self: Arc<Self>, node: String, purpose: Use) {
        // Most tunnels end sooner. And if this one has just revived, so has the pulse by then.
        sleep(2 * BEAT).await;
        let mut missed = self.pulse(node);
        let _ = missed
            .wait_for(|missed| *missed >= beats_to_miss(purpose))
            .await;
    }

    fn pulse(self: Arc<Self>, node: String) -> watch::Receiver<u32> {
        let mut pulses = self.pulses.lock();
        let missed = pulses.entry(node.clone()).or_insert_with(|| {
            let missed = watch::Sender::new(0);
            tokio::spawn(self.clone().take_pulse(node, missed.clone()));
            missed
        });
        missed.subscribe()
    }

    async fn take_pulse(self: Arc<Self>, node: String, missed: watch::Sender<u32>) {
        let listening = async {
            loop {
                self.listen(&node, &missed).await;
                sleep(BEAT).await;
            }
        };
        let counting = async {
            loop {
                sleep(BEAT).await;
                let mut pulses = self.pulses.lock();
                if missed.is_closed() {
                    pulses.remove(&node);
                    return;
                }
                // Waking every tunnel each second would cost more than the pulse itself.
                missed.send_if_modified(|missed| {
                    *missed += 1;
                    *missed >= beats_to_miss(Use::Stream)
                });
            }
        };
        tokio::select! {
            () = counting => {}
            _ = listening => {}
        }
    }

    /// Ends when the beats stop: after a partition, a new connection is sooner heard than an old one.
    async fn listen(&self, node: &str, missed: &watch::Sender<u32>) -> Option<()> {
        let mut link = self.dial(node).await.ok()?;
        wire::send(&mut link, &Opening::<()>::Pulse).await.ok()?;
        loop {
            let beat = tokio::time::timeout(3 * BEAT, link.read_u8());
            beat.await.ok()?.ok()?;
            missed.send_if_modified(|missed| {
                *missed = 0;
                false
            });
        }
    }
}

/// Wakes only one task, so its two halves must not be given to two.
struct Watched {
    link: Box<dyn Link>,
    silence: Fuse<BoxFuture<'static, ()>>,
}

impl Watched {
    /// What has already arrived is still read.
    fn poll<T>(
        &mut self,
        context: &mut Context<'_>,
        step: impl FnOnce(Pin<&mut Box<dyn Link>>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let stepped = step(Pin::new(&mut self.link), context);
        if stepped.is_pending()
            && (self.silence.is_terminated() || self.silence.poll_unpin(context).is_ready())
        {
            return Poll::Ready(Err(stopped()));
        }
        stepped
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll(context, |link, context| link.poll_read(context, buffer))
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll(context, |link, context| link.poll_write(context, bytes))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(context, |link, context| link.poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(context, |link, context| link.poll_shutdown(context))
    }
}
