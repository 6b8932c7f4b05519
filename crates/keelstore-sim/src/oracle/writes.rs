//! Checks clients' writes against the log: each is committed atomically and at most once, and its
//! answer is true.

use std::sync::Arc;

use keelstore_catalog::{LogAction, LogEntry, Receipt};
use keelstore_core::{Error, ErrorKind, Micros, Position, TableId};
use keelstore_engine::Table;

use super::Oracle;
use super::history::Effect;
use crate::run::{reach, reach_if};
use crate::{Rare, Request};

/// One attempt to send a client's request.
pub(super) struct Attempt {
    table: TableId,
    /// The request. Its events follow the columns that the table had at `revision`.
    request: Arc<Request>,
    revision: u64,
    /// The position of the attempt's last log entry, once it is committed.
    landed: Option<Position>,
    answer: Option<PeerResponse>,
}

#[derive(PartialEq)]
enum PeerResponse {
    Acknowledged,
    Refused,
}

impl Oracle {
    /// Records that the write `tag` was committed, and returns its effects. Its entries must be the
    /// first of `entries`. A write with one entry may share it with the writes queued after it.
    pub(super) fn land(
        &mut self,
        table: TableId,
        tag: Micros,
        entries: &[LogEntry],
    ) -> Vec<Effect> {
        let mut queue =
            self.queues.values().flat_map(|tags| tags.iter().skip_while(|t| **t != tag));
        queue.next();
        let (mut tags, mut events) =
            (vec![tag], self.attempts[tag.0 as usize].request.events.clone());
        while (events.len() as u64) < entries[0].entry.events() {
            let next =
                *tags.push_mut(*queue.next().expect("an entry holds events that nobody sent"));
            assert!(!self.tables[&table].schema.has_default_now(), "two writes share now()");
            events.extend_from_slice(&self.attempts[next.0 as usize].request.events);
        }
        let (mut rest, mut effects) = (&events[..], Vec::new());
        while !rest.is_empty() {
            let events = match entries.get(effects.len()).map(|placed| &placed.entry.action) {
                Some(LogAction::Events(payload)) if payload.now == tag => {
                    rest.split_off(..payload.events as usize)
                }
                _ => None,
            };
            let events = events.unwrap_or_else(|| panic!("write {tag} is not in the log whole"));
            effects.push(Effect::Events { events: events.to_vec(), now: tag });
        }
        reach_if(effects.len() > 1, Rare::CommitOfSeveralEntries);
        reach_if(tags.len() > 1, Rare::EntryShared);
        for tag in tags {
            self.landed(table, tag, entries[effects.len() - 1].position);
        }
        effects
    }

    fn landed(&mut self, table: TableId, tag: Micros, end: Position) {
        let attempt = &mut self.attempts[tag.0 as usize];
        assert!(attempt.landed.replace(end).is_none(), "write {tag} is in the log twice");
        assert!(attempt.answer.is_none(), "write {tag} lands after it was refused or answered");
        assert_eq!(attempt.table, table, "write {tag} lands in another table");
        let (request, revision) = (attempt.request.clone(), attempt.revision);
        let history = self.table(table);
        assert_eq!(history.name, request.table, "write {tag} lands under another name");
        assert_eq!(history.schema.revision, revision, "write {tag} lands under another schema");
        history.rejects += request.rejects;
        if let Some(key) = &request.key {
            let first = history.keys.insert(key.clone(), end);
            assert!(first.is_none(), "the write with the key {key:?} is applied twice");
        }
    }

    /// Records a new attempt to write, and returns the tag that identifies it in the log.
    pub fn write_sent(&mut self, table: &Table, request: Arc<Request>) -> Micros {
        let (table, revision) = (table.id(), table.schema().revision);
        self.attempts.push(Attempt { table, request, revision, landed: None, answer: None });
        Micros(self.attempts.len() as i64 - 1)
    }

    /// Records that a write with no idempotency key is about to commit.
    pub fn write_queued(&mut self, process: u32, tag: Micros) {
        let attempt = &self.attempts[tag.0 as usize];
        if attempt.request.rejects == 0 {
            self.queues.entry((process, attempt.table)).or_default().push(tag);
        }
    }

    pub fn write_answered(&mut self, tag: Micros, answer: &Result<Receipt, Error>) {
        let attempt = &mut self.attempts[tag.0 as usize];
        let history = self.tables.get_mut(&attempt.table).expect("the catalog has had this table");
        match answer {
            Ok(receipt) => {
                attempt.answer = Some(PeerResponse::Acknowledged);
                let Request { key, events, rejects, .. } = &*attempt.request;
                let first = key.as_ref().and_then(|key| history.keys.get(key).copied());
                let position = attempt.landed.or(first);
                let position = position.unwrap_or_else(|| panic!("write {tag} is not in the log"));
                let expected = Receipt { position, rows: events.len() as u64, rejected: *rejects };
                assert_eq!(*receipt, expected, "write {tag} has the wrong receipt");
                history.promise(position);
            }
            Err(error) if error.kind == ErrorKind::OutcomeUnknown => {}
            Err(error) => {
                attempt.answer = Some(PeerResponse::Refused);
                assert!(attempt.landed.is_none(), "write {tag} landed, but was refused: {error}");
            }
        }
    }

    /// Counts the unanswered writes as lost or committed. Call it once no call is in flight.
    pub fn count_unanswered(&self) {
        for attempt in self.attempts.iter().filter(|attempt| attempt.answer.is_none()) {
            reach(
                attempt.landed.map_or(Rare::UnansweredWriteLost, |_| Rare::UnansweredWriteLanded),
            );
        }
    }
}
