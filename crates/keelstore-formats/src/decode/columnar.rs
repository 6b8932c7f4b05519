//! Arrow record batches, from a stream or a Parquet file.

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::{DataType, Field};
use keelstore_core::{ColumnType, Draft, Op, Result, Violation};

use super::changes::{Need, Wanted, wider_for};
use super::emit::Notes;
use super::fields::{self, Target};
use super::{BATCH_EVENTS_MAX, Decoder};
use crate::output::row_as_json;
use crate::{RawCells, convert_column};

/// The type of a new column for a field of a typed format.
pub(crate) fn declared_type(field: &Field) -> ColumnType {
    let is_storable = |ty: &ColumnType| {
        !matches!(ty, ColumnType::Array(_) | ColumnType::Decimal { precision: 39.., .. })
    };
    match ColumnType::of_field(field) {
        Some(ColumnType::Array(element)) if is_storable(&element) => ColumnType::Array(element),
        Some(ty) if is_storable(&ty) => ty,
        _ if field.data_type().is_nested() && !matches!(field.data_type(), DataType::Union(..)) => {
            ColumnType::Json
        }
        _ => ColumnType::Text,
    }
}

impl Decoder<'_> {
    /// Decodes one record batch. Returns whether decoding should continue.
    pub(super) fn add_batch(&mut self, batch: &RecordBatch) -> Result<bool> {
        let names = batch.schema_ref().fields().iter().map(|field| field.name().as_str());
        let targets = self.fields.targets(names)?;
        for start in (0..batch.num_rows()).step_by(BATCH_EVENTS_MAX) {
            let len = BATCH_EVENTS_MAX.min(batch.num_rows() - start);
            self.add_slice(&batch.slice(start, len), &targets)?;
            if self.has_stopped() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn add_slice(&mut self, batch: &RecordBatch, targets: &[Target]) -> Result<()> {
        let columns = vec![None; self.columns.all.len()];
        let mut draft = Draft { ops: vec![Op::Upsert; batch.num_rows()], columns };
        let (mut known, mut needs) = (Vec::new(), Vec::new());
        for ((array, field), target) in
            batch.columns().iter().zip(batch.schema_ref().fields()).zip(targets)
        {
            match *target {
                Target::Ignored => {}
                Target::New(new) => {
                    let (wanted, nulls) =
                        (Wanted::declared(declared_type(field)), array.logical_nulls());
                    let rows = (0..array.len())
                        .filter(|&row| nulls.as_ref().is_none_or(|it| it.is_valid(row)));
                    needs.extend(rows.map(|row| (row as u32, Need::Column(new, wanted.clone()))));
                }
                Target::Column(index) | Target::Former(index) => {
                    let (column, epoch) = (&self.columns.all[index], self.columns.epoch_of(index));
                    let (given, mut bad) =
                        convert_column(array, column, epoch.unwrap_or_default(), false)?;
                    if self.columns.widens(index)
                        && (!bad.is_empty() || declared_type(field) != column.ty)
                    {
                        let (cells, first) = (RawCells::new(array, false)?, needs.len());
                        for row in 0..array.len() {
                            let wider = wider_for(&cells.at(row, &column.ty)?, &column.ty);
                            needs.extend(wider.map(|ty| (row as u32, Need::Wider(index, ty))));
                        }
                        bad.retain(|bad| {
                            needs[first..]
                                .binary_search_by_key(&(bad.event as u32), |it| it.0)
                                .is_err()
                        });
                    }
                    draft.columns[index] = Some(given);
                    known.extend(bad);
                }
                Target::Op => {
                    let cells = RawCells::new(array, false)?;
                    for (event, op) in draft.ops.iter_mut().enumerate() {
                        match fields::op_named(&cells.at(event, &ColumnType::Text)?) {
                            Ok(given) => *op = given,
                            Err(message) => known.push(Violation::new(event, message)),
                        }
                    }
                }
            }
        }
        self.emit(draft, Notes { violations: known, needs, ..Notes::default() }, |row| {
            row_as_json(batch, row)
        })
    }
}
