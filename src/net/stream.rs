//! A connection to a guest.
//!
//! A dead VM sends no reset, and these connections outwait any pause. So the
//! namespace ends them itself, through a token that every read and write checks.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_util::sync::{CancellationToken, WaitForCancellationFutureOwned};

pub struct GuestStream {
    socket: TcpStream,
    severed: CancellationToken,
    // One each, because the two halves may be polled by different tasks.
    reader_alarm: Alarm,
    writer_alarm: Alarm,
}

type Alarm = Pin<Box<WaitForCancellationFutureOwned>>;

impl GuestStream {
    pub(super) fn new(socket: TcpStream, severed: CancellationToken) -> Self {
        Self {
            socket,
            reader_alarm: Box::pin(severed.clone().cancelled_owned()),
            writer_alarm: Box::pin(severed.clone().cancelled_owned()),
            severed,
        }
    }
}

pub(super) fn gone() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionAborted, "the VM is gone")
}

fn check(alarm: &mut Alarm, context: &mut Context<'_>) -> io::Result<()> {
    match alarm.as_mut().poll(context) {
        Poll::Ready(()) => Err(gone()),
        Poll::Pending => Ok(()),
    }
}

impl AsyncRead for GuestStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        check(&mut self.reader_alarm, context)?;
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for GuestStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        check(&mut self.writer_alarm, context)?;
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

impl Drop for GuestStream {
    fn drop(&mut self) {
        if self.severed.is_cancelled() {
            // A graceful close would hold the namespace while it waited for an
            // answer. If this fails, that wait is the only harm.
            let _ = self.socket.set_zero_linger();
        }
    }
}
