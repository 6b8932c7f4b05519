//! A segment's copy in the cache: an envelope with one Arrow batch for each chunk. The file is
//! memory-mapped and read in place.

use std::fmt::{self, Debug, Display};
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use keelstore_catalog::records::{EnvelopeKind, EnvelopeWriter, open_envelope};
use keelstore_catalog::{FileName, FormatVersion, SegmentRecord};
use keelstore_core::{Chunk, Error, ErrorKind, MappedFile, Result, Schema};

use crate::context::TableStorage;
use crate::files::{Author, Cache, Mapping, decode_chunk, encode_chunk, open_batches};
use crate::segment::decode_segment;

pub struct CachedCopyWriter {
    file: FileName,
    out: EnvelopeWriter<Box<dyn io::Write + Send>>,
}

fn failed(file: FileName, error: impl Display) -> Error {
    Error::unavailable(format!("cannot use {} in the cache: {error}", file.cache_path()))
}

impl CachedCopyWriter {
    pub fn new(cache: &dyn Cache, file: FileName, version: FormatVersion) -> Result<Self> {
        let out = cache
            .create(&file.cache_path())
            .and_then(|out| EnvelopeWriter::new(EnvelopeKind::Cache, version, out));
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

    /// Finishes the file, and returns its size.
    pub fn finish(self) -> Result<u64> {
        let (file, bytes) = (self.file, self.bytes());
        self.out.finish().map(|_| bytes).map_err(|error| failed(file, error))
    }
}

struct MappedCopy {
    file: FileName,
    mapping: Mapping,
    /// Once set it stays, because the file may be replaced while its damaged bytes are still mapped.
    is_damaged: AtomicBool,
}

impl MappedCopy {
    fn require(&self, is_sound: bool) -> Result<()> {
        if self.is_damaged.fetch_or(!is_sound, Ordering::Relaxed) || !is_sound {
            let path = self.file.cache_path();
            return Err(Error::unavailable(format!(
                "{path} in the cache is damaged, and is being rebuilt"
            )));
        }
        Ok(())
    }
}

impl Debug for MappedCopy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file.cache_path())
    }
}

impl MappedFile for MappedCopy {
    fn check_unchanged(&self) -> Result<()> {
        self.require((self.mapping.is_unchanged)())
    }

    fn verify(&self) -> Result<()> {
        self.check_unchanged()?;
        self.require(open_envelope(EnvelopeKind::Cache, &self.mapping.bytes).is_ok())
    }
}

pub fn open_cached_copy(
    cache: &dyn Cache,
    file: FileName,
    schema: &Schema,
) -> Result<Vec<Arc<Chunk>>> {
    let mapping = cache.map(&file.cache_path()).map_err(|error| failed(file, error))?;
    let copy = Arc::new(MappedCopy { file, mapping, is_damaged: AtomicBool::new(false) });
    let chunk = |batch| Ok(Arc::new(decode_chunk(schema, batch)?.mapped_from(copy.clone())));
    let chunks = open_batches([EnvelopeKind::Cache; 2], &copy.mapping.bytes, Author::Own)
        .and_then(|all| all.into_iter().map(chunk).collect());
    chunks.map_err(|error| error.at(file.cache_path()))
}

/// Returns a segment's chunks, backed by the cache. A copy that is missing or damaged is first rebuilt
/// from the store.
pub async fn open_segment(
    table: &TableStorage,
    schema: &Arc<Schema>,
    record: &SegmentRecord,
) -> Result<Vec<Arc<Chunk>>> {
    let (backends, file) = (&table.storage.backends, record.file);
    let (cache, own) = (backends.cache.clone(), schema.clone());
    match backends.pool.run(move || open_cached_copy(&*cache, file, &own)).await {
        Ok(chunks) => return Ok(chunks),
        Err(error) => {
            // In a cluster a missing copy is normal: this is how a node gets the segments that
            // other nodes wrote.
            let is_usual =
                table.storage.settings.shared_for.is_some() && error.kind != ErrorKind::Corrupt;
            if !is_usual {
                tracing::info!(cause = error.message, "rebuilding a segment's cached copy");
            }
        }
    }
    let _turn = table.storage.download_permits.acquire().await;
    let bytes = backends.store.get(&file.to_string(), None).await?;
    let (cache, schema, record) = (backends.cache.clone(), schema.clone(), record.clone());
    let version = table.storage.write_version();
    let rebuild = move || {
        let chunks = decode_segment(bytes, &record, &schema)?;
        let mut copy = CachedCopyWriter::new(&*cache, file, version)?;
        for chunk in chunks {
            copy.write(&schema, &chunk?)?;
        }
        copy.finish()?;
        open_cached_copy(&*cache, file, &schema)
    };
    backends.pool.run(rebuild).await
}
