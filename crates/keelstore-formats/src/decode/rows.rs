//! Fills columns from formats that come a record at a time.

use std::borrow::Cow;

use arrow::array::BooleanBufferBuilder;
use keelstore_core::limits::ROW_BYTES_MAX;
use keelstore_core::{ColumnBuilder, ColumnType, Draft, Given, Op, Result, Value, Violation};

use super::changes::{Need, Wanted, wider_for};
use super::emit::Notes;
use super::fields::{self, Columns, Target};
use super::{BATCH_EVENTS_MAX, Decoder};
use crate::{Conventions, OnError, Raw};

const BATCH_INPUT_BYTES_MAX: usize = 32 << 20;
const BATCH_CELLS_MAX: usize = 4 << 20;

/// A column that at least one record of the batch has set. Absent cells are padded lazily, so a
/// record costs only the fields that it has.
struct Filling {
    values: ColumnBuilder,
    present: BooleanBufferBuilder,
}

impl Filling {
    #[inline]
    fn pad_to(&mut self, len: usize) {
        for _ in self.present.len()..len {
            self.values.push_null();
            self.present.append(false);
        }
    }
}

/// A batch that is being built. An invalid record stays in it, partly filled, until the check
/// removes it.
pub(super) struct Rows<'s, 'i> {
    inputs: Columns<'s>,
    columns: Vec<Option<Filling>>,
    ops: Vec<Op>,
    records: Vec<&'i [u8]>,
    input_bytes: usize,
    notes: Notes,
    /// Whether the last record truncates the table.
    truncates: bool,
    /// Whether the field that is being read has a column's former name.
    pub is_former: bool,
    /// The current record's values of such fields.
    former_values: Vec<(usize, Value<'static>)>,
    /// The columns for which the current record has both a former name and the present one.
    shadowed: Vec<usize>,
    pub conventions: Conventions,
}

impl<'s, 'i> Rows<'s, 'i> {
    pub fn new(decoder: &Decoder<'s>) -> Self {
        let (inputs, conventions) = (decoder.columns, decoder.report.conventions.clone());
        let columns = inputs.all.iter().map(|_| None).collect();
        let (ops, records, notes) = Default::default();
        Self {
            inputs,
            columns,
            ops,
            records,
            input_bytes: 0,
            notes,
            truncates: false,
            is_former: false,
            former_values: Vec::new(),
            shadowed: Vec::new(),
            conventions,
        }
    }

    pub fn set_op(&mut self, op: Op) {
        *self.ops.last_mut().expect("a record has begun") = op;
    }

    fn current(&self) -> u32 {
        self.ops.len() as u32 - 1
    }

    /// Skips the current record, so that it produces no event.
    pub fn pass_over(&mut self) {
        self.notes.left_out.push(self.current());
    }

    pub fn truncate(&mut self) {
        self.pass_over();
        self.truncates = true;
    }

    /// Marks the current record as a delete with no version.
    pub fn set_bare_delete(&mut self) {
        self.set_op(Op::Delete);
        self.notes.bare.push(self.current());
    }

    /// Marks the current record as a patch that keeps the stored value of `column`.
    pub fn set_unchanged(&mut self, column: usize) {
        self.set_op(Op::Patch);
        self.notes.unchanged.push((self.current(), column));
    }

    /// Notes that the table must change for the current record.
    pub fn need(&mut self, need: Need) {
        self.notes.needs.push((self.current(), need));
    }

    /// Makes the current record's fault one that no option skips.
    pub fn set_fatal(&mut self) {
        self.notes.fatal = Some(self.current());
    }

    fn is_set(&self, column: usize) -> bool {
        self.columns[column].as_ref().is_some_and(|filling| filling.present.len() == self.ops.len())
    }

    pub fn has_key(&mut self) -> bool {
        self.use_former_values();
        self.inputs.key.iter().all(|&column| self.is_set(column))
    }

    #[inline]
    fn use_former_values(&mut self) {
        self.is_former = false;
        while let Some((column, value)) = self.former_values.pop() {
            match self.is_set(column) {
                true => self.shadowed.push(column),
                false => self.set_value(column, &value).expect("it is not set yet"),
            }
        }
    }

    /// Sets a field of the current record.
    #[inline]
    pub fn set(&mut self, target: Target, raw: &Raw) -> Result<(), String> {
        match target {
            Target::Column(index) => match (raw, &self.inputs.all[index].ty) {
                // Fast path for the most common case, which needs no conversion.
                (Raw::Text(text), ColumnType::Text) => {
                    self.set_value(index, &Value::Text(Cow::Borrowed(text)))
                }
                _ if self.needs_wider(index, raw) => Ok(()),
                _ => {
                    let (column, epoch) = (&self.inputs.all[index], self.inputs.epoch_of(index));
                    match self.inputs.local.convert(raw, column, epoch, &mut self.conventions) {
                        Ok(value) => self.set_value(index, &value),
                        Err(cause) => Err(self.in_column(index, &cause)),
                    }
                }
            },
            Target::Former(index) => {
                self.is_former = true;
                self.set(Target::Column(index), raw).map(|()| self.is_former = false)
            }
            Target::New(field) => {
                self.need_column(field, Wanted::of(raw));
                Ok(())
            }
            Target::Op => fields::op_named(raw).map(|op| self.set_op(op)),
            Target::Ignored => Ok(()),
        }
    }

