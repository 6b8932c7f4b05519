//! The apply barrier limits how far the applier may go. A read that spans nodes needs all of them
//! at one position, and an applier cannot go back. So the read first pauses each applier where it
//! is, and then advances all of them to the furthest position.
//!
//! A pause lasts until the reader's next request, and times out if that request does not come.
//! Writes still commit meanwhile.

use keelstore_core::Position;
use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Default)]
pub(crate) struct ApplyBarrier(Mutex<State>);

#[derive(Default)]
struct State {
    /// The furthest position that the applier has been allowed to reach. It ends a commit.
    cleared: Position,
    pauses: Vec<Pause>,
}

struct Pause {
    pin: u64,
    at: Position,
    until: Instant,
}

impl ApplyBarrier {
    /// Pauses the applier for `pin`. Returns the position, no earlier than `head`, that the applier
    /// will not pass.
    pub fn pause(&self, pin: u64, head: Position, until: Instant) -> Position {
        let mut state = self.0.lock();
        let at = state.cleared.max(head);
        state.pauses.push(Pause { pin, at, until });
        at
    }

    /// Ends the pause for `pin`. Returns whether there was one.
    pub fn release(&self, pin: u64) -> bool {
        self.0.lock().pauses.extract_if(.., |pause| pause.pin == pin).count() > 0
    }

    /// Returns how far towards `wanted` the applier may go, and when the earliest pause times out.
    pub(super) fn clear(&self, wanted: Position) -> (Position, Option<Instant>) {
        let mut state = self.0.lock();
        state.pauses.retain(|pause| pause.until > Instant::now());
        let limit = state.pauses.iter().map(|pause| pause.at).fold(wanted, Position::min);
        state.cleared = state.cleared.max(limit);
        (limit, state.pauses.iter().map(|pause| pause.until).min())
    }

    /// Records that newly loaded replicas are already at `position`, so that no later pause is
    /// placed before it.
    pub(super) fn raise(&self, position: Position) {
        let mut state = self.0.lock();
        state.cleared = state.cleared.max(position);
    }
}
