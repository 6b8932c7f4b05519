//! Matches the columns that the log names with a table's own. The log may be from before or after any DDL.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_catalog::UpstreamTable;
use keelstore_formats::postgres::RelationColumn;

/// The columns that a table has had since the mirror's last commit.
pub(super) struct ColumnHistory {
    /// The number of the column with each name. It is `None` if several have had the name.
    numbers: BTreeMap<String, Option<u32>>,
    /// The columns that it has had all the time.
    lasting: BTreeSet<u32>,
}

/// Where a relation's logged rows have the table's columns.
pub(super) struct Layout {
    pub width: usize,
    /// For each of the table's columns, its place. It is `None` if the rows are older than the column.
    pub places: Vec<Option<usize>>,
    /// For each place, whether an old row has its value.
    pub identifies: Vec<bool>,
}

impl ColumnHistory {
    pub fn new(table: &UpstreamTable) -> Self {
        let mut history = Self {
            numbers: BTreeMap::new(),
            lasting: table.columns.iter().map(|it| it.number).collect(),
        };
        history.add(table);
        history
    }

    pub fn add(&mut self, table: &UpstreamTable) {
        self.lasting.retain(|&number| table.column(number).is_some());
        for column in &table.columns {
            self.numbers
                .entry(column.name.clone())
                .or_insert(Some(column.number))
                .take_if(|it| *it != column.number);
        }
    }

    /// Returns `None` unless the match is certain.
    pub fn layout(&self, table: &UpstreamTable, logged: &[RelationColumn]) -> Option<Layout> {
        let mut places = BTreeMap::new();
        for (place, RelationColumn { name, .. }) in logged.iter().enumerate() {
            let number = match self.numbers.get(name) {
                None if table.omitted.contains(name) => continue,
                number => (*number?)?,
            };
            places.insert(number, place).is_none().then_some(())?;
        }
        // A partition may have its columns in another order than its table.
        let is_in_order = table.is_partitioned() || places.values().is_sorted();
        (is_in_order && self.lasting.iter().all(|it| places.contains_key(it))).then(|| Layout {
            width: logged.len(),
            places: table.columns.iter().map(|it| places.get(&it.number).copied()).collect(),
            identifies: logged.iter().map(|it| it.identifies).collect(),
        })
    }
}
