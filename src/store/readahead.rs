//! Decides how far to read ahead.
//!
//! A reader earns its read-ahead: none for scattered reads or short runs, such as a waking
//! guest's, and never more than half of what it has just read in sequence.

use std::collections::VecDeque;
use std::ops::Range;

use super::Image;

/// Shorter runs than this earn nothing.
const THRESHOLD: u64 = 256 << 10;
const MAX_WINDOW: u64 = 8 << 20;

/// The kernel hands one sequential read to several threads, which reorder it by about this much.
const TOLERANCE: u64 = 256 << 10;

/// The forks of a snapshot all read through it at once.
const STREAMS: usize = 16;

struct Stream {
    image: Image,
    end: u64,
    bytes: u64,
}

#[derive(Default)]
pub struct ReadAhead {
    /// The most recent first.
    streams: VecDeque<Stream>,
}

impl ReadAhead {
    /// Notes a read, and returns how many bytes after it are worth fetching.
    pub fn observe(&mut self, image: Image, read: Range<u64>) -> u64 {
        let continued = self.streams.iter().position(|stream| {
            // Until a stream has proved itself, near misses would add up to a false one.
            let tolerance = TOLERANCE.min(stream.bytes);
            stream.image == image && stream.end.abs_diff(read.start) <= tolerance
        });
        let mut stream = continued
            .and_then(|position| self.streams.remove(position))
            .unwrap_or(Stream {
                image,
                end: read.start,
                bytes: 0,
            });
        let earned = stream.bytes;
        stream.end = stream.end.max(read.end);
        stream.bytes += read.end - read.start;
        self.streams.truncate(STREAMS - 1);
        self.streams.push_front(stream);
        if earned < THRESHOLD {
            return 0;
        }
        (earned / 2).min(MAX_WINDOW)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: u64 = 128 << 10;

    fn read(ahead: &mut ReadAhead, step: u64) -> u64 {
        ahead.observe(Image::Disk, step * STEP..(step + 1) * STEP)
    }

    #[test]
    fn the_window_grows_with_a_run_up_to_a_limit() {
        let mut ahead = ReadAhead::default();
        let windows: Vec<_> = (0..200).map(|step| read(&mut ahead, step)).collect();
        assert_eq!(windows[..3], [0, 0, STEP]);
        assert!(windows.is_sorted());
        assert_eq!(windows[199], MAX_WINDOW);
    }

    #[test]
    fn a_run_survives_reordering_and_other_readers() {
        let mut ahead = ReadAhead::default();
        for (other, step) in (1..).zip([0, 1, 3, 2, 4, 6, 5, 7]) {
            read(&mut ahead, step);
            assert_eq!(read(&mut ahead, other * 1000), 0);
        }
        assert_eq!(read(&mut ahead, 8), 4 * STEP);
    }
}
