//! A connection's cursors. A cursor is a running query that waits for its client to ask for rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use keelstore_core::{Error, Result};

use crate::common::rows::Rows;

const CURSORS_MAX: usize = 64;

struct Unread {
    /// What is left of the batch that the last FETCH ended in.
    rest: Option<RecordBatch>,
    batches: BoxStream<'static, Result<RecordBatch>>,
}

pub(crate) struct Cursor {
    pub schema: SchemaRef,
    pub statement: String,
    /// WITH HOLD: it stays open once its transaction has committed.
    pub is_held: bool,
    is_committed: bool,
    unread: Arc<tokio::sync::Mutex<Unread>>,
}

#[derive(Default)]
pub(crate) struct Cursors(BTreeMap<String, Cursor>);

impl Cursors {
    pub fn all(&self) -> impl Iterator<Item = (&String, &Cursor)> {
        self.0.iter()
    }

    pub fn get(&self, name: &str) -> Result<&Cursor> {
        self.0.get(name).ok_or_else(|| Error::not_found("cursor", name))
    }

    pub fn open(
        &mut self,
        name: String,
        statement: String,
        Rows { schema, batches }: Rows,
        is_held: bool,
    ) -> Result<()> {
        if self.0.contains_key(&name) {
            return Err(Error::already_exists("cursor", &name));
        } else if self.0.len() == CURSORS_MAX || name.len() > 255 {
            return Err(Error::too_large(format!(
                "a connection keeps {CURSORS_MAX} cursors, with short names"
            )));
        }
        let unread = Arc::new(Unread { rest: None, batches }.into());
        self.0.insert(name, Cursor { schema, statement, is_held, is_committed: false, unread });
        Ok(())
    }

    /// Closes one cursor, or all of them.
    pub fn close(&mut self, name: Option<&str>) -> Result<()> {
        match name {
            Some(name) => {
                self.0.remove(name).map(drop).ok_or_else(|| Error::not_found("cursor", name))
            }
            None => {
                self.0.clear();
                Ok(())
            }
        }
    }

    pub fn end_transaction(&mut self, has_committed: bool) {
        self.0.retain(|_, cursor| {
            cursor.is_committed |= cursor.is_held && has_committed;
            cursor.is_committed
        });
    }
}

impl Cursor {
    /// Returns the next rows, at most `count` of them.
    pub fn fetch(&self, count: u64) -> Rows {
        let batches = stream::try_unfold((self.unread.clone(), count), async |(unread, count)| {
            let mut own = unread.lock().await;
            let next = match own.rest.take_if(|_| count > 0) {
                None if count > 0 => own.batches.try_next().await?,
                rest => rest,
            };
            let Some(batch) = next else { return Ok(None) };
            let taken = (batch.num_rows() as u64).min(count) as usize;
            own.rest = Some(batch.slice(taken, batch.num_rows() - taken))
                .filter(|rest| rest.num_rows() > 0);
            drop(own);
            Ok(Some((batch.slice(0, taken), (unread, count - taken as u64))))
        });
        Rows { schema: self.schema.clone(), batches: batches.boxed() }
    }
}
