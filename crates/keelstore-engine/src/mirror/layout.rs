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
    pub fn layout(
        &self,
        table: &UpstreamTable,
        (relation, logged): (u32, &[RelationColumn]),
    ) -> Option<Layout> {
        let mut places = BTreeMap::new();
        for (place, RelationColumn { name, .. }) in logged.iter().enumerate() {
            let number = match self.numbers.get(name) {
                None if table.omitted.contains(name) => continue,
                number => (*number?)?,
            };
            places.insert(number, place).is_none().then_some(())?;
        }
        let order = table.parts.get(&relation).map_or(&[][..], |it| &it.order);
        let is_in_order = match order {
            [] => places.values().is_sorted(),
            _ => order.iter().filter_map(|it| places.get(it)).is_sorted(),
        };
        // A new column may have had another name in between. So it is certain to be absent from the rows only if they
        // have no newer column, and no dropped one that stands where it would.
        let may_be = |absent: u32, logged: u32| {
            logged > absent
                || table.column(logged).is_none()
                    && (!order.is_empty() || self.lasting.last() < Some(&logged))
        };
        let first_absent =
            table.columns.iter().map(|it| it.number).find(|it| !places.contains_key(it));
        let is_certain = first_absent.is_none_or(|absent| {
            !self.lasting.contains(&absent) && !places.keys().any(|&logged| may_be(absent, logged))
        });
        (is_in_order && is_certain).then(|| Layout {
            width: logged.len(),
            places: table.columns.iter().map(|it| places.get(&it.number).copied()).collect(),
            identifies: logged.iter().map(|it| it.identifies).collect(),
        })
    }
}
