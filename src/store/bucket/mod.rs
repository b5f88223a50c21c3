//! The bucket: whole objects written once, and read by range.
//!
//! Requests run on the bucket's own runtime, so a thread that waits for one, as a page fault's
//! does, never depends on the caller's runtime making progress.

mod backend;
mod check;
mod config;
mod priority;

use std::ops::Range;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use tokio::runtime::{Handle, Runtime};

pub use check::check_bucket;
pub use config::BucketConfig;
pub use priority::Priority;

use super::format::object::Object;
use super::{StoreError, fleet};
use crate::ids::FleetId;
use backend::Backend;

#[derive(Clone)]
pub struct Bucket {
    backend: Arc<Backend>,
    handle: Handle,
    _runtime: Arc<Background>,
}

/// A runtime that may be dropped inside another.
struct Background(Option<Runtime>);

impl Drop for Background {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// A request that is under way.
#[must_use]
pub struct Pending<T>(mpsc::Receiver<Result<T, StoreError>>);

impl<T> Pending<T> {
    pub fn wait(self) -> Result<T, StoreError> {
        self.0.recv().expect("a request ends with an answer")
    }
}

impl Bucket {
    /// Checks the settings and creates a directory that is absent, but sends no request.
    pub fn connect(config: &BucketConfig) -> Result<Self, StoreError> {
        let backend = Backend::connect(config)?;
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("bucket")
            .enable_all()
            .build()
            .map_err(|error| backend.unavailable(format!("cannot start its threads: {error}")))?;
        Ok(Self {
            backend: Arc::new(backend),
            handle: runtime.handle().clone(),
            _runtime: Arc::new(Background(Some(runtime))),
        })
    }

    /// The fleet that the bucket belongs to, or `None` if it is empty. This needs no key.
    pub async fn fleet_id(&self) -> Result<Option<FleetId>, StoreError> {
        let bucket = self.clone();
        self.unblock(move || fleet::owner(&bucket)).await
    }

    /// Where the bucket is, if it is a directory.
    pub fn directory(&self) -> Option<&std::path::Path> {
        self.backend.directory.as_deref()
    }

    pub(super) fn url(&self) -> &str {
        &self.backend.url
    }

    pub(super) fn get(&self, object: Object) -> Pending<Bytes> {
        let backend = self.backend.clone();
        self.start(async move { backend.get(object).await })
    }

    pub(super) fn get_range(&self, object: Object, range: Range<u64>) -> Pending<Bytes> {
        let backend = self.backend.clone();
        self.start(async move { backend.get_range(object, range).await })
    }

    pub(super) fn put(&self, object: Object, bytes: Bytes) -> Pending<()> {
        let backend = self.backend.clone();
        self.start(async move { backend.put(object, bytes).await })
    }

    /// Deletes objects that nothing names, if it can.
    pub(super) fn discard(&self, objects: Vec<Object>) -> Pending<()> {
        let backend = self.backend.clone();
        self.start(async move {
            futures::future::join_all(objects.into_iter().map(|object| backend.discard(object)))
                .await;
            Ok(())
        })
    }

    /// Runs blocking work for an async caller.
    pub(super) async fn unblock<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let outcome = self.handle.spawn_blocking(work).await;
        outcome.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// The size of each read so far.
    #[cfg(test)]
    pub(super) fn fetched(&self) -> Vec<u64> {
        self.backend.fetched.lock().clone()
    }

    fn start<T: Send + 'static>(
        &self,
        request: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    ) -> Pending<T> {
        let (answer, pending) = mpsc::sync_channel(1);
        self.handle.spawn(async move {
            // Nobody listens if the caller has already failed for another reason.
            let _ = answer.send(request.await);
        });
        Pending(pending)
    }
}
