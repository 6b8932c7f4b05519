//! Batches on their way in and out.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow_flight::FlightData;
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::sql::server::PeekableFlightDataStream;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use keelstore_core::{Error, Result};
use keelstore_engine::{Engine, Reservation};
use keelstore_formats::{IpcReader, steps};
use keelstore_sql::Rows;
use tokio::time::timeout;
use tonic::Status;

use super::status;

pub type Messages = BoxStream<'static, Result<FlightData, Status>>;

/// Without views, which not every client reads.
pub fn sent_schema(schema: &Schema) -> SchemaRef {
    fn field(own: &Field) -> Field {
        own.clone().with_data_type(match own.data_type() {
            DataType::Utf8View => DataType::Utf8,
            DataType::BinaryView => DataType::Binary,
            DataType::Dictionary(_, values) => {
                return field(&own.clone().with_data_type((**values).clone()));
            }
            DataType::List(item) => DataType::List(field(item).into()),
            DataType::Struct(fields) => {
                DataType::Struct(fields.iter().map(|it| field(it)).collect())
            }
            other => other.clone(),
        })
    }
    Arc::new(Schema::new(schema.fields().iter().map(|it| field(it)).collect::<Vec<_>>()))
}

pub fn encode(Rows { schema, batches }: Rows) -> Messages {
    let schema = sent_schema(&schema);
    let encoder = FlightDataEncoderBuilder::new().with_schema(schema.clone());
    let convert = move |batch: RecordBatch| {
        let columns = batch.columns().iter().zip(schema.fields());
        let columns = columns.map(|(array, field)| cast(array, field.data_type()));
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(RecordBatch::try_new_with_options(
            schema.clone(),
            columns.collect::<Result<_, _>>()?,
            &options,
        )?)
    };
    let batches = batches.map_ok(|batch| stream::iter(steps(batch).map(Ok))).try_flatten();
    let batches = batches.map(move |batch| {
        batch.and_then(&convert).map_err(|error| FlightError::from(status(error)))
    });
    encoder.build(batches).map_err(Status::from).boxed()
}

/// What a client sends after a command.
pub struct Incoming {
    messages: PeekableFlightDataStream,
    reader: IpcReader,
    engine: Arc<Engine>,
    patience: Duration,
}

impl Incoming {
    pub fn new(
        messages: PeekableFlightDataStream,
        engine: &Arc<Engine>,
        patience: Duration,
    ) -> Self {
        Self { messages, reader: IpcReader::default(), engine: engine.clone(), patience }
    }

    /// `None` at the end. A message that is no batch gives none.
    async fn next_message(&mut self) -> Result<Option<(Option<RecordBatch>, Reservation)>> {
        let stalled = |_| Error::invalid("the batches stopped arriving");
        let broken = |cause: Status| {
            Error::invalid(format!("the batches are cut short: {}", cause.message()))
        };
        let message = timeout(self.patience, self.messages.try_next()).await.map_err(stalled)?;
        let Some(FlightData { data_header, data_body, .. }) = message.map_err(broken)? else {
            return Ok(None);
        };
        let wait_max = self.engine.settings().write_wait_max;
        let memory = self.engine.memory().admit(data_body.len() as u64, wait_max).await?;
        if data_header.is_empty() {
            return Ok(Some((None, memory)));
        }
        let (mut reader, pool) = (std::mem::take(&mut self.reader), &self.engine.world().pool);
        let read = pool.run(move || Ok((reader.read(data_header, data_body)?, reader))).await?;
        self.reader = read.1;
        Ok(Some((read.0, memory)))
    }

    /// Call it before the first batch.
    pub async fn schema(&mut self) -> Result<Option<SchemaRef>> {
        while self.reader.schema().is_none() && self.next_message().await?.is_some() {}
        Ok(self.reader.schema())
    }

    pub async fn next(&mut self) -> Result<Option<(RecordBatch, Reservation)>> {
        while let Some((batch, memory)) = self.next_message().await? {
            if let Some(batch) = batch {
                return Ok(Some((batch, memory)));
            }
        }
        Ok(None)
    }
}
