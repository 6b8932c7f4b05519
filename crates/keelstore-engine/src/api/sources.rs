//! Creates, alters and drops sources, and reports their status.

use std::sync::Arc;

use futures::future::join_all;
use keelstore_catalog::{CatalogChange, SourceCursor, SourceDefinition, SourceState};
use keelstore_core::{Error, ErrorKind, Result};

use super::{Engine, check_name};
use crate::source::{Preview, ResetTo, Source, SourceStatus, first_cursor, prepare, reset};

impl Engine {
    pub async fn create_source(
        &self,
        name: &str,
        table: &str,
        mut definition: SourceDefinition,
        state: SourceState,
    ) -> Result<()> {
        check_name(name)?;
        let (world, table) = (self.world(), self.table(table)?);
        table.check_writable()?;
        prepare(world, table.schema(), &mut definition).await?;
        let cursor: SourceCursor = first_cursor(world, &mut definition).await?;
        let (name, table) = (name.to_owned(), table.id());
        self.change(CatalogChange::CreateSource { name, table, definition, state, cursor }).await
    }

    async fn all_sources(&self) -> Result<Vec<Arc<Source>>> {
        self.inner.reconcile().await?;
        Ok(self.inner.running.lock().sources.values().map(|(source, _)| source.clone()).collect())
    }

    async fn source(&self, name: &str) -> Result<Arc<Source>> {
        let found = self.all_sources().await?.into_iter().find(|source| source.record.name == name);
        if let Some(source) = found {
            return Ok(source);
        }
        let mut copies = self.replications().await?.into_iter();
        match copies.find(|copy| copy.sources.iter().any(|source| source.name == name)) {
            Some(copy) => Err(Error::invalid(format!(
                "source {name:?} follows its original until replication {:?} is promoted",
                copy.name
            ))),
            None => Err(Error::not_found("source", name)),
        }
    }

    /// Alters a source. Once this returns, nothing that was read under the old settings can commit.
    pub async fn alter_source(
        &self,
        name: &str,
        alter: impl FnOnce(&mut SourceDefinition, &mut SourceState) -> Result<()>,
    ) -> Result<()> {
        let source = self.source(name).await?;
        let mut record = source.record.clone();
        alter(&mut record.definition, &mut record.state)?;
        if record.definition != source.record.definition {
            prepare(self.world(), source.table.schema(), &mut record.definition).await?;
        }
        self.change(CatalogChange::AlterSource(record, None)).await
    }

    /// Moves a source's cursor. A source that has failed or finished then runs again.
    pub async fn reset_source(&self, name: &str, to: ResetTo, force: bool) -> Result<()> {
        let source = self.source(name).await?;
        let mut record = source.record.clone();
        let mut reset = reset(self.world(), &mut record.definition, to).await?;
        reset.may_go_back = force || !source.table.schema().counts_repeats();
        if record.state != SourceState::Paused {
            record.state = SourceState::Running;
        }
        self.change(CatalogChange::AlterSource(record, Some(reset))).await
    }

    /// Shows the events that the source's next records would become. Nothing is committed.
    pub async fn preview_source(&self, name: &str, limit: usize) -> Result<Preview> {
        self.source(name).await?.preview(limit).await
    }

    pub async fn drop_source(&self, name: &str) -> Result<()> {
        self.change(CatalogChange::DropSource { id: self.source(name).await?.record.id }).await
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
