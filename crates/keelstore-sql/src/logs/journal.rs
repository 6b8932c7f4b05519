//! One log: takes entries, stores them, reads them back, and deletes the old ones.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use keelstore_catalog::FormatVersion;
use keelstore_core::{ErrorKind, Micros, Result};
use keelstore_engine::Engine;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::DROPPED_LOG_ENTRIES;
use super::entries::Entry;
use super::files::{LogFile, decode, encode};
use crate::common::rows;

/// With this much in memory, entries are stored at once. Past the next, new ones are dropped.
const WAITING_BYTES_DUE: usize = 2 << 20;
const WAITING_BYTES_MAX: usize = 16 << 20;
/// A file is closed once it has this many entries, or this age.
const FILE_ROWS: usize = 4096;
const FILE_AGE: Duration = Duration::from_hours(1);
const EXPIRY_INTERVAL: Duration = Duration::from_mins(1);
const READS_AT_ONCE: usize = 4;

pub(crate) struct Journal<E> {
    engine: Arc<Engine>,
    folder: &'static str,
    keep: Duration,
    bytes_max: u64,
    process: u64,
    /// The newest entries, and their size.
    waiting: Mutex<(Vec<E>, usize)>,
    is_due: Notify,
    open: Mutex<OpenFile>,
    /// The last version of the open file that was stored. One task stores at a time.
    stored: tokio::sync::Mutex<Option<LogFile>>,
}

#[derive(Clone, Default)]
struct OpenFile {
    number: u64,
    batches: Vec<RecordBatch>,
    since: Option<Instant>,
}

impl<E: Entry> Journal<E> {
    pub fn new(engine: &Arc<Engine>, folder: &'static str, keep: Duration, bytes_max: u64) -> Self {
        let (waiting, is_due, open, stored) = Default::default();
        let (engine, process) = (engine.clone(), engine.world().random.next());
        Self { engine, folder, keep, bytes_max, process, waiting, is_due, open, stored }
    }

    pub fn is_on(&self) -> bool {
        !self.keep.is_zero()
    }

    pub fn add(&self, entry: E) {
        if !self.is_on() {
            return;
        }
        let (entries, bytes) = &mut *self.waiting.lock();
        if *bytes > WAITING_BYTES_MAX {
            return DROPPED_LOG_ENTRIES.with_label_values(&[E::LOG]).inc();
        }
        let before = *bytes;
        *bytes += size_of::<E>() + entry.text_bytes();
        entries.push(entry);
        if before < WAITING_BYTES_DUE && *bytes >= WAITING_BYTES_DUE {
            self.is_due.notify_one();
        }
    }

    /// Moves the waiting entries to the open file, and returns that.
    fn gather(&self) -> Result<OpenFile> {
        let mut open = self.open.lock();
        let (entries, _) = std::mem::take(&mut *self.waiting.lock());
        if !entries.is_empty() {
            let columns = E::columns(&entries, self.engine.node_name());
            open.batches.push(RecordBatch::try_new(rows::schema(E::COLUMNS), columns)?);
            open.since.get_or_insert_with(Instant::now);
        }
        Ok(open.clone())
    }

    pub async fn store(&self) -> Result<()> {
        let mut stored = self.stored.lock().await;
        let OpenFile { number, batches, since } = self.gather()?;
        let (count, rows) =
            (batches.len(), batches.iter().map(RecordBatch::num_rows).sum::<usize>());
        if rows == 0 || stored.is_some_and(|it| it.rows == rows as u64) {
            return Ok(());
        }
        let (world, newest) = (self.engine.world(), self.engine.now());
        let put = async {
            self.engine.write_version().require(FormatVersion::V2, "a stored log")?;
            let file = world.pool.run(move || encode(rows::schema(E::COLUMNS), &batches)).await?;
            let (process, rows, bytes) = (self.process, rows as u64, file.len() as u64);
            let name = LogFile { process, number, rows, bytes, newest };
            world.store.put(&name.path(self.folder), vec![file]).await.map(|()| name)
        };
        let name = put.await.inspect_err(|_| self.make_room(&mut stored))?;
        let earlier = stored.replace(name);
        if rows >= FILE_ROWS || since.is_some_and(|it| it.elapsed() > FILE_AGE) {
            let mut open = self.open.lock();
            open.batches.drain(..count);
            (open.number, open.since, *stored) = (number + 1, None, None);
        }
        match earlier {
            Some(earlier) => world.store.delete(&earlier.path(self.folder)).await,
            None => Ok(()),
        }
    }

