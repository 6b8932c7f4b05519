//! A segment's durable form. It is a Parquet file with a row group for each chunk, so any tool can read it.
//!
//! Between the last row group and the footer, where Parquet's readers do not look, lie the key pages and
//! the summary. The summary says where each block is, so a block can be fetched and verified alone.

mod contents;
mod parquet_file;

pub(crate) use contents::{Contents, ContentsBuilder, NewBlock, cached_block, open_cached_block};
pub(crate) use parquet_file::{SegmentWriter, decode_block, decode_segment};
