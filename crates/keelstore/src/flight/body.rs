//! Guards a call's body before the gRPC library reads it. On its own, the library would buffer a
//! message regardless of the memory budget, wait forever, and treat a cancelled call as complete.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream};
use bytes::{Buf, Bytes};
use futures::{StreamExt, stream};
use keelstore_core::Error;
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_engine::{Engine, Reservation};
use tokio::time::timeout;
use tonic::Status;

use super::status;

/// The size of a gRPC message's header: a flag and a length.
const HEAD_BYTES: usize = 5;
const WAIT_INSIDE_MAX: Duration = Duration::from_secs(30);
const WAIT_BETWEEN_MAX: Duration = Duration::from_mins(5);

struct Metered {
    frames: BodyDataStream,
    engine: Arc<Engine>,
    unread: Bytes,
    /// The current message's header, as far as it has arrived. `lacking` counts the message's
    /// missing bytes, and `memory` is its reservation.
    head: Vec<u8>,
    lacking: usize,
    memory: Option<Reservation>,
}

pub fn metered(body: Body, engine: Arc<Engine>) -> Body {
    let (unread, head) = Default::default();
    let state =
        Metered { frames: body.into_data_stream(), engine, unread, head, lacking: 0, memory: None };
    Body::from_stream(stream::try_unfold(state, async |mut state| {
        Ok::<_, Status>(state.next().await?.map(|bytes| (bytes, state)))
    }))
}

impl Metered {
    async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        // Release a complete message's memory: the library asks for more bytes only after it has
        // handled that message.
        self.memory.take_if(|_| self.lacking == 0);
        while self.unread.is_empty() {
            let patience = if self.lacking > 0 { WAIT_INSIDE_MAX } else { WAIT_BETWEEN_MAX };
            match timeout(patience, self.frames.next()).await {
                Ok(Some(Ok(frame))) => self.unread = frame,
                Ok(None) => return Ok(None),
                Ok(Some(Err(_))) | Err(_) => return Err(Status::aborted("they stopped arriving")),
            }
        }
        if self.lacking > 0 {
            let piece = self.unread.split_to(self.lacking.min(self.unread.len()));
            self.lacking -= piece.len();
            return Ok(Some(piece));
        }
        let piece = self.unread.split_to((HEAD_BYTES - self.head.len()).min(self.unread.len()));
        self.head.extend_from_slice(&piece);
        if self.head.len() == HEAD_BYTES {
            self.lacking = (&std::mem::take(&mut self.head)[1..]).get_u32() as usize;
            if self.lacking > REQUEST_BYTES_MAX {
                return Err(status(Error::too_large("a message is past the limit of 256 MiB")));
            }
            let (memory, wait_max) = (self.engine.memory(), self.engine.settings().write_wait_max);
            self.memory = Some(memory.admit(self.lacking as u64, wait_max).await.map_err(status)?);
        }
        Ok(Some(piece))
    }
}
