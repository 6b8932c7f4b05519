//! A direct write: a request body in any input format, decoded and committed atomically.

use std::sync::Arc;

use bytes::Bytes;
use keelstore_catalog::{Receipt, RejectRecord, WriterCursor};
use keelstore_core::{Error, Result, WriteTime};
use keelstore_engine::{MemoryUse, Table, Write};
use keelstore_formats::{Decoder, Format, InputOptions, OnError, Report, parts};
use keelstore_sql::Action;
use tokio::sync::mpsc;
use tokio::time::timeout;
use xxhash_rust::xxh3::xxh3_128;

use super::services::Services;
use crate::connectors::unpack;

/// A text body shorter than this is decoded inline: handing it to another thread would take longer.
const SMALL_BODY_BYTES: usize = 4 << 10;

#[derive(Clone)]
pub struct Ingest {
    pub format: Format,
    pub body: Bytes,
    pub options: InputOptions,
    pub idempotency_key: Option<String>,
    /// The number of the first record in error messages. It is above 1 for a later piece of a file.
    pub first_record: u64,
}

impl Ingest {
    /// Decodes and commits the body. Starts again if the table is altered meanwhile.
    pub async fn run(self, services: &Services, table: &str) -> Result<Receipt> {
        let (mut attempts, _timer) = (services.engine.attempts(), Action::WriteRows.start_timer());
        loop {
            let attempt =
                async { self.clone().attempt(services, &services.engine.table(table)?).await };
            match attempt.await {
                Err(error) if services.engine.should_redo(&error, &mut attempts).await => {}
                result => return result,
            }
        }
    }

    async fn attempt(mut self, services: &Services, table: &Arc<Table>) -> Result<Receipt> {
        let (key, body) = (self.idempotency_key.take(), self.body.clone());
        let staged = self.stage(services, table).await;
        let Some(key) = key else {
            let (write, rejects) = staged?;
            return write.commit(WriterCursor::None, rejects).await;
        };
        let request = match body.len() {
            ..SMALL_BODY_BYTES => xxh3_128(&body),
            _ => services.engine.world().pool.run(move || Ok(xxh3_128(&body))).await?,
        };
        match staged {
            Ok((write, rejects)) => write.commit(WriterCursor::Key { key, request }, rejects).await,
            // A retried request gets its first answer, even if there is no capacity to stage it
            // now.
            Err(error) => table.first_answer(&key, request).await?.unwrap_or(Err(error)),
        }
    }

    /// Decodes and stages the write, without committing it.
    async fn stage(
        self,
        services: &Services,
        table: &Arc<Table>,
    ) -> Result<(Write, Vec<RejectRecord>)> {
        let Self { mut format, mut body, options, first_record, .. } = self;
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
            Decoder::new(&schema, &options, WriteTime::utc(now), sink).decode(format, body)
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
                    batches.push(events);
                    if batches.len() == at_once {
                        write.push(std::mem::take(&mut batches)).await?;
                    }
                }
                report.append(decoding.await?)?;
                if on_error == OnError::Stop && !report.rejects.is_empty() {
                    break;
                }
            }
        }

        let place = |index: u64| format!("record {}", first_record.saturating_add(index));
        if let (Some(bad), OnError::Stop) = (report.rejects.first(), on_error) {
            return Err(bad.state.error(&bad.error).at(place(bad.index)));
        }
        write.push(batches).await?;
        let rejects = report.rejects.into_iter().map(|reject| RejectRecord {
            origin: format!("write, {}", place(reject.index)),
            at: now,
            error: reject.error,
            record: reject.record,
        });
        Ok((write, rejects.collect()))
    }
}
