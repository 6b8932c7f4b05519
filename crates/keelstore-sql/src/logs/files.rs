//! A log's Parquet files. A file's name says all that is needed to choose, check and expire it.
//!
//! A process stores its open file again as it grows, under a new name each time. Of the files with one process and
//! number, the one with the most rows counts.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use keelstore_core::{Error, Micros, Result};
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::{ArrowWriter, ProjectionMask};
use parquet::basic::{Compression, Encoding};
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::schema::types::ColumnPath;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LogFile {
    pub process: u64,
    pub number: u64,
    pub rows: u64,
    pub bytes: u64,
    /// No entry has a later time.
    pub newest: Micros,
}

impl LogFile {
    pub fn path(&self, folder: &str) -> String {
        let Self { process, number, rows, bytes, newest } = self;
        format!("{folder}/{process}-{number}-{rows}-{bytes}-{}.parquet", newest.0)
    }

    pub fn of_path(path: &str) -> Option<Self> {
        let name = path.rsplit('/').next()?.strip_suffix(".parquet")?;
        let numbers = name.split('-').map(|it| it.parse().ok()).collect::<Option<Vec<u64>>>()?;
        let [process, number, rows, bytes, newest] = numbers.try_into().ok()?;
        Some(Self { process, number, rows, bytes, newest: Micros(newest as i64) })
    }

    pub fn is_version_of(&self, other: &Self) -> bool {
        (self.process, self.number) == (other.process, other.number)
    }
}

pub(super) fn encode(schema: SchemaRef, batches: &[RecordBatch]) -> Result<Bytes> {
    let time = ColumnPath::from(schema.field(0).name().as_str());
    let properties = WriterProperties::builder()
        .set_compression(Compression::ZSTD(Default::default()))
        .set_statistics_enabled(EnabledStatistics::None)
        .set_column_dictionary_enabled(time.clone(), false)
        .set_column_encoding(time, Encoding::DELTA_BINARY_PACKED);
    let write = || {
        let mut writer = ArrowWriter::try_new(Vec::new(), schema, Some(properties.build()))?;
        batches.iter().try_for_each(|batch| writer.write(batch))?;
        writer.into_inner()
    };
    write().map(Bytes::from).map_err(|error: ParquetError| Error::bug(error.to_string()))
}

/// `columns` must be in their order.
pub(super) fn decode(file: Bytes, columns: &[usize]) -> Result<Vec<RecordBatch>> {
    let read = || -> Result<_, ParquetError> {
        let reader = ParquetRecordBatchReaderBuilder::try_new(file)?;
        let wanted = ProjectionMask::roots(reader.parquet_schema(), columns.iter().copied());
        Ok(reader
            .with_projection(wanted)
            .with_batch_size(8192)
            .build()?
            .collect::<Result<_, _>>()?)
    };
    let read = keelstore_formats::catching(read).map_err(Error::corrupt)?;
    read.map_err(|error| Error::corrupt(error.to_string()))
}
