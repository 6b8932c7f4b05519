//! Chooses the blocks to evict.
//!
//! Blocks that were used at most once go first, oldest first. So a scan of any size replaces only other
//! scans' blocks. Those that were used again are **protected**, and go only while they take more than three
//! quarters of the cache.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelstore_catalog::FileName;

use super::{BlockCache, CachedFile};

struct Victim {
    used_at: u64,
    file: FileName,
    /// `None` stands for all that the file has besides its resident blocks.
    block: Option<usize>,
    bytes: u64,
}

impl BlockCache {
    /// The caller must hold `evicting`. Blocks that are in use stay, so the target may be missed.
    pub(super) fn evict_down_to(&self, target: u64, limit: u64) {
        let before = self.bytes();
        let entry = |(name, entry): (&FileName, &super::Entry)| {
            (*name, (entry.disk_bytes, entry.file.upgrade()))
        };
        let files: BTreeMap<_, _> = self
            .entries
            .lock()
            .by_name
            .iter()
            .filter(|it| it.1.disk_bytes > 0)
            .map(entry)
            .collect();
        let (mut victims, mut protected) = (Vec::new(), Vec::new());
        for (&name, (disk_bytes, file)) in &files {
            if file.as_ref().is_some_and(|file| !file.is_complete()) {
                continue;
            }
            let mut rest = *disk_bytes;
            for (block, heat, bytes) in file.iter().flat_map(|file| file.resident_blocks()) {
                let victim =
                    Victim { used_at: heat.used_at, file: name, block: Some(block), bytes };
                if heat.is_protected() { &mut protected } else { &mut victims }.push(victim);
                rest = rest.saturating_sub(bytes);
            }
            // What is left of a mapped file is mostly the rounding to pages, which evicting does not free.
            let bytes = if rest == *disk_bytes || rest > *disk_bytes / 4 { rest } else { 0 };
            victims.push(Victim { used_at: 0, file: name, block: None, bytes });
        }
        protected.sort_by_key(|victim| victim.used_at);
        let mut excess =
            protected.iter().map(|it| it.bytes).sum::<u64>().saturating_sub(limit / 4 * 3);
        for victim in protected {
            if excess > 0 {
                excess = excess.saturating_sub(victim.bytes);
                victims.push(victim);
            }
        }
        victims.sort_by_key(|victim| victim.used_at);

        // The sizes are estimates, so the work goes in rounds.
        let mut victims = victims.into_iter().filter(|victim| victim.bytes > 0).peekable();
        while self.bytes() > target && victims.peek().is_some() {
            let (mut wanted, mut chosen) =
                (self.bytes().saturating_sub(target), BTreeMap::<_, Vec<_>>::new());
            while let Some(victim) = victims.next_if(|_| wanted > 0) {
                wanted = wanted.saturating_sub(victim.bytes);
                chosen.entry(victim.file).or_default().extend(victim.block);
            }
            for (name, blocks) in chosen {
                match &files[&name].1 {
                    Some(file) => file.evict(blocks),
                    None => self.evict_closed(name),
                }
            }
        }
        tracing::debug!("evicting blocks from the cache");
        self.counters.lock().evicted_bytes += before.saturating_sub(self.bytes());
    }

    /// Deletes the file of a segment that is not open. If it has just been opened, its reader notices that
    /// the file is gone.
    fn evict_closed(&self, name: FileName) {
        if self.disk.delete(&name.cache_path()).is_ok() {
            self.note_size(name, 0);
        }
    }

    /// Unmaps the files that were used longest ago, while there are too many mappings or resident blocks.
    pub(super) fn limit_residents(&self) {
        let is_above = |eighths: usize| {
            self.mappings.load(Ordering::Relaxed) >= self.settings.mappings_max * eighths / 8
                || self.resident_blocks.load(Ordering::Relaxed)
                    >= self.settings.resident_blocks_max * eighths / 8
        };
        if is_above(8)
            && let Some(_turn) = self.evicting.try_lock()
        {
            let mut files: Vec<Arc<CachedFile>> = self.open_files();
            files.retain(|file| file.is_complete());
            files.sort_by_cached_key(|file| file.used_at());
            files.iter().take_while(|_| is_above(6)).for_each(|file| file.unmap());
        }
    }
}
