//! Keeps the steps of a query short in time and in bytes, so that other statements get the cores and a
//! cancelled one ends at once.

use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use arrow::array::RecordBatch;
use datafusion::common::{Result, resources_err};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, stream};
use keelstore_formats::plain_bytes;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::workspace::Workspace;
use super::{Batches, feed};

/// How long a stream stays ready before it lets other tasks run.
const TURN: Duration = Duration::from_millis(2);
/// How long a join should work on one slice of its probe side.
const PROBE_TIME: Duration = Duration::from_millis(5);
/// With a batch size of at least this, a scan's larger batches are left whole.
const ORDINARY_BATCH_ROWS: usize = 4096;

/// Cuts `input` into slices of at most `rows_max()` rows, and gives way to other tasks after each turn.
pub(super) fn sliced(
    mut input: Batches,
    mut rows_max: impl FnMut() -> usize + Send + 'static,
) -> Batches {
    let (schema, mut rest, mut since) = (input.schema(), None::<RecordBatch>, None::<Instant>);
    let mut pause: Option<BoxFuture<()>> = None;
    let next = stream::poll_fn(move |context| {
        if since.take_if(|since| since.elapsed() > TURN).is_some() {
            pause = Some(tokio::task::yield_now().boxed());
        }
        if let Some(paused) = &mut pause {
            ready!(paused.poll_unpin(context));
            pause = None;
        }
        let started = since.take().unwrap_or_else(Instant::now);
        let batch = match rest.take() {
            Some(batch) => batch,
            None => match ready!(input.poll_next_unpin(context)) {
                Some(Ok(batch)) => batch,
                end => return Poll::Ready(end),
            },
        };
        since = Some(started);
        let (rows, taken) = (batch.num_rows(), rows_max());
        if rows <= taken {
            return Poll::Ready(Some(Ok(batch)));
        }
        rest = Some(batch.slice(taken, rows - taken));
        Poll::Ready(Some(Ok(batch.slice(0, taken))))
    });
    feed::batches(schema, next)
}

pub(super) fn yielding(input: Batches, space: &Workspace) -> Batches {
    let rows_max = Some(space.batch_rows()).filter(|&rows| rows < ORDINARY_BATCH_ROWS);
    sliced(input, move || rows_max.unwrap_or(usize::MAX))
}

/// Sizes the slices of a join's probe side by how long the join works on them. It measures only the time
/// within the polls of the join, because a wait for its reader or for a core says nothing of a slice.
pub(super) struct ProbeTimer(Option<Arc<Mutex<Probing>>>);

struct Probing {
    rows: usize,
    /// The start of the present poll or, if that is later, of the present slice.
    since: Instant,
    /// The longest that the join has worked on the present slice without returning.
    longest: Duration,
}

impl ProbeTimer {
    pub fn new(is_needed: bool) -> Self {
        let start = || Probing { rows: 1, since: Instant::now(), longest: Duration::ZERO };
        Self(is_needed.then(|| Arc::new(Mutex::new(start()))))
    }

    pub fn probe(&self, input: Batches) -> Batches {
        let Some(probing) = self.0.clone() else { return input };
        let (asked, schema) = (probing.clone(), input.schema());
        let mut slices = sliced(input, move || probing.lock().rows);
        let mut last_rows = 0;
        let next = stream::poll_fn(move |context| {
            if let rows @ 1.. = std::mem::take(&mut last_rows) {
                let probing = &mut *asked.lock();
                let took = probing.since.elapsed().max(std::mem::take(&mut probing.longest));
                let fitting = (rows as f64 * PROBE_TIME.div_duration_f64(took).min(4.0)) as usize;
                probing.rows = fitting.max(if took < PROBE_TIME { probing.rows } else { 1 });
            }
            let slice = ready!(slices.poll_next_unpin(context));
            last_rows = slice.iter().flatten().map(RecordBatch::num_rows).sum();
            let probing = &mut *asked.lock();
            (probing.since, probing.longest) = (Instant::now(), Duration::ZERO);
            Poll::Ready(slice)
        });
        feed::batches(schema, next)
    }

    pub fn output(&self, mut output: Batches) -> Batches {
        let Some(probing) = self.0.clone() else { return output };
        let schema = output.schema();
        let next = stream::poll_fn(move |context| {
            probing.lock().since = Instant::now();
            let polled = output.poll_next_unpin(context);
            let probing = &mut *probing.lock();
            probing.longest = probing.longest.max(probing.since.elapsed());
            polled
        });
        feed::batches(schema, next)
    }
}

/// Lets a query start again with smaller batches, until it has returned its first rows. DataFusion counts
/// a batch's rows and not its bytes, and the size of a value is not known before it is read or computed.
#[derive(Debug, Default)]
pub(crate) struct Restart(Mutex<Course>);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Course {
    #[default]
    Open,
    Answering,
    Restarting {
        batch_rows: usize,
    },
}

impl Restart {
    /// Call it before the first rows are returned. Returns the batch size, if the query must start again.
    pub fn close(&self) -> Option<usize> {
        match self.leave_open(Course::Answering) {
            Course::Restarting { batch_rows } => Some(batch_rows),
            _ => None,
        }
    }

    fn leave_open(&self, next: Course) -> Course {
        let mut course = self.0.lock();
        if *course == Course::Open {
            *course = next;
        }
        *course
    }

    /// Ends the run if a full batch of `input`'s rows is several times too large.
    pub(super) fn watch(self: &Arc<Self>, input: Batches, space: &Workspace) -> Batches {
        let (restart, batch_rows, batch_bytes) =
            (self.clone(), space.batch_rows(), space.batch_bytes());
        let (mut rows, mut bytes) = (0, 0);
        let check = move |batch: Result<RecordBatch>| {
            let batch = batch?;
            let at_most = batch.get_array_memory_size();
            if at_most.saturating_mul(batch_rows) <= 4 * batch_bytes * batch.num_rows()
                || batch.num_rows() == 0
            {
                return Ok(batch);
            }
            (rows, bytes) = (rows + batch.num_rows(), bytes + plain_bytes(&batch).min(at_most));
            let in_a_batch = rows.min(batch_rows);
            if in_a_batch > 1 && bytes / rows * in_a_batch > 4 * batch_bytes {
                let batch_rows = (batch_bytes / (bytes / rows)).max(1);
                if restart.leave_open(Course::Restarting { batch_rows }) != Course::Answering {
                    return resources_err!("its rows are too wide for its batches");
                }
            } else if rows >= batch_rows {
                (rows, bytes) = (0, 0);
            }
            Ok(batch)
        };
        feed::batches(input.schema(), input.map(check))
    }
}
