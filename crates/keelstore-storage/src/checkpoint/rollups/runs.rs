//! Collects the runs of a rollup, merges them, and writes their files to the store and to the cache.

use std::sync::Arc;

use arrow::array::ArrayRef;
use keelstore_catalog::{FileKind, FileName, RunFile};
use keelstore_core::{Merge, Pages, Reader, Result, Run, RunPiece, Summary};

use crate::cache::CachedFile;
use crate::context::{NewFiles, TableStorage};
use crate::open::register;
use crate::segment::Contents;

/// Each run with its files. One in memory has none.
#[derive(Clone, Default)]
pub(super) struct Runs(pub Vec<(Arc<Run>, Vec<RunFile>)>);

/// The most memory that one tally takes, and the size of a full file.
pub(super) fn bytes_max(table: &TableStorage) -> u64 {
    table.storage.settings.segment_bytes_max / 2
}

impl Runs {
    /// Adds runs, and stores those in memory if they have become large.
    pub async fn extend(
        &mut self,
        table: &TableStorage,
        files: &mut NewFiles,
        more: Self,
    ) -> Result<()> {
        self.0.extend(more.0.into_iter().filter(|it| it.0.bytes() > 0));
        let in_memory = self.0.iter().filter(|it| it.0.is_in_memory()).map(|it| it.0.bytes());
        if in_memory.sum::<u64>() > bytes_max(table) / 4 {
            self.store(table, files, false).await?;
        }
        Ok(())
    }

    /// Stores the runs that are in memory, merged with the small ones, or with all if `as_one` is set.
    pub async fn store(
        &mut self,
        table: &TableStorage,
        files: &mut NewFiles,
        as_one: bool,
    ) -> Result<()> {
        let mut runs: Vec<_> = self.0.iter().map(|it| it.0.clone()).collect();
        // Building a rollup adds runs that are stored already.
        let takes_all = runs.len() > if as_one { 1 } else { 16 };
        let due = Run::take_due(&mut runs, |run| takes_all || run.is_in_memory());
        self.0.retain(|it| runs.iter().any(|kept| Arc::ptr_eq(kept, &it.0)));
        let (mut merge, mut pages) = (Merge::new(&due, Reader::BACKGROUND), Pages::default());
        let (mut pieces, mut records, mut has_more) =
            (Vec::new(), Vec::<RunFile>::new(), !due.is_empty());
        while has_more {
            let bytes_max = bytes_max(table);
            let copy =
                async move { Ok((merge.copy_to(&mut pages, bytes_max).await?, merge, pages)) };
            (has_more, merge, pages) = table.storage.backends.pool.drive(copy).await?;
            if let Some(content) = pages.take() {
                let (piece, record) =
                    write_file(table, files.name(FileKind::Rollup), content).await?;
                pieces.push(piece);
                records.push(record);
            }
        }
        // Damage in the cache must not become durable.
        due.iter().try_for_each(|run| run.check_unchanged())?;
        if !pieces.is_empty() {
            self.0
                .push((Run::new(pieces, records.iter().map(|it| it.summary.start).sum()), records));
        }
        Ok(())
    }
}

async fn write_file(
    table: &TableStorage,
    file: FileName,
    (summary, pages): (Summary, Vec<ArrayRef>),
) -> Result<(RunPiece, RunFile)> {
    let (storage, version) = (&table.storage, table.storage.write_version());
    let (in_use, cached) = (storage.open.begin_use(file), CachedFile::new(&storage.cache, file));
    let encode = move || {
        let (contents, blocks, mut bytes) = Contents::of_pages(summary, pages)?;
        let start = bytes.len() as u64;
        bytes.extend(contents.encode(version)?);
        cached.write(blocks.into_iter().map(|block| (block.number, block.cached)).collect());
        let all = Vec::from_iter(0..contents.blocks());
        cached.complete(contents);
        cached.open(&all);
        Ok((start..bytes.len() as u64, bytes, cached))
    };
    let (summary, bytes, cached) = storage.backends.pool.run(encode).await?;
    storage.backends.store.put(&file.to_string(), vec![bytes.into()]).await?;
    Ok((
        RunPiece::Stored(register(storage.clone(), cached, None, in_use)),
        RunFile { file, summary },
    ))
}
