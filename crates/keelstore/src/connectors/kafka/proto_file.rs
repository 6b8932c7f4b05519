//! Reads a `.proto` file and its imports from the folder of `--files`.

use std::path::Path;

use keelstore_core::{Error, Result};
use keelstore_formats::ProtoFiles;

use crate::connectors::files::Folder;

const FILE_BYTES_MAX: u64 = 1 << 20;

/// An import is looked for beside the file, and then in each folder above it.
pub fn read(folder: Folder, path: &str) -> Result<ProtoFiles> {
    let found = folder.resolve(path)?;
    let (true, Some(root)) =
        (found.is_file(), found.file_name().and_then(|it| it.to_str()).map(str::to_owned))
    else {
        return Err(Error::invalid(format!("there is no file {path:?}")));
    };
    let read = move |name: &str| {
        let places = found
            .ancestors()
            .skip(1)
            .filter_map(|above: &Path| folder.resolve(above.join(name)).ok());
        let Some(file) = places.into_iter().find(|it| it.is_file()) else { return Ok(None) };
        if file.metadata().is_ok_and(|it| it.len() > FILE_BYTES_MAX) {
            return Err(Error::past_limit(format!("{name:?} is past the limit of 1 MiB")));
        }
        std::fs::read(file)
            .map(Some)
            .map_err(|error| Error::invalid(format!("cannot read {name:?}: {error}")))
    };
    ProtoFiles::gather(&root, read)
}
