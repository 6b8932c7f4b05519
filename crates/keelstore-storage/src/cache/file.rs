//! One segment's file in the cache, and which of its blocks are resident.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use arrow::array::ArrayRef;
use bytes::Bytes;
use keelstore_catalog::FileName;
use keelstore_core::{Chunk, Error, Reader, Result, Schema};
use parking_lot::Mutex;

use super::BlockCache;
use crate::files::{FileStat, Mapping};
use crate::segment::{Contents, open_cached_block};

/// Disk space is taken in pages of about this size.
const PAGE_BYTES: u64 = 4096;

/// How much a block has been used since it became resident. Blocks that compare lower are evicted first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Heat {
    /// It stops at 2: a block that was used twice is protected from those that a scan reads once.
    uses: u8,
    pub used_at: u64,
}

impl Heat {
    pub fn is_protected(self) -> bool {
        self.uses >= 2
    }

    fn touch(&mut self, reader: &Reader, now: u64) {
        if reader.is_foreground {
            *self = Self { uses: (self.uses + 1).min(2), used_at: now };
        }
    }
}

#[derive(Clone, Default)]
struct Slot {
    array: Option<ArrayRef>,
    /// Every buffer that points into the block shares this. While it lives, the block's bytes must stay.
    lease: Weak<()>,
    heat: Heat,
}

#[derive(Clone, Default)]
struct WholeChunk {
    chunk: Option<(Arc<Schema>, Arc<Chunk>)>,
    heat: Heat,
}

#[derive(Default)]
struct Residents {
    /// Both lists are empty while the file is not mapped, unless some block is still in use.
    blocks: Vec<Slot>,
    chunks: Vec<WholeChunk>,
    used_at: u64,
}

#[derive(Default)]
struct Disk {
    mapping: Option<Arc<dyn Mapping>>,
    /// The file as this process last left it. It is known whenever some block is resident or in use.
    stat: Option<FileStat>,
    /// Whether the file has been deleted. Its name may be another's by now.
    is_retired: bool,
}

pub(crate) struct CachedFile {
    cache: Arc<BlockCache>,
    pub name: FileName,
    /// Its path in the cache, which each query needs for each file.
    path: String,
    /// It is set once the segment is complete.
    contents: OnceLock<Contents>,
    /// Held while the file is read or changed. It is taken before `residents`.
    disk: Mutex<Disk>,
    residents: Mutex<Residents>,
    /// Once set it stays, because damaged bytes may still be in use.
    is_damaged: AtomicBool,
}

