//! Runs one task at a time, in an order that only the seed decides.
//!
//! A task is a thread, so that the real code may block as it does in a node. It runs until it next
//! pauses, which it does around every catalog call and bucket request, and the clock then jumps to
//! whichever task is due first. Nothing that a task waits for may be held by one that has paused.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;

use super::dice::Dice;

/// Only a task that waits for another takes this long over a step.
const STUCK_AFTER: Duration = Duration::from_secs(120);

pub type TaskId = usize;
pub type ProcessId = usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    World,
    Process(ProcessId),
    /// It reads through its process's cache, where readers of one frame wait for each other.
    Reader(ProcessId),
}

/// What a task pauses for.
#[derive(Default)]
pub struct Pause {
    pub what: String,
    pub span: Duration,
    /// Whether its request has left, and so arrives even if its process stops.
    pub sent: bool,
    /// Whether it is fetching frames, which the other readers of its process might wait for.
    pub fetching: bool,
}

struct Task {
    name: String,
    owner: Owner,
    due: Duration,
    pause: Pause,
    turn: Arc<Condvar>,
}

#[derive(Default)]
struct State {
    tasks: BTreeMap<TaskId, Task>,
    running: Option<TaskId>,
    stopped_until: BTreeMap<ProcessId, Duration>,
    threads: Vec<JoinHandle<()>>,
    failure: Option<String>,
    over: bool,
    history: Vec<String>,
}

pub struct Scheduler {
    pub micros: Arc<AtomicU64>,
    dice: Dice,
    runtime: Handle,
    state: Mutex<State>,
    paused: Condvar,
}

/// Unwinds the tasks that are left when a run ends.
struct Over;

impl Scheduler {
    pub fn new(dice: Dice, runtime: Handle) -> Arc<Self> {
        Arc::new(Self {
            micros: Arc::default(),
            dice,
            runtime,
            state: Mutex::default(),
            paused: Condvar::new(),
        })
    }

    pub fn now(&self) -> Duration {
        Duration::from_micros(self.micros.load(Ordering::SeqCst))
    }

    pub fn spawn(
        self: &Arc<Self>,
        name: String,
        owner: Owner,
        work: impl Future<Output = ()> + Send + 'static,
    ) {
        let mut state = self.state.lock();
        if state.over {
            return;
        }
        let (id, turn, this) = (state.threads.len(), Arc::new(Condvar::new()), self.clone());
        let task = Task {
            name,
            owner,
            due: self.now(),
            pause: Pause::default(),
            turn: turn.clone(),
        };
        state.tasks.insert(id, task);
        state.threads.push(thread::spawn(move || {
            this.dice.name_objects();
            let ended = catch_unwind(AssertUnwindSafe(|| {
                await_turn(this.state.lock(), id, &turn);
                this.runtime.block_on(work);
            }));
            if let Err(panic) = ended {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                this.fail(text.unwrap_or("a task panicked").into());
            }
            let mut state = this.state.lock();
            state.tasks.remove(&id);
            state.running = None;
            this.paused.notify_one();
        }));
    }

    /// Blocks the running task until it is due again.
    pub fn pause(&self, pause: Pause) {
        let mut state = self.state.lock();
        let Some(id) = state.running.take().filter(|_| !state.over) else {
            resume_unwind(Box::new(Over));
        };
        let task = state.tasks.get_mut(&id).unwrap();
        (task.due, task.pause) = (self.now() + pause.span, pause);
        let turn = task.turn.clone();
        self.paused.notify_one();
        await_turn(state, id, &turn);
    }

    pub fn sleep(&self, span: Duration) {
        self.pause(Pause {
            span,
            ..Pause::default()
        });
    }

    pub fn running(&self) -> Option<TaskId> {
        self.state.lock().running
    }

    pub fn is_running(&self, duty: &str) -> bool {
        let state = self.state.lock();
        state
            .running
            .is_some_and(|id| state.tasks[&id].name.ends_with(duty))
    }

    /// Keeps a process's tasks from running, as SIGSTOP does or, for ever, SIGKILL.
    pub fn stop(&self, process: ProcessId, until: Duration) {
        let mut state = self.state.lock();
        let stopped = state.stopped_until.entry(process).or_default();
        *stopped = until.max(*stopped);
    }

    /// Moves the clock to the task that is due first, unless that is never.
    pub fn next(&self) -> Option<TaskId> {
        let state = self.state.lock();
        let tasks = || state.tasks.iter();
        let fetchers: Vec<_> = tasks().filter(|(_, task)| task.pause.fetching).collect();
        let due = |(id, task): (&TaskId, &Task)| {
            let (Owner::Process(process) | Owner::Reader(process)) = task.owner else {
                return (task.due, *id);
            };
            let in_the_way =
                |(other, fetcher): &(&TaskId, &Task)| *other != id && fetcher.owner == task.owner;
            if task.owner == Owner::Reader(process) && fetchers.iter().any(in_the_way) {
                return (Duration::MAX, *id);
            }
            let stopped = state
                .stopped_until
                .get(&process)
                .filter(|_| !task.pause.sent);
            (stopped.map_or(task.due, |until| task.due.max(*until)), *id)
        };
        let (due, id) = tasks().map(due).min()?;
        self.micros
            .fetch_max(due.as_micros().try_into().ok()?, Ordering::SeqCst);
        Some(id)
    }

    /// Runs a task until it pauses or ends.
    pub fn step(&self, id: TaskId) -> Result<(), String> {
        let mut state = self.state.lock();
        let Task {
            name, pause, turn, ..
        } = &state.tasks[&id];
        let line = format!("{:>9} {name}: {}", self.now().as_micros(), pause.what);
        turn.notify_one();
        state.history.push(line);
        state.running = Some(id);
        let waited =
            self.paused
                .wait_while_for(&mut state, |state| state.running.is_some(), STUCK_AFTER);
        assert!(
            !waited.timed_out(),
            "stuck after {:?}",
            state.history.last()
        );
        state.failure.take().map_or(Ok(()), Err)
    }

    /// Ends the run after this step.
    pub fn fail(&self, why: String) {
        self.state.lock().failure.get_or_insert(why);
    }

    /// Ends every task, and returns a line for each step that was taken.
    pub fn end(&self) -> Vec<String> {
        let mut state = self.state.lock();
        state.over = true;
        for task in state.tasks.values() {
            task.turn.notify_one();
        }
        let (threads, history) = (
            std::mem::take(&mut state.threads),
            std::mem::take(&mut state.history),
        );
        drop(state);
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        history
    }
}

fn await_turn(mut state: MutexGuard<'_, State>, id: TaskId, turn: &Condvar) {
    turn.wait_while(&mut state, |state| state.running != Some(id) && !state.over);
    if state.over {
        resume_unwind(Box::new(Over));
    }
}
