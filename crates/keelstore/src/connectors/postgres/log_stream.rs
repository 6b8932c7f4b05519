//! Reads a slot's log. A thread does that, because the source must hear from its reader while the mirror is busy.
//!
//! The source sends each message by itself. Waking and answering for each packet would halve its speed, so the thread
//! pauses between reads, and longer during a backlog.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Buf, Bytes};
use futures::FutureExt;
use keelstore_catalog::{Lsn, MirrorRecord};
use keelstore_core::{Error, Result};
use keelstore_engine::{Lineage, LogPiece, LogStream};
use postgres_protocol::escape::escape_identifier;
use postgres_protocol::message::frontend::CopyData;
use tokio::sync::{mpsc, oneshot};
use tokio::task::unconstrained;
use tokio::time::{Instant, sleep_until};

use super::Pool;
use super::connection::{Connection, Copied, Failure, Row};
use super::publication_of;

const STATUS_INTERVAL: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(1);
const BACKLOG_PAUSE: Duration = Duration::from_millis(20);
const BACKLOG_BYTES_PER_SECOND: f64 = 5e6;
const IDLE_WAIT: Duration = Duration::from_millis(200);
/// Even while it decodes a large transaction, the source answers within half of `wal_sender_timeout`.
const SILENCE_MAX: Duration = Duration::from_secs(90);
/// What a message takes in memory besides its bytes.
const MESSAGE_OVERHEAD: usize = 64;
/// Text in a wrong encoding, a slot or a publication that does not exist, and a slot that is no longer valid.
const LASTING: [&str; 3] = ["22", "42704", "55000"];

type Request = oneshot::Sender<LogPiece>;

pub struct Stream {
    lineage: Lineage,
    /// The reader ends when this is dropped.
    requests: mpsc::Sender<Request>,
    confirmed: Arc<AtomicU64>,
    ended: oneshot::Receiver<Error>,
}

pub async fn start(pool: Arc<Pool>, mirror: &MirrorRecord, piece_bytes: usize) -> Result<Stream> {
    // This command's strings have no backslash escapes.
    let publication = escape_identifier(publication_of(mirror)).replace('\'', "''");
    let slot = escape_identifier(&mirror.definition.slot);
    let command = format!(
        "START_REPLICATION SLOT {slot} LOGICAL 0/0 (proto_version '1', publication_names '{publication}')"
    );
    let ((requests, received), confirmed) = (mpsc::channel(1), Arc::<AtomicU64>::default());
    let ((on_start, started), (on_end, mut ended), own) =
        (oneshot::channel(), oneshot::channel(), confirmed.clone());
    let read = async move {
        let mut connection = Connection::open(&pool.address, true).await?;
        let lineage = lineage(&mut connection).await?;
        let lasting = |failure: Failure| failure.lasting_if(&LASTING);
        connection
            .query(&command)
            .await
            .map_err(|it| lasting(it).at("the replication slot is lost or cannot be read"))?;
        let _ = on_start.send(lineage);
        let reader = Reader {
            connection,
            confirmed: own,
            piece_bytes,
            backlog: Backlog::default(),
            status_due: Instant::now(),
        };
        reader.run(received).await.map_err(lasting)
    };
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        if let Err(error) =
            runtime.map_err(|it| Failure::new(it).into()).and_then(|it| it.block_on(read))
        {
            let _ = on_end.send(error);
        }
    };
    std::thread::Builder::new().name("mirror-log".to_owned()).spawn(run).map_err(Failure::new)?;
    match started.await {
        Ok(lineage) => Ok(Stream { lineage, requests, confirmed, ended }),
        Err(_) => Err(cause(&mut ended).await),
    }
}

async fn cause(ended: &mut oneshot::Receiver<Error>) -> Error {
    ended.await.unwrap_or_else(|_| Error::unavailable("the reader of the source's log has ended"))
}

async fn lineage(connection: &mut Connection) -> Result<Lineage> {
    let system = Row::last_of(connection.query("IDENTIFY_SYSTEM").await?)?;
    let mut lineage =
        Lineage { system: system.parse(0)?, timeline: system.parse(1)?, ..Lineage::default() };
    if lineage.timeline > 1 {
        let history = Row::last_of(
            connection.query(&format!("TIMELINE_HISTORY {}", lineage.timeline)).await?,
        )?;
        let fork = |line: &str| {
            let mut words = line.split_whitespace();
            Some((words.next()?.parse().ok()?, words.next()?.parse().ok()?))
        };
        lineage.forks = history.text(1)?.lines().filter_map(fork).collect();
    }
    Ok(lineage)
}

#[async_trait]
impl LogStream for Stream {
    fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    async fn next(&mut self) -> Result<LogPiece> {
        let (request, answer) = oneshot::channel();
        let _ = self.requests.send(request).await;
        match answer.await {
            Ok(piece) => Ok(piece),
            Err(_) => Err(cause(&mut self.ended).await),
        }
    }

    fn confirm(&self, position: Lsn) {
        self.confirmed.store(position.0, Ordering::Relaxed);
    }
}

