//! The files of an unpartitioned Apache Iceberg table, in format 2 or 3. Nothing here does I/O.
//!
//! - `columns` maps a table's columns to Iceberg's fields.
//! - `data` and `deletes` write the files of rows, and of deleted rows.
//! - `contents` lists the files of one snapshot, and `manifests` writes that list as readers want it.
//! - `metadata` is the table's JSON, and the updates that a commit makes to it.

mod columns;
mod contents;
mod data;
mod deletes;
mod manifests;
mod metadata;
mod row_set;

pub use columns::Columns;
pub use contents::{Contents, DataFile, DeleteFile, FileNames, Origin, Stamp};
pub use data::DataWriter;
pub use deletes::{deletion_vectors, position_deletes};
pub use manifests::NewSnapshot;
pub use metadata::{Commit, Metadata, Snapshot};
pub use row_set::RowSet;
