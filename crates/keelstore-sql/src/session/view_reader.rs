//! Reads live views for their sinks.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures::TryStreamExt;
use keelstore_catalog::SinkRecord;
use keelstore_core::{Error, Position, Result, TableId};
use keelstore_engine::{ReadView, ViewReader, ViewState};
use keelstore_formats::ViewRows;

use super::Sql;
use crate::client::Client;
use crate::common::presentation::Presentation;
use crate::parser::{show_stored_name, stored_query};

/// A sink keeps a view's rows in memory, and has several copies while it compares them.
const MEMORY_SHARE: u64 = 32;

#[async_trait]
impl ViewReader for Sql {
    async fn read(
        &self,
        sink: &SinkRecord,
        past: Option<&BTreeMap<TableId, Position>>,
    ) -> Result<ViewState> {
        let names = match past {
            Some(positions) => Arc::new(self.engine.names_at(positions).await?),
            None => self.engine.names(),
        };
        let name = names
            .source_of(sink)
            .ok_or_else(|| Error::invalid("its view has been dropped"))?
            .clone();
        let query =
            stored_query(&format!("SELECT * FROM {}", show_stored_name(&names.objects, &name)))?;
        let (view, bytes_max) = (ReadView::default(), self.engine.memory().limit() / MEMORY_SHARE);
        let planner = self
            .sources(&Client::for_the_server(&self.engine, &self.shared, None), names)
            .planner(view.clone());
        let (mut rows, mut batches, mut bytes) =
            (planner.run(&query, Presentation::Text).await?, Vec::new(), 0);
        while let Some(batch) = rows.batches.try_next().await? {
            bytes += batch
                .columns()
                .iter()
                .map(|it| it.to_data().get_slice_memory_size().unwrap_or(0) as u64)
                .sum::<u64>();
            if bytes > bytes_max {
                return Err(Error::past_limit(format!(
                    "view {name:?} takes more than 1/{MEMORY_SHARE} of --memory, which is the limit for a sink"
                )));
            }
            batches.push(batch);
        }
        let positions = view.positions();
        if past.is_some() && !positions.is_empty() {
            return Err(Error::invalid("one of its tables has been replaced"));
        }
        Ok(ViewState { name, rows: ViewRows::new(&rows.schema, &batches)?, positions })
    }
}
