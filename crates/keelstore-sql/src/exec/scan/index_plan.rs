//! Reads a scan's indexes, and gives up if the scan turns out to be cheaper.
//!
//! An index counts its entries in a range faster than any estimate would be made, so none is.

use std::collections::BTreeSet;

use keelstore_core::{Hits, IndexCondition, IndexOrder, IndexSearch, Result, Schema};

/// A scan tests this many rows in the time that one hit takes. If its terms call functions, far fewer.
const ROWS_PER_HIT: usize = 64;
const ROWS_PER_HIT_WITH_CALLS: usize = 2;
/// So few hits are cheap however small the table is.
const FEW_HITS: usize = 256;
/// If too few of the first rows pass the terms, this many times as many are read.
const GROWTH: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct IndexPlan {
    pub condition: Option<IndexCondition>,
    /// An order of which only this many rows are needed.
    pub first: Option<(IndexOrder, usize)>,
    /// Whether the order's ranges say all that the condition does.
    pub prefers_order: bool,
    /// Whether the condition stands for terms that call functions.
    pub saves_calls: bool,
}

pub(crate) struct Found {
    pub hits: Hits,
    pub is_by_order: bool,
}

/// Counts the hits that pass all of a scan's terms.
pub(crate) trait Terms: Sync {
    fn passing(
        &self,
        search: &IndexSearch,
        hits: &Hits,
    ) -> impl Future<Output = Result<usize>> + Send;
}

fn add_indexes(condition: &IndexCondition, found: &mut BTreeSet<usize>) {
    match condition {
        IndexCondition::Ranges { index, .. } => drop(found.insert(*index)),
        IndexCondition::All(all) | IndexCondition::Any(all) => {
            all.iter().for_each(|it| add_indexes(it, found))
        }
    }
}

impl IndexPlan {
    pub fn of(condition: IndexCondition) -> Self {
        Self { condition: Some(condition), first: None, prefers_order: false, saves_calls: false }
    }

    /// The indexes that it may read.
    pub fn indexes(&self) -> BTreeSet<usize> {
        let mut all = BTreeSet::from_iter(self.first.as_ref().map(|(order, _)| order.index));
        self.condition.iter().for_each(|condition| add_indexes(condition, &mut all));
        all
    }

    /// Keeps only the way that has found rows.
    pub fn into_found(mut self, found: &Found) -> Self {
        if found.is_by_order {
            self.condition = None
        } else {
            self.first = None
        }
        self
    }

    /// For EXPLAIN.
    pub fn describe(&self, schema: &Schema) -> String {
        let names: Vec<_> =
            self.indexes().into_iter().map(|it| schema.indexes[it].name.as_str()).collect();
        let first = self.first.as_ref().map(|(_, count)| format!(", first={count}"));
        format!("index={}{}", names.join("+"), first.unwrap_or_default())
    }

    /// The most entries that are worth reading instead of scanning this many rows.
    pub fn entries_max(&self, rows: usize) -> usize {
        let rows_per_hit = if self.saves_calls { ROWS_PER_HIT_WITH_CALLS } else { ROWS_PER_HIT };
        (rows / rows_per_hit).max(FEW_HITS.min(rows / 2))
    }

    /// Returns rows among which are all that the scan needs, or `None` if that takes more than `entries_max`.
    pub async fn find(
        &self,
        search: &IndexSearch<'_>,
        terms: &impl Terms,
        entries_max: usize,
    ) -> Result<Option<Found>> {
        let by_condition = async |entries_max| -> Result<_> {
            let Some(condition) = &self.condition else { return Ok(None) };
            Ok(search
                .find(condition, entries_max)
                .await?
                .map(|hits| Found { hits, is_by_order: false }))
        };
        if let Some((order, count)) = &self.first {
            let few = entries_max.min(FEW_HITS + GROWTH * GROWTH * count);
            if !self.prefers_order
                && let Some(found) = by_condition(few).await?
            {
                return Ok(Some(found));
            } else if let Some(hits) = first_rows(search, terms, order, *count, entries_max).await?
            {
                return Ok(Some(Found { hits, is_by_order: true }));
            }
        }
        by_condition(entries_max).await
    }
}

async fn first_rows(
    search: &IndexSearch<'_>,
    terms: &impl Terms,
    order: &IndexOrder,
    count: usize,
    entries_max: usize,
) -> Result<Option<Hits>> {
    let mut read = count.max(1);
    while read <= entries_max {
        let Some((hits, is_all)) = search.first_rows(order, read, entries_max).await? else {
            break;
        };
        // The rows that lack the index may come later in the order, so they do not count.
        if is_all || terms.passing(search, &hits.indexed()).await? >= count {
            return Ok(Some(hits));
        }
        read *= GROWTH;
    }
    Ok(None)
}
