//! The signals that ask a command to stop.
//!
//! They are caught, so that what a command must undo is dropped before it exits.

use std::process::ExitCode;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use tokio::signal::unix::{self, SignalKind};

#[derive(Debug, thiserror::Error)]
#[error("interrupted by {0}")]
pub struct Interrupted(pub Signal);

impl Interrupted {
    /// What a shell would report, had the signal not been caught.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(128 + self.0 as u8)
    }
}

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    pub fn catch() -> Result<Self> {
        let mut caught = Vec::new();
        for signal in [
            Signal::SIGINT,
            Signal::SIGTERM,
            Signal::SIGHUP,
            Signal::SIGQUIT,
        ] {
            // Catching a hangup would undo `nohup`.
            if signal != Signal::SIGHUP || !is_ignored(signal) {
                let stream = unix::signal(SignalKind::from_raw(signal as i32));
                caught.push((signal, stream.context("cannot catch signals")?));
            }
        }
        Ok(Self(caught))
    }

    pub async fn next(&mut self) -> Signal {
        std::future::poll_fn(|context| {
            let mut streams = self.0.iter_mut();
            let arrived = streams.find_map(|(signal, stream)| {
                stream.poll_recv(context).is_ready().then_some(signal)
            });
            arrived.map_or(std::task::Poll::Pending, |signal| (*signal).into())
        })
        .await
    }

    /// Runs `work`, or drops it and fails with [`Interrupted`] at the first signal.
    pub async fn race<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            signal = self.next() => Err(Interrupted(signal).into()),
            outcome = work => outcome,
        }
    }
}

fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
