//! Bytes to events, and query results to bytes.
//!
//! A [`Decoder`] reads any input format into checked events. Values of every format are converted
//! to their column's type in one place, [`convert`], so a value means the same wherever it comes
//! from.

mod avro_bytes;
mod compression;
mod conventions;
mod convert;
mod csv;
mod cut;
mod decode;
mod detect;
mod feed;
mod guard;
pub mod iceberg;
mod infer;
mod interval;
mod json_lines;
mod names;
mod options;
mod output;
mod parquet;
mod plain_size;
pub mod postgres;
mod shown;
mod text;
mod transform;
mod zone;

pub use compression::{Compression, decompress, request_too_large};
pub use conventions::Conventions;
pub use convert::{
    Raw, RawCells, convert, convert_array, convert_column, convert_value, jsonb_text, nanos_per,
};
pub use cut::{Cutting, Piece, cut};
pub use decode::{
    Changes, Decoder, Header, IgnoredFields, IpcReader, Message, ProtoFiles, RegisteredSchema,
    Reject, Report, SchemaId, WriterSchemas, declared_bytes, op_named, parts,
};
pub use feed::{Envelope, Records, RowChanges, ViewRows};
pub use guard::{catching, silence_reader_panics};
pub use infer::{Inference, Inferred};
pub use interval::{Interval, Unit, interval_from_text, seconds};
pub use names::loose_name;
pub use options::{
    DateOrder, DecimalMark, Epoch, Format, InputOptions, KeyFormat, MessageFormat, MessageOptions,
    OnError, UnknownFields, choose, word_for,
};
pub use output::{Encoder, OutputFormat, event_as_json, steps, type_name};
pub use parquet::{ParquetEncoder, unpack_parquet};
pub use plain_size::plain_bytes;
pub use shown::{Shown, without_unused_views};
pub use text::excerpt;
pub use transform::{Inputs, Metadata, Transform, Transformed};
pub use zone::{Zone, offset_text};
