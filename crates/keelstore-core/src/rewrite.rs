//! Packs the live rows of some chunks into new, full ones.

mod order;

use std::collections::VecDeque;
use std::sync::Arc;

use futures::TryStreamExt;
use futures::stream::BoxStream;

use crate::chunk::{CHUNK_BYTES_MAX, CHUNK_ROWS_MAX};
use crate::gather::Pick;
use crate::{Chunk, Layout, Part, Result, Schema};

/// A rewrite in progress. It produces one chunk at a time, so a large rewrite needs little memory.
pub struct Rewrite {
    schema: Arc<Schema>,
    /// The parts that no window has taken yet. `loads` has their chunks.
    parts: VecDeque<Part>,
    loads: BoxStream<'static, Result<(Part, Arc<Chunk>)>>,
    window: Window,
    rows_max: usize,
    bytes_max: usize,
    /// Rows are sorted in windows of this many bytes. 0 disables sorting.
    ordered_bytes: u64,
}

/// The next rows to copy, in output order.
#[derive(Default)]
struct Window {
    chunks: Vec<Arc<Chunk>>,
    picks: Vec<Pick>,
    /// The index of the first pick that has not been copied yet.
    next: usize,
    /// The indexes in `picks` at which a new chunk must begin.
    cuts: VecDeque<usize>,
}

impl Rewrite {
    pub fn new(schema: Arc<Schema>, parts: impl IntoIterator<Item = Part>) -> Self {
        let parts: Vec<_> = parts.into_iter().filter(|part| part.live_rows > 0).collect();
        let (loads, parts) = (Part::load_each(parts.clone()), parts.into());
        let (rows_max, bytes_max) = (CHUNK_ROWS_MAX, CHUNK_BYTES_MAX);
        Self {
            schema,
            parts,
            loads,
            window: Window::default(),
            rows_max,
            bytes_max,
            ordered_bytes: 0,
        }
    }

    /// Lowers the limits on the rows and bytes of each new chunk.
    pub fn with_limits(mut self, rows_max: usize, bytes_max: usize) -> Self {
        self.bytes_max = bytes_max.clamp(1, CHUNK_BYTES_MAX);
        self.rows_max = rows_max.clamp(1, CHUNK_ROWS_MAX);
        self
    }

    /// Sorts the output by `partition_by` and `sort_by`, in windows of about `bytes` bytes.
    pub fn in_order(mut self, bytes: u64) -> Self {
        if self.schema.time_column().is_some() || !self.schema.sort_columns().is_empty() {
            self.ordered_bytes = bytes;
        }
        self
    }

    pub fn schema(&self) -> &Arc<Schema> {
        &self.schema
    }

    pub fn is_done(&self) -> bool {
        self.parts.is_empty() && self.window.picks.is_empty()
    }

    /// Returns a layout that can store every chunk that the rewrite has yet to produce.
    pub fn layout(&self) -> Layout {
        let later = self.parts.iter().map(|part| part.chunk.shape(&self.schema));
        let shapes: Vec<_> =
            later.chain(self.window.chunks.iter().map(|chunk| chunk.shape())).collect();
        Layout::common(&self.schema, &shapes)
    }

    async fn next_window(&mut self) -> Result<Window> {
        let (mut window, mut bytes) = (Window::default(), 0);
        while self.parts.pop_front_if(|_| bytes <= self.ordered_bytes).is_some() {
            let (part, chunk) = self.loads.try_next().await?.expect("each part is loaded");
            let source = window.chunks.len();
            window.picks.extend(part.live.set_indices().map(|row| Pick::new(source, row)));
            let share = chunk.memory_bytes() * part.live_rows as u64 / part.chunk.rows() as u64;
            bytes += share.max(1);
            window.chunks.push(chunk);
        }
        if self.ordered_bytes > 0 {
            order::arrange(&self.schema, &mut window)?;
        }
        Ok(window)
    }

    pub async fn next_chunk(&mut self) -> Result<Option<Chunk>> {
        let (mut chunks, mut picks, mut bytes) = (Vec::new(), Vec::new(), 0);
        let fixed = self.schema.fixed_row_bytes() as usize;
        let (rows_max, bytes_max) = (self.rows_max, self.bytes_max);
        while picks.len() < rows_max && bytes < bytes_max && !self.is_done() {
            if self.window.picks.is_empty() {
                self.window = self.next_window().await?;
            }
            let window = &mut self.window;
            while window.cuts.pop_front_if(|cut| *cut <= window.next).is_some() {}
            let end = window.cuts.front().copied().unwrap_or(window.picks.len());
            let mut numbers = vec![None; window.chunks.len()];
            while window.next < end && picks.len() < rows_max && bytes < bytes_max {
                let pick = window.picks[window.next];
                let chunk = &window.chunks[pick.source()];
                let number = numbers[pick.source()].get_or_insert_with(|| {
                    chunks.push(chunk.clone());
                    chunks.len() - 1
                });
                bytes += fixed + chunk.row_size_bound(pick.row());
                picks.push(Pick::new(*number, pick.row()));
                window.next += 1;
            }
            if window.next == window.picks.len() {
                self.window = Window::default();
            }
            if self.ordered_bytes > 0 {
                break;
            }
        }
        if picks.is_empty() {
            return Ok(None);
        }
        let chunks: Vec<&Chunk> = chunks.iter().map(AsRef::as_ref).collect();
        Chunk::gather(&self.schema, &chunks, &picks).map(Some)
    }
}
