//! Single requests to the bucket, and what their failures mean.
//!
//! An object is reported missing or truncated only when the bucket itself is plainly there.
//! Anything less certain is an outage, which callers wait out.

use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Error, ObjectStore, ObjectStoreExt};
use tokio::time::{sleep, timeout};

use super::config::{BucketConfig, Target};
use crate::store::StoreError;
use crate::store::format::object::Object;
use crate::store::metrics::METRICS;

/// How long a request may take before the bucket is probed, and how long the probe may take.
const PATIENCE: Duration = Duration::from_secs(5);

/// A transfer slower than this, in bytes a second, is taken to be stuck.
const SLOWEST_RATE: u64 = 128 << 10;

pub struct Backend {
    pub url: String,
    objects: Box<dyn ObjectStore>,
    pub directory: Option<PathBuf>,
    /// Whether the fleet object has been seen, so that a directory without it has gone away.
    claimed: AtomicBool,
    #[cfg(test)]
    pub fetched: parking_lot::Mutex<Vec<u64>>,
}

impl Backend {
    pub fn connect(config: &BucketConfig) -> Result<Self, StoreError> {
        let (objects, directory): (Box<dyn ObjectStore>, _) = match config.target()? {
            Target::S3(s3) => (Box::new(PrefixStore::new(s3.client()?, s3.prefix)), None),
            Target::Directory(dir) => {
                let files = open_directory(&dir).map_err(|cause| {
                    let dir = dir.display();
                    StoreError::Config(format!("cannot use the store directory {dir}: {cause}"))
                })?;
                (Box::new(files), Some(dir))
            }
        };
        Ok(Self {
            url: config.url.clone(),
            objects,
            directory,
            claimed: AtomicBool::new(false),
            #[cfg(test)]
            fetched: Default::default(),
        })
    }

    pub async fn get(&self, object: Object) -> Result<Bytes, StoreError> {
        let path = path(object);
        let get = || async { self.objects.get(&path).await?.bytes().await };
        let bytes = self.read(object, 0, get).await?;
        if object == Object::Fleet {
            self.claimed.store(true, Ordering::Relaxed);
        }
        Ok(bytes)
    }

    /// Returns exactly the bytes of `range`, or an error.
    pub async fn get_range(&self, object: Object, range: Range<u64>) -> Result<Bytes, StoreError> {
        let (path, wanted) = (path(object), range.end - range.start);
        let truncated = |len| StoreError::Truncated {
            object,
            len,
            needed: range.end,
        };
        let get = || self.objects.get_range(&path, range.clone());
        match self.read(object, wanted, get).await {
            Ok(bytes) if bytes.len() as u64 == wanted => Ok(bytes),
            Ok(bytes) => Err(truncated(range.start + bytes.len() as u64)),
            // A range that starts past the end fails just as an outage does.
            Err(error) if error.is_transient() => match self.len(object, PATIENCE / 5).await {
                Some(Ok(len)) if len < range.end => Err(truncated(len)),
                _ => Err(error),
            },
            Err(error) => Err(error),
        }
    }

    pub async fn put(&self, object: Object, bytes: Bytes) -> Result<(), StoreError> {
        let (path, len) = (path(object), bytes.len() as u64);
        let put = async {
            // Before, or the write would recreate a vanished directory; after, because a write
            // into a directory that was swapped meanwhile is not in the store.
            self.check_directory().await?;
            let result = self.objects.put(&path, bytes.into()).await;
            self.check_directory().await?;
            result.map_err(|error| match self.classify(object, error) {
                StoreError::Missing(_) => self.unavailable("it does not exist"),
                error => error,
            })
        };
        self.request("put", len, put).await?;
        METRICS.uploaded_bytes.inc_by(len);
        Ok(())
    }

    /// Tries once, since whatever stays is only garbage.
    pub async fn discard(&self, object: Object) {
        let _ = tokio::time::timeout(PATIENCE, self.objects.delete(&path(object))).await;
    }

    async fn read<F: Future<Output = Result<Bytes, Error>>>(
        &self,
        object: Object,
        len: u64,
        get: impl Fn() -> F,
    ) -> Result<Bytes, StoreError> {
        let read = async {
            let mut result = get().await;
            if self.directory.is_some() && matches!(result, Err(Error::NotFound { .. })) {
                self.check_directory().await?;
                // The directory may have come back between the read and the check.
                result = get().await;
                self.check_directory().await?;
            }
            result.map_err(|error| self.classify(object, error))
        };
        let bytes = self.request("get", len, read).await?;
        METRICS.fetched_bytes.inc_by(bytes.len() as u64);
        #[cfg(test)]
        self.fetched.lock().push(bytes.len() as u64);
        Ok(bytes)
    }

