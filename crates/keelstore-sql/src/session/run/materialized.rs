//! CREATE and REFRESH MATERIALIZED VIEW. A refresh replaces a view's rows and records its time in one commit.

use std::collections::BTreeSet;

use datafusion::logical_expr::LogicalPlan;
use keelstore_core::{Materialization, Result, TableDefinition};

use crate::client::Transaction;
use crate::ddl::materialized::{self, Created};
use crate::ddl::ownership;
use crate::dml::write;
use crate::exec::plan;
use crate::parser::CreateMaterialized;
use crate::planner::query::Planner;

/// Call it once the view's query is bound.
fn tables_read(planner: &Planner) -> Vec<Option<String>> {
    let mut names = BTreeSet::new();
    for table in planner.names.statement.tables() {
        names.insert(Some(table.name().to_owned()));
        names.extend(table.schema().materializes.iter().flat_map(|it| &it.read_from).cloned());
    }
    names.into_iter().collect()
}

/// Returns what to tell the client.
pub(super) async fn create(
    planner: &Planner,
    transaction: &mut Transaction,
    create: &CreateMaterialized,
) -> Result<String> {
    let name = planner.path().lasting_place(&create.name)?;
    if create.if_not_exists && planner.path().defined.has_relation(&name) {
        return Ok(format!("{name:?} already exists, so nothing was created"));
    }
    let created = materialized::create(planner, &mut transaction.work, &name, create).await?;
    if let Created::Refreshed(view) = &created {
        let (columns, rows) = planner.binder().first_refresh(&name, view)?;
        let view = Materialization { read_from: tables_read(planner), ..view.clone() };
        let mut definition =
            TableDefinition { materializes: Some(view), ..TableDefinition::new(columns) };
        // One shard keeps a short result in its order.
        if plan::any_step(&rows.steps, |step| matches!(step, LogicalPlan::Sort(_))) {
            definition.shards = 1;
        }
        materialized::set_options(&mut definition, &create.options)?;
        transaction.work.create_table(&name, definition).await?;
        if !create.is_without_rows {
            let table = transaction.work.table(&name)?.for_refresh();
            write::fill(planner, transaction, &table, rows).await?;
        }
    }
    ownership::adopt(planner, &mut transaction.work, &name)?;
    Ok(created.notice(&name))
}

pub(super) async fn refresh(
    planner: &Planner,
    transaction: &mut Transaction,
    name: &str,
    is_without_rows: bool,
) -> Result<()> {
    // A live view is never behind.
    let Some(table) = planner.path().defined.tables.get(name).map(|it| it.for_refresh()) else {
        return Ok(());
    };
    let mut definition = table.schema().definition().clone();
    let mut view = definition.materializes.take().expect("it is a materialized view");
    transaction.work.truncate(&table).await?;
    if !is_without_rows {
        let rows = planner.binder().refresh(name, &view, &definition.columns)?;
        view.read_from = tables_read(planner);
        write::fill(planner, transaction, &table, rows).await?;
    }
    let refreshed_at = (!is_without_rows).then(|| planner.now().instant);
    definition.materializes = Some(Materialization { refreshed_at, error: None, ..view });
    transaction.work.alter_table(&table, definition).await
}
