//! Writes a data file, and gathers its statistics.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Float32Type, Float64Type, SchemaRef};
use keelstore_core::{Chunk, ColumnType, Error, Result, Schema, plain};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ArrowWriter, PARQUET_FIELD_ID_META_KEY};
use parquet::basic::{Compression, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::statistics::Statistics as Page;
use parquet::schema::types::ColumnPath;

use super::columns::Columns;
use super::contents::{DataFile, FileNames, Origin, Statistics};
use super::row_set::RowSet;

const ROW_GROUP_BYTES: usize = 32 << 20;

pub(super) fn unwritable(error: ParquetError) -> Error {
    Error::bug(format!("cannot write Parquet: {error}"))
}

pub(super) fn with_id(field: Field, id: i64) -> Field {
    let mut metadata = HashMap::from([(PARQUET_FIELD_ID_META_KEY.to_owned(), id.to_string())]);
    if *field.data_type() == DataType::FixedSizeBinary(16) {
        metadata.insert("ARROW:extension:name".to_owned(), "arrow.uuid".to_owned());
    }
    field.with_metadata(metadata)
}

pub(super) fn parquet_writer(fields: SchemaRef) -> Result<ArrowWriter<Vec<u8>>> {
    let mut properties =
        WriterProperties::builder().set_compression(Compression::ZSTD(ZstdLevel::default()));
    // Spark compares UUIDs in another order than Parquet, so it would skip rows that match a filter.
    for field in
        fields.fields().iter().filter(|it| *it.data_type() == DataType::FixedSizeBinary(16))
    {
        let path = ColumnPath::from(field.name().as_str());
        properties = properties
            .set_column_statistics_enabled(path.clone(), EnabledStatistics::None)
            .set_column_dictionary_enabled(path, false);
    }
    let properties = properties.build();
    // pyiceberg refuses a file whose Arrow schema has views.
    let options =
        ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    ArrowWriter::try_new_with_options(Vec::new(), fields, options).map_err(unwritable)
}

pub struct DataWriter {
    schema: Arc<Schema>,
    fields: SchemaRef,
    statistics: Vec<Statistics>,
    writer: ArrowWriter<Vec<u8>>,
}

fn count_nans(array: &ArrayRef) -> Option<i64> {
    Some(match array.data_type() {
        DataType::Float32 => {
            array.as_primitive::<Float32Type>().iter().flatten().filter(|it| it.is_nan()).count()
        }
        DataType::Float64 => {
            array.as_primitive::<Float64Type>().iter().flatten().filter(|it| it.is_nan()).count()
        }
        _ => return None,
    } as i64)
}

impl DataWriter {
    pub fn new(schema: Arc<Schema>, columns: &Columns) -> Result<Self> {
        let widened =
            |ty: &DataType| if *ty == DataType::Int16 { DataType::Int32 } else { ty.clone() };
        let fields = schema.columns.iter().zip(&columns.0).map(|(column, own)| {
            let ty = match (column.ty.arrow(), own.element) {
                (DataType::List(item), Some(id)) => DataType::List(Arc::new(with_id(
                    Field::new("element", widened(item.data_type()), true),
                    id,
                ))),
                (ty, _) => widened(&ty),
            };
            with_id(Field::new(&own.name, ty, true), own.id)
        });
        let fields = Arc::new(arrow::datatypes::Schema::new(Vec::from_iter(fields)));
        let statistics = columns
            .0
            .iter()
            .map(|it| Statistics { field: it.id, ..Statistics::default() })
            .collect();
        Ok(Self { writer: parquet_writer(fields.clone())?, schema, fields, statistics })
    }

    /// The chunk must have no tombstone.
    pub fn write(&mut self, chunk: &Chunk) -> Result<()> {
        let mut arrays = Vec::new();
        for (index, (column, field)) in
            self.schema.columns.iter().zip(self.fields.fields()).enumerate()
        {
            let array = cast(&plain(chunk.column(index), &column.ty.arrow()), field.data_type())?;
            let own = &mut self.statistics[index];
            own.nulls += array.null_count() as i64;
            own.nans = count_nans(&array).map(|nans| nans + own.nans.unwrap_or(0));
            arrays.push(array);
        }
        self.writer
            .write(&RecordBatch::try_new(self.fields.clone(), arrays)?)
            .map_err(unwritable)?;
        if self.writer.memory_size() >= ROW_GROUP_BYTES {
            self.writer.flush().map_err(unwritable)?;
        }
        Ok(())
    }

    pub fn memory_bytes(&self) -> u64 {
        (self.writer.memory_size() + self.writer.bytes_written()) as u64
    }

    /// `nth` tells the file from the others of its snapshot.
    pub fn finish(
        mut self,
        names: &FileNames,
        nth: usize,
        origin: Origin,
        written: RowSet,
    ) -> Result<(DataFile, Vec<u8>)> {
        let footer = self.writer.finish().map_err(unwritable)?;
        let bytes = std::mem::take(self.writer.inner_mut());
        let mut statistics = Vec::new();
        for (index, (column, own)) in self.schema.columns.iter().zip(self.statistics).enumerate() {
            if !matches!(column.ty, ColumnType::Array(_)) {
                let groups =
                    Vec::from_iter(footer.row_groups().iter().map(|group| group.column(index)));
                // Some readers take NaN as the greatest number, and would skip the file by its bounds.
                let bounds = bounds(&groups, &column.ty).filter(|_| own.nans.unwrap_or(0) == 0);
                statistics.push(Statistics {
                    bytes: groups.iter().map(|it| it.compressed_size()).sum(),
                    bounds,
                    ..own
                });
            }
        }
        let file = DataFile {
            name: format!("{}-{nth:05}.parquet", names.uuid()),
            origin,
            written,
            rows: footer.file_metadata().num_rows() as u64,
            deleted_rows: 0,
            added: names.stamp,
            bytes: bytes.len() as u64,
            first_row_id: None,
            statistics,
        };
        Ok((file, bytes))
    }
}

/// What orders the bounds of one column.
#[derive(PartialEq, PartialOrd)]
enum Bound<'a> {
    Integer(i128),
    Float(f64),
    Bytes(&'a [u8]),
}

/// Parquet has already shortened long bounds, in a way that keeps them true.
fn bounds(groups: &[&ColumnChunkMetaData], ty: &ColumnType) -> Option<[Vec<u8>; 2]> {
    let is_decimal = matches!(ty, ColumnType::Decimal { .. });
    let mut all = Vec::new();
    for group in groups {
        let page = group.statistics()?;
        if page.null_count_opt() == Some(group.num_values() as u64) {
            continue;
        }
        for bytes in [page.min_bytes_opt()?, page.max_bytes_opt()?] {
            let bound = match page {
                Page::Int32(_) => Bound::Integer(i32::from_le_bytes(bytes.try_into().ok()?).into()),
                Page::Int64(_) => Bound::Integer(i64::from_le_bytes(bytes.try_into().ok()?).into()),
                Page::Float(_) => Bound::Float(f32::from_le_bytes(bytes.try_into().ok()?).into()),
                Page::Double(_) => Bound::Float(f64::from_le_bytes(bytes.try_into().ok()?)),
                _ if is_decimal => {
                    let sign = -i128::from(bytes.first()? >> 7);
                    Bound::Integer(
                        bytes.iter().fold(sign, |high, &low| high << 8 | i128::from(low)),
                    )
                }
                _ => Bound::Bytes(bytes),
            };
            all.push((bound, bytes));
        }
    }
    all.sort_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(std::cmp::Ordering::Equal));
    let encode = |(bound, bytes): &(Bound, &[u8])| match bound {
        // The fewest big-endian bytes that keep the sign.
        Bound::Integer(digits) if is_decimal => {
            let spare = ((digits ^ (digits >> 127)).leading_zeros() - 1) / 8;
            digits.to_be_bytes()[spare as usize..].to_vec()
        }
        _ => bytes.to_vec(),
    };
    Some([encode(all.first()?), encode(all.last()?)])
}
