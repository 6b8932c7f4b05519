//! Writes a segment's file, and reads it whole or by the block.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt8Array};
use arrow::datatypes::{DataType, FieldRef, SchemaRef, UInt8Type};
use bytes::Bytes;
use keelstore_catalog::{FormatVersion, SegmentRecord};
use keelstore_core::{Chunk, DictionaryText, Error, Layout, Result, Schema};
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder,
};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::Compression;
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData, RowGroupMetaData,
};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use xxhash_rust::xxh3::xxh3_64;

use super::contents::{Contents, NewBlock, StoredBlock};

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
            // Parquet statistics are not needed: the summary has the zone maps.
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

    fn append(&mut self, bytes: &[u8]) -> Result<Range<u64>> {
        let start = self.0.bytes_written() as u64;
        self.0.write_all(bytes).map_err(|error| unwritable(error.into()))?;
        Ok(start..start + bytes.len() as u64)
    }

    /// Adds the pages and the summary, and records in `contents` where the blocks are. Returns the file,
    /// and the summary's place in it.
    pub fn finish(
        mut self,
        contents: &mut Contents,
        pages: &[NewBlock],
        version: FormatVersion,
    ) -> Result<(Bytes, Range<u64>)> {
        let columns = self.0.flushed_row_groups().iter().flat_map(|group| group.columns());
        let mut places: Vec<_> =
            columns.map(|it| it.byte_range()).map(|(start, len)| start..start + len).collect();
        for page in pages {
            places.push(self.append(page.array.as_primitive::<UInt8Type>().values())?);
        }
        assert_eq!(
            places.len(),
            contents.blocks(),
            "a chunk is a row group, and a field is a leaf"
        );
        self.0.sync().map_err(|error| unwritable(error.into()))?;
        let block = |bytes: Range<u64>| {
            let checksum = xxh3_64(&self.0.inner()[bytes.start as usize..bytes.end as usize]);
            StoredBlock { bytes, checksum }
        };
        contents.stored = places.into_iter().map(block).collect();
        let summary = self.append(&contents.encode(version)?)?;
        Ok((self.0.into_inner().map_err(unwritable)?.into(), summary))
    }
}

/// Verifies and decodes the stored bytes of one block.
pub fn decode_block(contents: &Contents, block: usize, bytes: Bytes) -> Result<ArrayRef> {
    let (summary, damaged) =
        (&contents.summary, |cause| Error::corrupt(format!("it is damaged: {cause}")));
    if xxh3_64(&bytes) != contents.stored[block].checksum {
        return Err(damaged("a checksum does not match".to_owned()));
    }
    let Some((chunk, field)) = summary.owner(block) else {
        return Ok(Arc::new(UInt8Array::from(bytes.to_vec())));
    };
    let plain = decode_column(&summary.fields().fields()[field], summary.chunk_rows(chunk), bytes);
    summary.encoded(block, plain.map_err(|error| damaged(error.to_string()))?)
}

/// Reads the pages of a Parquet column chunk as if they were a file's only column, so that no footer is needed.
fn decode_column(field: &FieldRef, rows: usize, pages: Bytes) -> Result<ArrayRef, ParquetError> {
    let schema = Arc::new(arrow::datatypes::Schema::new([field.clone()]));
    let descriptor = Arc::new(ArrowSchemaConverter::new().convert(&schema)?);
    let column = ColumnChunkMetaData::builder(descriptor.column(0))
        .set_compression(Compression::LZ4_RAW)
        .set_data_page_offset(0)
        .set_total_compressed_size(pages.len() as i64);
    let group = RowGroupMetaData::builder(descriptor.clone()).set_num_rows(rows as i64);
    let group = group.set_column_metadata(vec![column.build()?]).build()?;
    let file = FileMetaData::new(2, rows as i64, None, None, descriptor, None);
    let (metadata, options) =
        (ParquetMetaData::new(file, vec![group]), ArrowReaderOptions::new().with_schema(schema));
    let metadata = ArrowReaderMetadata::try_new(Arc::new(metadata), options)?;
    let reader =
        ParquetRecordBatchReaderBuilder::new_with_metadata(pages, metadata).with_batch_size(rows);
    let batch =
        reader.build()?.next().ok_or_else(|| ParquetError::EOF("an empty column".to_owned()))??;
    Ok(batch.column(0).clone())
}

/// Verifies the file's checksum and format version, then returns its chunks and a layout for them.
pub fn decode_segment<'a>(
    bytes: Bytes,
    record: &SegmentRecord,
    schema: &'a Schema,
) -> Result<(Layout, impl Iterator<Item = Result<Chunk>> + use<'a>)> {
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

    let (groups, layout) =
        (metadata.metadata().num_row_groups(), Layout::for_fields(schema, metadata.schema()));
    let read_group = move |group: usize| -> Result<RecordBatch, ParquetError> {
        let rows = metadata.metadata().row_group(group).num_rows() as usize;
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(bytes.clone(), metadata.clone());
        let mut reader = builder.with_row_groups(vec![group]).with_batch_size(rows).build()?;
        Ok(reader.next().ok_or_else(|| ParquetError::EOF("an empty row group".to_owned()))??)
    };
    let chunks = (0..groups).map(move |group| {
        let batch = read_group(group).map_err(|e| damaged(e.to_string()))?;
        Chunk::from_batch(schema, &batch).map_err(|error| error.at(file))?.repacked(schema)
    });
    Ok((layout, chunks))
}
