//! The connection of a logged-in client: its message loop and its simple queries.

mod copy;
mod extended;
mod kept;
mod results;

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;

use keelstore_sql::{Action, Block, Client, Effect, Outcome, Param, Prepared, Rows, split};
use pgwire::messages::response::{
    CommandComplete, EmptyQueryResponse, NoticeResponse, ReadyForQuery, TransactionStatus,
};
use pgwire::messages::simplequery::Query;
use pgwire::messages::startup::ParameterStatus;
use tokio::time::timeout;

use super::Port;
use super::failure::{Failure, Result, violation};
use super::wire::{Frame, MESSAGE_BYTES_MAX, Wire};
use crate::serving::services::{SHORT_STATEMENT_BYTES, Services, planning};
use kept::Kept;
use results::{Form, Reader};

pub struct Connection<'a> {
    port: &'a Port,
    pub services: &'a Services,
    pub wire: &'a mut Wire,
    pub client: Arc<Client>,
    pub kept: Kept,
    /// The settings that were last reported to the client, and their revision.
    reported: (Vec<(&'static str, String)>, Option<u64>),
}

/// The text that a client sent, and the byte range of each statement in it.
pub struct Statements {
    pub text: String,
    pub places: Vec<Range<usize>>,
}

impl Statements {
    fn of(text: String) -> Self {
        let only = text.trim_ascii().trim_end_matches(';');
        let statements = if !only.contains(';') && only.starts_with(char::is_alphabetic) {
            vec![only]
        } else {
            let script = split(&text);
            script.statements.into_iter().chain(script.rest).collect()
        };
        let start = |statement: &str| statement.as_ptr().addr() - text.as_ptr().addr();
        Self {
            places: statements.into_iter().map(|it| start(it)..start(it) + it.len()).collect(),
            text,
        }
    }

    pub fn placed(&self, failure: impl Into<Failure>, place: &Range<usize>) -> Failure {
        failure.into().placed(&self.text[..place.start], &self.text[place.clone()])
    }
}

pub fn tag(action: Action, rows: u64) -> CommandComplete {
    use Action::*;
    CommandComplete::new(match action {
        // The protocol keeps the zero where PostgreSQL used to report a row's OID.
        Insert => format!("INSERT 0 {rows}"),
        CreateTableAs => format!("SELECT {rows}"),
        Query | Update | Delete | Purge | Merge | Fetch | Move | CopyIn | CopyOut | CopyToFile => {
            format!("{} {rows}", action.name())
        }
        _ => action.name().to_owned(),
    })
}

impl<'a> Connection<'a> {
    pub fn new(port: &'a Port, wire: &'a mut Wire, client: Arc<Client>) -> Self {
        let (kept, reported) = Default::default();
        Self { port, services: &port.services, wire, client, kept, reported }
    }

    pub async fn serve(mut self) -> Result<Infallible> {
        let (mut is_idle, mut is_skipping) = (self.ready().await?, false);
        loop {
            let frame = self.next_frame(is_idle).await?;
            let ends_a_batch = matches!(frame.0, b'S' | b'F') || frame.0 == b'Q' && !is_skipping;
            let done = match frame.0 {
                b'X' => return Err(Failure::Gone),
                b'S' => self.services.sql.sync(&self.client).await.map_err(Failure::from),
                // After an error, all messages up to the next Sync are skipped, as is the rest of a
                // COPY.
                b'Q' | b'P' | b'B' | b'D' | b'E' | b'C' | b'H' if is_skipping => continue,
                b'd' | b'c' | b'f' => continue,
                b'Q' => self.simple_query(frame).await,
                b'P' => self.parse(frame).await,
                b'B' => self.bind(frame),
                b'D' => self.describe(frame).await,
                b'E' => self.execute(frame).await,
                b'C' => self.close(frame),
                b'H' => self.flush().await,
                b'F' => Err(keelstore_core::Error::unsupported(
                    "calling a function by its number is not supported",
                )
                .into()),
                other => {
                    Err(violation(format!("there is no message of type {:?}", char::from(other))))
                }
            };
            match done {
                Ok(()) => {}
                Err(failure @ (Failure::Error(..) | Failure::ChangedResult)) => {
                    self.client.fail().await;
                    self.wire.send(failure.response("ERROR"))?;
                    self.flush().await?;
                    is_skipping = true;
                }
                Err(fatal) => return Err(fatal),
            }
            is_skipping &= !ends_a_batch;
            is_idle = ends_a_batch && self.ready().await?;
            if self.wire.is_full() {
                self.flush().await?;
            }
        }
    }

    pub async fn next_frame(&mut self, is_idle: bool) -> Result<Frame> {
        let frame = timeout(self.client.patience(is_idle), self.wire.frame(MESSAGE_BYTES_MAX));
        let frame = self.client.terminated.run_until_cancelled(frame);
        let (code, cause) = match self.port.stopping.run_until_cancelled(frame).await {
            Some(None) => ("57P01", "pg_terminate_backend has closed the connection"),
            Some(Some(Ok(frame))) => return frame,
            Some(Some(Err(_))) if is_idle => {
                ("57P05", "the connection has passed idle_session_timeout")
            }
            Some(Some(Err(_))) => {
                ("25P03", "the connection has passed idle_in_transaction_session_timeout")
            }
            None => ("57P01", "the server is stopping"),
        };
        Err(Failure::Fatal(code, cause.to_owned()))
    }

    pub async fn flush(&mut self) -> Result<()> {
        self.wire.flush(self.client.patience(false)).await
    }

    /// Reports changed settings and sends ReadyForQuery. Returns whether the client is outside a
    /// transaction.
    async fn ready(&mut self) -> Result<bool> {
        let revision = Some(self.client.settings_revision());
        if revision != self.reported.1 {
            let settings = self.client.reported_settings();
            for (name, value) in settings.iter().filter(|it| !self.reported.0.contains(it)) {
                self.wire.send(ParameterStatus::new((*name).to_owned(), value.clone()))?;
            }
            self.reported = (settings, revision);
        }
        let block = self.client.block().await;
        if block != Block::Open {
            self.kept.close_portals();
        }
        self.wire.send(ReadyForQuery::new(match block {
            Block::None => TransactionStatus::Idle,
            Block::Open => TransactionStatus::Transaction,
            Block::Failed => TransactionStatus::Error,
        }))?;
        self.flush().await.map(|()| block == Block::None)
    }

    pub async fn split(&mut self, text: String) -> Result<Statements> {
        if text.len() <= SHORT_STATEMENT_BYTES {
            return Ok(Statements::of(text));
        }
        let split = planning(text.len(), async move { Ok(Statements::of(text)) });
        self.wire.unless_gone(self.services.compute(split)).await
    }

    pub async fn run(&mut self, prepared: &Prepared, params: Vec<Param>) -> Result<Outcome> {
        if let Some(row) = self.services.sql.answer_prepared(&self.client, prepared, &params).await
        {
            return Ok(Outcome { action: prepared.action, effect: Effect::Rows(Rows::of(row)) });
        }
        self.wire
            .unless_gone(self.services.execute(&self.client, prepared.text.clone(), params))
            .await
    }

    async fn run_text(&mut self, text: String) -> Result<Outcome> {
        if let Some(rows) = self.services.sql.answer_directly(&self.client, &text).await {
            return Ok(Outcome { action: Action::Query, effect: Effect::Rows(Rows::of(rows)) });
        }
        self.wire.unless_gone(self.services.execute(&self.client, text, Vec::new())).await
    }

    async fn simple_query(&mut self, frame: Frame) -> Result<()> {
        let statements = self.split(frame.decode::<Query>(1)?.query).await?;
        let Some(last) = statements.places.len().checked_sub(1) else {
            return self.wire.send(EmptyQueryResponse::new());
        };
        let text = |place: &Range<usize>| statements.text[place.clone()].to_owned();
        // Parse all the statements first, so that none runs if any has a syntax error.
        for place in statements.places.iter().filter(|_| last > 0) {
            self.services
                .prepare(text(place))
                .await
                .map_err(|error| statements.placed(error, place))?;
        }
        for (index, place) in statements.places.iter().enumerate() {
            self.client.set_last(index == last).await;
            let Outcome { action, effect } = self
                .run_text(text(place))
                .await
                .map_err(|failure| statements.placed(failure, place))?;
            if let Effect::Rows(rows) = &effect {
                self.send_columns(&rows.schema, &[])?;
            }
            let rows = self.complete(effect).await?;
            if index == last {
                self.services.sql.sync(&self.client).await?;
            }
            self.wire.send(tag(action, rows))?;
            if self.wire.is_full() {
                self.flush().await?;
            }
        }
        Ok(())
    }

    /// Finishes a statement, sending or receiving any rows, and returns its row count.
    pub async fn complete(&mut self, effect: Effect) -> Result<u64> {
        match effect {
            Effect::Done => Ok(0),
            Effect::Notice(text) => {
                let fields = [(b'S', "NOTICE"), (b'V', "NOTICE"), (b'C', "00000"), (b'M', &text)];
                self.wire
                    .send(NoticeResponse::new(
                        fields.map(|(tag, text)| (tag, text.replace('\0', "\\0"))).into(),
                    ))
                    .map(|()| 0)
            }
            Effect::Written(rows) => Ok(rows),
            Effect::Rows(rows) => {
                self.send_rows(&mut Reader::new(rows, Form::Rows(Vec::new())), u64::MAX).await
            }
            Effect::CopyOut(rows, format) => self.copy_out(rows, format).await,
            Effect::CopyIn(both) => self.copy_in(both.0, both.1).await,
            Effect::MovePortal(name, count) => self.skip_rows(name, count).await,
            Effect::Deallocate(name) => self.kept.deallocate(name.as_deref()).map(|()| 0),
        }
    }
}
