//! The stored form of everything that is kept as JSON, and the envelope around all stored bytes.
//!
//! Each type in memory has a stored type of its own, which
//! [`record_structs!`](crate::record_structs) or [`record_enums!`](crate::record_enums) declares. A
//! declaration gives every stored name as a string, so a rename in the code changes nothing on
//! disk. It must list every field, so a new field does not compile until its stored form is
//! decided.
//!
//! The strings are the format. Never change one that a release has written. Mark an addition with
//! `since`, which refuses to write it under an older [`FormatVersion`](crate::FormatVersion).

mod access;
mod cluster;
mod envelope;
mod errors;
mod history;
mod log;
mod mirrors;
mod objects;
mod record;
mod replications;
mod schema;
mod sinks;
mod sources;

pub use envelope::{
    EnvelopeKind, EnvelopeWriter, decode_record, enclose, enclose_pieces, encode_record,
    open_envelope,
};
pub use record::{Record, from_json, is_default, to_json};
