//! `load --create`

use anyhow::{Context, Result, ensure};
use keelstore_formats::{Cutting, Inference, Inferred, loose_name};

use keelstore_sql::{quoted, split_name};

use super::input::Input;
use crate::cli::client::Client;

const PIECE_BYTES: usize = 16 << 20;

/// Creates a table with columns inferred from the inputs. Returns its CREATE TABLE statement, as
/// the server prints it.
pub fn table(
    client: &Client,
    name: &str,
    key: &[String],
    inputs: &mut [Input],
    cutting: &Cutting,
) -> Result<String> {
    let mut inference = Inference::new(cutting);
    for input in inputs {
        let read = input.keep_for_a_second_reading().and_then(|()| {
            input.cut(cutting, PIECE_BYTES, |piece, bar| {
                bar.set_message("finding the types");
                inference.add(&piece)
            })
        });
        read.with_context(|| input.to_string())?;
        inference.add_folders(&input.path.to_string_lossy())?;
    }
    let (columns, key) =
        (inference.columns()?, Vec::from_iter(key.iter().map(|it| loose_name(it))));
    let names: Vec<_> = columns.iter().map(|column| &column.name).collect();
    ensure!(!names.is_empty(), "the input has no fields to make columns of");
    for column in &key {
        ensure!(names.contains(&column), "--key names {column:?}, and the fields are {names:?}");
    }
    let mut parts: Vec<_> =
        columns.iter().map(|Inferred { name, ty, .. }| format!("{} {ty}", quoted(name))).collect();
    if !key.is_empty() {
        let key: Vec<_> = key.iter().map(|column| quoted(column)).collect();
        parts.push(format!("PRIMARY KEY ({})", key.join(", ")));
    }
    for Inferred { name, note, .. } in &columns {
        note.iter().for_each(|note| eprintln!("column {name:?}: {}", crate::cli::printable(note)));
    }
    let schemas = client.rows::<(String,)>("SELECT nspname FROM pg_catalog.pg_namespace", &[])?;
    let (schema, own) = split_name(&Vec::from_iter(schemas.into_iter().map(|it| it.0)), name);
    let name = format!("{}.{}", quoted(&schema), quoted(own));
    client.rows::<()>(&format!("CREATE TABLE {name} ({})", parts.join(", ")), &[])?;
    let shown = client.rows::<(String,)>(&format!("SHOW CREATE TABLE {name}"), &[])?;
    Ok(shown.into_iter().map(|(statement,)| statement).collect())
}
