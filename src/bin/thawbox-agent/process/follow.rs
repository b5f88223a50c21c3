//! Sends a process's output to one follower.
//!
//! Chunks are copied out under the lock and sent without it, so a follower that
//! stops reading stalls only the process that it follows.

use std::sync::Arc;
use std::time::Instant;

use super::Process;
use super::journal::HoldId;
use crate::error::{Error, Result};
use crate::protocol::{CHUNK_BYTES, Exit, Reply};
use crate::sys::{self, Bell};
use crate::wire::{self, Connection};

pub fn follow(process: &Process, after: u64, connection: &mut Connection) -> Result<()> {
    let mut follower = Follower::join(process, after.saturating_add(1))?;
    let pid = process.info.pid;
    connection.send(&Reply::Started { pid })?;
    loop {
        match follower.step()? {
            Step::Gap { next } => connection.send(&Reply::Gap { next })?,
            Step::Send(frames) => connection.send_encoded(&frames)?,
            Step::Exit(exit) => {
                connection.send(&Reply::Exited { exit })?;
                process.state.lock().journal.release(follower.hold);
                return Ok(());
            }
            Step::Wait => {
                let mut fds = [connection.closed(), follower.bell.poll_fd()];
                sys::wait(&mut fds, None);
                if sys::is_ready(&fds[0]) {
                    return Err(Error::Closed);
                }
                follower.bell.clear();
            }
        }
    }
}

enum Step {
    Gap { next: u64 },
    Send(Vec<u8>),
    Exit(Exit),
    Wait,
}

/// Counts as lost when dropped, unless its hold was released.
struct Follower<'a> {
    process: &'a Process,
    bell: Arc<Bell>,
    hold: HoldId,
    next: u64,
}

impl<'a> Follower<'a> {
    fn join(process: &'a Process, next: u64) -> Result<Self> {
        let bell = Arc::new(Bell::new()?);
        let mut state = process.state.lock();
        state.followers.push(Arc::clone(&bell));
        let hold = state.journal.hold(next);
        Ok(Self {
            process,
            bell,
            hold,
            next,
        })
    }

    /// The step before must have been carried out.
    fn step(&mut self) -> Result<Step> {
        let mut state = self.process.state.lock();
        state.journal.advance(self.hold, self.next);
        if state.is_stalled {
            state.wake_pump();
        }
        let nearest = self.next.clamp(state.journal.first(), state.journal.end());
        if nearest != self.next {
            self.next = nearest;
            state.journal.advance(self.hold, nearest);
            return Ok(Step::Gap { next: self.next });
        }
        let mut frames = Vec::new();
        while frames.len() < CHUNK_BYTES
            && let Some(chunk) = state.journal.get(self.next)
        {
            let number = self.next.to_be_bytes();
            wire::append_frame(&mut frames, chunk.kind, &[&number, &chunk.bytes])?;
            self.next += 1;
        }
        Ok(match state.exit {
            _ if !frames.is_empty() => Step::Send(frames),
            Some(exit) => Step::Exit(exit),
            None => Step::Wait,
        })
    }
}

impl Drop for Follower<'_> {
    fn drop(&mut self) {
        let mut state = self.process.state.lock();
        state
            .followers
            .retain(|bell| !Arc::ptr_eq(bell, &self.bell));
        state.journal.lose(self.hold, Instant::now());
        if state.is_stalled {
            // It must learn when the grace ends.
            state.wake_pump();
        }
    }
}
