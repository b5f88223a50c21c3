//! Lets the node repeat input, or a signal, when it cannot know whether the first try arrived.
//!
//! How far each sender has got is in the guest's memory, so a snapshot holds it together with
//! the effects, even those of a write that was half done.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::error::Result;
use crate::protocol::Turn;

/// Beyond these, the one that has been silent longest is forgotten.
const MAX_SENDERS: usize = 128;

#[derive(Default)]
pub struct Turns(Mutex<VecDeque<(u64, Arc<Mutex<Progress>>)>>);

#[derive(Default)]
struct Progress {
    number: u64,
    written: usize,
    is_done: bool,
}

impl Turns {
    /// Does `work` unless it has been done. It is given the bytes that earlier tries wrote, and
    /// counts on. A try that is still under way on another connection is waited for.
    pub fn take(
        &self,
        turn: Option<Turn>,
        work: impl FnOnce(&mut usize) -> Result<()>,
    ) -> Result<()> {
        let Some(Turn { sender, number }) = turn else {
            return work(&mut 0);
        };
        let progress = self.progress_of(sender);
        let mut progress = progress.lock();
        if number > progress.number {
            *progress = Progress {
                number,
                ..Progress::default()
            };
        }
        if number == progress.number && !progress.is_done {
            work(&mut progress.written)?;
            progress.is_done = true;
        }
        Ok(())
    }

    fn progress_of(&self, sender: u64) -> Arc<Mutex<Progress>> {
        let mut senders = self.0.lock();
        let known = senders.iter().position(|(id, _)| *id == sender);
        let known = known.and_then(|index| senders.remove(index));
        let progress = known.map(|(_, progress)| progress).unwrap_or_default();
        senders.truncate(MAX_SENDERS - 1);
        senders.push_front((sender, Arc::clone(&progress)));
        progress
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Error;

    /// Writes `text` like a connection that is cut after `room` bytes, and returns what it wrote.
    fn write(turns: &Turns, (sender, number): (u64, u64), text: &str, room: usize) -> String {
        let mut wrote = String::new();
        let _ = turns.take(Some(Turn { sender, number }), |written| {
            wrote.extend(text[*written..].chars().take(room));
            *written += wrote.len();
            (*written == text.len()).then_some(()).ok_or(Error::Closed)
        });
        wrote
    }

    #[test]
    fn a_repeated_turn_writes_only_what_is_missing() {
        let turns = Turns::default();
        assert_eq!(write(&turns, (1, 1), "hello", 2), "he");
        assert_eq!(write(&turns, (2, 1), "other", 9), "other");
        assert_eq!(write(&turns, (1, 1), "hello", 9), "llo");
        assert_eq!(write(&turns, (1, 1), "hello", 9), "");
        assert_eq!(write(&turns, (1, 2), "again", 9), "again");
        assert_eq!(write(&turns, (1, 1), "hello", 9), "", "a late first try");
    }

    #[test]
    fn a_sender_that_is_in_use_outlasts_any_number_that_come_and_go() {
        let turns = Turns::default();
        write(&turns, (0, 1), "kept", 9);
        for passing in 1..1000 {
            write(&turns, (passing, 1), "x", 9);
            assert_eq!(write(&turns, (0, 1), "kept", 9), "");
        }
        assert_eq!(turns.0.lock().len(), MAX_SENDERS);
    }
}
