//! Makes sure that the slot's log continues what the mirror has applied.

use keelstore_catalog::{Lsn, MirrorCursor, MirroredTable, Stage, TransactionMark};
use keelstore_core::{Error, Result};

use super::enroll::enroll;
use super::session::{Changes, Session};
use crate::runtime::Lineage;

/// Checks the slot, or creates it if the mirror is new or is copying everything again.
pub(super) async fn prepare_slot(session: &Session<'_>) -> Result<()> {
    if session.progress.lock().cursor.position.is_some() {
        return confirmed(session).await.map(drop);
    }
    // The survey creates the publication, which must be older than the slot.
    enroll(session, &session.database.survey().await?).await?;
    let (from, mut changes) = (session.database.create_slot().await?, Changes::default());
    for (key, table) in &session.progress.lock().tables {
        if let Stage::Copying { .. } = table.stage {
            let stage = Stage::Copying { from, done: None };
            changes.tables.insert(key.clone(), Some(MirroredTable { stage, ..table.clone() }));
        }
    }
    let start = |cursor: &mut MirrorCursor| {
        (cursor.position, cursor.last, cursor.server) = (Some(from), None, None)
    };
    let committed = session.commit(changes, start).await;
    // A DROP MIRROR may have looked for the slot before it was there.
    if committed.is_err()
        && session
            .mirror
            .node
            .definitions()
            .await?
            .mirrors
            .iter()
            .all(|it| it.id != session.mirror.record.id)
    {
        session.database.remove().await?;
    }
    committed
}

/// The furthest position that any table has rows from.
fn furthest(session: &Session) -> Lsn {
    let progress = session.progress.lock();
    let copies = progress.tables.values().filter_map(|it| {
        if let Stage::CatchingUp { until, .. } = it.stage { Some(until) } else { None }
    });
    copies.fold(progress.cursor.position.unwrap_or_default(), Lsn::max)
}

fn went_back(how: &str) -> Error {
    Error::invalid(format!("the source has gone back in time, as if it was restored: {how}"))
}

/// Returns the slot's position, or fails if the slot cannot give all that the tables need.
pub(super) async fn confirmed(session: &Session<'_>) -> Result<Lsn> {
    let (furthest, name) = (furthest(session), &session.mirror.record.definition.slot);
    let slot = session.database.slot().await?;
    let needed = session.progress.lock().needs_log_from();
    match slot.confirmed {
        None => Err(Error::invalid(format!(
            "the replication slot {name:?} is lost: it was dropped, or the source has removed its log"
        ))),
        _ if slot.flushed < furthest => Err(went_back(&format!(
            "its log ends at {}, and the mirror has read to {furthest}",
            slot.flushed
        ))),
        Some(at) if at > needed => Err(Error::invalid(format!(
            "the replication slot {name:?} is at {at}, past the mirror's {needed}: another reader has used it, or Keelstore's data was restored"
        ))),
        Some(at) => Ok(at),
    }
}

pub(super) fn check_lineage(session: &Session, now: &Lineage) -> Result<()> {
    let server = session.progress.lock().cursor.server;
    match server {
        Some((system, _)) if system != now.system => {
            Err(Error::invalid("the source is another server than the one that was mirrored"))
        }
        Some((_, timeline))
            if timeline != now.timeline && now.forks.get(&timeline) < Some(&furthest(session)) =>
        {
            Err(went_back("its timeline lacks changes that the mirror has"))
        }
        _ => Ok(()),
    }
}

/// Compares the part of the log that is read again with what was read the first time. A server that was restored
/// from a snapshot of its disk has an older slot and the same timeline, and soon a log that is long enough.
pub(super) struct Overlap {
    position: Lsn,
    last: Option<TransactionMark>,
    is_last_due: bool,
}

impl Overlap {
    pub fn new(cursor: &MirrorCursor, start: Lsn) -> Self {
        let is_last_due = cursor.last.is_some_and(|last| last.commit >= start);
        Self { position: cursor.position.unwrap_or_default(), last: cursor.last, is_last_due }
    }

    pub fn begin(&mut self, transaction: TransactionMark) -> Result<()> {
        if Some(transaction) == self.last {
            self.is_last_due = false;
        } else if transaction.commit < self.position
            && self.last.is_none_or(|last| transaction.commit >= last.commit)
        {
            return Err(went_back("its log has other transactions than before"));
        }
        self.reach(transaction.commit)
    }

    pub fn reach(&self, position: Lsn) -> Result<()> {
        match self.is_last_due && self.last.is_some_and(|last| position > last.commit) {
            true => Err(went_back("its log lacks a transaction that the mirror has")),
            false => Ok(()),
        }
    }
}
