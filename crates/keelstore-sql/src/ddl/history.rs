//! RESTORE TABLE … AS OF, and UNDROP TABLE.

use keelstore_catalog::{Securable, stored_name};
use keelstore_core::{Error, Result, TableDefinition};
use keelstore_engine::Transaction;

use super::{define, indexes, ownership, relations};
use crate::parser::{Name, Options};
use crate::planner::query::Planner;
use datafusion::sql::sqlparser::ast::Expr;

/// Returns what to tell the client.
pub(crate) async fn restore(
    planner: &Planner,
    work: &mut Transaction,
    (table, from): (&Name, &Name),
    moment: &Expr,
    options: &Options,
) -> Result<Option<String>> {
    let path = planner.path();
    let from = path.table(from)?;
    let past = planner.names.past.get(&from, moment)?;
    if path.table(table).is_ok_and(|it| it.id() == from.id()) {
        if !options.is_empty() {
            return Err(Error::invalid("a restore in place takes no options"));
        }
        work.restore_in_place(&from, &past).await?;
        let all = work.definitions()?;
        let sources = Vec::from_iter(
            all.sources
                .iter()
                .filter(|it| it.table == from.id())
                .map(|it| format!("{:?}", it.name)),
        );
        return Ok((!sources.is_empty()).then(|| {
            format!(
                "these sources have gone back too, and are paused until ALTER SOURCE … RESUME: {}",
                sources.join(", ")
            )
        }));
    }
    let mut definition = TableDefinition {
        shards: from.shards(),
        replicas: from.schema().replicas,
        row_security: from.schema().row_security.clone(),
        ..past.schema().afresh()
    };
    indexes::rename_copies(path, &table.own, &mut definition);
    for (name, value) in options {
        match name.as_str() {
            "shards" => define::set_option(&mut definition, name, value)?,
            _ => define::alter_option(&mut definition, name, value)?,
        }
    }
    let name = path.place(table)?;
    relations::make_room(&planner.names.access, work, &name)?;
    work.restore_as(&name, definition, &past).await?;
    ownership::adopt(planner, work, &name).map(|()| None)
}

pub(crate) async fn undrop(planner: &Planner, table: &Name, to: Option<&Name>) -> Result<()> {
    let (engine, path, access) =
        (&planner.names.client.engine, planner.path(), &planner.names.access);
    let dropped = engine.dropped_tables();
    // Its schema may be gone.
    let in_full = || Some(stored_name(table.schema.as_ref()?, &table.own));
    let name = path
        .find(table, |name| dropped.iter().any(|it| it.name == name))
        .or_else(in_full)
        .unwrap_or_else(|| table.own.clone());
    let to = match to {
        None if table.schema.is_none() => name.clone(),
        to => path.lasting_place(to.unwrap_or(table))?,
    };
    if let Some(last) = dropped.iter().rfind(|it| it.name == name) {
        access.require_owner_of(
            &Securable::Table(last.record.id),
            &format!("the dropped table {name:?}"),
        )?;
        access.require_new_name(&to)?;
    }
    engine.undrop_table(&name, &to).await
}
