//! The one retry loop: waits for a slot, sends, and backs off.
//!
//! The clients below it retry nothing themselves, or the limit would not see the bucket's refusals.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Priority;
use super::admission::{Admission, Round, Ticket};
use super::backoff::Backoff;
use crate::store::StoreError;
use crate::store::metrics::METRICS;

/// How long the bucket may say nothing before it is probed, and how long the probing may take.
pub const PATIENCE: Duration = Duration::from_secs(5);

/// A transfer slower than this, in bytes a second, is taken to be stuck.
const SLOWEST_RATE: u64 = 128 << 10;

/// Why an attempt failed.
#[derive(Debug)]
pub enum Setback {
    /// The bucket is there, and asks for fewer requests.
    Throttled(String),
    /// No answer, or an error of the server's that may not recur.
    Away(String),
    /// An answer that another attempt would get too.
    Final(StoreError),
}

type Queue = Admission<oneshot::Sender<Round>>;

pub struct Sender {
    queue: Mutex<Queue>,
    /// When the bucket last answered anything.
    heard: Mutex<Instant>,
    probing: tokio::sync::Mutex<()>,
}

/// A place in the queue, and then a slot.
struct Place<'a>(&'a Sender, Ticket);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.change(|queue| queue.leave(self.1));
    }
}

impl Sender {
    pub fn new() -> Self {
        Self {
            queue: Mutex::new(Queue::new()),
            heard: Mutex::new(Instant::now()),
            probing: tokio::sync::Mutex::default(),
        }
    }

    /// Makes attempts, each of which moves about `len` bytes, and returns the last one's outcome.
    pub async fn send<T, F: Future<Output = Result<T, Setback>>>(
        &self,
        priority: Priority,
        len: u64,
        attempt: impl Fn() -> F,
    ) -> Result<T, Setback> {
        let deadline = 2 * PATIENCE + Duration::from_secs(len / SLOWEST_RATE);
        let mut backoff = Backoff::new(priority);
        let mut refusal = "more urgent requests take all that it allows".to_owned();
        loop {
            let (admit, admitted) = oneshot::channel();
            let place = Place(self, self.change(|queue| queue.enter(priority, admit)));
            let entered = Instant::now();
            let Ok(Ok(round)) = timeout(backoff.patience(), admitted).await else {
                return Err(Setback::Throttled(refusal));
            };
            backoff.queued(entered.elapsed());

            let sent = Instant::now();
            let outcome = timeout(deadline, attempt()).await;
            let outcome = outcome.unwrap_or_else(|_| Err(no_answer()));
            self.hear(&outcome);
            match outcome {
                Err(Setback::Throttled(cause)) => {
                    METRICS
                        .throttled
                        .with_label_values(&[priority.name()])
                        .inc();
                    self.change(|queue| queue.throttled(round));
                    let Some(delay) = backoff.throttled(sent.elapsed(), rand::random()) else {
                        return Err(Setback::Throttled(cause));
                    };
                    refusal = cause;
                    // In its slot: refusals are quick, so the limit alone would not lower their rate.
                    sleep(delay).await;
                }
                Err(Setback::Away(cause)) => {
                    drop(place);
                    let delay = backoff.failed(sent.elapsed(), rand::random());
                    sleep(delay.ok_or(Setback::Away(cause))?).await;
                }
                answer => {
                    self.change(Queue::served);
                    return answer;
                }
            }
        }
    }

    /// Ends once the bucket answers neither any request nor `probe`. That tells a dead bucket from
    /// a slow link, on which a whole pack may rightly take minutes.
    pub async fn fallen_silent<T, F: Future<Output = Result<T, Setback>>>(
        &self,
        probe: impl Fn() -> F,
    ) -> Setback {
        let (mut since, probe) = (Instant::now(), &probe);
        loop {
            sleep_until(since + PATIENCE).await;
            let heard = || *self.heard.lock();
            let probing = async move {
                // One at a time, however many requests are waiting.
                let _turn = self.probing.lock().await;
                while heard() <= since {
                    if !self.hear(&probe().await) {
                        sleep(PATIENCE / 10).await;
                    }
                }
            };
            if heard() <= since {
                let _ = timeout(PATIENCE, probing).await;
            }
            if heard() <= since {
                return no_answer();
            }
            since = heard();
        }
    }

    /// Returns whether `outcome` is an answer.
    fn hear<T>(&self, outcome: &Result<T, Setback>) -> bool {
        let answered = !matches!(outcome, Err(Setback::Away(_)));
        if answered {
            *self.heard.lock() = Instant::now();
        }
        answered
    }

    fn change<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = self.queue.lock();
        let result = change(&mut queue);
        while let Some((waiter, round)) = queue.admit() {
            // One that has just given up frees the slot when its place is dropped.
            let _ = waiter.send(round);
        }
        let gauge = |count: usize| count.try_into().unwrap_or(i64::MAX);
        METRICS.request_limit.set(gauge(queue.limit()));
        METRICS.requests_waiting.set(gauge(queue.waiting()));
        result
    }
}

fn no_answer() -> Setback {
    Setback::Away("it does not answer".into())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::FutureExt;

    use super::super::admission::MOST;
    use super::*;
    use crate::store::format::object::Object;

    #[tokio::test]
    async fn refusals_and_stray_failures_are_retried_but_an_answer_is_not() {
        let (sender, attempts) = (Sender::new(), Cell::new(0));
        let attempt = || async {
            attempts.set(attempts.get() + 1);
            Err::<(), _>(match attempts.get() {
                1 | 3 => Setback::Throttled("SlowDown".into()),
                2 => Setback::Away("reset".into()),
                _ => Setback::Final(StoreError::Missing(Object::Fleet)),
            })
        };
        let outcome = sender.send(Priority::Fault, 0, attempt).await;
        assert!(matches!(outcome, Err(Setback::Final(_))));
        assert_eq!(attempts.get(), 4);
        assert!(sender.queue.lock().limit() < MOST);
    }

    #[tokio::test]
    async fn requests_that_are_abandoned_give_back_their_slots() {
        let sender = Sender::new();
        let stalled = || std::future::pending::<Result<(), Setback>>();
        let mut requests: Vec<_> = (0..2 * MOST)
            .map(|_| Box::pin(sender.send(Priority::Fault, 0, stalled)))
            .collect();
        for request in &mut requests {
            assert!(tokio::task::unconstrained(request).now_or_never().is_none());
        }
        assert_eq!(sender.queue.lock().waiting(), MOST);
        drop(requests);
        let last = sender.send(Priority::Collection, 0, || async { Ok(()) });
        assert!(matches!(last.now_or_never(), Some(Ok(()))));
    }
}
