//! Parquet files.

use bytes::Bytes;
use keelstore_core::Result;
use keelstore_core::limits::REQUEST_BYTES_MAX;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use super::{Decoder, guarded};
use crate::compression::request_too_large;

const BATCH_ROWS: usize = 16_384;

impl Decoder<'_> {
    pub(super) fn read_parquet(&mut self, input: &Bytes) -> Result<()> {
        let builder =
            guarded("Parquet", || ParquetRecordBatchReaderBuilder::try_new(input.clone()))?;
        let chunks = builder.metadata().row_groups().iter().flat_map(|group| group.columns());
        let bytes =
            chunks.map(|chunk| chunk.uncompressed_size() as u64).fold(0, u64::saturating_add);
        // Runs take no room, so the number of rows needs its own bound.
        let rows = builder.metadata().file_metadata().num_rows() as u64;
        if bytes.max(rows) > REQUEST_BYTES_MAX as u64 {
            return Err(request_too_large());
        }
        let mut reader = guarded("Parquet", || builder.with_batch_size(BATCH_ROWS).build())?;
        while let Some(batch) = guarded("Parquet", || reader.next().transpose())? {
            if !self.add_batch(&batch)? {
                break;
            }
        }
        Ok(())
    }
}
