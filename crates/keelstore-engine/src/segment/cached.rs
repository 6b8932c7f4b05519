//! A segment's copy in the cache: a sealed batch for each chunk. Mapped into memory, it is used
//! where it lies.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Arc;

use keelstore_core::{Chunk, Error, Result, Schema};

use crate::FileName;
use crate::batches::{Author, decode_chunk, encode_chunk, unseal_batches};
use crate::seal::{Kind, Sealer};
use crate::world::Cache;

pub struct Writer {
    file: FileName,
    out: Sealer<Box<dyn io::Write + Send>>,
}

fn failed(file: FileName, error: impl Display) -> Error {
    Error::unavailable(format!("cannot use {} in the cache: {error}", file.cache_path()))
}

impl Writer {
    pub fn new(cache: &dyn Cache, file: FileName) -> Result<Self> {
        let out = cache.create(&file.cache_path()).and_then(|out| Sealer::new(Kind::Cache, out));
        Ok(Self { file, out: out.map_err(|error| failed(file, error))? })
    }

    pub fn write(&mut self, schema: &Schema, chunk: &Chunk) -> Result<()> {
        let pieces = encode_chunk(schema, chunk)?;
        let written = pieces.iter().try_for_each(|piece| self.out.write_all(piece));
        written.map_err(|error| failed(self.file, error))
    }

    pub fn bytes(&self) -> u64 {
        self.out.bytes()
    }

    /// Gives the copy's size.
    pub fn finish(self) -> Result<u64> {
        let (file, bytes) = (self.file, self.bytes());
        self.out.finish().map(|_| bytes).map_err(|error| failed(file, error))
    }
}

pub fn open(cache: &dyn Cache, file: FileName, schema: &Schema) -> Result<Vec<Arc<Chunk>>> {
    let mapped = cache.map(&file.cache_path()).map_err(|error| failed(file, error))?;
    let chunk = |batch| decode_chunk(schema, batch).map(Arc::new);
    let chunks = unseal_batches([Kind::Cache; 2], &mapped, Author::Own)
        .and_then(|all| all.into_iter().map(chunk).collect());
    chunks.map_err(|error| error.at(file.cache_path()))
}
