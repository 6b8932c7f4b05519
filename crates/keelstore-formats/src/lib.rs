//! Bytes to events, and query results to bytes.
//!
//! A [`Decoder`] reads any input format into checked events. Every format's values meet their
//! column in one place, [`convert`], so a value means the same wherever it comes from.

mod compression;
mod convert;
mod csv;
mod cut;
mod decode;
mod detect;
mod guard;
mod infer;
mod options;
mod output;
mod parquet;
mod plain_size;
pub mod postgres;
mod text;
mod transform;
mod zone;

pub use compression::{Compression, decompress, request_too_large};
pub use convert::{
    Raw, RawCells, convert, convert_array, convert_column, convert_value, excerpt, jsonb_text,
    nanos_per,
};
pub use cut::{Cutting, Piece, cut};
pub use decode::{
    AvroSchema, AvroSchemas, Decoder, IpcReader, Message, Reject, Report, declared_bytes,
    loose_name, op_named, parts,
};
pub use guard::{catching, silence_reader_panics};
pub use infer::Inference;
pub use options::{
    DateOrder, DecimalMark, Epoch, Format, InputOptions, KeyFormat, MessageOptions, OnError,
    UnknownFields, choose,
};
pub use output::{
    Encoder, OutputFormat, Shown, event_as_json, steps, type_name, without_unused_views,
};
pub use parquet::{ParquetEncoder, unpack_parquet};
pub use plain_size::plain_bytes;
pub use transform::{Inputs, Metadata, Transform, Transformed};
pub use zone::{Zone, offset_text};
