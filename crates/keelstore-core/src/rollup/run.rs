//! A run: entries in the order of their keys, in pages that never change. It is in memory, or in some files.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{Array, ArrayRef, UInt8Array};

use super::Amount;
use super::page::{PageBuilder, shared_bytes};
use crate::secondary::page::PageOutline;
use crate::{ErrorKind, KeyRange, Reader, Result, Segment, Summary};

const PAGE_BYTES: usize = 32 << 10;

/// Pages that are being filled.
#[derive(Default)]
pub struct Pages {
    /// A page's `first` is not its first key, but the shortest start of it that is above every earlier key.
    outlines: Vec<PageOutline>,
    blocks: Vec<ArrayRef>,
    open: PageBuilder,
    last_key: Vec<u8>,
    bytes: u64,
}

impl Pages {
    /// Adds an entry whose key is above all the earlier ones.
    pub fn push(&mut self, key: &[u8], amounts: &[Amount]) {
        let shared = shared_bytes(key, &self.last_key);
        if self.open.entries == 0 {
            let first = key[..=shared].into();
            self.outlines.push(PageOutline { first, last: Box::default(), entries: 0 });
        }
        self.open.push(key, shared, amounts);
        self.last_key.truncate(shared);
        self.last_key.extend_from_slice(&key[shared..]);
        if self.open.len() >= PAGE_BYTES {
            self.end_page();
        }
    }

    fn end_page(&mut self) {
        let page = std::mem::take(&mut self.open);
        if let Some(outline) = self.outlines.last_mut().filter(|_| page.entries > 0) {
            outline.entries = page.entries;
            self.bytes +=
                self.blocks.push_mut(Arc::new(UInt8Array::from(page.finish()))).len() as u64;
        }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes + self.open.len() as u64
    }

    /// Takes the pages so far, if there are any. Those that follow continue the same run.
    pub fn take(&mut self) -> Option<(Summary, Vec<ArrayRef>)> {
        self.end_page();
        (std::mem::take(&mut self.bytes) > 0).then(|| {
            (
                Summary::of_pages(std::mem::take(&mut self.outlines)),
                std::mem::take(&mut self.blocks),
            )
        })
    }

    /// Makes a run in memory.
    pub fn into_run(mut self) -> Arc<Run> {
        let bytes = self.bytes();
        let piece = self.take().map(|(summary, blocks)| RunPiece::InMemory(summary, blocks));
        Run::new(Vec::from_iter(piece), bytes)
    }
}

#[derive(Debug)]
pub enum RunPiece {
    InMemory(Summary, Vec<ArrayRef>),
    /// A file that has only pages, and no chunks.
    Stored(Arc<dyn Segment>),
}

impl RunPiece {
    fn outlines(&self) -> &[PageOutline] {
        match self {
            Self::InMemory(summary, _) => summary.only_pages(),
            Self::Stored(file) => file.summary().only_pages(),
        }
    }
}

#[derive(Debug)]
pub struct Run {
    pieces: Vec<RunPiece>,
    bytes: u64,
    is_damaged: AtomicBool,
}

impl Run {
    pub fn new(pieces: Vec<RunPiece>, bytes: u64) -> Arc<Self> {
        Arc::new(Self { pieces, bytes, is_damaged: AtomicBool::new(false) })
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn is_in_memory(&self) -> bool {
        !matches!(self.pieces.first(), Some(RunPiece::Stored(_)))
    }

    /// Whether a reader has found one of its files damaged.
    pub fn is_damaged(&self) -> bool {
        self.is_damaged.load(Ordering::Relaxed)
    }

    /// Fails if anything else has written to its cached pages.
    pub fn check_unchanged(&self) -> Result<()> {
        let check = |piece: &RunPiece| match piece {
            RunPiece::InMemory(..) => Ok(()),
            RunPiece::Stored(file) => file.check_unchanged(),
        };
        self.pieces
            .iter()
            .try_for_each(check)
            .inspect_err(|_| self.is_damaged.store(true, Ordering::Relaxed))
    }

    /// About how many entries are in some ranges: those of the pages that start in one.
    pub fn entries_in(&self, ranges: &[KeyRange]) -> u64 {
        let of_piece = |pages: &[PageOutline], range: &KeyRange| {
            let start = pages.partition_point(|page| *page.first < *range.low);
            let within = pages[start..].iter().take_while(|page| !range.is_below(&page.first));
            within.map(|page| u64::from(page.entries)).sum::<u64>()
        };
        ranges
            .iter()
            .flat_map(|range| self.pieces.iter().map(move |it| of_piece(it.outlines(), range)))
            .sum()
    }

    /// The piece and the page in which the first key at or above `key` is, or after which it is.
    pub(super) fn place_of(&self, key: &[u8]) -> (usize, usize) {
        let starts_below = |page: &PageOutline| *page.first <= *key;
        let piece =
            self.pieces.partition_point(|it| starts_below(&it.outlines()[0])).saturating_sub(1);
        let pages = self.pieces.get(piece).map_or(&[][..], RunPiece::outlines);
        (piece, pages.partition_point(starts_below).saturating_sub(1))
    }

    /// The number of pages in a piece, or `None` past the last.
    pub(super) fn pages_in(&self, piece: usize) -> Option<usize> {
        Some(self.pieces.get(piece)?.outlines().len())
    }

    pub(super) async fn load(
        &self,
        piece: usize,
        pages: Range<usize>,
        reader: &Reader,
    ) -> Result<Vec<ArrayRef>> {
        let loaded = match &self.pieces[piece] {
            RunPiece::InMemory(_, blocks) => return Ok(blocks[pages].to_vec()),
            RunPiece::Stored(file) => file.blocks(pages.collect(), reader).await,
        };
        let is_damaged = loaded.as_ref().is_err_and(|error| error.kind == ErrorKind::Corrupt);
        self.is_damaged.fetch_or(is_damaged, Ordering::Relaxed);
        loaded
    }

    /// Removes the runs that should become one. They are the `forced` ones, and each other that is not much larger than
    /// all the smaller ones together. So there are few runs, and an entry is rewritten a logarithmic number of times.
    pub fn take_due(runs: &mut Vec<Arc<Self>>, forced: impl Fn(&Self) -> bool) -> Vec<Arc<Self>> {
        let mut due: Vec<_> = runs.extract_if(.., |run| forced(run)).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.bytes));
        let mut bytes: u64 = due.iter().map(|run| run.bytes).sum();
        while let Some(next) = runs.pop_if(|run| !due.is_empty() && run.bytes <= 3 * bytes) {
            bytes += due.push_mut(next).bytes;
        }
        due
    }
}
