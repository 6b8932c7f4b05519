//! Materialized views, as the tables that they belong to declare them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;
use std::time::Duration;

use xxhash_rust::xxh3::xxh3_64;

use crate::{Column, ColumnId, Error, Micros, Result, TableDefinition};

const VIEWS_MAX: usize = 64;

/// A materialized view that is exact after every write. It belongs to the table whose rows it aggregates.
#[derive(Clone, Debug, PartialEq)]
pub struct LiveView {
    /// Its stored name.
    pub name: String,
    /// As it was written. Every table outside `public` has its schema.
    pub query: String,
    pub zone: String,
    /// Which of the query's tables the owner is, counted from 0.
    pub place: u32,
    /// The owner's stored name when the view was made, and the bytes of `query` that name it.
    pub table_name: String,
    pub table_span: Range<u64>,
    /// What the rest of the query calls the owner, if no alias follows its name.
    pub implied_alias: Option<String>,
    /// The owner's columns that the query reads, under the names that they have there.
    pub inputs: Vec<(String, ColumnId)>,
    /// The query's other tables, in order.
    pub joined: Vec<JoinedTable>,
    /// False for a query that has no groups. It has nothing to keep.
    pub has_rollup: bool,
    /// The comments on the columns by name, and that on the view itself under the empty name.
    pub comments: BTreeMap<String, String>,
}

/// What a live view read of another table when it was made. The owner's shards need it to understand the query.
#[derive(Clone, Debug, PartialEq)]
pub struct JoinedTable {
    pub columns: Vec<Column>,
    pub key: Vec<ColumnId>,
}

/// Makes a table a refreshed view: it holds what a query returned, and only a refresh writes to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Materialization {
    /// Every table outside `public` has its schema.
    pub query: String,
    pub zone: String,
    /// Why the view is not live.
    pub reason: String,
    pub interval: Option<Duration>,
    /// When the last refresh began. `None` while the view has no rows to show.
    pub refreshed_at: Option<Micros>,
    /// The tables whose rows the last refresh has read, also through other refreshed views. Their policies guard it.
    /// `None` stands for one that had policies, and has lost its name since.
    pub read_from: Vec<Option<String>>,
    /// Why the scheduled refreshes since then have failed.
    pub error: Option<String>,
    /// How many of the table's last revisions have only recorded a refresh.
    pub refreshes: u64,
}

impl LiveView {
    /// The query in a form that has the same meaning for its owner as that is now.
    pub fn query_on(
        &self,
        table: &TableDefinition,
        (schema, own): (&str, &str),
        stored: &str,
    ) -> String {
        let quoted = |name: &str| format!("\"{}\"", name.replace('"', "\"\""));
        let now = |id| &table.columns[table.place_of(id).expect("it was checked")].name;
        let mut named = format!("{}.{}", quoted(schema), quoted(own));
        if self.inputs.iter().any(|(name, id)| name != now(*id)) {
            let columns = self.inputs.iter();
            let columns =
                columns.map(|(name, id)| format!("{} AS {}", quoted(now(*id)), quoted(name)));
            named = format!("(SELECT {} FROM {named})", columns.collect::<Vec<_>>().join(", "));
        } else if stored == self.table_name {
            return self.query.clone();
        }
        named.extend(self.implied_alias.iter().map(|alias| format!(" AS {}", quoted(alias))));
        let mut query = self.query.clone();
        query.replace_range(self.table_span.start as usize..self.table_span.end as usize, &named);
        query
    }
}

impl TableDefinition {
    /// Returns `next` as the revision that follows this one.
    pub fn followed_by(&self, mut next: Self) -> Self {
        let mut refreshed = self.clone();
        if let (Some(before), Some(after)) = (&mut refreshed.materializes, &mut next.materializes) {
            (before.refreshed_at, before.error) = (after.refreshed_at, after.error.clone());
            before.read_from.clone_from(&after.read_from);
            after.refreshes = before.refreshes;
        }
        let is_refresh = refreshed == next;
        if let Some(view) = &mut next.materializes {
            view.refreshes = if is_refresh { view.refreshes + 1 } else { 0 };
        }
        Self { revision: self.revision + 1, ..next }
    }

    /// Whether this definition also describes the rows of a snapshot with that revision.
    pub fn describes(&self, revision: u64) -> bool {
        let refreshes = self.materializes.as_ref().map_or(0, |view| view.refreshes);
        self.revision.checked_sub(revision).is_some_and(|since| since <= refreshes)
    }

    /// Checks the live views, and returns a fingerprint of each. A rollup stays valid for as long as its view's
    /// fingerprint does.
    pub(crate) fn view_fingerprints(&self) -> Result<Vec<u64>> {
        if self.views.len() > VIEWS_MAX {
            return Err(Error::past_limit(format!("a table takes {VIEWS_MAX} live views")));
        }
        self.views.iter().map(|view| self.fingerprint_of_view(view)).collect()
    }

    fn fingerprint_of_view(&self, view: &LiveView) -> Result<u64> {
        let LiveView { name, query, zone, place, joined, table_span, .. } = view;
        let damaged = || Error::invalid(format!("view {name:?} does not fit its table"));
        query.get(table_span.start as usize..table_span.end as usize).ok_or_else(damaged)?;
        // Another release may compute an expression, or encode a key, in another way.
        let release = [env!("CARGO_PKG_VERSION"), arrow::ARROW_VERSION];
        let mut text = format!("{:?}", (release, query, zone, place, joined));
        for (name, id) in &view.inputs {
            let Column { ty, modifier, .. } =
                &self.columns[self.place_of(*id).ok_or_else(damaged)?];
            let _ = write!(text, "{:?}", (name, id, ty, modifier, self.key.contains(id)));
        }
        Ok(xxh3_64(text.as_bytes()))
    }
}
