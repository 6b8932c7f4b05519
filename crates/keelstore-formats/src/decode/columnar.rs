//! Arrow record batches, from a stream or a Parquet file.

use arrow::array::RecordBatch;
use keelstore_core::{ColumnType, Draft, Op, Result, Violation};

use super::emit::Notes;
use super::fields::{self, Target};
use super::{BATCH_EVENTS_MAX, Decoder};
use crate::output::row_as_json;
use crate::{RawCells, convert_column};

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
        let mut known = Vec::new();
        for (array, target) in batch.columns().iter().zip(targets) {
            match *target {
                Target::Ignored => {}
                Target::Column(index) => {
                    let (column, epoch) = (&self.columns.all[index], self.columns.epoch_of(index));
                    let (given, bad) =
                        convert_column(array, column, epoch.unwrap_or_default(), false)?;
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
        self.emit(draft, Notes { violations: known, ..Notes::default() }, |row| {
            row_as_json(batch, row)
        })
    }
}
