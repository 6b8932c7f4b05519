//! A direct write: a request body in any input format, decoded and committed atomically.

use std::sync::Arc;

use bytes::Bytes;
use keelstore_catalog::{Receipt, RejectRecord, WriterCursor};
use keelstore_core::{Error, ErrorKind, Result, WriteTime};
use keelstore_engine::{FailedEvent, MemoryUse, Table, Write};
use keelstore_formats::{Conventions, Decoder, Format, InputOptions, OnError, Report, parts};
use keelstore_sql::{Action, Client};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::timeout;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128_with_seed};

use super::services::Services;
use crate::connectors::unpack;

/// A text body shorter than this is decoded inline: handing it to another thread would take longer.
const SMALL_BODY_BYTES: usize = 4 << 10;
const CONFLICTS_MAX: u32 = 16;

#[derive(Clone)]
pub struct Ingest {
    pub format: Format,
    pub body: Bytes,
    pub options: InputOptions,
    pub idempotency_key: Option<String>,
    /// The number of the first record in error messages. It is above 1 for a later piece of a file.
    pub first_record: u64,
    pub of_a_load: Option<OfALoad>,
}

/// What `keelstore load` tells about the file that a body is a piece of.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct OfALoad {
    pub path: String,
    /// What the earlier pieces have shown.
    pub conventions: Conventions,
}

/// A write that is ready to commit.
struct Staged {
    write: Write,
    rejects: Vec<RejectRecord>,
    conventions: Conventions,
}

impl Ingest {
    pub async fn run(
        self,
        services: &Services,
        client: &Arc<Client>,
        table: &str,
    ) -> Result<(Receipt, Conventions)> {
        self.options.check_for_direct_write()?;
        let (write, bytes) =
            (services.sql.begin_direct_write(client, table).await?, self.body.len());
        let result = self.attempts(services, client, table).await;
        write.end(result.as_ref().map(|it| &it.0), bytes);
        result
    }

    /// Decodes and commits the body. Starts again if the table is altered meanwhile, or a row that was checked.
    async fn attempts(
        self,
        services: &Services,
        client: &Arc<Client>,
        table: &str,
    ) -> Result<(Receipt, Conventions)> {
        let (engine, _timer) = (&services.engine, Action::WriteRows.start_timer());
        let (mut attempts, mut conflicts, mut has_refreshed) = (engine.attempts(), 0, false);
        loop {
            let mut checker = None;
            let attempt = async {
                let table = engine.table(table)?;
                checker = services.sql.must_check_writes(client, &table)?.then_some(client);
                self.clone().attempt(services, checker, &table).await
            };
            match attempt.await {
                // Another node may just have granted the privilege.
                Err(error)
                    if error.kind == ErrorKind::Forbidden
                        && checker.is_none()
                        && !has_refreshed =>
                {
                    has_refreshed = engine.refresh().await.map(|()| true)?
                }
                Err(error)
                    if error.kind == ErrorKind::Conflict
                        && checker.is_some()
                        && conflicts < CONFLICTS_MAX =>
                {
                    conflicts += 1
                }
                Err(error) if engine.should_redo(&error, &mut attempts).await => {}
                result => return result,
            }
        }
    }

    /// `checker` is the client, if its events must be checked against its rights.
    async fn attempt(
        mut self,
        services: &Services,
        checker: Option<&Arc<Client>>,
        table: &Arc<Table>,
    ) -> Result<(Receipt, Conventions)> {
        let (key, body, first_record) =
            (self.idempotency_key.take(), self.body.clone(), self.first_record);
        // The same body means other events under other options. A load that is run again with other
        // options must still recognize the pieces that it has written.
        let seed = match self.of_a_load.is_some() || self.options == InputOptions::default() {
            true => 0,
            false => xxh3_64(&serde_json::to_vec(&self.options).expect("options are JSON")),
        };
        // Another role's write of the same body is no retry: its own rights may not allow it.
        let seed = checker
            .map_or(seed, |client| xxh3_64_with_seed(client.current_role().as_bytes(), seed));
        let staged = self.stage(services, checker, table).await;
        let commit = async |Staged { write, rejects, conventions }, cursor| {
            let failed = |FailedEvent { event, error }| {
                error.at(format_args!("record {}", first_record.saturating_add(event)))
            };
            Ok((write.try_commit(cursor, rejects).await?.map_err(failed)?, conventions))
        };
        let Some(key) = key else { return commit(staged?, WriterCursor::None).await };
        let request = match body.len() {
            ..SMALL_BODY_BYTES => xxh3_128_with_seed(&body, seed),
            _ => {
                services
                    .engine
                    .world()
                    .pool
                    .run(move || Ok(xxh3_128_with_seed(&body, seed)))
                    .await?
            }
        };
        let cursor = WriterCursor::Key { key: key.clone(), request };
        match async { commit(staged?, cursor).await }.await {
            // A retried request gets its first answer, even if it could not be written now.
            Err(error) if error.kind != ErrorKind::OutcomeUnknown => {
                let first = table.first_answer(&key, Some(request)).await?;
                first.unwrap_or(Err(error)).map(|receipt| (receipt, Conventions::default()))
            }
            answer => answer,
        }
    }

