//! The file that a chunk's memory is mapped from. Unlike other memory, it can change under us.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;

use crate::{Part, Result};

pub trait MappedFile: Debug + Send + Sync {
    /// Fails if anything has written to the file since its checksum was verified. It reads no data.
    fn check_unchanged(&self) -> Result<()>;

    /// Verifies the checksum again. This also finds damage that the disk itself has caused.
    fn verify(&self) -> Result<()>;
}

/// The distinct files behind these parts.
pub fn mapped_files<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Vec<Arc<dyn MappedFile>> {
    let (files, mut seen) = (parts.into_iter().flat_map(|part| &part.chunk.file), HashSet::new());
    files.filter(|file| seen.insert(Arc::as_ptr(file).addr())).cloned().collect()
}

/// [`MappedFile::check_unchanged`] for all the files behind these parts.
pub fn check_files<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Result<()> {
    mapped_files(parts).iter().try_for_each(|file| file.check_unchanged())
}
