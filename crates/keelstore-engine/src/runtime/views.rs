//! How a sink reads a live view. That takes SQL, which is built on top of the engine.

use std::collections::BTreeMap;

use async_trait::async_trait;
use keelstore_catalog::SinkRecord;
use keelstore_core::{Position, Result, TableId};
use keelstore_formats::ViewRows;

pub struct ViewState {
    pub name: String,
    pub rows: ViewRows,
    /// Where each of its tables was read.
    pub positions: BTreeMap<TableId, Position>,
}

#[async_trait]
pub trait ViewReader: Send + Sync {
    /// Reads a sink's view, now or at past positions of its tables.
    async fn read(
        &self,
        sink: &SinkRecord,
        past: Option<&BTreeMap<TableId, Position>>,
    ) -> Result<ViewState>;
}
