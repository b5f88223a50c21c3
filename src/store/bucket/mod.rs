//! The bucket: whole objects written once, and read by range.
//!
//! A request has the priority of the thread that starts it, and runs while that thread goes on.

mod admission;
mod backend;
mod backoff;
mod check;
mod config;
mod inventory;
mod priority;
mod runner;
mod sender;
mod stale;

use std::ops::Range;
use std::sync::{Arc, mpsc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use object_store::prefix::PrefixStore;

pub use check::check_bucket;
pub use config::BucketConfig;
pub use inventory::{Listed, Named};
pub use priority::Priority;

use super::format::object::Object;
use super::{StoreError, fleet};
use crate::ids::FleetId;
use backend::{Backend, Page, path};
use config::Target;
use runner::Runner;
use stale::{Clearing, Stale};

/// Objects are deleted one to a request, which is all that some providers allow.
const PARALLEL_DELETES: usize = 32;

#[derive(Clone)]
pub struct Bucket {
    backend: Arc<Backend>,
    runner: Arc<Runner>,
}

/// A request that is under way.
#[must_use]
pub struct Pending<T>(mpsc::Receiver<Result<T, StoreError>>);

impl<T> Pending<T> {
    pub fn wait(self) -> Result<T, StoreError> {
        self.0.recv().expect("a request ends with an answer")
    }
}

impl BucketConfig {
    /// A plain client, for a place that is not a store.
    pub fn objects(&self) -> Result<Arc<dyn object_store::ObjectStore>, StoreError> {
        Ok(match self.target()? {
            Target::S3(s3) => Arc::new(PrefixStore::new(s3.patient_client()?, s3.prefix)),
            Target::Directory(_) => Backend::connect(self)?.objects,
        })
    }
}

impl Bucket {
    /// Checks the settings and creates a directory that is absent, but sends no request.
    pub fn connect(config: &BucketConfig) -> Result<Self, StoreError> {
        let backend = Backend::connect(config)?;
        let runner = Runner::start()
            .map_err(|error| backend.unavailable(format!("cannot start its threads: {error}")))?;
        Ok(Self {
            backend: Arc::new(backend),
            runner: Arc::new(runner),
        })
    }

    /// A bucket that makes one attempt at each request, with no queue, deadline or sleep. A request
    /// runs on the thread that starts it, for as long as it does not return `Pending`.
    #[cfg(test)]
    pub fn over(objects: Arc<dyn object_store::ObjectStore>) -> Self {
        Self {
            backend: Arc::new(Backend::over("memory:".into(), objects)),
            runner: Arc::new(Runner::inline()),
        }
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
        self.start(|backend, priority| async move { backend.get(priority, object).await })
    }

    pub(super) fn get_range(&self, object: Object, range: Range<u64>) -> Pending<Bytes> {
        self.start(
            |backend, priority| async move { backend.get_range(priority, object, range).await },
        )
    }

    pub(super) fn put(&self, object: Object, bytes: Bytes) -> Pending<()> {
        self.start(|backend, priority| async move { backend.put(priority, object, bytes).await })
    }

    pub(super) fn delete(&self, objects: Vec<Object>) -> Pending<()> {
        self.start(|backend, priority| async move {
            let backend = &backend;
            let delete = |object| async move { backend.delete(priority, &path(object)).await };
            let objects = stream::iter(objects).map(Ok);
            objects
                .try_for_each_concurrent(PARALLEL_DELETES, delete)
                .await
        })
    }

    /// The paths of the few objects in a folder.
    pub(super) fn paths_under(&self, folder: Object) -> Result<Vec<String>, StoreError> {
        let (mut paths, mut token) = (Vec::new(), None);
        loop {
            let objects;
            (objects, token) = self.list(folder.to_string(), token).wait()?;
            paths.extend(objects.into_iter().map(|object| object.location.into()));
            if token.is_none() {
                return Ok(paths);
            }
        }
    }

    /// Runs a request to another service beside the bucket's, where waiting takes no thread.
    pub(super) fn run<T: Send + 'static>(
        &self,
        request: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    ) -> Pending<T> {
        self.start(|_, _| request)
    }

    fn list(&self, folder: String, token: Option<String>) -> Pending<Page> {
        self.start(|backend, priority| async move { backend.list(priority, &folder, token).await })
    }

    fn clear_stale(&self, older_than: Timestamp, dry_run: bool) -> Pending<Stale> {
        self.start(|backend, priority| async move {
            let clearing = Clearing {
                backend: &backend,
                priority,
                older_than,
                dry_run,
            };
            clearing.run().await
        })
    }

    /// Runs blocking work for an async caller.
    pub(super) async fn unblock<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.runner.unblock(work).await
    }

    /// The size of each read so far.
    #[cfg(test)]
    pub(super) fn fetched(&self) -> Vec<u64> {
        self.backend.fetched.lock().clone()
    }

    fn start<T, F>(&self, request: impl FnOnce(Arc<Backend>, Priority) -> F) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        let request = request(self.backend.clone(), Priority::current());
        let (answer, pending) = mpsc::sync_channel(1);
        self.runner.spawn(async move {
            // Nobody listens if the caller has already failed for another reason.
            let _ = answer.send(request.await);
        });
        Pending(pending)
    }
}
