//! Reads the fields of decoded Avro records, one record at a time, in message order.

use std::collections::HashMap;

use arrow::array::{Array, ArrayRef, AsArray, StructArray};
use arrow::datatypes::{DataType, FieldRef};
use keelstore_core::{ColumnType, Value};

use super::Records;
use crate::convert::by_kernel;
use crate::decode::changes::Wanted;
use crate::decode::debezium::no_row;
use crate::decode::fields::Target;
use crate::decode::logical::Logical;
use crate::decode::reading::Reading;
use crate::decode::rows::Rows;
use crate::decode::{Decoder, declared_type};
use crate::{MessageOptions, Raw, RawCells};

pub(in crate::decode) struct Reader<'a> {
    records: &'a Records<'a>,
    /// For each batch, the sets of fields that have been needed so far. Each set is keyed by the
    /// name of the field that contains it, or by an empty name for the top level.
    batches: Vec<Vec<(&'static str, Result<Row, String>)>>,
}

struct Row {
    all: StructArray,
    fields: Vec<Field>,
}

struct Field {
    name: String,
    target: Result<Target, String>,
    logical: Logical,
    /// The field converted to its column's type, if a kernel can convert the whole array at once.
    converted: Option<ArrayRef>,
    cells: Result<RawCells, String>,
    /// The type of a new column for the field, unless its values must decide it.
    declared: Option<ColumnType>,
}

fn has_union(ty: &DataType) -> bool {
    match ty {
        DataType::Union(..) => true,
        DataType::List(inner) | DataType::Map(inner, _) => has_union(inner.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_union(field.data_type())),
        _ => false,
    }
}

impl Row {
    /// Matches the fields of `all` to columns. For a key that is a single value, `only` is that
    /// value's target.
    fn new(
        decoder: &mut Decoder,
        all: StructArray,
        logicals: &HashMap<String, Logical>,
        only: Option<Target>,
        options: MessageOptions,
    ) -> Self {
        let field = |(field, array): (&FieldRef, &ArrayRef)| {
            let name = field.name().as_str();
            let target = only.map_or_else(|| decoder.fields.target(name), Ok);
            let logical = logicals.get(name).cloned().unwrap_or(Logical::Plain);
            let converted = match target {
                // Debezium's text may be a placeholder for an unchanged value, so it must be
                // checked cell by cell.
                Ok(Target::Column(column))
                    if matches!(logical, Logical::Plain | Logical::Typed(_))
                        && !has_union(array.data_type())
                        && (!options.is_debezium || array.data_type().is_primitive()) =>
                {
                    by_kernel(array, &decoder.columns.all[column].ty)
                }
                _ => None,
            };
            let cells = match has_union(array.data_type()) {
                true => Err("a union of several types is not supported".to_owned()),
                false => RawCells::new(array, false).map_err(|error| error.message),
            };
            // Debezium's decimal of variable scale is a record.
            let is_declared = logical.column_type().is_none()
                && !logical.hides_a_decimal()
                && !(options.is_debezium && matches!(array.data_type(), DataType::Struct(_)));
            let declared = is_declared.then(|| declared_type(field));
            Field { name: name.to_owned(), target, logical, converted, cells, declared }
        };
        let fields = all.fields().iter().zip(all.columns()).map(field).collect();
        Self { all, fields }
    }

    fn read(
        &self,
        decoder: &mut Decoder,
        rows: &mut Rows,
        row: usize,
        reading: Reading,
    ) -> Result<(), String> {
        for field in &self.fields {
            let raw = |ty| -> Result<Raw, String> {
                let cells = field.cells.as_ref().map_err(String::clone);
                let raw = cells.and_then(|cells| cells.at(row, ty).map_err(|error| error.message));
                raw.map_err(|cause| format!("field {:?}: {cause}", field.name))
            };
            if field.target == Ok(Target::Op) {
                rows.set(Target::Op, &raw(&ColumnType::Text)?)?;
                continue;
            }
            let Some(target) =
                decoder.target_to_read(rows, &field.name, field.target.clone(), reading)?
            else {
                continue;
            };
            let columns = decoder.columns;
            match (target, &field.converted, &field.declared) {
                (Target::Column(column), Some(converted), _) => {
                    rows.set_value(column, &Value::at(converted.as_ref(), row))?
                }
                (Target::New(new), _, Some(ty)) if raw(ty)? != Raw::Null => {
                    rows.need_column(new, Some(Wanted::declared(ty.clone())))
                }
                _ => reading.set(
                    rows,
                    columns,
                    target,
                    &raw(target.json_type(columns.all))?,
                    &field.logical,
                )?,
            }
        }
        Ok(())
    }
}

impl<'a> Reader<'a> {
    pub fn new(records: &'a Records<'a>) -> Self {
        Self { records, batches: records.batches.iter().map(|_| Vec::new()).collect() }
    }

    /// Returns the record's top-level fields if `within` is empty, and otherwise the fields nested
    /// in the field of that name.
    fn row(
        &mut self,
        decoder: &mut Decoder,
        batch: usize,
        within: &'static str,
        options: MessageOptions,
    ) -> Result<&Row, String> {
        let ((schema, columns), known) = (&self.records.batches[batch], &mut self.batches[batch]);
        let place = known.iter().position(|(name, _)| *name == within).unwrap_or_else(|| {
            let row = if within.is_empty() {
                let only =
                    (!schema.is_record).then(|| decoder.only_key_column().map(Target::Column));
                only.transpose().map(|only| {
                    Row::new(decoder, columns.clone().into(), &schema.logicals, only, options)
                })
            } else {
                let inner = columns.column_by_name(within).and_then(|inner| inner.as_struct_opt());
                let row = inner.map(|inner| {
                    Row::new(decoder, inner.clone(), &schema.row_logicals, None, options)
                });
                row.ok_or_else(|| no_row(within))
            };
            known.push((within, row));
            known.len() - 1
        });
        known[place].1.as_ref().map_err(String::clone)
    }

    pub fn value(
        &mut self,
        decoder: &mut Decoder,
        rows: &mut Rows,
        nth: usize,
        options: MessageOptions,
    ) -> Result<(), String> {
        let (batch, row) = self.records.places[nth].clone()?;
        let (schema, columns) = &self.records.batches[batch];
        if !schema.is_record {
            return Err("a value must be an Avro record".to_owned());
        }
        let (mut within, mut reading) = ("", Reading::row(options));
        if options.is_debezium {
            let ops = columns.column_by_name("op").and_then(|ops| ops.as_string_opt::<i32>());
            let op = ops.filter(|ops| ops.is_valid(row)).map(|ops| ops.value(row));
            let Some(found) = decoder.debezium_op(rows, op, options)? else { return Ok(()) };
            (within, reading) = found;
        }
        let fields = self.row(decoder, batch, within, options)?;
        if fields.all.is_null(row) {
            return Err(no_row(within));
        }
        fields.read(decoder, rows, row, reading)
    }

    pub fn key(
        &mut self,
        decoder: &mut Decoder,
        rows: &mut Rows,
        nth: usize,
        options: MessageOptions,
    ) -> Result<(), String> {
        if decoder.columns.key.is_empty() {
            return Ok(());
        }
        let (batch, row) =
            self.records.places[nth].clone().map_err(|cause| format!("its key: {cause}"))?;
        self.row(decoder, batch, "", options)?.read(decoder, rows, row, Reading::key(options))
    }
}
