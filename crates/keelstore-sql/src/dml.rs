//! The statements that move rows: into a table in `write`, and out to a file in `copy_to_file`.

pub(crate) mod copy_to_file;
pub(crate) mod write;
