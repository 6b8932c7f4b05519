//! What a commit asks of the catalog, and what it gets back.

use keelstore_core::{Error, Micros, Position, Result, SourceId, TableId};

use super::definitions::CatalogChange;
use super::log::{Entry, LogEnd, LogEntry, RejectRecord};
use super::mirrors::MirrorCommit;
use super::replications::Staging;
use super::sources::SourceCursor;

/// A group commit: several writes in one transaction. Each passes or fails its own checks.
#[derive(Debug)]
pub struct Commit {
    pub table: TableId,
    /// The writer's id. The catalog keeps each writer's last sequence number and result, so a
    /// commit that is sent again gets the same result and appends nothing.
    pub writer: u64,
    pub sequence: u64,
    pub now: Micros,
    pub appends: Vec<Append>,
}

/// One write: all of it is applied, or none.
#[derive(Clone, Debug, Default)]
pub struct Append {
    /// The schema revision that the table must have. If `name` is set, it must also have that name.
    pub revision: u64,
    pub name: Option<String>,
    pub entries: Vec<Entry>,
    pub cursor: WriterCursor,
    pub rejects: Vec<RejectRecord>,
    pub checks: MergeChecks,
}

/// What the catalog verifies so that a write's events meet the rows that its writer expects.
///
/// Each table has a **headroom**: how far every row is proved to be from its limits, on the scale of
/// [`FULL`](keelstore_core::FULL). Each write takes its growth from the headroom. Format 1 keeps no
/// headroom.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MergeChecks {
    /// The write's [`Growth`](keelstore_core::Growth). Without `checked_at`, it must fit in the
    /// headroom.
    pub growth: u64,
    /// The writer has checked the write against the rows at this position, so the log must still
    /// end there. The check included the commit's earlier writes, so those must have been applied too.
    pub checked_at: Option<Position>,
    /// The headroom that the writer measured at `checked_at`. It replaces the stored one.
    pub headroom: Option<u64>,
}

/// Commits to several tables and changes of definitions: all of them are applied, or none.
#[derive(Debug, Default)]
pub struct CatalogTransaction {
    /// Sorted by table id. They are applied before the changes.
    pub commits: Vec<Commit>,
    /// Each must be [transactional](CatalogChange::is_transactional).
    pub changes: Vec<CatalogChange>,
    /// If its conditions do not hold, the transaction fails with a conflict.
    pub mirror: Option<MirrorCommit>,
}

impl CatalogTransaction {
    /// Whether a second copy would get the first one's answer. A change or a mirror's commit would fail instead.
    pub fn can_be_sent_again(&self) -> bool {
        self.changes.is_empty() && self.mirror.is_none()
    }
}

#[derive(Clone, Debug)]
pub enum TransactionOutcome {
    /// One result for each commit.
    Committed(Vec<CommitResult>),
    /// Nothing was applied, because a write to this table had this outcome. The refusal is recorded
    /// for the writer, so a delayed copy of the transaction is refused too.
    Refused(TableId, AppendOutcome),
}

/// A progress marker that commits with a write, so that its writer can retry without writing twice.
#[derive(Clone, Debug, Default)]
pub enum WriterCursor {
    #[default]
    None,
    /// An idempotency key, and a hash of the request that it came with.
    Key { key: String, request: u128 },
    /// Moves a source's cursor to `next`, if its current sequence number is the one before
    /// `next`'s.
    Source {
        id: SourceId,
        generation: u64,
        next: Box<SourceCursor>,
        /// The path of a file that the source has now read to its end.
        finished: Option<String>,
    },
    /// Applies `staging` to a replication, if its cursor is at this sequence number.
    Replication { id: SourceId, generation: u64, sequence: u64, staging: Staging },
}

/// The answer to a write that is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// The position of the write's last entry, or the end of the log if it had no entries.
    pub position: Position,
    pub rows: u64,
    pub rejected: u64,
    /// Whether this is the receipt of an earlier write with the same idempotency key.
    pub is_repeat: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AppendOutcome {
    Applied(Receipt),
    /// The write's idempotency key was already used, and this is the first write's receipt.
    Repeated(Receipt),
    /// The write's idempotency key was used for a different request.
    KeyReused,
    /// The table's schema or its name has changed.
    Outdated,
    /// The write's source or replication has changed, or its cursor has moved.
    Fenced,
    /// The write's files are from an epoch that the collector may have swept.
    StaleEpoch,
    /// The write's [`MergeChecks`] failed. It must be checked against the newest rows.
    Unproven,
}

impl AppendOutcome {
    /// Converts the outcome into the result that the writer gets.
    pub fn answer(self) -> Result<Receipt> {
        match self {
            Self::Applied(receipt) => Ok(receipt),
            Self::Repeated(receipt) => Ok(Receipt { is_repeat: true, ..receipt }),
            Self::KeyReused => Err(Error::conflict(
                "this Idempotency-Key was used with another body or other options, or by another role",
            )),
            Self::Outdated => Err(Error::outdated()),
            Self::Unproven => Err(Error::busy()),
            Self::Fenced => Err(Error::conflict("the source changed during the write")),
            Self::StaleEpoch => {
                Err(Error::unavailable("the write took so long that its files may be gone"))
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct CommitResult {
    /// One outcome for each append.
    pub outcomes: Vec<AppendOutcome>,
    /// Where the log ended before the commit. In a transaction, it has the latest time of all the tables.
    pub before: LogEnd,
    pub epoch: u64,
}

impl CommitResult {
    /// The first outcome that is not `Applied`.
    pub(crate) fn refusal(&self) -> Option<AppendOutcome> {
        self.outcomes.iter().find(|it| !matches!(it, AppendOutcome::Applied(_))).copied()
    }

    /// Where the log ended after the commit.
    pub(crate) fn end(&self) -> Position {
        let applied = self.outcomes.iter().filter_map(|outcome| match outcome {
            AppendOutcome::Applied(receipt) => Some(receipt.position),
            _ => None,
        });
        applied.fold(self.before.position, Position::max)
    }
}

impl Commit {
    /// Returns the entries that the commit appended, with their positions in the log.
    pub fn entries(&self, committed: &CommitResult) -> Vec<LogEntry> {
        let appends = self.appends.iter().zip(&committed.outcomes);
        let applied = appends.filter(|(_, outcome)| matches!(outcome, AppendOutcome::Applied(_)));
        let mut end = committed.before;
        let place = |entry: &Entry| {
            // A clock can go back; commit times must not.
            let at = self.now.max(end.committed_at);
            let logged = LogEntry::new(end.position.next(), end.id, at, entry.clone());
            end = logged.end();
            logged
        };
        let mut entries: Vec<_> =
            applied.flat_map(|(append, _)| &append.entries).map(place).collect();
        if let Some(last) = entries.last_mut() {
            last.ends_commit = true;
        }
        entries
    }
}
