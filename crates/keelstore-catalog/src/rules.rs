//! The decisions and the errors that both catalogs share.
//!
//! Only the comparisons of a commit or a checkpoint with its table's row are written twice. On
//! PostgreSQL they must run inside the server, so that a stalled node never holds a lock. A seeded
//! test sends the same calls to both catalogs, and compares every answer.

mod appends;
mod changes;
mod errors;
mod users;

pub(crate) use appends::{AppendSummary, oldest_epoch};
pub(crate) use errors::{
    cursor_moved, dropped, history_changed, mirror_changed, overtaken, published_first,
    replication_dropped, resharded_first, source_dropped, stalled_checkpoint,
};
