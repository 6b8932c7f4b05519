//! Moves and previews sources, and reports their status.

use std::sync::Arc;

use futures::future::join_all;
use keelstore_catalog::{CatalogChange, SourceState};
use keelstore_core::{Error, ErrorKind, Result};

use super::{Engine, EngineState};
use crate::source::{Preview, ResetTo, Source, SourceStatus, reset};

impl EngineState {
    /// The error for a source that does not exist. A replica table may still carry one of that name.
    pub(super) async fn missing_source(&self, name: &str) -> Error {
        let all = self.running.lock().definitions.clone();
        for copy in &all.replications {
            let cursor = self.node.world.catalog.replication_cursor(copy.id).await;
            let applied = cursor.ok().and_then(|(cursor, _)| cursor.applied);
            if applied.is_some_and(|applied| applied.sources.iter().any(|it| it.name == name)) {
                return Error::invalid(format!(
                    "source {name:?} follows its original until replication {:?} is promoted",
                    copy.name
                ));
            }
        }
        Error::not_found("source", name)
    }
}

impl Engine {
    async fn all_sources(&self) -> Result<Vec<Arc<Source>>> {
        self.inner.reconcile().await?;
        Ok(self.inner.running.lock().sources.values().map(|(source, _)| source.clone()).collect())
    }

    async fn source(&self, name: &str) -> Result<Arc<Source>> {
        let found = self.all_sources().await?.into_iter().find(|source| source.record.name == name);
        match found {
            Some(source) => Ok(source),
            None => Err(self.inner.missing_source(name).await),
        }
    }

    /// Moves a source's cursor. A source that has failed or finished then runs again.
    pub async fn reset_source(&self, name: &str, to: ResetTo, force: bool) -> Result<()> {
        let source = self.source(name).await?;
        let mut record = source.record.clone();
        let mut reset = reset(&self.inner.node, &mut record.definition, to).await?;
        reset.may_go_back = force || !source.table.schema().counts_repeats();
        if record.state != SourceState::Paused {
            record.state = SourceState::Running;
        }
        self.inner.change(CatalogChange::AlterSource(record, Some(reset))).await
    }

    /// Shows the events that the source's next records would become. Nothing is committed.
    pub async fn preview_source(&self, name: &str, limit: usize) -> Result<Preview> {
        self.source(name).await?.preview(limit).await
    }

    pub async fn sources(&self) -> Result<Vec<SourceStatus>> {
        let sources = self.all_sources().await?;
        let mut statuses = join_all(sources.iter().map(|source| source.status())).await;
        // A conflict means that the source was dropped meanwhile.
        statuses.retain(|status| {
            !status.as_ref().is_err_and(|error| error.kind == ErrorKind::Conflict)
        });
        for copy in self.replications().await? {
            let of = |source| Ok(SourceStatus::of_carried(source, copy.table.clone()));
            statuses.extend(copy.sources.into_iter().map(of));
        }
        statuses.into_iter().collect()
    }
}
