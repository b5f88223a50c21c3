//! A build's steps and lines, on their way to the catalog.
//!
//! A guest can print without end. Beyond a limit only each step's last lines are kept, since those
//! say why it failed.

use std::collections::VecDeque;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::catalog::{BuildStep, LogLine, LogStream, StepState};

const MOST_BYTES: usize = 4 << 20;
/// What a line counts for beyond its text.
const LINE_WEIGHT: usize = 64;
const LONGEST_LINE: usize = 4096;
const BATCH_BYTES: usize = 128 << 10;
/// Of a step's lines beyond the limit.
const LAST_LINES: usize = 40;
/// Of those, for an error's message.
const QUOTED_LINES: usize = 5;
const LONGEST_QUOTE: usize = 200;

pub struct Transcript(Mutex<State>);

#[derive(Default)]
struct State {
    steps: Vec<BuildStep>,
    /// The steps as the catalog has them.
    reported: Vec<BuildStep>,
    step: usize,
    unreported: VecDeque<LogLine>,
    lines: u64,
    room: usize,
    overflow: VecDeque<(LogStream, String)>,
    dropped: u64,
}

/// What the catalog does not yet have, or the first part of it.
pub struct News {
    pub steps: Option<Vec<BuildStep>>,
    pub lines: Vec<LogLine>,
    pub more: bool,
}

impl News {
    pub fn is_empty(&self) -> bool {
        self.steps.is_none() && self.lines.is_empty()
    }
}

impl Transcript {
    pub fn new(steps: Vec<BuildStep>) -> Self {
        Self(Mutex::new(State {
            reported: steps.clone(),
            steps,
            room: MOST_BYTES,
            ..State::default()
        }))
    }

    /// One that keeps only its [`Self::last_words`].
    pub fn unread() -> Self {
        Self(Mutex::default())
    }

    /// Goes on to a step that is to run or that is cached, and says so.
    pub fn begin(&self, number: usize, state: StepState) {
        let own = &mut *self.0.lock();
        own.end_overflow();
        if own.steps[own.step].state == StepState::Running {
            own.steps[own.step].state = StepState::Succeeded;
        }
        (own.step, own.steps[number].state) = (number, state);
        let (last, description) = (own.steps.len() - 1, &own.steps[number].description);
        let cached = if state == StepState::Cached {
            " (cached)"
        } else {
            ""
        };
        own.push(
            LogStream::Build,
            format!("step {number}/{last}: {description}{cached}"),
        );
    }

    pub fn step(&self) -> BuildStep {
        let own = self.0.lock();
        own.steps[own.step].clone()
    }

    /// Thawbox's own words, which are never dropped.
    pub fn say(&self, text: String) {
        self.add_own(LogStream::Build, text);
    }

    pub fn fail(&self, why: String) {
        self.add_own(LogStream::Failure, why);
    }

    fn add_own(&self, stream: LogStream, text: String) {
        let mut own = self.0.lock();
        own.end_overflow();
        own.push(stream, text);
    }

    fn print(&self, stream: LogStream, text: String) {
        let mut own = self.0.lock();
        own.room = own.room.saturating_sub(text.len() + LINE_WEIGHT);
        if own.room > 0 {
            return own.push(stream, text);
        }
        if own.overflow.len() == LAST_LINES {
            own.overflow.pop_front();
            own.dropped += 1;
        }
        own.overflow.push_back((stream, text));
    }

    /// The end of what nobody has read, to go after an error.
    pub fn last_words(&self) -> String {
        let overflow = &self.0.lock().overflow;
        let last = overflow
            .iter()
            .skip(overflow.len().saturating_sub(QUOTED_LINES));
        let quote = |(_, text): &(_, String)| {
            let letters = text.chars().filter(|letter| !letter.is_control());
            letters.take(LONGEST_QUOTE).collect::<String>()
        };
        match last.map(quote).collect::<Vec<_>>().join(" | ") {
            words if words.is_empty() => words,
            words => format!(", after it printed: {words}"),
        }
    }

    /// It gives the same again, and perhaps more, until that has been [`Self::reported`].
    pub fn news(&self) -> News {
        let (own, mut bytes) = (self.0.lock(), 0);
        let batch = own.unreported.iter().take_while(|line| {
            bytes += line.text.len() + LINE_WEIGHT;
            bytes <= BATCH_BYTES
        });
        let lines: Vec<_> = batch.cloned().collect();
        News {
            steps: (own.steps != own.reported).then(|| own.steps.clone()),
            more: lines.len() < own.unreported.len(),
            lines,
        }
    }