    /// Gives up the open file's entries if they have become too many to keep in memory.
    fn make_room(&self, stored: &mut Option<LogFile>) {
        let mut open = self.open.lock();
        let bytes: usize = open.batches.iter().map(RecordBatch::get_array_memory_size).sum();
        if bytes > WAITING_BYTES_MAX {
            let rows: usize = open.batches.iter().map(RecordBatch::num_rows).sum();
            let lost = rows as u64 - stored.take().map_or(0, |it| it.rows);
            DROPPED_LOG_ENTRIES.with_label_values(&[E::LOG]).inc_by(lost);
            *open = OpenFile { number: open.number + 1, ..OpenFile::default() };
        }
    }

    /// In their order, so each file's versions are together, with the best one last.
    async fn list(&self) -> Result<Vec<LogFile>> {
        let paths = self.engine.world().store.list(self.folder).await?;
        let mut files = Vec::from_iter(paths.iter().filter_map(|it| LogFile::of_path(it)));
        files.sort();
        Ok(files)
    }

    async fn expire(&self) -> Result<()> {
        let (mut files, mut bytes) = (self.list().await?, 0);
        files.sort_by_key(|file| std::cmp::Reverse(file.newest));
        for file in files {
            bytes += file.bytes;
            if bytes > self.bytes_max || file.newest < self.oldest_kept() {
                self.engine.world().store.delete(&file.path(self.folder)).await?;
            }
        }
        Ok(())
    }

    pub fn oldest_kept(&self) -> Micros {
        self.engine.now().before(self.keep)
    }

    /// It never returns.
    pub async fn keep_storing(&self) {
        let (mut next_expiry, mut is_failing) = (Instant::now(), false);
        loop {
            let _ = timeout(E::DELAY_MAX, self.is_due.notified()).await;
            let mut result = self.store().await;
            if next_expiry <= Instant::now() && self.engine.is_leader() {
                next_expiry = Instant::now() + EXPIRY_INTERVAL;
                result = result.and(self.expire().await);
            }
            if let Some(error) = result.as_ref().err().filter(|_| !is_failing) {
                tracing::info!(error = error.message, "system.{} stays in memory for now", E::LOG);
            }
            is_failing = result.is_err();
        }
    }

    /// Reads a file's best version that is whole. Another may replace it meanwhile.
    async fn read_file(
        self: Arc<Self>,
        mut versions: Vec<LogFile>,
        columns: Vec<usize>,
    ) -> Result<Vec<RecordBatch>> {
        let (world, mut tried) = (self.engine.world(), Vec::new());
        while let Some(file) = versions.pop() {
            tried.push(file);
            match world.store.get(&file.path(self.folder), None).await {
                Ok(bytes) if bytes.len() as u64 == file.bytes => {
                    return world.pool.run(move || decode(bytes, &columns)).await;
                }
                Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
                // It is still being written, or its writer has crashed.
                Ok(_) => {}
                Err(_) => {
                    versions = self.list().await?;
                    versions.retain(|it| it.is_version_of(&file) && !tried.contains(it));
                }
            }
        }
        Ok(Vec::new())
    }

    /// Returns these columns, which are in their order, of at least the entries from `since` on.
    pub async fn read(
        self: Arc<Self>,
        since: Micros,
        columns: Vec<usize>,
    ) -> Result<BoxStream<'static, Result<RecordBatch>>> {
        let OpenFile { number, batches, .. } = self.gather()?;
        let in_memory = Vec::from_iter(batches.iter().map(|batch| Ok(batch.project(&columns)?)));
        let mut files = self.list().await?;
        files.retain(|it| it.newest >= since && (it.process != self.process || it.number < number));
        let files = Vec::from_iter(files.chunk_by(LogFile::is_version_of).map(<[_]>::to_vec));
        let stored = stream::iter(files)
            .map(move |versions| self.clone().read_file(versions, columns.clone()))
            .buffered(READS_AT_ONCE)
            .map_ok(|batches| stream::iter(batches).map(Ok));
        Ok(stored.try_flatten().chain(stream::iter(in_memory)).boxed())
    }
}
