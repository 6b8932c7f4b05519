//! The information that a plan has about other nodes. The `distributed` module runs plans on them.

use std::sync::Arc;

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SessionState;
use datafusion_distributed::Worker;
use keelstore_core::Error;
use keelstore_engine::Engine;
use url::Url;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeAddress {
    pub node: String,
    pub address: String,
}

impl NodeAddress {
    /// Returns the node's URL. Its scheme has no default port, so parsing leaves the address
    /// unchanged.
    pub fn url(&self) -> Result<Url> {
        let url = Url::parse(&format!("node://{}", self.address));
        url.map_err(|error| outage(Error::unavailable(format!("{}: {error}", self.address))))
    }
}

/// Converts an error to an I/O error, which stays retryable when it is sent between nodes. A
/// Keelstore error would arrive as plain text.
pub(crate) fn outage(error: Error) -> DataFusionError {
    DataFusionError::IoError(std::io::Error::other(error.message))
}

pub(crate) struct Cluster {
    pub engine: Arc<Engine>,
    pub own: NodeAddress,
    pub worker: Worker,
    /// The session whose planner cuts plans into stages.
    pub session: SessionState,
}
