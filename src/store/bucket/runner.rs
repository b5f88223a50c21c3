//! Where requests run.
//!
//! They have a runtime of their own, so a thread that waits for one, as a page fault's does, never
//! depends on the caller's runtime making progress.

use std::io;

use tokio::runtime::Runtime;

/// With no runtime, as under a simulation, everything runs at once on the caller's thread.
pub struct Runner(Option<Runtime>);

impl Runner {
    pub fn start() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("bucket")
            .enable_all()
            .build()?;
        Ok(Self(Some(runtime)))
    }

    #[cfg(test)]
    pub fn inline() -> Self {
        Self(None)
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        match &self.0 {
            Some(runtime) => drop(runtime.spawn(task)),
            // On a thread of its own if it must wait, since executors do not nest.
            None => {
                let mut task = Box::pin(tokio::task::unconstrained(task));
                if futures::FutureExt::now_or_never(&mut task).is_none() {
                    std::thread::spawn(|| futures::executor::block_on(task));
                }
            }
        }
    }

    pub async fn unblock<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let Some(runtime) = &self.0 else {
            return work();
        };
        let outcome = runtime.spawn_blocking(work).await;
        outcome.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }
}

/// It may be dropped inside another runtime.
impl Drop for Runner {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}
