//! Narrows a scan's parts to the rows that its indexes and the keys of its joins lead to.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::compute::{cast, filter, is_not_null};

use datafusion::common::Result;
use keelstore_core::{
    Hits, IndexCondition, IndexDefinition, IndexExpressions, IndexKey, IndexSearch, IndexSource,
    IndexedParts, Keys, Part, Reader, Schema, Value,
};
use keelstore_engine::TableSnapshot;

use super::Scan;
use super::filter::Filter;
use super::index_plan::{Found, IndexPlan, Terms};
use super::join_keys::JoinKeys;
use crate::common::error::{from_datafusion, to_datafusion};

/// Finding the rows of one key takes about as long as scanning this many.
const ROWS_PER_KEY: usize = 256;

#[derive(Clone)]
pub(super) struct Narrowing {
    pub plan: Option<IndexPlan>,
    pub schema: Arc<Schema>,
    pub expressions: Arc<dyn IndexExpressions>,
    pub filter: Option<Arc<Filter>>,
    pub reader: Reader,
}

impl Narrowing {
    pub fn new(
        scan: &Scan,
        snapshot: &TableSnapshot,
        expressions: &Arc<dyn IndexExpressions>,
    ) -> Self {
        Self {
            plan: scan.index.as_ref().map(|(plan, _)| plan.clone()),
            schema: snapshot.schema.clone(),
            expressions: expressions.clone(),
            filter: scan.filter.clone(),
            reader: Reader::FOREGROUND,
        }
    }

    /// Each join comes with the column that must have one of its keys.
    pub async fn narrow(
        mut self,
        mut parts: Vec<Part>,
        joins: &[(usize, Arc<JoinKeys>)],
    ) -> Result<Vec<Part>> {
        if let Some((_, found)) = self.find(parts.clone()).await? {
            parts = found;
        }
        for (column, keys) in joins {
            let own = &self.schema.columns[*column];
            parts.retain(|part| keys.may_be_in(part, *column, &own.ty));
            let rows: usize = parts.iter().map(|part| part.live_rows).sum();
            let Some(listed) = keys.listed.as_ref().filter(|it| it.len() < rows / ROWS_PER_KEY)
            else {
                continue;
            };
            // The join compares other types through keys of their own.
            if own.ty.arrow().is_floating() || own.ty.arrow().is_nested() {
                continue;
            }
            let listed = cast(listed, &own.ty.arrow())?;
            let listed = filter(&listed, &is_not_null(&listed)?)?;
            let is_led_by_it = |index: &IndexDefinition| {
                !index.is_of_elements && index.parts[0].source == IndexSource::Column(own.id)
            };
            if self.schema.key_columns() == [*column] {
                let rows = IndexedParts::new(parts);
                let hits = self
                    .search(&rows)
                    .find_keys(&Keys::new([&listed]))
                    .await
                    .map_err(to_datafusion)?;
                rows.check_segments().map_err(to_datafusion)?;
                parts = hits.narrow(&rows.parts);
            } else if let Some(index) = self.schema.indexes.iter().position(is_led_by_it) {
                let range = |row| IndexKey::default().then(&Value::at(&listed, row)).range();
                let ranges =
                    BTreeSet::from_iter((0..listed.len()).map(range)).into_iter().collect();
                self.plan = Some(IndexPlan::of(IndexCondition::Ranges { index, ranges }));
                if let Some((_, found)) = self.find(parts.clone()).await? {
                    parts = found;
                }
            }
        }
        Ok(parts)
    }

    fn search<'a>(&'a self, rows: &'a IndexedParts) -> IndexSearch<'a> {
        IndexSearch {
            schema: &self.schema,
            rows,
            expressions: &*self.expressions,
            reader: &self.reader,
        }
    }

    /// Returns `None` if scanning the parts is cheaper.
    pub async fn find(&self, parts: Vec<Part>) -> Result<Option<(Found, Vec<Part>)>> {
        let (Some(plan), rows) = (&self.plan, IndexedParts::new(parts)) else { return Ok(None) };
        let search = self.search(&rows);
        // Building the indexes of many chunks takes long, and a statement must notice that it is cancelled.
        for index in plan.indexes() {
            for () in search.build_in_memory(index) {
                tokio::task::yield_now().await;
            }
        }
        let found = plan.find(&search, self, plan.entries_max(rows.live_rows)).await;
        let found =
            found.and_then(|found| rows.check_segments().map(|()| found)).map_err(to_datafusion)?;
        Ok(found.map(|found| {
            let parts = found.hits.narrow(&rows.parts);
            (found, parts)
        }))
    }
}

impl Terms for Narrowing {
    async fn passing(
        &self,
        search: &IndexSearch<'_>,
        hits: &Hits,
    ) -> keelstore_core::Result<usize> {
        let Some(filter) = &self.filter else { return Ok(hits.count(&search.rows.parts)) };
        let mut count = 0;
        for part in hits.narrow(&search.rows.parts) {
            let columns = part.chunk.load_columns(&filter.columns, search.reader).await?;
            count += filter.select(&columns, part.live).map_err(from_datafusion)?.len();
        }
        Ok(count)
    }
}
