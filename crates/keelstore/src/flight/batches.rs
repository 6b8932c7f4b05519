//! Converts the record batches that Flight receives and sends.

use std::sync::Arc;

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
use keelstore_engine::Engine;
use keelstore_formats::{IpcReader, steps};
use keelstore_sql::Rows;
use tonic::{Code, Status};

use super::status;

pub type Messages = BoxStream<'static, Result<FlightData, Status>>;

/// Returns the schema to send to a client. It has no view types, which some clients cannot read.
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

/// The batches that a client sends after a command.
pub struct Incoming {
    messages: PeekableFlightDataStream,
    reader: IpcReader,
    engine: Arc<Engine>,
}

impl Incoming {
    pub fn new(messages: PeekableFlightDataStream, engine: &Arc<Engine>) -> Self {
        Self { messages, reader: IpcReader::default(), engine: engine.clone() }
    }

    /// Reads one message. Returns `None` at the end of the stream, and `Some(None)` for a message
    /// that is not a batch.
    async fn next_message(&mut self) -> Result<Option<Option<RecordBatch>>> {
        let broken = |cause: Status| match cause.code() {
            Code::Unavailable => Error::busy(),
            _ => Error::invalid(format!("the batches are cut short: {}", cause.message())),
        };
        let Some(FlightData { data_header, data_body, .. }) =
            self.messages.try_next().await.map_err(broken)?
        else {
            return Ok(None);
        };
        let (mut reader, mut batch) = (std::mem::take(&mut self.reader), None);
        if !data_header.is_empty() {
            let read = move || Ok((reader.read(data_header, data_body)?, reader));
            (batch, reader) = self.engine.world().pool.run(read).await?;
        }
        self.reader = reader;
        Ok(Some(batch))
    }

    /// Returns the stream's schema. Call this before reading the first batch.
    pub async fn schema(&mut self) -> Result<Option<SchemaRef>> {
        while self.reader.schema().is_none() && self.next_message().await?.is_some() {}
        Ok(self.reader.schema())
    }

    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            match self.next_message().await? {
                Some(None) => {}
                found => return Ok(found.flatten()),
            }
        }
    }
}
