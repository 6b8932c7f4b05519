//! The schemas `pg_catalog` and `information_schema`, through which tools list what exists.
//!
//! `tables` declares their tables and views, `rows` produces the tables' contents, and `objects`
//! assigns the OIDs by which rows refer to each other.

mod objects;
mod rows;
mod tables;

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use keelstore_core::Result;
use parking_lot::Mutex;

use crate::client::Client;
use crate::common::error::to_datafusion;
use crate::planner::names::{Found, Relation};
use objects::Objects;
use tables::{TABLES, Table, VIEWS};

/// The system catalog as one statement sees it. Each part is built when it is first needed.
pub(crate) struct Catalog {
    client: Arc<Client>,
    defined: Arc<keelstore_engine::Names>,
    inventory: Box<dyn Inventory>,
    objects: OnceLock<Objects>,
    relations: OnceLock<Vec<Relation>>,
    rows: Mutex<HashMap<&'static str, RecordBatch>>,
}

/// Lists the relations of the other schemas. The `session` layer implements it.
pub(crate) trait Inventory: Send + Sync {
    fn system_tables(&self) -> Vec<&'static str>;
    /// Lists the relations, which binds every view. The binder must never call this, because a view
    /// may itself refer to the catalog's tables.
    fn relations(&self) -> Vec<Relation>;
}

impl Catalog {
    pub fn new(
        client: Arc<Client>,
        defined: Arc<keelstore_engine::Names>,
        inventory: Box<dyn Inventory>,
    ) -> Self {
        let (objects, relations, rows) = Default::default();
        Self { client, defined, inventory, objects, relations, rows }
    }

    fn objects(&self) -> &Objects {
        self.objects.get_or_init(|| Objects::new(&self.defined, &self.inventory.system_tables()))
    }

    fn relations(&self) -> &[Relation] {
        self.relations.get_or_init(|| self.inventory.relations())
    }

    /// Finds a table or a view in `pg_catalog` or `information_schema`.
    pub fn relation(self: &Arc<Self>, schema: &str, name: &str) -> Option<Found> {
        let name = if schema == "pg_catalog" && !name.contains('.') {
            name.to_owned()
        } else {
            format!("{schema}.{name}")
        };
        let view =
            VIEWS.iter().find(|view| view.0 == name).map(|view| Found::View(view.1.to_owned()));
        let rows = |table| Found::Table {
            rows: Arc::new(Reader { catalog: self.clone(), table }),
            key: Vec::new(),
        };
        view.or_else(|| TABLES.iter().find(|table| table.name == name).map(rows))
    }

    fn batch(&self, table: &'static Table) -> Result<RecordBatch> {
        if let Some(known) = self.rows.lock().get(table.name) {
            return Ok(known.clone());
        }
        let batch = table.batch(rows::of(self, table.name)?)?;
        self.rows.lock().insert(table.name, batch.clone());
        Ok(batch)
    }
}

struct Reader {
    catalog: Arc<Catalog>,
    table: &'static Table,
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.table.name)
    }
}

#[async_trait]
impl TableProvider for Reader {
    fn schema(&self) -> SchemaRef {
        self.table.schema.clone()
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
    ) -> datafusion::common::Result<Arc<dyn ExecutionPlan>> {
        let all = self.catalog.batch(self.table).map_err(to_datafusion)?;
        MemTable::try_new(self.schema(), vec![vec![all]])?.scan(state, projection, &[], None).await
    }
}
