//! Breakpoints let a test script pause one call in flight, to force a chosen interleaving.

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Call, Fate};

/// Pauses a call after it has been sent. The call takes no effect until the breakpoint is dropped.
pub struct Breakpoint {
    arrived: oneshot::Receiver<()>,
    _release: oneshot::Sender<()>,
}

impl Breakpoint {
    pub async fn arrived(&mut self) {
        (&mut self.arrived).await.expect("the process outlives its holds");
    }
}

/// The paused call's end of a [`Breakpoint`].
pub(crate) struct PausedCall {
    call: Call,
    pub fate: Fate,
    arrived: oneshot::Sender<()>,
    release: oneshot::Receiver<()>,
}

impl PausedCall {
    pub async fn wait(self) {
        let _ = self.arrived.send(());
        let _ = self.release.await;
    }
}

#[derive(Default)]
pub(crate) struct Breakpoints(Mutex<Vec<PausedCall>>);

impl Breakpoints {
    pub fn add(&self, call: Call, fate: Fate) -> Breakpoint {
        let (arrival, release) = (oneshot::channel(), oneshot::channel());
        self.0.lock().push(PausedCall { call, fate, arrived: arrival.0, release: release.1 });
        Breakpoint { arrived: arrival.1, _release: release.0 }
    }

    pub fn take(&self, call: Call) -> Option<PausedCall> {
        let mut breakpoints = self.0.lock();
        let first = breakpoints.iter().position(|paused| paused.call == call)?;
        Some(breakpoints.remove(first))
    }
}
