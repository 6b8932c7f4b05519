//! A segment's durable form: a Parquet file with a row group for each chunk.

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use keelstore_catalog::{FormatVersion, SegmentRecord};
use keelstore_core::{Chunk, DictionaryText, Error, Result, Schema};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use xxhash_rust::xxh3::xxh3_64;

const VERSION_KEY: &str = "keelstore.format_version";
/// The Parquet dictionary size limit. It is small, so that a column with many distinct values
/// abandons dictionary encoding early.
const DICTIONARY_BYTES_MAX: usize = 4 << 10;

pub struct SegmentWriter(ArrowWriter<Vec<u8>>);

fn unwritable(error: ParquetError) -> Error {
    Error::bug(format!("cannot encode a segment: {error}"))
}

impl SegmentWriter {
    pub fn new(stored: &SchemaRef, version: FormatVersion) -> Result<Self> {
        let version = KeyValue::new(VERSION_KEY.to_owned(), version.to_string());
        let mut properties = WriterProperties::builder()
            .set_key_value_metadata(Some(vec![version]))
            .set_writer_version(WriterVersion::PARQUET_2_0)
            .set_compression(Compression::LZ4_RAW)
            .set_dictionary_page_size_limit(DICTIONARY_BYTES_MAX)
            // Parquet statistics are not needed: queries prune with the cached chunks' zone maps.
            .set_statistics_enabled(EnabledStatistics::None);
        // Text that is dictionary-encoded in a chunk must fit in the Parquet dictionary too, or it
        // would take many times the space.
        let encoded_bytes =
            (DictionaryText::VALUES_MAX + 1) * (DictionaryText::VALUE_BYTES_MAX + 4);
        for text in stored.fields().iter().filter(|field| *field.data_type() == DataType::Utf8View)
        {
            properties = properties
                .set_column_dictionary_page_size_limit(text.name().as_str().into(), encoded_bytes);
        }
        ArrowWriter::try_new(Vec::new(), stored.clone(), Some(properties.build()))
            .map(Self)
            .map_err(unwritable)
    }

    /// Writes a chunk as one row group.
    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        self.0.write(batch).and_then(|()| self.0.flush()).map_err(unwritable)
    }

    pub fn finish(self) -> Result<Bytes> {
        self.0.into_inner().map(Bytes::from).map_err(unwritable)
    }
}

/// Verifies the file's checksum and format version, then returns its chunks.
pub fn decode_segment<'a>(
    bytes: Bytes,
    record: &SegmentRecord,
    schema: &'a Schema,
) -> Result<impl Iterator<Item = Result<Chunk>> + use<'a>> {
    let file = record.file;
    let damaged = move |cause: String| Error::corrupt(format!("{file}: it is damaged: {cause}"));
    if xxh3_64(&bytes) != record.checksum {
        return Err(damaged("its checksum does not match".to_owned()));
    }
    let metadata = ArrowReaderMetadata::load(&bytes, Default::default())
        .map_err(|e| damaged(e.to_string()))?;
    let pairs = metadata.metadata().file_metadata().key_value_metadata().into_iter().flatten();
    let version = pairs
        .filter(|pair| pair.key == VERSION_KEY)
        .find_map(|pair| pair.value.as_ref()?.parse().ok());
    FormatVersion::of_number(
        version.ok_or_else(|| damaged("it has no format version".to_owned()))?,
    )
    .map_err(|error| error.at(file))?;

    let groups = metadata.metadata().num_row_groups();
    let read_group = move |group: usize| -> Result<RecordBatch, ParquetError> {
        let rows = metadata.metadata().row_group(group).num_rows() as usize;
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(bytes.clone(), metadata.clone());
        let mut reader = builder.with_row_groups(vec![group]).with_batch_size(rows).build()?;
        Ok(reader.next().ok_or_else(|| ParquetError::EOF("an empty row group".to_owned()))??)
    };
    Ok((0..groups).map(move |group| {
        let batch = read_group(group).map_err(|e| damaged(e.to_string()))?;
        Chunk::from_batch(schema, &batch).map_err(|error| error.at(file))?.repacked(schema)
    }))
}
