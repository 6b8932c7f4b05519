//! Users' Parquet files. They are turned into Arrow streams, and read as those.

mod footer;

use std::io::Write;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef, TimeUnit};
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{ColumnType, Error, Result};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression, Type};
use parquet::errors::ParquetError;

use parquet::file::properties::WriterProperties;
use parquet::file::reader::ChunkReader;

use crate::compression::request_too_large;
use crate::guard::guarded;
use crate::plain_size::Allowance;
use crate::shown::without_unused_bytes;

pub(crate) const BATCH_ROWS: usize = 8192;

/// The INT96 timestamps of Spark and Hive are read as microseconds. As nanoseconds, the reader's
/// default, those outside the years 1678 to 2261 would wrap around.
pub(crate) fn open_parquet<R: ChunkReader + 'static>(
    input: R,
) -> Result<ParquetRecordBatchReaderBuilder<R>, ParquetError> {
    let footer = footer::read(&input)?;
    let mut metadata = ArrowReaderMetadata::try_new(Arc::new(footer), ArrowReaderOptions::new())?;
    let leaves = metadata.parquet_schema().columns().iter();
    let is_int96: Vec<_> = leaves.map(|leaf| leaf.physical_type() == Type::INT96).collect();
    if is_int96.contains(&true) {
        let mut is_int96 = is_int96.into_iter();
        let fields: Fields = metadata
            .schema()
            .fields()
            .iter()
            .map(|field| in_micros(field, &mut is_int96))
            .collect();
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        metadata = ArrowReaderMetadata::try_new(metadata.metadata().clone(), options)?;
    }
    Ok(ParquetRecordBatchReaderBuilder::new_with_metadata(input, metadata))
}

/// `is_int96` has an item for each leaf of the schema, in order.
fn in_micros(field: &FieldRef, is_int96: &mut impl Iterator<Item = bool>) -> FieldRef {
    let mut inner = |field| in_micros(field, is_int96);
    let ty = match field.data_type() {
        DataType::List(item) => DataType::List(inner(item)),
        DataType::LargeList(item) => DataType::LargeList(inner(item)),
        DataType::FixedSizeList(item, len) => DataType::FixedSizeList(inner(item), *len),
        DataType::Map(entries, sorted) => DataType::Map(inner(entries), *sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(inner).collect()),
        leaf => match (is_int96.next(), leaf) {
            (Some(true), DataType::Timestamp(_, zone)) => {
                DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            _ => leaf.clone(),
        },
    };
    Arc::new(field.as_ref().clone().with_data_type(ty))
}

/// Writes a request's Parquet file as an Arrow stream.
///
/// The library allocates whatever a file claims to need, and recurses as deep as its schema. So a
/// damaged file can abort the process, and no guard inside that process can prevent it.
pub fn unpack_parquet(input: Bytes, out: impl Write) -> Result<()> {
    let builder = guarded("Parquet", || open_parquet(input))?;
    let chunks = builder.metadata().row_groups().iter().flat_map(|group| group.columns());
    let bytes = chunks.map(|chunk| chunk.uncompressed_size() as u64).fold(0, u64::saturating_add);
    // Run-length encoded rows take almost no bytes, so the number of rows needs its own limit.
    let rows = builder.metadata().file_metadata().num_rows() as u64;
    if bytes.max(rows) > REQUEST_BYTES_MAX as u64 {
        return Err(request_too_large());
    }
    let mut stream = guarded("Parquet", || StreamWriter::try_new(out, builder.schema()))?;
    let mut reader = guarded("Parquet", || builder.with_batch_size(BATCH_ROWS).build())?;
    let mut allowance = Allowance(REQUEST_BYTES_MAX as u64);
    while let Some(batch) = guarded("Parquet", || reader.next().transpose())? {
        allowance.spend_rows(&batch).ok_or_else(request_too_large)?;
        // Views point into whole Parquet pages, which would otherwise be written again with every
        // batch.
        let batch = without_unused_bytes(&batch)?;
        guarded("Parquet", || stream.write(&batch))?;
    }
    guarded("Parquet", || stream.finish())
}

/// Writes a query's result as a Parquet file, a row group at a time.
pub struct ParquetEncoder(ArrowWriter<Vec<u8>>);

fn unwritable(error: ParquetError) -> Error {
    Error::invalid(format!("the result cannot be written as Parquet: {error}"))
}

/// Marks UUID and JSON with Arrow's extension types, which the writer turns into Parquet's logical types.
fn with_logical_type(field: &Field, ty: Option<&ColumnType>) -> Field {
    let name = match (field.data_type(), ty) {
        (DataType::List(item), Some(ColumnType::Array(element))) => {
            return field
                .clone()
                .with_data_type(DataType::List(Arc::new(with_logical_type(item, Some(element)))));
        }
        (_, Some(ColumnType::Uuid)) => "arrow.uuid",
        (_, Some(ColumnType::Json | ColumnType::Jsonb)) => "arrow.json",
        _ => return field.clone(),
    };
    let marks = [("ARROW:extension:name", name)]
        .into_iter()
        .chain((name == "arrow.json").then_some(("ARROW:extension:metadata", "")));
    field
        .clone()
        .with_metadata(marks.map(|(key, value)| (key.to_owned(), value.to_owned())).collect())
}

impl ParquetEncoder {
    pub fn new(schema: SchemaRef) -> Result<Self> {
        let fields = schema
            .fields()
            .iter()
            .map(|field| with_logical_type(field, ColumnType::of_field(field).as_ref()));
        let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
        // Omit the Arrow schema, so that readers see ordinary text columns and not Arrow views.
        let options =
            ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
        ArrowWriter::try_new_with_options(Vec::new(), schema, options).map(Self).map_err(unwritable)
    }

    /// Writes a batch, and returns the output bytes that are ready so far.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<Vec<u8>> {
        const ROW_GROUP_BYTES: usize = 32 << 20;
        self.0.write(batch).map_err(unwritable)?;
        if self.0.memory_size() >= ROW_GROUP_BYTES {
            self.0.flush().map_err(unwritable)?;
        }
        Ok(std::mem::take(self.0.inner_mut()))
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        self.0.into_inner().map_err(unwritable)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::StringViewArray;

    use super::*;

    #[test]
    fn a_dictionary_page_is_not_repeated_with_each_batch() {
        let rows = 10 * BATCH_ROWS;
        let text = |row| if row == 0 { "x".repeat(500_000) } else { "y".repeat(20) };
        let views = Arc::new(StringViewArray::from_iter_values((0..rows).map(text)));
        let batch = RecordBatch::try_from_iter([("a", views as _)]).unwrap();
        let mut file = ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
        file.write(&batch).unwrap();
        let mut stream = Vec::new();
        unpack_parquet(file.into_inner().unwrap().into(), &mut stream).unwrap();
        assert!(stream.len() < 40 * rows + 500_000, "{}", stream.len());
    }
}
