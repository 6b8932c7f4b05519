//! Refreshes the views that have an interval. The leader does that, one view at a time for each owner.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use keelstore_catalog::Securable;
use keelstore_core::{Error, Materialization, Micros, Result, TableId};
use keelstore_engine::Table;

use super::Sql;
use crate::client::Client;
use crate::parser::{Params, show_stored_name, without_values};

const TICK: Duration = Duration::from_millis(200);
/// A refresh that has failed is tried again after its interval, or after this long.
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(60);
const ERROR_BYTES_MAX: usize = 1024;

impl Sql {
    /// It never returns.
    pub async fn refresh_on_schedule(&self) {
        let mut failed_at = HashMap::<TableId, Micros>::new();
        let (mut running, mut busy_owners) = (FuturesUnordered::new(), HashSet::new());
        loop {
            let (names, now) = (self.engine.names(), self.engine.now());
            failed_at.retain(|_, at| *at > now.before(RETRY_PAUSE_MAX));
            let owner_of = |table: &Table| {
                names.objects.privileges(&Securable::Table(table.id())).owner.clone()
            };
            let is_due = |(table, view): &(&Arc<Table>, &Materialization)| {
                let is_old =
                    |at: Micros| view.interval.is_some_and(|interval| at <= now.before(interval));
                view.interval.is_some()
                    && !busy_owners.contains(&owner_of(table))
                    && table.can_be_altered()
                    && view.refreshed_at.is_none_or(is_old)
                    && failed_at.get(&table.id()).copied().is_none_or(is_old)
            };
            let last_try = |(table, view): &(&Arc<Table>, &Materialization)| {
                view.refreshed_at.max(failed_at.get(&table.id()).copied())
            };
            let next =
                names.refreshed_views().filter(is_due).min_by_key(last_try).map(|it| it.0.clone());
            if let Some(table) = next.filter(|_| self.engine.is_leader()) {
                let (owner, name) =
                    (owner_of(&table), show_stored_name(&names.objects, table.name()));
                busy_owners.insert(owner.clone());
                running.push(async move {
                    (self.refresh_as(owner.as_deref(), &table, &name).await, owner, table.id())
                });
                continue;
            }
            drop(names);
            tokio::select! {
                Some((has_succeeded, owner, table)) = running.next() => {
                    busy_owners.remove(&owner);
                    failed_at.extend((!has_succeeded).then(|| (table, self.engine.now())));
                }
                () = tokio::time::sleep(TICK) => {}
            }
        }
    }

    /// Returns whether it has succeeded.
    async fn refresh_as(&self, owner: Option<&str>, table: &Arc<Table>, name: &str) -> bool {
        let client = Client::for_the_server(&self.engine, &self.shared, owner);
        let sql = format!("REFRESH MATERIALIZED VIEW {name}");
        let Err(error) = self.execute(&client, &sql, Params::NONE).await else { return true };
        tracing::warn!(
            view = table.name(),
            error = without_values(&error, &sql),
            "a scheduled refresh has failed"
        );
        // If this fails too, the next attempt records its own error.
        let _ = self.record_failure(table, &error).await;
        false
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
