//! What the logs will say of a statement. It is logged when the last reference to its record is dropped.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use keelstore_core::{Error, ErrorKind, Micros};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Client;
use crate::common::action::Action;
use crate::common::memory_account::MemoryAccount;
use crate::logs::{AuditEntry, Event, QueryEntry};
use crate::parser::{without_literals, without_values};

pub(crate) struct Record {
    pub client: Arc<Client>,
    pub memory: Arc<MemoryAccount>,
    started: (Micros, Instant),
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    action: Option<Action>,
    sql: Option<Arc<str>>,
    rows: u64,
    bytes: u64,
    has_ended: bool,
    error: Option<Error>,
}

fn is_refusal(kind: ErrorKind) -> bool {
    matches!(kind, ErrorKind::Forbidden | ErrorKind::Unauthenticated | ErrorKind::Busy)
}

impl Record {
    pub fn begin(client: &Arc<Client>) -> Arc<Self> {
        let memory = Arc::new(client.standing().quota.memory_account());
        let started = (client.engine.now(), Instant::now());
        Arc::new(Self { client: client.clone(), memory, started, facts: Mutex::default() })
    }

    /// `action` is `None` for a text that could not be parsed.
    pub fn describe(&self, action: Option<Action>, sql: &str) {
        let is_kept = self.client.shared.logs.keeps_queries();
        let shown = match action {
            Some(action) if !is_kept && !action.is_audited() => action.name().into(),
            _ => without_literals(sql, action).into(),
        };
        let mut facts = self.facts.lock();
        (facts.action, facts.sql) = (action, Some(shown));
    }

    /// For a statement that only leads to another, which has its own record.
    pub fn discard(&self) {
        self.facts.lock().sql = None;
    }

    pub fn count(&self, rows: u64, bytes: u64) {
        let mut facts = self.facts.lock();
        (facts.rows, facts.bytes) = (facts.rows + rows, facts.bytes + bytes);
    }

    pub fn count_batch(&self, batch: &RecordBatch) {
        self.count(batch.num_rows() as u64, keelstore_formats::plain_bytes(batch) as u64);
    }

    /// Notes how a step of the statement has ended. The first error counts.
    pub fn end(&self, error: Option<&Error>) {
        let mut facts = self.facts.lock();
        facts.has_ended = true;
        facts.error = facts.error.take().or(error.cloned());
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Facts { action, sql, rows, bytes, has_ended, error } =
            std::mem::take(self.facts.get_mut());
        let (Some(sql), client) = (sql, &self.client) else { return };
        let gone = || Error::new(ErrorKind::Cancelled, "the statement's client went away");
        let error = error.or_else(|| (!has_ended).then(gone));
        let message = error.as_ref().map(|error| without_values(error, &sql));
        let is_scheduled = matches!(client.identity, super::rights::Identity::Server(_));
        let audit = |event| client.audit_entry(event, Some(sql.clone()), message.clone());
        match (
            error.as_ref().map(|it| it.kind),
            action.filter(|it| it.is_audited() && !is_scheduled),
        ) {
            (Some(kind), _) if is_refusal(kind) => {
                client.shared.logs.add_audit(client.user_id(), audit(Event::Refusal))
            }
            (_, Some(action)) => {
                let event = if action.changes_rights() { Event::Grant } else { Event::Ddl };
                client.shared.logs.add_audit(client.user_id(), audit(event))
            }
            _ => {}
        }
        client.shared.logs.add_query(QueryEntry {
            memory_bytes: self.memory.peak(),
            error: error.zip(message).map(|(error, message)| Box::new((error.state(), message))),
            ..client.query_entry(sql, (self.started.0, self.started.1.elapsed()), (rows, bytes))
        });
    }
}

impl Client {
    pub(crate) fn query_entry(
        &self,
        sql: Arc<str>,
        (started_at, duration): (Micros, Duration),
        (rows, bytes): (u64, u64),
    ) -> QueryEntry {
        let (user, application) = (self.user_name().cloned(), self.settings.lock().application());
        QueryEntry {
            started_at,
            duration,
            user,
            user_id: self.user_id(),
            application,
            sql,
            rows,
            bytes,
            memory_bytes: 0,
            error: None,
        }
    }

    pub(crate) fn audit_entry(
        &self,
        event: Event,
        request: Option<Arc<str>>,
        error: Option<String>,
    ) -> AuditEntry {
        let (at, address) = (self.engine.now(), self.login().and_then(|it| it.address));
        let role = self.settings.lock().role().map(|it| it.to_string());
        AuditEntry { at, event, user: self.user_name().cloned(), role, address, request, error }
    }

    /// Logs an error of a request that is no statement, if it is a refusal.
    pub fn note_refusal(&self, request: &str, error: &Error) {
        if is_refusal(error.kind) {
            let entry =
                self.audit_entry(Event::Refusal, Some(request.into()), Some(error.message.clone()));
            self.shared.logs.add_audit(self.user_id(), entry);
        }
    }
}
