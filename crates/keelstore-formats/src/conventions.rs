//! What earlier records have shown about an input, which later records must agree with.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_core::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::{DateOrder, DecimalMark};

const TWO_ORDERS: &str = "the column's earlier dates have the day and the month in the other \
    order; the option date_order = 'dmy' or 'mdy' says which is right";
const TWO_MARKS: &str = "the file's earlier numbers have the other decimal mark; the option \
    decimal = 'point' or 'comma' says which is right";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conventions {
    /// The decimal mark of a CSV file.
    pub decimal: Option<DecimalMark>,
    /// The order of day and month, by column name.
    pub date_orders: BTreeMap<String, DateOrder>,
    /// For each partition of a Debezium topic, the columns that its rows have fields for.
    pub supplied: BTreeMap<i32, BTreeSet<String>>,
}

impl Conventions {
    pub(crate) fn see_mark(&mut self, mark: DecimalMark) -> Result<(), &'static str> {
        if *self.decimal.get_or_insert(mark) == mark { Ok(()) } else { Err(TWO_MARKS) }
    }

    pub(crate) fn see_order(&mut self, column: &str, order: DateOrder) -> Result<(), &'static str> {
        match self.date_orders.get(column) {
            Some(known) if *known != order => return Err(TWO_ORDERS),
            Some(_) => {}
            None => drop(self.date_orders.insert(column.to_owned(), order)),
        }
        Ok(())
    }

    /// Adds what the next part of the same input has shown.
    pub(crate) fn append(&mut self, next: Self) -> Result<()> {
        next.decimal.map_or(Ok(()), |mark| self.see_mark(mark)).map_err(Error::invalid)?;
        next.date_orders.into_iter().try_for_each(|(column, order)| {
            let seen = self.see_order(&column, order);
            seen.map_err(|cause| Error::invalid(format!("column {column:?}: {cause}")))
        })
    }
}
