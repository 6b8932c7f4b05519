//! Checks clients' writes against the log: each is committed atomically and at most once, and its
//! answer is true.

use std::sync::Arc;

use keelstore_catalog::{Catalog, FormatVersion, LogAction, LogEntry, Receipt};
use keelstore_core::{Error, ErrorKind, Micros, Position, TableId};
use keelstore_engine::Table;

use super::Oracle;
use super::feed::{as_text, decode, one_by_one};
use super::history::{Effect, expect_rows};
use crate::run::{reach, reach_if};
use crate::{Rare, Request, Sim, to_events};

/// One attempt to send a client's request.
pub(super) struct Attempt {
    table: TableId,
    /// The request. Its events follow the columns that the table had at `revision`.
    request: Arc<Request>,
    revision: u64,
    /// The position at which its writer read the rows that it changes, if it did.
    read_at: Option<Position>,
    landed: Option<Landed>,
    answer: Option<PeerResponse>,
}

/// Where a committed write ends, and how many of its events were skipped.
#[derive(Clone, Copy)]
pub(super) struct Landed {
    table: TableId,
    end: Position,
    skipped: u64,
    /// Whether its idempotency key also holds under its table's name. In format 1 it did not.
    is_named: bool,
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
        sim: &Sim,
        table: TableId,
        tag: Micros,
        entries: &[LogEntry],
    ) -> Vec<Effect> {
        let mut queue =
            self.queues.values().flat_map(|tags| tags.iter().skip_while(|t| **t != tag));
        queue.next();
        let (mut tags, mut events) =
            (vec![tag], self.attempts[tag.0 as usize].request.events.clone());
        let (first, schema) = (&entries[0].entry, &self.tables[&table].schema);
        while (events.len() as u64) < first.events() {
            // A write that needs a check leaves the queue, so look at what the entry holds.
            let logged =
                decode(sim, schema, first.payload().expect("it has events"), &first.inline);
            let logged: Vec<_> = logged.into_iter().skip(events.len()).map(as_text).collect();
            let is_next = |tag: &&Micros| {
                let Attempt { request, landed, answer, revision, .. } =
                    &self.attempts[tag.0 as usize];
                *revision == schema.revision
                    && landed.is_none()
                    && answer.is_none()
                    && logged.starts_with(&Vec::from_iter(
                        one_by_one(schema, &to_events(schema, &request.events, **tag))
                            .into_iter()
                            .map(as_text),
                    ))
            };
            let next = *tags
                .push_mut(*queue.find(is_next).expect("an entry holds events that nobody sent"));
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
        let is_named = sim.catalog.write_version() > FormatVersion::V1;
        let own = &entries[..effects.len()];
        let skipped = own.iter().filter_map(|it| it.entry.payload()).map(|it| it.rejected).sum();
        for tag in tags {
            self.landed(tag, Landed { table, end: own[own.len() - 1].position, skipped, is_named });
        }
        effects
    }

    /// A key does not hold for a table that is created under its name later.
    pub(super) fn free_name(&mut self, name: &str) {
        let uses = self.keys.values_mut().flatten().filter(|(own, _)| own == name);
        uses.for_each(|(_, landed)| landed.is_named = false);
    }

    fn landed(&mut self, tag: Micros, landed @ Landed { table, .. }: Landed) {
        let attempt = &mut self.attempts[tag.0 as usize];
        assert!(attempt.landed.replace(landed).is_none(), "write {tag} is in the log twice");
        assert!(attempt.answer.is_none(), "write {tag} lands after it was refused or answered");
        assert_eq!(attempt.table, table, "write {tag} lands in another table");
        let (request, revision, read_at) =
            (attempt.request.clone(), attempt.revision, attempt.read_at);
        let history = self.table(table);
        assert_eq!(history.name, request.table, "write {tag} lands under another name");
        assert_eq!(history.schema.revision, revision, "write {tag} lands under another schema");
        history.rejects += request.rejects;
        if let Some(read_at) = read_at.filter(|_| history.schema.is_keyed()) {
            let [read, now] =
                [read_at, history.head()].map(|at| history.rows_of_keys(at, &request.events));
            expect_rows(
                &format!("the table, when write {tag} commits on what it read,"),
                &now,
                &read,
            );
        }
        if let Some(key) = &request.key {
            let earlier = self.keys.entry(key.clone()).or_default();
            let is_twice = |(name, it): &(String, Landed)| {
                it.table == table
                    || it.is_named && *name == request.table && !self.tables[&it.table].is_dropped
            };
            assert!(
                !earlier.iter().any(is_twice),
                "the write with the key {key:?} is applied twice"
            );
            earlier.push((request.table.clone(), landed));
        }
    }

    /// Records a new attempt to write, and returns the tag that identifies it in the log.
    pub fn write_sent(
        &mut self,
        table: &Table,
        request: Arc<Request>,
        read_at: Option<Position>,
    ) -> Micros {
        let (table, revision) = (table.id(), table.schema().revision);
        self.attempts.push(Attempt {
            table,
            request,
            revision,
            read_at,
            landed: None,
            answer: None,
        });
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
        let Ok(receipt) = answer else { return self.settle(tag, answer.as_ref().err()) };
        let attempt = &mut self.attempts[tag.0 as usize];
        attempt.answer = Some(PeerResponse::Acknowledged);
        let Request { key, events, rejects, .. } = &*attempt.request;
        let earlier = key.as_ref().and_then(|key| self.keys.get(key)).into_iter().flatten();
        let first = earlier.map(|(_, it)| *it).rfind(|it| it.end == receipt.position);
        let Landed { table, end, skipped, .. } =
            attempt.landed.or(first).unwrap_or_else(|| panic!("write {tag} is not in the log"));
        reach_if(table != attempt.table, Rare::KeyRepeatedAfterASwap);
        let (rows, is_repeat) =
            (events.len() as u64 - skipped, attempt.landed.is_none() || receipt.is_repeat);
        let expected = Receipt { position: end, rows, rejected: rejects + skipped, is_repeat };
        assert_eq!(*receipt, expected, "write {tag} has the wrong receipt");
        self.table(table).promise(end);
    }

    pub fn transaction_answered(
        &mut self,
        tags: impl Iterator<Item = Micros>,
        answer: &Result<(), Error>,
    ) {
        tags.for_each(|tag| self.settle(tag, answer.as_ref().err()));
    }

    fn settle(&mut self, tag: Micros, error: Option<&Error>) {
        let attempt = &mut self.attempts[tag.0 as usize];
        match (error, attempt.landed) {
            (Some(error), _) if error.kind == ErrorKind::OutcomeUnknown => {}
            (Some(_), None) => attempt.answer = Some(PeerResponse::Refused),
            (Some(error), Some(_)) => panic!("write {tag} landed, but was refused: {error}"),
            (None, None) => panic!("write {tag} is not in the log"),
            (None, Some(Landed { table, end, .. })) => {
                attempt.answer = Some(PeerResponse::Acknowledged);
                self.table(table).promise(end);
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
