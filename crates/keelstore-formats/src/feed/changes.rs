//! Pairs each key's row from before with its row from after.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, RecordBatch, RecordBatchOptions};
use arrow::compute::{cast, concat, concat_batches, nullif};
use arrow::datatypes::{Field, SchemaRef};
use arrow::row::{RowConverter, SortField};
use keelstore_core::{Chunk, ColumnType, Error, Position, ROW_ID, Result, Schema, plain};

use super::Change;
use crate::output::row_as_json;
use crate::shown::unpack;

pub struct RowChanges {
    pub(super) keys: RecordBatch,
    pub(super) rows: RecordBatch,
    pub(super) changes: Vec<Change>,
}

/// All the rows of a view.
#[derive(Clone)]
pub struct ViewRows(RecordBatch);

fn batch(fields: Vec<Field>, arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(
        Arc::new(arrow::datatypes::Schema::new(fields)),
        arrays,
        &options,
    )?)
}

/// Returns bytes for each row that are equal only if the rows are.
fn comparable(rows: &RecordBatch) -> Result<impl Fn(usize) -> Vec<u8> + use<>> {
    let converter = RowConverter::new(
        rows.columns().iter().map(|it| SortField::new(it.data_type().clone())).collect(),
    )?;
    let all =
        (rows.num_columns() > 0).then(|| converter.convert_columns(rows.columns())).transpose()?;
    Ok(move |row| all.as_ref().map(|all| all.row(row).data().to_vec()).unwrap_or_default())
}

fn pair(keys: &RecordBatch, before: Vec<usize>, after: Vec<usize>) -> Result<Vec<Change>> {
    let (mut changes, mut deleted) =
        (Vec::from_iter(after.iter().map(|&row| (None, Some(row)))), before);
    if !deleted.is_empty() && !changes.is_empty() {
        let key = comparable(keys)?;
        let places = HashMap::<_, _>::from_iter(after.iter().map(|&row| key(row)).zip(0..));
        deleted.retain(|&row| {
            places.get(&key(row)).map(|&place: &usize| changes[place].0 = Some(row)).is_none()
        });
    }
    changes.extend(deleted.into_iter().map(|row| (Some(row), None)));
    Ok(changes)
}

impl RowChanges {
    /// Reads one split of the [`ChangedRows`](keelstore_core::ChangedRows) after a position.
    pub fn of_table(schema: &Schema, chunks: &[Chunk], after: Position) -> Result<Self> {
        let all = || chunks.iter().flat_map(|chunk| (0..chunk.rows()).map(move |row| (chunk, row)));
        let tombstones =
            BooleanArray::from_iter(all().map(|(chunk, row)| Some(chunk.is_tombstone(row))));
        let joined =
            |arrays: Vec<ArrayRef>| concat(&Vec::from_iter(arrays.iter().map(AsRef::as_ref)));
        let mut arrays = Vec::new();
        for (index, column) in schema.columns.iter().enumerate() {
            let array = joined(
                chunks.iter().map(|it| plain(it.column(index), &column.ty.arrow())).collect(),
            )?;
            let is_kept = schema.key_columns().contains(&index) || tombstones.true_count() == 0;
            arrays.push(if is_kept { array } else { nullif(&array, &tombstones)? });
        }
        let rows = batch(
            schema.columns.iter().map(|it| it.ty.field(&it.name)).collect(),
            arrays,
            tombstones.len(),
        )?;
        let keys = match schema.is_keyed() {
            true => rows.project(schema.key_columns())?,
            false => batch(
                vec![ColumnType::Uuid.field(ROW_ID)],
                vec![joined(chunks.iter().map(Chunk::row_ids).collect())?],
                rows.num_rows(),
            )?,
        };
        let is_new = Vec::from_iter(
            all().map(|(chunk, row)| chunk.positions()[row] > after.0 && !chunk.is_tombstone(row)),
        );
        let (after, before) = (0..is_new.len()).partition(|&row| is_new[row]);
        Ok(Self { changes: pair(&keys, before, after)?, keys, rows })
    }

    /// Compares two states of a view. `key` has the names of the columns that tell its rows apart.
    pub fn of_view(
        before: Option<&ViewRows>,
        ViewRows(now): &ViewRows,
        key: &[String],
    ) -> Result<Self> {
        let mut both = vec![now.clone()];
        if let Some(ViewRows(before)) = before {
            // A column of the view's table may have been widened.
            let columns = before
                .columns()
                .iter()
                .zip(now.columns())
                .map(|(old, new)| cast(old, new.data_type()));
            both.push(RecordBatch::try_new(now.schema(), columns.collect::<Result<_, _>>()?)?);
        }
        let (rows, count) = (concat_batches(now.schema_ref(), &both)?, now.num_rows());
        let place = |name: &String| {
            rows.schema_ref()
                .index_of(name)
                .map_err(|_| Error::invalid(format!("the view has no column {name:?}")))
        };
        let keys = rows.project(&key.iter().map(place).collect::<Result<Vec<_>>>()?)?;
        let (key, row, mut seen) =
            (comparable(&keys)?, comparable(&rows)?, std::collections::HashSet::new());
        if let Some(twice) = (0..count).find(|&nth| !seen.insert(key(nth))) {
            return Err(Error::invalid(format!(
                "two rows of the view have the key {}",
                row_as_json(&keys, twice)
            )));
        }
        let mut changes = pair(&keys, (count..rows.num_rows()).collect(), (0..count).collect())?;
        changes.retain(|(before, after)| before.zip(*after).is_none_or(|(a, b)| row(a) != row(b)));
        Ok(Self { keys, rows, changes })
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }
}

impl ViewRows {
    pub fn new(schema: &SchemaRef, batches: &[RecordBatch]) -> Result<Self> {
        let all = concat_batches(schema, batches)?;
        let arrays = all.columns().iter().map(unpack).collect::<Result<Vec<_>>>()?;
        let field = |(field, array): (&Arc<Field>, &ArrayRef)| {
            (**field).clone().with_data_type(array.data_type().clone()).with_nullable(true)
        };
        batch(schema.fields().iter().zip(&arrays).map(field).collect(), arrays, all.num_rows())
            .map(Self)
    }

    pub fn memory_bytes(&self) -> u64 {
        self.0.get_array_memory_size() as u64
    }
}
