//! Statements, prepared or not, and their tickets.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::sql::{
    ActionCreatePreparedStatementResult, ProstMessageExt, TicketStatementQuery,
};
use arrow_flight::{FlightData, FlightEndpoint, FlightInfo, IpcMessage, SchemaAsIpc, Ticket};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use keelstore_core::{Error, Result};
use keelstore_formats::postgres::{Type, column_type, field_type};
use keelstore_formats::{Shown, steps};
use keelstore_sql::{Effect, Param, Rows};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::Flight;
use super::batches::{Incoming, Messages, encode, sent_schema};

/// The first byte of a ticket that holds a result. A ticket that holds a [`Handle`] starts with a
/// brace.
const RESULT: u8 = 0;

#[derive(Serialize, Deserialize)]
pub struct Handle {
    sql: String,
    params: Vec<Param>,
}

impl Handle {
    pub fn new(sql: String) -> Self {
        Self { sql, params: Vec::new() }
    }

    pub fn read(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes)
            .map_err(|_| Error::invalid("this server gave no such handle or ticket"))
    }

    fn bytes(&self) -> Bytes {
        serde_json::to_vec(self).expect("it is text and numbers").into()
    }
}

fn info(ticket: Bytes) -> FlightInfo {
    let ticket = TicketStatementQuery { statement_handle: ticket }.as_any().encode_to_vec();
    FlightInfo::new().with_endpoint(FlightEndpoint::new().with_ticket(Ticket::new(ticket)))
}

/// Returns a `FlightInfo` whose ticket contains these rows.
pub async fn info_with(rows: Rows) -> Result<FlightInfo> {
    let (schema, mut messages, mut ticket) =
        (sent_schema(&rows.schema), encode(rows), vec![RESULT]);
    while let Some(message) =
        messages.try_next().await.map_err(|it| Error::invalid(it.message()))?
    {
        ticket.extend(message.encode_length_delimited_to_vec());
    }
    Ok(info(ticket.into()).try_with_schema(&schema)?)
}

fn schema_bytes(schema: &Schema) -> Result<Bytes> {
    Ok(IpcMessage::try_from(SchemaAsIpc::new(&sent_schema(schema), &IpcWriteOptions::default()))?.0)
}

/// Converts each row of a batch to a list of parameters.
fn params(batch: &RecordBatch) -> Result<Vec<Vec<Param>>> {
    let columns = Shown::columns(batch.schema_ref(), batch)?;
    let oid = |field: &Field| if field.data_type().is_null() { 0 } else { field_type(field).oid() };
    let row = |row| {
        let param = |(column, field): (&Shown, &Arc<Field>)| {
            let text = (!column.is_null(row)).then(|| column.text(row)).transpose()?;
            Ok(Param { text, oid: oid(field) })
        };
        columns.iter().zip(batch.schema_ref().fields()).map(param).collect()
    };
    (0..batch.num_rows()).map(row).collect()
}

impl Flight {
    pub async fn run(&self, sql: String, params: Vec<Param>) -> Result<Rows> {
        self.services.execute(&self.client(false)?, sql, params).await?.into_rows()
    }

    pub async fn info(&self, handle: Handle) -> Result<FlightInfo> {
        match self.services.prepare(handle.sql.clone()).await?.action.is_query() {
            true => Ok(info(handle.bytes())),
            false => info_with(self.run(handle.sql, handle.params).await?).await,
        }
    }

    pub async fn fetch(&self, ticket: Bytes) -> Result<Messages> {
        let Some(mut rest) = ticket.strip_prefix(&[RESULT]) else {
            let Handle { sql, params } = Handle::read(&ticket)?;
            return self.run(sql, params).await.map(encode);
        };
        let mut messages = Vec::new();
        while !rest.is_empty() {
            let message = FlightData::decode_length_delimited(&mut rest).ok();
            let message = message.filter(|message| message.data_header.len() > 32);
            messages.push(Ok(message.ok_or_else(|| Error::invalid("the ticket is damaged"))?));
        }
        Ok(stream::iter(messages).boxed())
    }

    pub async fn prepare(&self, sql: String) -> Result<ActionCreatePreparedStatementResult> {
        let (services, client) = (&self.services, self.client(false)?);
        let prepared = Arc::new(services.prepare(sql.clone()).await?);
        let oids = services.infer(&client, &prepared, Vec::new()).await?;
        let field = |(number, &oid): (usize, &u32)| {
            let ty = Type::from_oid(oid)
                .filter(|ty| *ty != Type::NUMERIC)
                .and_then(|ty| column_type(&ty));
            Field::new(format!("${number}"), ty.map_or(DataType::Utf8, |ty| ty.arrow()), true)
        };
        let parameters = Schema::new((1..).zip(&oids).map(field).collect::<Vec<_>>());
        let columns = services.describe(&client, &prepared, oids).await?;
        Ok(ActionCreatePreparedStatementResult {
            prepared_statement_handle: Handle::new(sql).bytes(),
            dataset_schema: schema_bytes(columns.as_deref().unwrap_or(&Schema::empty()))?,
            parameter_schema: schema_bytes(&parameters)?,
        })
    }

    /// Binds the incoming parameters, and returns a new handle that contains them.
    pub async fn bind(&self, mut handle: Handle, mut incoming: Incoming) -> Result<Bytes> {
        let mut rows = 0;
        while let Some(batch) = incoming.next().await? {
            rows += batch.num_rows();
            if rows > 1 {
                return Err(Error::invalid("a query takes one row of parameters"));
            }
            handle.params = params(&batch)?.pop().unwrap_or(handle.params);
        }
        Ok(handle.bytes())
    }

    /// Runs a statement once for each row of parameters, or once if it has none. All the writes
    /// commit together.
    pub async fn update(&self, handle: Handle, mut incoming: Incoming) -> Result<i64> {
        let prepared = self.services.prepare(handle.sql.clone()).await?;
        let client = self.client(prepared.action.changes_rows())?;
        let run = async |params| {
            let outcome = self.services.execute(&client, handle.sql.clone(), params).await?;
            if let Effect::Written(rows) = outcome.effect {
                Ok(rows as i64)
            } else {
                outcome.into_rows().map(|_| 0)
            }
        };
        let mut written = 0;
        if prepared.params == 0 || incoming.schema().await?.is_none_or(|it| it.fields().is_empty())
        {
            written = run(handle.params.clone()).await?;
        } else {
            while let Some(batch) = incoming.next().await? {
                for step in steps(batch) {
                    for start in (0..step.num_rows()).step_by(256) {
                        for params in params(&step.slice(start, 256.min(step.num_rows() - start)))?
                        {
                            written += run(params).await?;
                        }
                    }
                }
            }
        }
        self.services.sql.sync(&client).await.map(|()| written)
    }
}
