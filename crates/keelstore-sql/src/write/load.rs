//! A write whose rows come in batches: COPY … FROM STDIN, and Flight's bulk ingest.

use std::sync::Arc;

use arrow::array::RecordBatch;
use keelstore_core::{Column, Error, Result};
use keelstore_engine::Table;
use keelstore_formats::{Decoder, InputOptions};
use tokio::sync::OwnedMutexGuard;

use super::{columns_named, finish};
use crate::client::{Running, Transaction};

/// It is written whole or not at all.
pub struct Load {
    running: Running,
    transaction: OwnedMutexGuard<Transaction>,
    table: Arc<Table>,
    records: u64,
}

impl Load {
    pub(crate) async fn begin(
        running: Running,
        mut transaction: OwnedMutexGuard<Transaction>,
        table: &str,
    ) -> Result<Self> {
        let engine = &running.client.engine;
        let table = engine.table(table)?;
        running.unless_stopped(transaction.open(&table, engine.now())).await?;
        Ok(Self { running, transaction, table, records: 0 })
    }

    /// With no names, all of them.
    pub(crate) fn columns(&self, names: &[String]) -> Result<Vec<&Column>> {
        let all = &self.table.schema().columns;
        let named = columns_named(&self.table, names.iter().cloned())?;
        Ok(if named.is_empty() {
            all.iter().collect()
        } else {
            named.iter().map(|&c| &all[c]).collect()
        })
    }

    /// Waits for more input, unless the statement is stopped first.
    pub async fn wait<T>(&self, input: impl Future<Output = Result<T>>) -> Result<T> {
        self.running.unless_stopped(input).await
    }

    /// Its fields match the table's columns by name, as in any input.
    pub async fn push(&mut self, batch: RecordBatch) -> Result<()> {
        let Self { running, transaction, table, records } = self;
        let (schema, now) = (table.schema().clone(), transaction.now);
        let decode = move || {
            let (options, mut batches) = (InputOptions::default(), Vec::new());
            let mut sink = |events| {
                batches.push(events);
                Ok(())
            };
            let report = Decoder::new(&schema, &options, now, &mut sink).decode_batch(&batch)?;
            Ok((report, batches))
        };
        let push = async {
            let (report, batches) = running.client.engine.world().pool.run(decode).await?;
            if let Some(bad) = report.rejects.first() {
                let number = *records + bad.index + 1;
                return Err(Error::invalid(&bad.error).at(format_args!("record {number}")));
            }
            *records += report.records;
            transaction.push(table.id(), batches).await
        };
        running.unless_stopped(push).await
    }

    /// Gives the number of rows.
    pub async fn finish(mut self) -> Result<u64> {
        finish(&self.running, &mut self.transaction).await?;
        Ok(self.records)
    }
}