struct Leased(Bytes, #[expect(dead_code, reason = "the lease lasts while it is held")] Arc<()>);

impl AsRef<[u8]> for Leased {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl CachedFile {
    /// Takes over the file of this name, with whatever it holds. No other may be open, unless it is retired.
    pub fn new(cache: &Arc<BlockCache>, name: FileName) -> Arc<Self> {
        let (contents, disk, residents, is_damaged) = Default::default();
        let file = Arc::new(Self {
            cache: cache.clone(),
            name,
            path: name.cache_path(),
            contents,
            disk,
            residents,
            is_damaged,
        });
        cache.entries.lock().by_name.entry(name).or_default().file = Arc::downgrade(&file);
        file
    }

    pub fn complete(&self, contents: Contents) {
        self.contents.set(contents).expect("a segment is completed once");
    }

    pub fn contents(&self) -> &Contents {
        self.contents.get().expect("the segment is complete")
    }

    pub(super) fn is_complete(&self) -> bool {
        self.contents.get().is_some()
    }

    pub(super) fn retire(&self) {
        self.disk.lock().is_retired = true;
    }

    /// Whether a segment that is opened now needs a new file.
    pub fn is_spent(&self) -> bool {
        self.is_damaged.load(Ordering::Relaxed)
            || self.disk.try_lock().is_some_and(|it| it.is_retired)
    }

    pub fn resident(&self, blocks: &[usize], reader: &Reader) -> Option<Vec<ArrayRef>> {
        let (mut residents, now) = (self.residents.lock(), self.cache.now());
        let arrays = blocks.iter().map(|&block| residents.blocks.get(block)?.array.clone());
        let arrays = arrays.collect::<Option<_>>()?;
        residents.touch(blocks, reader, now);
        Some(arrays)
    }

    pub fn resident_chunk(
        &self,
        index: usize,
        schema: &Arc<Schema>,
        reader: &Reader,
    ) -> Option<Arc<Chunk>> {
        let (residents, now) = (&mut *self.residents.lock(), self.cache.now());
        let whole = residents.chunks.get_mut(index)?;
        // Revisions do not tell these schemas apart, since one may be of an ALTER that never commits.
        if let Some((own, _)) = &mut whole.chunk
            && !Arc::ptr_eq(own, schema)
            && own.definition() == schema.definition()
        {
            *own = schema.clone();
        }
        if whole.chunk.as_ref().is_none_or(|(own, _)| !Arc::ptr_eq(own, schema)) {
            let summary = &self.contents().summary;
            let blocks = summary.blocks_of(index).into_iter();
            let arrays = blocks.map(|block| residents.blocks[block].array.clone());
            let chunk = summary.assemble(schema, arrays.collect::<Option<_>>()?).ok()?;
            whole.chunk = Some((schema.clone(), Arc::new(chunk)));
        }
        whole.heat.touch(reader, now);
        residents.used_at = now;
        whole.chunk.as_ref().map(|(_, chunk)| chunk.clone())
    }

    /// Counts a use of those blocks that are resident.
    pub fn touch(&self, blocks: &[usize], reader: &Reader) {
        self.residents.lock().touch(blocks, reader, self.cache.now());
    }

    fn require(&self, is_sound: bool) -> Result<()> {
        if self.is_damaged.fetch_or(!is_sound, Ordering::Relaxed) || !is_sound {
            let path = &self.path;
            return Err(Error::unavailable(format!(
                "{path} in the cache is damaged, and is being rebuilt"
            )));
        }
        Ok(())
    }

    /// Compares the file with how this process left it. Returns whether the path still leads to it.
    fn is_in_place(&self, disk: &Disk) -> Result<bool> {
        let Some(then) = disk.stat.filter(|_| !disk.is_retired) else {
            return self.require(true).map(|()| false);
        };
        let now = self.cache.disk.stat(&self.path).unwrap_or(Some(then));
        // Once the path no longer leads to this file, nothing can open it for writing.
        let now = now.filter(|now| now.identity == then.identity);
        self.require(now.is_none_or(|now| now.version == then.version)).map(|()| now.is_some())
    }

    pub fn check_unchanged(&self) -> Result<()> {
        // Whoever has the lock has just made this check.
        self.disk
            .try_lock()
            .map_or_else(|| self.require(true), |disk| self.is_in_place(&disk).map(drop))
    }

    pub fn verify(&self) -> Result<()> {
        self.check_unchanged()?;
        let Some(mapping) = self.disk.lock().mapping.clone() else { return Ok(()) };
        for block in 0..self.contents().blocks() {
            // The lease keeps the block from being evicted meanwhile.
            let lease =
                self.residents.lock().blocks.get(block).and_then(|slot| slot.lease.upgrade());
            if let Some(_lease) = lease
                && self.disk.lock().mapping.as_ref().is_some_and(|now| Arc::ptr_eq(now, &mapping))
            {
                let place = mapping.slice(self.contents().place_in_cache(block));
                self.require(open_cached_block(&place).is_some())?;
            }
        }
        Ok(())
    }

    /// Changes the file. If it was deleted under us, its resident blocks stay valid, but are forgotten.
    fn change(&self, disk: &mut Disk, change: impl FnOnce(&str) -> io::Result<()>) -> Result<()> {
        if disk.is_retired {
            return Err(Error::unavailable("the file has been deleted"));
        } else if !self.is_in_place(disk)? {
            self.forget(disk);
        }
        let path = &self.path;
        let (changed, stat) = (change(path), self.cache.disk.stat(path));
        match &stat {
            Ok(stat) => {
                disk.stat = *stat;
                self.cache.note_size(self.name, stat.map_or(0, |stat| stat.disk_bytes));
            }
            // Our own change could no longer be told from damage.
            Err(_) => disk.is_retired = true,
        }
        let failed = |error| Error::unavailable(format!("cannot use {path} in the cache: {error}"));
        changed.and(stat.map(drop)).map_err(failed)
    }

    fn forget(&self, disk: &mut Disk) {
        self.unmap_locked(disk);
        let mut residents = self.residents.lock();
        (residents.blocks, residents.chunks) = Default::default();
    }

    /// Writes blocks, each at its offset, as far as there is room for them.
    pub fn write(&self, blocks: Vec<(usize, (u64, Vec<Bytes>))>) {
        let bytes = blocks
            .iter()
            .flat_map(|(_, (_, pieces))| pieces)
            .map(|it| it.len() as u64)
            .sum::<u64>();
        let reserved = bytes + 2 * PAGE_BYTES * blocks.len() as u64;
        if blocks.is_empty() || !self.cache.reserve(reserved) {
            return;
        }
        let mut disk = self.disk.lock();
        let write = |path: &str| {
            // Another load may have been first, and its bytes may be in use.
            let is_free = |block: usize| {
                self.residents
                    .lock()
                    .blocks
                    .get(block)
                    .is_none_or(|it| it.lease.strong_count() == 0)
            };
            let free = blocks.into_iter().filter(|(block, _)| is_free(*block));
            self.cache.disk.write(path, &free.map(|(_, bytes)| bytes).collect::<Vec<_>>())
        };
        if let Err(error) = self.change(&mut disk, write) {
            tracing::debug!(cause = error.message, "cannot cache a segment's blocks");
        }
        self.cache.release(reserved);
    }

    /// Makes resident those of the blocks that the file has, and returns them.
    pub fn open(&self, blocks: &[usize]) -> Vec<Option<ArrayRef>> {
        self.cache.limit_residents();
        let mut disk = self.disk.lock();
        let present = self.find(&mut disk, blocks).unwrap_or_else(|_| vec![None; blocks.len()]);
        let now = self.cache.clock.fetch_add(1, Ordering::Relaxed) + 1;
        let open = |(&block, place): (&usize, Option<Bytes>)| {
            let Slot { array, lease, .. } = self.residents.lock().blocks.get(block)?.clone();
            array.or_else(|| {
                let lease = lease.upgrade().unwrap_or_default();
                let array = open_cached_block(&Bytes::from_owner(Leased(place?, lease.clone())))?;
                let (lease, heat) = (Arc::downgrade(&lease), Heat { uses: 0, used_at: now });
                let mut residents = self.residents.lock();
                (residents.blocks[block], residents.used_at) =
                    (Slot { array: Some(array.clone()), lease, heat }, now);
                self.cache.resident_blocks.fetch_add(1, Ordering::Relaxed);
                Some(array)
            })
        };
        blocks.iter().zip(present).map(open).collect()
    }

    /// Maps the file if it exists. Returns the bytes of each block that is not a hole.
    fn find(&self, disk: &mut Disk, blocks: &[usize]) -> Result<Vec<Option<Bytes>>> {
        let (contents, files) = (self.contents(), &self.cache.disk);
        if !self.is_in_place(disk)? || disk.mapping.is_none() {
            let mut mapping = None;
            self.change(disk, |path| {
                files.map(path, contents.cache_bytes()).map(|it| mapping = Some(it))
            })?;
            disk.mapping = mapping;
            self.cache.mappings.fetch_add(1, Ordering::Relaxed);
            let mut residents = self.residents.lock();
            residents.blocks.resize(contents.blocks(), Slot::default());
            residents.chunks.resize(contents.summary.chunks(), WholeChunk::default());
        }
        let mapping = disk.mapping.as_ref().expect("it is mapped");
        let places: Vec<_> = blocks.iter().map(|&block| contents.place_in_cache(block)).collect();
        let starts: Vec<_> = places.iter().map(|place| place.start).collect();
        let are_written = files.are_written(&self.path, &starts);
        let are_written = are_written.map_err(|error| Error::unavailable(error.to_string()))?;
        let bytes =
            |(place, is_written): (Range<u64>, bool)| is_written.then(|| mapping.slice(place));
        Ok(places.into_iter().zip(are_written).map(bytes).collect())
    }

    pub(super) fn used_at(&self) -> u64 {
        self.residents.lock().used_at
    }

    /// The number, the heat and the size of each resident block.
    pub(super) fn resident_blocks(&self) -> Vec<(usize, Heat, u64)> {
        let (residents, contents) = (self.residents.lock(), self.contents());
        let resident = residents.blocks.iter().enumerate().filter(|(_, slot)| slot.array.is_some());
        let describe = |(block, slot): (usize, &Slot)| {
            let whole =
                contents.summary.owner(block).map(|(chunk, _)| residents.chunks[chunk].heat);
            let (whole, Range { start, end }) =
                (whole.unwrap_or_default(), contents.place_in_cache(block));
            let uses = (slot.heat.uses + whole.uses).min(2);
            (block, Heat { uses, used_at: slot.heat.used_at.max(whole.used_at) }, end - start)
        };
        resident.map(describe).collect()
    }

    fn drop_residents(&self, blocks: impl IntoIterator<Item = usize>) {
        let residents = &mut *self.residents.lock();
        for block in blocks {
            if residents.blocks.get_mut(block).and_then(|slot| slot.array.take()).is_some() {
                self.cache.resident_blocks.fetch_sub(1, Ordering::Relaxed);
                if let Some((chunk, _)) = self.contents().summary.owner(block) {
                    residents.chunks[chunk] = WholeChunk::default();
                }
            }
        }
    }

    /// Gives up the mapping and the resident blocks. They stay on the disk.
    pub(super) fn unmap(&self) {
        let mut disk = self.disk.lock();
        self.unmap_locked(&mut disk);
        let mut residents = self.residents.lock();
        if residents.blocks.iter().all(|slot| slot.lease.strong_count() == 0) {
            (residents.blocks, residents.chunks, disk.stat) = Default::default();
        }
    }

    fn unmap_locked(&self, disk: &mut Disk) {
        let count = self.residents.lock().blocks.len();
        self.drop_residents(0..count);
        if disk.mapping.take().is_some() {
            self.cache.mappings.fetch_sub(1, Ordering::Relaxed);
        }
    }

    /// Frees the disk space of these blocks and of all that are not resident, except those in use.
    pub(super) fn evict(&self, blocks: Vec<usize>) {
        let mut disk = self.disk.lock();
        self.drop_residents(blocks);
        let (mut holes, mut start) = (Vec::new(), 0);
        for (block, slot) in self.residents.lock().blocks.iter().enumerate() {
            if slot.array.is_some() || slot.lease.strong_count() > 0 {
                let kept = self.contents().place_in_cache(block);
                holes.push(start..kept.start);
                start = kept.end;
            }
        }
        let files = &self.cache.disk;
        let evicted = if holes.is_empty() {
            let deleted = self.change(&mut disk, |path| files.delete(path));
            self.forget(&mut disk);
            deleted
        } else {
            holes.push(start..self.contents().cache_bytes());
            holes.retain(|hole| !hole.is_empty());
            self.change(&mut disk, |path| files.punch(path, &holes))
        };
        if let Err(error) = evicted {
            tracing::debug!(cause = error.message, "cannot evict a segment's blocks");
        }
    }
}

impl Residents {
    fn touch(&mut self, blocks: &[usize], reader: &Reader, now: u64) {
        for (nth, &block) in blocks.iter().enumerate() {
            // Fields that share a block are next to each other, or nearly so.
            if !blocks[..nth].iter().rev().take(8).any(|earlier| *earlier == block) {
                self.blocks.get_mut(block).into_iter().for_each(|it| it.heat.touch(reader, now));
            }
        }
        self.used_at = now;
    }
}

impl Drop for CachedFile {
    fn drop(&mut self) {
        self.unmap_locked(&mut self.disk.lock());
    }
}
