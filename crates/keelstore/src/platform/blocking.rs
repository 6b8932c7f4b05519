//! Runs blocking calls, to librdkafka and the file system, outside the async runtime's threads.

use keelstore_core::{Error, Result};
use tokio::task::spawn_blocking;

pub async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    spawn_blocking(call).await.unwrap_or_else(|error| Err(Error::unavailable(error.to_string())))
}
