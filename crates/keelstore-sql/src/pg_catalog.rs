//! The schemas `pg_catalog` and `information_schema`, through which tools list what exists.
//!
//! `tables` declares their tables and views, and `rows` produces the tables' contents. `objects`
//! assigns the OIDs by which rows refer to each other. `info`, `roles` and `sequences` answer the functions
//! that read the catalog.

mod info;
mod objects;
mod roles;
mod rows;
mod sequences;
mod tables;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{MemTable, Session, TableProvider};
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use futures::future::BoxFuture;
use keelstore_core::Result;
use parking_lot::Mutex;
use tokio::runtime::Handle;

use crate::client::{Client, SearchPath};
use crate::common::error::to_datafusion;
use crate::common::presentation::Presentation;
use crate::planner::names::{Found, Relation};
use objects::Objects;
use tables::{Table, VIEWS};

/// The system catalog as one statement sees it. Each part is built when it is first needed.
pub(crate) struct Catalog {
    client: Arc<Client>,
    path: SearchPath,
    inventory: Box<dyn Inventory>,
    runtime: Handle,
    /// Whether the statement's transaction is read-only.
    only_reads: bool,
    objects: OnceLock<Objects>,
    relations: OnceLock<Vec<Relation>>,
    roles: OnceLock<BTreeMap<String, i64>>,
    rows: Mutex<HashMap<&'static str, RecordBatch>>,
    /// The highest stored value of each serial column that was asked for, by its sequence's OID.
    highest: Mutex<HashMap<i64, Option<i64>>>,
}

/// What the catalog needs from the layers above it. The `session` layer implements it.
pub(crate) trait Inventory: Send + Sync {
    fn system_tables(&self) -> Vec<&'static str>;
    fn connections(&self) -> Vec<Arc<Client>>;
    /// Lists the relations, which binds every view. The binder must never call this, because a view
    /// may itself refer to the catalog's tables.
    fn relations(&self, presentation: Presentation) -> Vec<Relation>;
    /// Runs a query whose result is one BIGINT, with all rights.
    fn number(&self, query: String) -> BoxFuture<'_, Result<Option<i64>>>;
}

impl Catalog {
    pub fn new(
        client: Arc<Client>,
        path: SearchPath,
        inventory: Box<dyn Inventory>,
        only_reads: bool,
    ) -> Self {
        let (objects, relations, roles, rows, highest) = Default::default();
        Self {
            client,
            path,
            inventory,
            runtime: Handle::current(),
            only_reads,
            objects,
            relations,
            roles,
            rows,
            highest,
        }
    }

    fn objects(&self) -> &Objects {
        self.objects.get_or_init(|| Objects::new(&self.path, &self.inventory.system_tables()))
    }

    fn relations(&self) -> &[Relation] {
        self.relations.get_or_init(|| self.inventory.relations(self.client.presentation()))
    }

    /// Waits for the engine inside a function, which cannot be asynchronous.
    fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::task::block_in_place(|| self.runtime.block_on(work))
    }

    /// Finds a table or a view in `pg_catalog` or `information_schema`, or a sequence in any schema.
    pub fn relation(self: &Arc<Self>, schema: &str, name: &str) -> Option<Found> {
        let name = match schema {
            "pg_catalog" if !name.contains('.') => name.to_owned(),
            "pg_catalog" | "information_schema" => format!("{schema}.{name}"),
            _ => return self.sequence_view(schema, name).map(Found::View),
        };
        let view =
            VIEWS.iter().find(|view| view.0 == name).map(|view| Found::View(view.1.to_owned()));
        let rows = |table: &'static Table| Found::Catalog {
            rows: Arc::new(Reader { catalog: self.clone(), table }),
            types: &table.types,
        };
        view.or_else(|| Table::named(&name).map(rows))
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