    /// Decodes and stages the write, without committing it.
    async fn stage(
        self,
        services: &Services,
        checker: Option<&Arc<Client>>,
        table: &Arc<Table>,
    ) -> Result<Staged> {
        let Self { mut format, mut body, options, first_record, of_a_load, .. } = self;
        let OfALoad { path, conventions } = of_a_load.unwrap_or_default();
        let engine = &services.engine;

        let (schema, now, on_error) = (table.schema().clone(), engine.now(), options.on_error);
        let is_small =
            body.len() < SMALL_BODY_BYTES && !matches!(format, Format::Arrow | Format::Parquet);
        let mut turn = None;
        if !is_small {
            // All tables share the decoder permits, so do not hold one while waiting for a table
            // that is behind.
            table.wait_for_admission().await?;
            let next = services.decoders.clone().acquire_owned();
            let next = timeout(engine.settings().write_wait_max, next);
            turn = Some(next.await.map_err(|_| Error::busy())?);
        }
        let mut unpacked = engine.memory().reservation(MemoryUse::Requests);
        if format == Format::Parquet {
            // The job keeps the permit until the child process ends, even if the client hangs up.
            (body, turn) =
                engine.world().pool.run(move || Ok((unpack::in_child(&body)?, turn))).await?;
            format = Format::Arrow;
            unpacked.resize(body.len() as u64);
        }
        let (mut write, _turn) = (table.begin().await?, turn);
        let for_parts = options.clone();
        let decode = move |body: &Bytes, sink: &mut dyn FnMut(_) -> Result<()>| {
            Decoder::new(&schema, &options, WriteTime::utc(now), sink)
                .continuing(conventions.clone())
                .in_folders(&path)
                .decode(format, body)
        };
        let mut report = Report::default();
        let mut batches = Vec::new();
        if is_small {
            report = decode(&body, &mut |events| {
                batches.push(events);
                Ok(())
            })?;
        } else {
            // Batches are stored while the next are decoded, so few are in memory at a time.
            let pool = &engine.world().pool;
            let start = |part: Bytes| {
                let ((sender, decoded), decode) = (mpsc::channel(1), decode.clone());
                let gone = |_| Error::unavailable("the write was abandoned");
                let job =
                    move || decode(&part, &mut |events| sender.blocking_send(events).map_err(gone));
                (decoded, pool.run(job))
            };
            // Each additional part needs its own permit. If too few are free, the body is not
            // split.
            let wanted = parts(
                format,
                &for_parts,
                body.clone(),
                pool.parallelism().min(engine.settings().entries_at_once()),
            );
            let more_turns = services.decoders.try_acquire_many(wanted.len() as u32 - 1);
            let parts = if more_turns.is_ok() { wanted } else { vec![body] };
            let decoders: Vec<_> = parts.into_iter().map(start).collect();
            let at_once = decoders.len();
            for (mut decoded, decoding) in decoders {
                while let Some(events) = decoded.recv().await {
                    if checker.is_some() {
                        unpacked.resize(unpacked.bytes() + events.total_size() as u64);
                    }
                    batches.push(events);
                    if batches.len() == at_once && checker.is_none() {
                        write.push(std::mem::take(&mut batches)).await?;
                    }
                }
                report.append(decoding.await?)?;
                if on_error == OnError::Stop && !report.rejects.is_empty() {
                    break;
                }
            }
        }

        let place = move |index: u64| format!("record {}", first_record.saturating_add(index));
        if let (Some(bad), OnError::Stop) = (report.rejects.first(), on_error) {
            return Err(bad.state.error(&bad.error).at(place(bad.index)));
        }

        if let Some(client) = checker {
            let (sql, client, table, all) =
                (services.sql.clone(), client.clone(), table.clone(), std::mem::take(&mut batches));
            write = services
                .compute(async move { sql.checked_write(&client, &table, all).await })
                .await?;
        }
        if on_error == OnError::Skip {
            // For each rejected record, the number of events before it.
            let gaps: Vec<_> =
                report.rejects.iter().zip(0..).map(|(bad, nth)| bad.index - nth).collect();
            let record = move |event| event + gaps.partition_point(|gap| *gap <= event) as u64;
            write.skip_failed_events(move |event| format!("write, {}", place(record(event))));
        }
        write.push(batches).await?;
        let rejects = report.rejects.into_iter().map(|reject| RejectRecord {
            origin: format!("write, {}", place(reject.index)),
            at: now,
            error: reject.error,
            record: reject.record,
        });
        Ok(Staged { write, rejects: rejects.collect(), conventions: report.conventions })
    }
}