    async fn request<T>(
        &self,
        op: &str,
        len: u64,
        request: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        METRICS.requests.with_label_values(&[op]).inc();
        let deadline = 2 * PATIENCE + Duration::from_secs(len / SLOWEST_RATE);
        let result = tokio::select! {
            result = request => result,
            _ = timeout(deadline, self.fallen_silent()) => Err(self.unavailable("it does not answer")),
        };
        // A new bucket's lack of a fleet object is an answer, not a failure.
        if !matches!(result, Ok(_) | Err(StoreError::Missing(Object::Fleet))) {
            METRICS.request_errors.with_label_values(&[op]).inc();
        }
        result
    }

    /// Tells a dead bucket from a slow link, on which a whole pack may rightly take minutes.
    async fn fallen_silent(&self) {
        loop {
            sleep(PATIENCE).await;
            if self.len(Object::Fleet, PATIENCE).await.is_none() {
                return;
            }
        }
    }

    /// `None` if no answer comes in time.
    async fn len(&self, object: Object, wait: Duration) -> Option<Result<u64, Error>> {
        METRICS.requests.with_label_values(&["head"]).inc();
        let answer = timeout(wait, self.objects.head(&path(object))).await.ok();
        if !matches!(answer, Some(Ok(_))) {
            METRICS.request_errors.with_label_values(&["head"]).inc();
        }
        answer.map(|answer| answer.map(|meta| meta.size))
    }

    /// An unmounted file system leaves an empty directory, so the fleet object is the witness.
    async fn check_directory(&self) -> Result<(), StoreError> {
        let Some(mut witness) = self.directory.clone() else {
            return Ok(());
        };
        if self.claimed.load(Ordering::Relaxed) {
            witness.push(Object::Fleet.to_string());
        }
        match tokio::fs::metadata(&witness).await {
            Ok(_) => Ok(()),
            Err(error) => Err(self.unavailable(format!("{}: {error}", witness.display()))),
        }
    }

    fn classify(&self, object: Object, error: Error) -> StoreError {
        let cause = describe(&error);
        let cause = s3_reason(&cause).unwrap_or(cause);
        match error {
            Error::NotFound { .. } if cause.contains("NoSuchBucket") => {
                self.unavailable("it does not exist")
            }
            Error::NotFound { .. } => StoreError::Missing(object),
            Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => StoreError::Denied {
                bucket: self.url.clone(),
                object,
                cause,
            },
            _ => self.unavailable(cause),
        }
    }

    pub fn unavailable(&self, cause: impl Into<String>) -> StoreError {
        StoreError::Unavailable {
            bucket: self.url.clone(),
            cause: cause.into(),
        }
    }
}

fn path(object: Object) -> Path {
    object.to_string().into()
}

fn open_directory(dir: &std::path::Path) -> std::io::Result<LocalFileSystem> {
    let created = dir.ancestors().take_while(|dir| !dir.exists()).count();
    fs::create_dir_all(dir)?;
    for parent in dir.ancestors().skip(1).take(created) {
        File::open(parent)?.sync_all()?;
    }
    Ok(LocalFileSystem::new_with_prefix(dir)?.with_fsync(true))
}

/// An error with its innermost cause, such as "Connection refused", which HTTP clients leave out.
pub fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    let (text, innermost) = (
        error.to_string(),
        causes.last().unwrap_or(error).to_string(),
    );
    if text.contains(&innermost) {
        text
    } else {
        format!("{text}: {innermost}")
    }
}

/// The code and message of an S3 error document that `text` quotes, without the XML around them.
fn s3_reason(text: &str) -> Option<String> {
    let element = |name| {
        let (_, rest) = text.split_once(&format!("<{name}>"))?;
        Some(rest.split_once('<')?.0)
    };
    Some(format!("{}: {}", element("Code")?, element("Message")?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_s3_reply_is_told_in_one_line_and_only_a_missing_key_is_a_missing_object() {
        let dir = tempfile::tempdir().unwrap();
        let config = BucketConfig {
            url: format!("file://{}", dir.path().display()),
            ..BucketConfig::default()
        };
        let backend = Backend::connect(&config).unwrap();
        let reply =
            |code| format!("<?xml?>\n<Error><Code>{code}</Code><Message>No.</Message>").into();
        let classify = |error| backend.classify(Object::Fleet, error);
        let not_found = |code| Error::NotFound {
            path: String::new(),
            source: reply(code),
        };
        assert!(matches!(
            classify(not_found("NoSuchKey")),
            StoreError::Missing(_)
        ));
        assert!(classify(not_found("NoSuchBucket")).is_transient());

        let throttled = classify(Error::Generic {
            store: "S3",
            source: reply("SlowDown"),
        });
        assert!(throttled.is_transient());
        assert!(
            throttled
                .to_string()
                .ends_with("is unavailable: SlowDown: No.")
        );
    }
}
