//! CREATE and REFRESH MATERIALIZED VIEW. A refresh replaces a view's rows and records its time in one commit.

use datafusion::logical_expr::LogicalPlan;
use keelstore_core::{Materialization, Result, TableDefinition};

use crate::client::Transaction;
use crate::ddl::materialized::{self, Created};
use crate::ddl::ownership;
use crate::dml::write;
use crate::exec::plan;
use crate::parser::CreateMaterialized;
use crate::planner::query::Planner;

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
        let (columns, rows) = planner.binder().refreshed(&name, view, None)?;
        let mut definition =
            TableDefinition { materializes: Some(view.clone()), ..TableDefinition::new(columns) };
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
    let view = definition.materializes.take().expect("it is a materialized view");
    transaction.work.truncate(&table).await?;
    if !is_without_rows {
        let (_, rows) = planner.binder().refreshed(name, &view, Some(&definition.columns))?;
        write::fill(planner, transaction, &table, rows).await?;
    }
    let refreshed_at = (!is_without_rows).then(|| planner.now().instant);
    definition.materializes = Some(Materialization { refreshed_at, error: None, ..view });
    transaction.work.alter_table(&table, definition).await
}