/// The messages that the mirror has not taken yet.
#[derive(Default)]
struct Backlog {
    /// Those that end with a commit.
    whole: Vec<Bytes>,
    /// Those of the transaction that is arriving.
    open: Vec<Bytes>,
    whole_bytes: usize,
    open_bytes: usize,
    is_in_transaction: bool,
    /// Whether the mirror has a part of the transaction that is arriving.
    is_split: bool,
    /// The end of the whole transactions, once it is known.
    position: Option<Lsn>,
}

impl Backlog {
    fn bytes(&self) -> usize {
        self.whole_bytes + self.open_bytes
    }

    fn add(&mut self, message: Bytes) -> Option<()> {
        let (is_commit, end) =
            (*message.first()? == b'C', message.get(10..18).map(|mut it| it.get_u64()));
        self.open_bytes += message.len() + MESSAGE_OVERHEAD;
        self.open.push(message);
        self.is_in_transaction = !is_commit;
        if is_commit {
            self.whole.append(&mut self.open);
            self.whole_bytes += std::mem::take(&mut self.open_bytes);
            self.is_split = false;
            self.reach(Lsn(end?));
        }
        Some(())
    }

    fn reach(&mut self, position: Lsn) {
        if !self.is_in_transaction {
            self.position = self.position.max(Some(position));
        }
    }

    /// A transaction is split only if it fills the backlog by itself.
    fn take(&mut self, is_full: bool) -> LogPiece {
        let messages = if is_full && self.whole.is_empty() {
            (self.is_split, self.open_bytes) = (true, 0);
            std::mem::take(&mut self.open)
        } else {
            self.whole_bytes = 0;
            std::mem::take(&mut self.whole)
        };
        LogPiece { messages, position: self.position.filter(|_| !self.is_split) }
    }
}

struct Reader {
    connection: Connection,
    confirmed: Arc<AtomicU64>,
    piece_bytes: usize,
    backlog: Backlog,
    status_due: Instant,
}

impl Reader {
    fn is_full(&self) -> bool {
        self.backlog.bytes() >= self.piece_bytes
    }

    async fn run(mut self, mut requests: mpsc::Receiver<Request>) -> Result<(), Failure> {
        let (mut waiting, mut heard_at, mut pause) =
            (None::<(Request, Instant)>, Instant::now(), PAUSE);
        loop {
            let (is_full, now) = (self.is_full(), Instant::now());
            if let Some((request, _)) = waiting
                .take_if(|(_, until)| is_full || !self.backlog.whole.is_empty() || now >= *until)
            {
                let _ = request.send(self.backlog.take(is_full));
                continue;
            } else if now >= self.status_due {
                self.send_status().await?;
            }
            if is_full {
                heard_at = now;
            } else if now - heard_at > SILENCE_MAX {
                return Err(Failure::new("the server has stopped sending its log"));
            }
            let wake_at =
                waiting.as_ref().map_or(self.status_due, |(_, until)| self.status_due.min(*until));
            tokio::select! {
                request = requests.recv() => match request {
                    Some(request) => waiting = Some((request, Instant::now() + IDLE_WAIT)),
                    None => return Ok(()),
                },
                received = self.connection.receive(), if !is_full => {
                    received?;
                    // This sleep leaves the socket unwatched, which a timer would not.
                    std::thread::sleep(pause);
                    let rate = self.read_what_has_come()? as f64 / heard_at.elapsed().as_secs_f64();
                    (heard_at, pause) = (Instant::now(), if rate > BACKLOG_BYTES_PER_SECOND { BACKLOG_PAUSE } else { PAUSE });
                }
                () = sleep_until(wake_at) => {}
            }
        }
    }

    /// Returns how many bytes that has added to the backlog.
    fn read_what_has_come(&mut self) -> Result<usize, Failure> {
        let before = self.backlog.bytes();
        loop {
            match self.connection.copied()? {
                Some(Copied::Data(data)) => self.add(data).ok_or_else(|| {
                    Failure::new("the server has sent a message that is too short")
                })?,
                Some(Copied::End) => return Err(Failure::new("the server has ended its log")),
                None if self.is_full()
                    || unconstrained(self.connection.receive())
                        .now_or_never()
                        .transpose()?
                        .is_none() =>
                {
                    return Ok(self.backlog.bytes() - before);
                }
                None => {}
            }
        }
    }

    fn add(&mut self, mut data: Bytes) -> Option<()> {
        let (kind, position) = (data.try_get_u8().ok()?, data.try_get_u64().ok()?);
        if kind == b'w' {
            let _end_and_time = data.try_get_u128().ok()?;
            return self.backlog.add(data);
        }
        self.backlog.reach(Lsn(position));
        Some(())
    }

    /// Confirms the position, and asks how far the source has read its log.
    async fn send_status(&mut self) -> Result<(), Failure> {
        self.status_due = Instant::now() + STATUS_INTERVAL;
        let confirmed = self.confirmed.load(Ordering::Relaxed);
        let received = self.backlog.position.unwrap_or_default().0;
        let status =
            [&b"r"[..], &[received, confirmed, confirmed, 0].map(u64::to_be_bytes).concat(), &[1]]
                .concat();
        self.connection.send(|out| CopyData::new(&status[..]).map(|it| it.write(out))).await
    }
}
