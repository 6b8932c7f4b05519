//! The two schemas as tables of DataFusion, for a query that also names others.
//!
//! Filling them plans every view, and a view may name them. So planning only takes their columns.

use std::sync::{Arc, Weak};

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{MemTable, SchemaProvider, Session, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::fill::SHAPE;
use super::run;
use super::translate::Translated;
use crate::error::to_datafusion;
use crate::names::Names;

#[derive(Debug)]
struct Tables {
    /// What SQLite's names for them start with.
    prefix: &'static str,
    names: Weak<Names>,
}

pub(crate) fn schemas(names: &Arc<Names>) -> [(&'static str, Arc<dyn SchemaProvider>); 2] {
    let tables = |prefix| Arc::new(Tables { prefix, names: Arc::downgrade(names) }) as _;
    [("pg_catalog", tables("")), ("information_schema", tables("information_schema."))]
}

#[async_trait]
impl SchemaProvider for Tables {
    fn table_names(&self) -> Vec<String> {
        let own = SHAPE.tables.keys().filter_map(|name| name.strip_prefix(self.prefix));
        own.filter(|name| !name.contains('.')).map(str::to_owned).collect()
    }

    async fn table(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        let names = self.names.upgrade().filter(|_| self.table_exist(name));
        let name = format!("{}{name}", self.prefix);
        // The statement's own names keep the plans of its views, which must not keep them.
        Ok(names.map(|names| Arc::new(Table { name, names: names.afresh() }) as _))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.table_names().iter().any(|own| own == name)
    }
}

#[derive(Debug)]
struct Table {
    name: String,
    names: Arc<Names>,
}

#[async_trait]
impl TableProvider for Table {
    fn schema(&self) -> SchemaRef {
        SHAPE.tables[&self.name].clone()
    }

    fn table_type(&self) -> TableType {
        TableType::View
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let all =
            run(&self.names, Translated::whole_table(&self.name)).await.map_err(to_datafusion)?;
        MemTable::try_new(self.schema(), vec![vec![all]])?.scan(state, projection, &[], None).await
    }
}