    pub fn need_column(&mut self, field: usize, wanted: Option<Wanted>) {
        if let Some(wanted) = wanted {
            self.need(Need::Column(field, wanted));
        }
    }

    /// Notes if the column must be widened for this value, and returns whether it must.
    #[inline]
    pub fn needs_wider(&mut self, index: usize, raw: &Raw) -> bool {
        let wider = self.inputs.widens(index).then(|| wider_for(raw, &self.inputs.all[index].ty));
        wider.flatten().map(|ty| self.need(Need::Wider(index, ty))).is_some()
    }

    #[cold]
    pub fn in_column(&self, index: usize, cause: &str) -> String {
        format!("column {:?}: {cause}", self.inputs.all[index].name)
    }

    /// Sets a cell of the current record. The value must already fit the column's type.
    #[inline]
    pub fn set_value(&mut self, index: usize, value: &Value) -> Result<(), String> {
        if self.is_former {
            self.former_values.push((index, value.clone().into_owned()));
            return Ok(());
        }
        let filling = self.columns[index].get_or_insert_with(|| Filling {
            values: ColumnBuilder::new(&self.inputs.all[index].ty),
            present: BooleanBufferBuilder::new(0),
        });
        if filling.present.len() == self.ops.len() {
            return Err(self.in_column(index, "the record gives it twice"));
        }
        filling.pad_to(self.ops.len() - 1);
        filling.values.push(value);
        filling.present.append(true);
        Ok(())
    }

    fn is_full(&self) -> bool {
        self.ops.len() >= BATCH_EVENTS_MAX
            || self.ops.len() * self.columns.len() >= BATCH_CELLS_MAX
            || self.input_bytes >= BATCH_INPUT_BYTES_MAX
    }
}

impl<'s> Decoder<'s> {
    /// Adds one record, whose fields `fill` sets. Returns whether decoding should continue.
    #[inline]
    pub(super) fn add_record<'i>(
        &mut self,
        rows: &mut Rows<'s, 'i>,
        record: &'i [u8],
        fill: impl FnOnce(&mut Self, &mut Rows<'s, 'i>) -> Result<(), String>,
    ) -> Result<bool> {
        self.record = self.report.records + rows.ops.len() as u64;
        rows.ops.push(Op::Upsert);
        rows.records.push(record);
        rows.input_bytes += record.len();
        let filled = match record.len() {
            ..=ROW_BYTES_MAX => fill(self, rows),
            len => Err(format!("its {len} bytes are past the record limit of 16 MiB")),
        };
        rows.use_former_values();
        while let Some(column) = rows.shadowed.pop() {
            self.count_ignored(&self.fields.former_name(column));
        }
        let must_stop = filled.is_err()
            && (self.options.on_error == OnError::Stop || rows.notes.fatal.is_some());
        if let Err(message) = filled {
            rows.notes.violations.push(Violation::new(rows.ops.len() - 1, message));
        }
        if must_stop || rows.truncates || rows.is_full() {
            self.report.conventions.clone_from(&rows.conventions);
            self.end_batch(std::mem::replace(rows, Rows::new(self)))?;
        }
        Ok(!self.has_stopped())
    }

    pub(super) fn end_batch(&mut self, rows: Rows) -> Result<()> {
        let len = rows.ops.len();
        if len == 0 {
            return Ok(());
        }
        self.report.conventions = rows.conventions;
        let finish = |mut filling: Filling| {
            filling.pad_to(len);
            let present = Some(filling.present.finish()).filter(|bits| bits.count_set_bits() < len);
            Given { values: filling.values.finish(), present }
        };
        let columns = rows.columns.into_iter().map(|filling| filling.map(finish)).collect();
        let text = |event: usize| as_text(rows.records[event]);
        self.emit(Draft { ops: rows.ops, columns }, rows.notes, text)?;
        if rows.truncates && !self.has_stopped() {
            self.report.truncated_after = Some(self.batches);
        }
        Ok(())
    }
}

/// A record as `system.rejects` keeps it. Bytes that are not UTF-8 are written `\xNN`.
pub(super) fn as_text(record: &[u8]) -> String {
    let mut text = String::new();
    for chunk in record[..record.len().min(ROW_BYTES_MAX)].utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}
