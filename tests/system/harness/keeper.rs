//! A guest process that holds data only in its memory, to show that it lived on.

use super::Sandbox;

/// Answers each line on one pipe with its pid, the digest of a random secret
/// and all the notes so far, on another.
const PROGRAM: &str = r#"
import os, zlib
secret, notes = os.urandom(1 << 20), []
os.mkfifo("keeper.in")
os.mkfifo("keeper.out")
print("ready", flush=True)
while True:
    with open("keeper.in") as question:
        notes += question.read().split()
    with open("keeper.out", "w") as answer:
        print(os.getpid(), zlib.crc32(secret), *notes, file=answer)
"#;

/// What the process must remember. Clone it to follow a fork.
#[derive(Clone)]
pub struct Keeper {
    pub process_id: String,
    memory: String,
}

impl Keeper {
    #[track_caller]
    pub fn start(sandbox: &Sandbox) -> Self {
        let session = sandbox.spawn(&format!("exec python3 -S -c '{PROGRAM}'"));
        Self {
            process_id: session.process_id,
            memory: ask(sandbox, ""),
        }
    }

    /// Gives the process one more word to remember, and checks all that it holds.
    #[track_caller]
    pub fn note(&mut self, sandbox: &Sandbox, word: &str) {
        self.memory = format!("{} {word}", self.memory);
        assert_eq!(ask(sandbox, word), self.memory);
    }

    #[track_caller]
    pub fn assert_alive_in(&self, sandbox: &Sandbox) {
        assert_eq!(ask(sandbox, ""), self.memory);
    }
}

#[track_caller]
fn ask(sandbox: &Sandbox, word: &str) -> String {
    sandbox.sh(&format!("echo {word} > keeper.in; cat keeper.out"))
}
