//! The schemas `pg_catalog` and `information_schema`, through which tools list what exists.
//!
//! `tables` has their columns and their views, `rows` what is in the tables, `objects` the numbers by
//! which rows name each other, and `functions` what tools call on those numbers.

mod functions;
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
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;
use keelstore_core::Result;
use parking_lot::Mutex;

use crate::client::HeldTables;
use crate::error::to_datafusion;
use crate::names::{Found, Names};
use crate::{Client, Relation};
pub(crate) use functions::register;
use objects::Objects;
pub(crate) use tables::declared_type;
use tables::{TABLES, Table, VIEWS};

/// What one statement knows of the server. Each part is made when it is first needed.
pub(crate) struct Catalog {
    client: Arc<Client>,
    session: Arc<SessionState>,
    defined: Arc<keelstore_engine::Names>,
    objects: OnceLock<Objects>,
    relations: OnceLock<Vec<Relation>>,
    rows: Mutex<HashMap<&'static str, RecordBatch>>,
}

impl Catalog {
    pub fn new(
        client: Arc<Client>,
        session: Arc<SessionState>,
        defined: Arc<keelstore_engine::Names>,
    ) -> Self {
        Self {
            client,
            session,
            defined,
            objects: OnceLock::new(),
            relations: OnceLock::new(),
            rows: Mutex::default(),
        }
    }

    fn objects(&self) -> &Objects {
        self.objects.get_or_init(|| Objects::new(&self.client, &self.defined))
    }

    /// This binds every view. Binding never asks for it, as a view may name the catalog's tables.
    fn relations(&self) -> &[Relation] {
        self.relations.get_or_init(|| {
            Names::of(&self.client, &self.session, self.defined.clone(), HeldTables::new())
                .relations()
        })
    }

    /// A table or a view of one of the two schemas.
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
