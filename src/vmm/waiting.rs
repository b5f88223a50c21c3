//! How the drivers wait: never endlessly, and never by blocking the async runtime.

use std::io;
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::VmError;

/// The guest's users wait through a pause, so it gives up early.
pub const PAUSE_DEADLINE: Duration = Duration::from_secs(20);
/// Anything else may touch memory that is still in the bucket.
pub const DEADLINE: Duration = Duration::from_secs(120);

pub async fn within<T>(
    waited: Duration,
    command: &'static str,
    work: impl Future<Output = Result<T, VmError>>,
) -> Result<T, VmError> {
    let stalled = VmError::Stalled { command, waited };
    timeout(waited, work).await.unwrap_or(Err(stalled))
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, VmError> + Send + 'static,
) -> Result<T, VmError> {
    let joined = spawn_blocking(work).await.map_err(io::Error::other);
    joined.map_err(VmError::host("finish a background task"))?
}
