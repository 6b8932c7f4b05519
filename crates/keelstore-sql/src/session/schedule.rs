//! Refreshes the views that have an interval. The leader does that, one view at a time.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use keelstore_catalog::Securable;
use keelstore_core::{Error, Materialization, Micros, Result, TableId};
use keelstore_engine::Table;

use super::Sql;
use crate::client::Client;
use crate::parser::{Params, show_stored_name};

const TICK: Duration = Duration::from_millis(200);
/// A refresh that has failed is tried again after its interval, or after this long.
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);
const ERROR_BYTES_MAX: usize = 1024;

impl Sql {
    /// It never returns.
    pub async fn refresh_on_schedule(&self) {
        let mut failed_at = HashMap::<TableId, Micros>::new();
        loop {
            let (names, now) = (self.engine.names(), self.engine.now());
            failed_at.retain(|_, at| *at > now.before(RETRY_PAUSE_MAX));
            let is_due = |(table, view): &(&Arc<Table>, &Materialization)| {
                let is_old =
                    |at: Micros| view.interval.is_some_and(|interval| at <= now.before(interval));
                view.interval.is_some()
                    && table.can_be_altered()
                    && view.refreshed_at.is_none_or(is_old)
                    && failed_at.get(&table.id()).copied().is_none_or(is_old)
            };
            let last_try = |(table, view): &(&Arc<Table>, &Materialization)| {
                view.refreshed_at.max(failed_at.get(&table.id()).copied())
            };
            let next =
                names.refreshed_views().filter(is_due).min_by_key(last_try).map(|it| it.0.clone());
            let Some(table) = next.filter(|_| self.engine.is_leader()) else {
                drop(names);
                tokio::time::sleep(TICK).await;
                continue;
            };
            let owner = &names.objects.privileges(&Securable::Table(table.id())).owner;
            let (client, name) = (
                Client::for_the_server(&self.engine, &self.shared, owner.as_deref()),
                show_stored_name(&names.objects, table.name()),
            );
            if let Err(error) = self
                .execute(&client, &format!("REFRESH MATERIALIZED VIEW {name}"), Params::NONE)
                .await
            {
                tracing::warn!(
                    view = table.name(),
                    error = error.message,
                    "a scheduled refresh has failed"
                );
                failed_at.insert(table.id(), self.engine.now());
                // If this fails too, the next attempt records its own error.
                let _ = self.record_failure(&table, &error).await;
            }
        }
    }

    async fn record_failure(
        &self,
        table: &Arc<Table>,
        Error { message, .. }: &Error,
    ) -> Result<()> {
        let (mut definition, mut work) =
            (table.schema().definition().clone(), self.engine.transaction());
        let error = Some(message[..message.floor_char_boundary(ERROR_BYTES_MAX)].to_owned());
        let Some(view) = definition.materializes.as_mut().filter(|view| view.error != error) else {
            return Ok(());
        };
        view.error = error;
        work.alter_table(table, definition).await?;
        work.commit().await
    }
}
