//! The services that every port uses to answer requests.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;

use keelstore_core::Result;
use keelstore_engine::Engine;
use keelstore_sql::{Client, Outcome, Param, Params, Prepared, Sql, ended};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use tokio_util::task::AbortOnDropHandle;

use crate::auth::Logins;

/// A statement up to this size is planned inline, because few that short take long to plan.
pub const SHORT_STATEMENT_BYTES: usize = 512;

#[derive(Clone)]
pub struct Services {
    pub engine: Arc<Engine>,
    pub sql: Arc<Sql>,
    pub logins: Arc<Logins>,
    /// Permits to decode a large body. A decoder holds a thread and a few batches while it waits
    /// for other threads to store them, so without a bound the decoders could take every thread.
    pub decoders: Arc<Semaphore>,
    pub statements: Handle,
    /// The query that the console shows when it opens.
    pub demo_query: Option<&'static str>,
}

/// Runs `work` for a statement of `bytes` bytes, as a blocking call if the statement is long.
/// Parsing and planning never yield, so a few long statements would otherwise block all the others.
pub async fn planning<T>(bytes: usize, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    match bytes {
        ..=SHORT_STATEMENT_BYTES => work.await,
        _ => poll_fn(|context| block_in_place(|| work.as_mut().poll(context))).await,
    }
}

impl Services {
    /// Runs a step of a statement on the threads reserved for statements. Such steps compute for a
    /// long time without yielding, and would otherwise delay every write. Dropping the future stops
    /// the step.
    pub async fn compute<T: Send + 'static>(
        &self,
        step: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        ended(AbortOnDropHandle::new(self.statements.spawn(step)).await)
    }

    pub async fn prepare(&self, text: String) -> Result<Prepared> {
        if text.len() <= SHORT_STATEMENT_BYTES {
            return self.sql.prepare(text);
        }
        let sql = self.sql.clone();
        self.compute(planning(text.len(), async move { sql.prepare(text) })).await
    }

    pub async fn infer(
        &self,
        client: &Arc<Client>,
        prepared: &Arc<Prepared>,
        oids: Vec<u32>,
    ) -> Result<Vec<u32>> {
        if oids.len() >= prepared.params && !oids.contains(&0) {
            return Ok(oids);
        }
        let (sql, client, prepared) = (self.sql.clone(), client.clone(), prepared.clone());
        self.compute(planning(prepared.text.len(), async move {
            sql.infer(&client, &prepared, oids).await
        }))
        .await
    }

    pub async fn describe(
        &self,
        client: &Arc<Client>,
        prepared: &Arc<Prepared>,
        oids: Vec<u32>,
    ) -> Result<Option<arrow::datatypes::SchemaRef>> {
        if !prepared.may_return_rows {
            return Ok(None);
        }
        let (sql, client, prepared) = (self.sql.clone(), client.clone(), prepared.clone());
        self.compute(planning(prepared.text.len(), async move {
            sql.describe(&client, &prepared, &oids).await
        }))
        .await
    }

    pub async fn execute(
        &self,
        client: &Arc<Client>,
        text: String,
        params: Vec<Param>,
    ) -> Result<Outcome> {
        let bytes =
            text.len() + params.iter().flat_map(|it| &it.text).map(String::len).sum::<usize>();
        let (sql, client) = (self.sql.clone(), client.clone());
        self.compute(planning(bytes, async move {
            sql.execute(&client, &text, Params::Typed(&params)).await
        }))
        .await
    }
}
