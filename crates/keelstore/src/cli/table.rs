//! Prints a result as a table.

use std::io::{Read, Write};

use anyhow::Result;
use arrow::ipc::reader::StreamReader;
use comfy_table::{CellAlignment, Table};
use keelstore_formats::Shown;
use keelstore_formats::postgres::{Type, field_type};

use super::client::cut_short;
use super::printable;

/// The table's style: lines around the header and at the end, and bars between the columns.
const BORDERS: &str = "||--+-++|    ++++++";

/// Prints `result`, which is an Arrow stream.
pub fn print(mut result: impl Read, out: &mut impl Write) -> Result<()> {
    let mut bytes = Vec::new();
    result.read_to_end(&mut bytes).map_err(cut_short)?;
    let batches = StreamReader::try_new(&bytes[..], None)?;
    let schema = batches.schema();
    if schema.fields().is_empty() {
        return Ok(writeln!(out, "OK")?);
    }
    let mut table = Table::new();
    table
        .load_preset(BORDERS)
        .set_header(schema.fields().iter().map(|field| printable(field.name())));
    for batch in batches {
        let batch = batch?;
        let columns = Shown::columns(&schema, &batch)?;
        for row in 0..batch.num_rows() {
            let cell = |column: &Shown| match column.is_null(row) {
                true => Ok("NULL".to_owned()),
                false => column.text(row).map(|text| printable(&text)),
            };
            table.add_row(columns.iter().map(cell).collect::<Result<Vec<_>, _>>()?);
        }
    }
    for (column, field) in table.column_iter_mut().zip(schema.fields()) {
        if field.data_type().is_numeric() || field_type(field) == Type::NUMERIC {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    let rows = table.row_count();
    Ok(writeln!(out, "{table}\n({rows} {})", if rows == 1 { "row" } else { "rows" })?)
}
