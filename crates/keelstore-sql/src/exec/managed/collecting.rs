//! `array_agg` over a window, on which `string_agg` and its like are built. Its result for each row is as large
//! as all the rows of its frame.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::memory_pool::MemoryReservation;
use datafusion::physical_expr::window::{PlainAggregateWindowExpr, SlidingAggregateWindowExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::WindowExpr;
use keelstore_formats::plain_bytes;

pub(super) fn collects(call: &Arc<dyn WindowExpr>) -> bool {
    let plain = call.as_any().downcast_ref().map(PlainAggregateWindowExpr::get_aggregate_expr);
    let sliding = call.as_any().downcast_ref().map(SlidingAggregateWindowExpr::get_aggregate_expr);
    plain.or(sliding).is_some_and(|it| it.fun().name() == "array_agg")
}

/// How much some rows add to each result of the calls that collect them.
pub(super) fn collected_bytes(calls: &[Arc<dyn WindowExpr>], rows: &RecordBatch) -> Result<usize> {
    let mut bytes = 0;
    for call in calls.iter().filter(|call| collects(call)) {
        let value = &call.expressions()[0];
        bytes += if is_volatile(value) {
            plain_bytes(rows)
        } else {
            plain_bytes(&RecordBatch::try_from_iter([(
                "",
                value.evaluate(rows)?.into_array(rows.num_rows())?,
            )])?)
        };
    }
    Ok(bytes)
}

/// Sizes the input of a streaming window so that its results stay small, and charges those that may come at once.
pub(super) struct Results {
    memory: MemoryReservation,
    batch_bytes: usize,
    /// The rows and the collected bytes of each slice that has entered, and of which not all results have left.
    waiting: VecDeque<(usize, usize)>,
    waiting_rows: usize,
    waiting_bytes: usize,
    /// The size of the latest result.
    result_bytes: usize,
    next_rows: usize,
}

impl Results {
    pub fn new(memory: MemoryReservation, batch_bytes: usize) -> Self {
        Self {
            memory,
            batch_bytes,
            waiting: VecDeque::new(),
            waiting_rows: 0,
            waiting_bytes: 0,
            result_bytes: 0,
            next_rows: 1,
        }
    }

    pub fn next_rows(&self) -> usize {
        self.next_rows
    }

    pub fn enter(&mut self, rows: usize, bytes: usize) -> Result<()> {
        self.waiting.push_back((rows, bytes));
        (self.waiting_rows, self.waiting_bytes) =
            (self.waiting_rows + rows, self.waiting_bytes + bytes);
        let largest = self.result_bytes + self.waiting_bytes;
        self.next_rows =
            (self.batch_bytes / (largest + bytes).max(1)).clamp(1, 2 * self.next_rows).min(1 << 16);
        // Rows that tie in the window's order get their results together.
        self.memory.try_resize(2 * self.waiting_rows * largest)
    }

    /// `results` has only the calls' columns.
    pub fn leave(&mut self, results: &RecordBatch) {
        let mut rows = results.num_rows();
        self.result_bytes = plain_bytes(&results.slice(rows.saturating_sub(1), rows.min(1)));
        self.waiting_rows -= rows;
        while let Some((own, bytes)) = self.waiting.pop_front() {
            if own > rows {
                return self.waiting.push_front((own - rows, bytes));
            }
            (rows, self.waiting_bytes) = (rows - own, self.waiting_bytes - bytes);
        }
    }
}
