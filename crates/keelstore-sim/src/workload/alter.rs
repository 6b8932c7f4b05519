//! Random alterations of a table.

use std::time::Duration;

use fastrand::Rng;
use keelstore_core::{
    Column, ColumnId, ColumnType, IndexDefinition, IndexPart, IndexSource, LiveView, Micros,
    Schema, TableDefinition, WriteTime,
};

use super::pick;
use crate::world::EPOCH;

/// Chooses random values for the table options that ALTER can change.
pub(super) fn set_options(random: &mut Rng, table: &mut TableDefinition) {
    table.tombstone_ttl = pick(random, &[Duration::from_secs(2), Duration::from_hours(48)]);
    let can_sort = |column: &&Column| !matches!(column.ty, ColumnType::Json | ColumnType::Array(_));
    let sorted = table.columns.iter().filter(can_sort).filter(|_| random.u8(..12) == 0);
    table.sort_by = sorted.map(|column| column.id).collect();
    // The workload's timestamps lie around the start of 1970. The retention is chosen so that its
    // cut-off passes them during the run.
    let days_after = pick(random, &[0, 0, 0, 3]);
    let retention = Duration::from_micros(EPOCH.0 as u64) + Duration::from_secs(random.u64(..8))
        - Duration::from_hours(24 * days_after);
    table.retention =
        Some(retention).filter(|_| table.partition_by.is_some() && random.u8(..4) > 0);
}

/// The query of a view that fails for some rows.
pub(crate) const FAILS_FOR_NULL: &str = "fails for NULL";

fn view_of(random: &mut Rng, column: &Column) -> LiveView {
    let (zone, place, table_name, table_span, implied_alias, joined, comments) = Default::default();
    let (name, query) = (
        format!("of_{}", column.id),
        pick(random, &["counts", "counts", FAILS_FOR_NULL]).to_owned(),
    );
    let inputs = vec![(column.name.clone(), column.id)];
    LiveView {
        name,
        query,
        zone,
        place,
        table_name,
        table_span,
        implied_alias,
        inputs,
        joined,
        has_rollup: true,
        comments,
    }
}

fn index_on(column: ColumnId) -> IndexDefinition {
    let part = IndexPart {
        source: IndexSource::Column(column),
        is_descending: false,
        has_nulls_first: false,
    };
    IndexDefinition { name: format!("by_{column}"), parts: vec![part], is_of_elements: false }
}

/// Returns the table with a spare column for each merged column. A spare differs only in its name
/// and id.
pub(crate) fn with_spares(table: &Schema) -> TableDefinition {
    let mut all = table.definition().clone();
    for (_, column) in table.columns.iter().enumerate().filter(|(c, _)| !table.identifies(*c)) {
        let id = ColumnId(all.columns.len() as u32 + 1);
        all.columns.push(Column { id, name: spare_name(&column.name), ..column.clone() });
    }
    all
}

/// Maps a column's name to the name of its spare, and a spare's name back to its column's.
fn spare_name(name: &str) -> String {
    name.strip_suffix('x').map_or_else(|| format!("{name}x"), str::to_owned)
}

/// Returns the table after a few random edits, using only columns that `shape` has. `now` is the
/// time at which the defaults of added columns are evaluated.
pub(crate) fn altered(
    random: &mut Rng,
    table: &Schema,
    shape: &Schema,
    now: Micros,
    is_past_format_1: bool,
) -> TableDefinition {
    let mut table = table.definition().clone();
    let merged: Vec<_> = (0..shape.columns.len()).filter(|&c| !shape.identifies(c)).collect();
    for _ in 0..random.usize(1..4) {
        let column = &shape.columns[pick(random, &merged)];
        let (name, spare) = (&column.name, spare_name(&column.name));
        // An edit that the table refuses changes nothing.
        let _ = match random.u8(..6) {
            0 => {
                set_options(random, &mut table);
                if is_past_format_1 {
                    table.indexes = table.sort_by.iter().copied().map(index_on).collect();
                    let viewed = random.choose_multiple(&table.columns, 2);
                    table.views.truncate(random.usize(..2));
                    table.views.extend(
                        viewed
                            .into_iter()
                            .take(2 - table.views.len())
                            .map(|it| view_of(random, it))
                            .collect::<Vec<_>>(),
                    );
                }
                Ok(())
            }
            _ if table.id_of(name).is_err() => {
                table.add_column(column.clone(), WriteTime::utc(now))
            }
            5 if is_past_format_1 && column.ty.is_integer() => {
                table.widen_column(name, ColumnType::BigInt)
            }
            1 | 2 if table.id_of(&spare).is_err() => table.rename_column(name, &spare),
            _ if table.columns.len() > 1 => table.drop_column(name),
            _ => Ok(()),
        };
    }
    table
}
