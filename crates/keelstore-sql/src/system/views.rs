//! The rows of `system.materialized_views`.

use std::sync::Arc;

use futures::{StreamExt, stream};
use keelstore_core::ColumnType::{BigInt, Text, TimestampTz};
use keelstore_core::{Materialization, Result, Value};
use keelstore_engine::{LiveViewOf, Names, NotReady, Table};

use super::{Page, Pages};
use crate::client::SearchPath;
use crate::common::rows::{Columns, count, text};
use crate::parser::show_duration;
use crate::planner::transform::SqlTransforms;

pub(super) const COLUMNS: &Columns = &[
    ("name", Text),
    ("kind", Text),
    ("state", Text),
    ("table_name", Text),
    ("bytes", BigInt),
    ("last_refresh", TimestampTz),
    ("refresh", Text),
    ("reason", Text),
    ("error", Text),
    ("definition", Text),
];

pub(super) fn rows(names: Arc<Names>) -> Pages {
    let (path, transforms) =
        (SearchPath::of_views(names.clone()), Arc::new(SqlTransforms::default()));
    let live = stream::iter(names.live_views.clone())
        .then(move |(name, view)| live_row(path.clone(), transforms.clone(), name, view));
    let refreshed: Vec<_> = names
        .refreshed_views()
        .map(|(table, own)| refreshed_row(table.clone(), own.clone()))
        .collect();
    live.chain(stream::iter(refreshed).then(|row| row)).boxed()
}

/// Returns the view's state and its size, or the error that keeps it from its rollup.
async fn live_state(view: &LiveViewOf) -> Result<(Result<&'static str>, u64)> {
    if !view.definition().has_rollup {
        return Ok((Ok("ready"), 0));
    }
    let (pinned, fingerprint) =
        (view.table.inspect().await?, view.table.schema().view_fingerprint(view.nth));
    let shards = pinned.describe().await?;
    let own = shards
        .iter()
        .filter_map(|shard| shard.rollups.iter().find(|it| it.fingerprint == fingerprint));
    let state = match pinned.catch_up(fingerprint, Vec::new()).await? {
        Ok(_) => Ok("ready"),
        Err(NotReady::Building) => Ok("building"),
        Err(NotReady::TooFarBehind) => Ok("behind"),
        Err(NotReady::Failed(error)) => Err(error),
    };
    Ok((state, own.map(|it| it.bytes).sum()))
}

async fn live_row(
    path: SearchPath,
    transforms: Arc<SqlTransforms>,
    name: String,
    view: LiveViewOf,
) -> Result<Page> {
    let (state, bytes) = live_state(&view)
        .await
        .map_or_else(|error| (Err(error), Value::Null), |it| (it.0, count(it.1)));
    let state = transforms.check_live_view(&path, &view).and(state);
    let (state, error) =
        state.map_or_else(|error| ("failed", text(error)), |state| (state, Value::Null));
    let (table, definition) = (text(view.table.name()), text(&path.defined.views[&name].query));
    Ok(vec![vec![
        text(name),
        text("live"),
        text(state),
        table,
        bytes,
        Value::Null,
        Value::Null,
        Value::Null,
        error,
        definition,
    ]])
}

async fn refreshed_row(table: Arc<Table>, view: Materialization) -> Result<Page> {
    let (bytes, error) = match super::tables::describe(&table).await {
        Ok((_, shards)) => (count(shards.iter().map(|it| it.row_bytes()).sum()), view.error),
        Err(error) => (Value::Null, Some(error.message)),
    };
    let state = match (&error, view.refreshed_at) {
        (Some(_), _) => "failed",
        (None, None) => "empty",
        (None, Some(_)) => "ready",
    };
    Ok(vec![vec![
        text(table.name()),
        text("refreshed"),
        text(state),
        Value::Null,
        bytes,
        view.refreshed_at.map_or(Value::Null, |at| Value::Integer(at.0)),
        view.interval.map(show_duration).map_or(Value::Null, text),
        text(view.reason),
        error.map_or(Value::Null, text),
        text(view.query),
    ]])
}
