//! Checks the files that chunks are mapped from.

use std::collections::HashSet;

use std::sync::Arc;

use crate::{MappedFile, Part, Result};

/// The distinct files behind these parts.
pub fn mapped_files<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Vec<Arc<dyn MappedFile>> {
    let (files, mut seen) = (parts.into_iter().flat_map(|part| &part.chunk.file), HashSet::new());
    files.filter(|file| seen.insert(Arc::as_ptr(file).addr())).cloned().collect()
}

/// [`MappedFile::check_unchanged`] for all the files behind these parts.
pub fn check_files<'a>(parts: impl IntoIterator<Item = &'a Part>) -> Result<()> {
    mapped_files(parts).iter().try_for_each(|file| file.check_unchanged())
}
