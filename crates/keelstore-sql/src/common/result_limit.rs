//! The limit on a function's result for one batch of rows. Results are not charged to the memory budget,
//! and a failed allocation would abort the process.

use std::sync::atomic::{AtomicUsize, Ordering};

use keelstore_core::{Error, Result};

/// Functions have no context in which the budget could reach them, and a process has one budget.
static BYTES_MAX: AtomicUsize = AtomicUsize::new(256 << 20);
const ENDING: &str = "MiB for one batch of rows";

/// Makes the limit an eighth of the budget. It is never too low for the hex of the largest row.
pub(crate) fn follow_budget(memory_bytes: u64) {
    BYTES_MAX.store((memory_bytes / 8).clamp(32 << 20, 256 << 20) as usize, Ordering::Relaxed);
}

pub(crate) fn bytes_max() -> usize {
    BYTES_MAX.load(Ordering::Relaxed)
}

pub(crate) fn passed_by(what: &str) -> Error {
    Error::past_limit(format!("{what} would pass the limit of {} {ENDING}", bytes_max() >> 20))
}

/// Whether the error may go away with fewer rows in a batch.
pub(crate) fn is_passed(error: &Error) -> bool {
    error.message.ends_with(ENDING)
}

/// Fails if `bytes` exceeds the limit. Call it before building a value that can be far larger than the
/// arguments.
pub(crate) fn check_size(bytes: usize) -> Result<()> {
    if bytes <= bytes_max() { Ok(()) } else { Err(passed_by("a function")) }
}
