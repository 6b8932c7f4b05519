//! Runs CREATE, ALTER, FLUSH and DROP SINK.

use keelstore_catalog::{ObjectKind, SinkRecord, SinkState, SinkView, temporary_owner};
use keelstore_core::{Error, Result, TableId};
use keelstore_engine::Transaction;

use crate::ddl::define;
use crate::parser::{Name, SinkStatement};
use crate::planner::query::Planner;

pub(super) async fn run(
    planner: &Planner,
    work: &mut Transaction,
    statement: SinkStatement,
) -> Result<()> {
    let engine = &planner.names.client.engine;
    let exists = |name: &str| planner.path().defined.objects.get(ObjectKind::Sink, name).is_some();
    match statement {
        SinkStatement::Create { name, if_not_exists: true, .. } if exists(&name) => Ok(()),
        SinkStatement::Create { name, from, is_iceberg, options, .. } => {
            let (table, view, columns) = source(planner, &from, is_iceberg)?;
            let sink = define::sink(table, view, is_iceberg, &options)?;
            if let Some(missing) =
                sink.view.iter().flat_map(|it| &it.key).find(|it| !columns.contains(it))
            {
                return Err(Error::not_found("column", missing).at("key"));
            }
            engine.create_sink(&name, sink).await
        }
        SinkStatement::Pause { name, is_paused } => {
            let set = |sink: &mut SinkRecord| {
                sink.state = if is_paused { SinkState::Paused } else { SinkState::Running };
                Ok(())
            };
            engine.alter_sink(&name, set).await
        }
        SinkStatement::Set { name, options } => {
            engine.alter_sink(&name, |sink| define::alter_sink(sink, &options)).await
        }
        SinkStatement::Resync(name) => {
            let resync = |sink: &mut SinkRecord| {
                sink.resyncs += 1;
                if sink.state != SinkState::Paused {
                    sink.state = SinkState::Running;
                }
                Ok(())
            };
            engine.alter_sink(&name, resync).await
        }
        SinkStatement::Flush(name) => engine.flush_sink(&name).await,
        SinkStatement::Drop { name, if_exists } if !exists(&name) => {
            if if_exists {
                Ok(())
            } else {
                Err(Error::not_found("sink", &name))
            }
        }
        SinkStatement::Drop { name, .. } => work.set_object(ObjectKind::Sink, &name, None),
    }
}

/// A table, or a live view with whether its key is known, and with the names of its columns.
type Source = (TableId, Option<(SinkView, bool)>, Vec<String>);

fn source(planner: &Planner, from: &Name, is_iceberg: bool) -> Result<Source> {
    let (path, defined) = (planner.path(), &planner.path().defined);
    let stored = path.find(from, |it| defined.has_relation(it));
    let Some((name, view)) = stored.and_then(|name| defined.live_views.get_key_value(&name)) else {
        let table = path.table(from)?;
        return match temporary_owner(table.name()) {
            Some(_) => Err(Error::unsupported("a temporary table cannot have a sink")),
            None => Ok((table.id(), None, Vec::new())),
        };
    };
    let own = view.definition();
    if is_iceberg || !own.has_rollup {
        return Err(Error::unsupported(
            "a live view can have only a Kafka sink, and only if it has an aggregate; a view that has the option refresh can have any",
        ));
    } else if view.table.schema().history.is_zero() {
        return Err(Error::invalid(format!(
            "a view's sink needs the history of table {:?} after a restart; ALTER TABLE … SET (history = '1 day') starts one",
            view.table.name()
        )));
    }
    let (columns, key) = planner.binder().columns_and_key(name, view)?;
    let (query, zone, is_key_known) = (own.query.clone(), own.zone.clone(), key.is_some());
    Ok((
        view.table.id(),
        Some((SinkView { query, zone, key: key.unwrap_or_default() }, is_key_known)),
        columns,
    ))
}
