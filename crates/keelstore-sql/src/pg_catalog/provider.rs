//! The two schemas as tables of DataFusion, for a query that also names others.

use std::sync::{Arc, Weak};

use async_trait::async_trait;
use datafusion::catalog::{MemTable, SchemaProvider, TableProvider};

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
        let own = SHAPE.tables.iter().filter_map(|name| name.strip_prefix(self.prefix));
        own.filter(|name| !name.contains('.')).map(str::to_owned).collect()
    }

    async fn table(
        &self,
        name: &str,
    ) -> datafusion::common::Result<Option<Arc<dyn TableProvider>>> {
        let Some(names) = self.names.upgrade().filter(|_| self.table_exist(name)) else {
            return Ok(None);
        };
        let all = Translated::whole_table(&format!("{}{name}", self.prefix));
        let batch = run(&names, all).await.map_err(to_datafusion)?;
        Ok(Some(Arc::new(MemTable::try_new(batch.schema(), vec![vec![batch]])?)))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.table_names().iter().any(|own| own == name)
    }
}
