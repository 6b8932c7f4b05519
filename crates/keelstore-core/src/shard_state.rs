//! What a checkpoint must keep of a shard besides its rows.

use crate::{Micros, Position};

const NEVER: Micros = Micros(i64::MIN);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ShardState {
    /// The last entry applied.
    pub position: Position,
    /// The highest position of anything that was removed without leaving a tombstone.
    pub horizon: Position,
    pub truncated_at: Position,
    /// In a table without a key, the highest position of a tombstone that has expired.
    pub expired_through: Position,
    pub cut_offs: CutOffs,
    pub lifted: Option<Lifted>,
    /// The number of events that the shard has received, whatever their outcome. Each row of a put
    /// counts as one event.
    pub events: u64,
    /// The number of events that were late, too old to retain, or repeated a key of a `first`
    /// table.
    pub dropped_events: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CutOffs {
    /// Deletes that were committed before this time have expired.
    pub expired_before: Micros,
    /// Retention keeps no row whose time is before this.
    pub retained_from: Micros,
}

impl Default for CutOffs {
    fn default() -> Self {
        Self { expired_before: NEVER, retained_from: NEVER }
    }
}

/// The most recent retention cut-off that no longer applies. A replica table that last synced
/// before then may still have rows that the cut-off removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifted {
    pub at: Position,
    pub retained_from: Micros,
    /// The position at which an earlier, higher cut-off may have been lifted. The value of that
    /// cut-off is not kept.
    pub higher_at: Position,
}

impl ShardState {
    /// Combines the states of two shards at one position. Only their horizons differ in what matters.
    pub fn with_highest_of(self, other: Self) -> Self {
        let expired_through = self.expired_through.max(other.expired_through);
        Self { horizon: self.horizon.max(other.horizon), expired_through, ..self }
    }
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