    pub fn reported(&self, news: News) {
        let mut own = self.0.lock();
        own.unreported.drain(..news.lines.len());
        if let Some(steps) = news.steps {
            own.reported = steps;
        }
    }
}

impl State {
    fn push(&mut self, stream: LogStream, mut text: String) {
        text.truncate(text.floor_char_boundary(4 * LONGEST_LINE));
        self.lines += 1;
        self.unreported.push_back(LogLine {
            number: self.lines,
            at: Timestamp::now(),
            step: self.step,
            stream,
            text,
        });
    }

    fn end_overflow(&mut self) {
        if let dropped @ 1.. = std::mem::take(&mut self.dropped) {
            let gap = format!("{dropped} lines are left out, since the log is full");
            self.push(LogStream::Build, gap);
        }
        for (stream, text) in std::mem::take(&mut self.overflow) {
            self.push(stream, text);
        }
    }
}

/// Cuts one stream into lines. A progress bar's carriage return ends one too.
pub struct Lines {
    stream: LogStream,
    begun: Vec<u8>,
    after_return: bool,
}

impl Lines {
    pub fn new(stream: LogStream) -> Self {
        Self {
            stream,
            begun: Vec::new(),
            after_return: false,
        }
    }

    pub fn add(&mut self, bytes: &[u8], transcript: &Transcript) {
        for &byte in bytes {
            match (
                std::mem::replace(&mut self.after_return, byte == b'\r'),
                byte,
            ) {
                (true, b'\n') => {}
                (_, b'\r') => self.finish(transcript),
                (_, b'\n') => self.emit(transcript),
                _ => {
                    // Not within a character, unless it is no text at all.
                    let slack = if byte & 0xc0 == 0x80 { 3 } else { 0 };
                    if self.begun.len() >= LONGEST_LINE + slack {
                        self.emit(transcript);
                    }
                    self.begun.push(byte);
                }
            }
        }
    }

    pub fn finish(&mut self, transcript: &Transcript) {
        if !self.begun.is_empty() {
            self.emit(transcript);
        }
    }

    fn emit(&mut self, transcript: &Transcript) {
        transcript.print(self.stream, String::from_utf8_lossy(&self.begun).into());
        self.begun.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transcript() -> Transcript {
        let step = |number| BuildStep {
            number,
            description: "run it".into(),
            state: StepState::Pending,
        };
        Transcript::new(vec![step(0), step(1)])
    }

    fn read(transcript: &Transcript) -> Vec<String> {
        let mut texts = Vec::new();
        loop {
            let news = transcript.news();
            if news.is_empty() {
                return texts;
            }
            texts.extend(news.lines.iter().map(|line| line.text.clone()));
            transcript.reported(news);
        }
    }

    #[test]
    fn lines_are_the_same_wherever_the_output_is_cut() {
        let long = format!("x{}", "é".repeat(LONGEST_LINE / 2 + 1));
        let output = format!("one\r\n\n10%\r20%\r\r\n{long}\nno end");
        for size in [1, 2, 3, 7, 4096, 10_000] {
            let (transcript, mut lines) = (transcript(), Lines::new(LogStream::Stdout));
            for chunk in output.as_bytes().chunks(size) {
                lines.add(chunk, &transcript);
            }
            lines.finish(&transcript);
            let (first, rest) = long.split_at(LONGEST_LINE + 1);
            assert_eq!(
                read(&transcript),
                ["one", "", "10%", "20%", first, rest, "no end"]
            );
        }
    }

    #[test]
    fn a_flood_is_cut_short_but_its_end_and_the_next_step_are_kept() {
        let transcript = transcript();
        for number in 0..100_000 {
            transcript.print(LogStream::Stderr, format!("line {number}"));
        }
        transcript.begin(1, StepState::Running);
        let texts = read(&transcript);
        assert!(texts.len() < MOST_BYTES / LINE_WEIGHT);
        assert_eq!(texts[texts.len() - 2..], ["line 99999", "step 1/1: run it"]);
        let left_out = 100_000 - (texts.len() - 2);
        assert!(texts[texts.len() - LAST_LINES - 2].starts_with(&format!("{left_out} lines")));
    }

    #[test]
    fn news_that_was_not_reported_is_given_again() {
        let transcript = transcript();
        transcript.begin(0, StepState::Cached);
        let first = transcript.news();
        transcript.say("more".into());
        let second = transcript.news();
        assert_eq!(
            (first.lines[0].number, &first.lines[..]),
            (1, &second.lines[..1])
        );
        assert_eq!(second.steps.unwrap()[0].state, StepState::Cached);
    }
}
