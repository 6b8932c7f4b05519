//! What an operator does to tables and sources.

use fastrand::Rng;
use keelstore_catalog::{FormatVersion, SourceDefinition, SourceState, Start};
use keelstore_core::{ErrorKind, Result, TableDefinition};
use keelstore_engine::ResetTo;
use keelstore_formats::OnError;

use super::Operation;
use crate::plan::TablePlan;
use crate::run::reach;
use crate::workload::altered;
use crate::{Client, Rare};

/// Creates a table and its source, unless they exist already.
pub(super) fn create(client: Client, table: &TablePlan) -> Operation {
    let (name, schema, source) = (table.name.clone(), table.schema.clone(), table.source.clone());
    let may_exist = |result: Result<()>| match result {
        Err(error) if error.kind == ErrorKind::AlreadyExists => Ok(()),
        result => result,
    };
    Box::pin(async move {
        let definition = schema.definition().clone();
        let is_in_a_transaction = client.process.sim.random.lock().u8(..4) == 0;
        let created = match is_in_a_transaction {
            true => {
                client.engine.transact(async |it| it.create_table(&name, definition).await).await
            }
            false => client.engine.create_table(&name, definition).await,
        };
        may_exist(client.told("CREATE TABLE", created))?;
        let Some(source) = source else { return Ok(()) };
        let created = client
            .engine
            .transact(async |it| it.create_source(&name, &name, source, SourceState::Running).await)
            .await;
        may_exist(client.told("CREATE SOURCE", created))
    })
}

/// Sets a source's state. A failed source is also told to skip bad records, since one of those may
/// have stopped it.
pub(super) async fn set_state(client: Client, source: String, next: SourceState) -> Result<()> {
    let alter = |definition: &mut SourceDefinition, state: &mut SourceState| {
        if let SourceState::Failed(_) = std::mem::replace(state, next) {
            definition.input.on_error = OnError::Skip;
        }
        Ok(())
    };
    client.told(
        "ALTER SOURCE",
        client.engine.transact(async |it| it.alter_source(&source, alter).await).await,
    )
}

pub(super) async fn set_read_only(client: Client, table: String, read_only: bool) -> Result<()> {
    if client.engine.table(&table)?.schema().read_only == read_only {
        return Ok(());
    }
    client.alter(&table, |table| TableDefinition { read_only, ..table.definition().clone() }).await
}

pub(super) fn alter(client: Client, table: &TablePlan, mut random: Rng) -> Operation {
    let (name, shape, now) = (table.name.clone(), table.shape.clone(), client.engine.now());
    let is_past_format_1 = client.engine.world().catalog.write_version() > FormatVersion::V1;
    Box::pin(async move {
        client
            .alter(&name, |table| altered(&mut random, table, &shape, now, is_past_format_1))
            .await
    })
}

pub(super) fn reset(client: Client, table: &TablePlan, random: &mut Rng) -> Operation {
    let partitions = client.process.sim.topics.state(&table.name).partitions;
    let to = match random.u8(..if table.reads_files() { 1 } else { 4 }) {
        0 => ResetTo::Start(Start::Earliest),
        1 => ResetTo::Start(Start::Latest),
        _ => {
            let one = random.choice(partitions).map(|(p, bounds)| (p, random.i64(0..=bounds.end)));
            ResetTo::Offsets(one.into_iter().collect())
        }
    };
    let (name, force) = (table.name.clone(), random.bool());
    Box::pin(async move {
        let reset = client.engine.reset_source(&name, to, force).await;
        if reset.as_ref().is_err_and(|error| !force && error.message.contains("add FORCE")) {
            reach(Rare::ResetRefusedWithoutForce);
            return reset;
        }
        client.told("RESET", reset)
    })
}
