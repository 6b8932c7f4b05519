//! What a checkpoint must keep of a shard besides its rows.

use serde::{Deserialize, Serialize};

use crate::{Micros, Position};

const NEVER: Micros = Micros(i64::MIN);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardState {
    /// The last entry applied.
    pub position: Position,
    /// The highest position of anything that was removed without trace.
    pub horizon: Position,
    pub truncated_at: Position,
    pub cut_offs: CutOffs,
    pub lifted: Option<Lifted>,
    /// All that have come to it, whatever became of them. Each row of a put is one.
    pub events: u64,
    /// Events that were late, too old to retain, or repeated a key of a `first` table.
    pub dropped_events: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CutOffs {
    /// Deletes that were committed before this no longer count.
    pub expired_before: Micros,
    /// Retention keeps no row whose time is before this.
    pub retained_from: Micros,
}

impl Default for CutOffs {
    fn default() -> Self {
        Self { expired_before: NEVER, retained_from: NEVER }
    }
}

/// The last cut-off of retention that has ceased to hold. A copy from before then may still have
/// rows that it removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lifted {
    pub at: Position,
    pub retained_from: Micros,
    /// Where a higher one may have been lifted, of which nothing more is known.
    pub higher_at: Position,
}

impl ShardState {
    pub(super) fn lift(&mut self, at: Position) {
        let retained_from = std::mem::replace(&mut self.cut_offs.retained_from, NEVER);
        if retained_from > NEVER {
            let higher_at = self.lifted.map_or(Position(0), |last| {
                if last.retained_from > retained_from { last.at } else { last.higher_at }
            });
            self.lifted = Some(Lifted { at, retained_from, higher_at });
        }
    }
}
