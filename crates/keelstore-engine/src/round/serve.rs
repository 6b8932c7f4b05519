//! What one deployment asks of another. A request and its reply are sealed records, so each names
//! its format's version; a split's rows come as they are sealed.

use std::sync::Arc;

use bytes::Bytes;
use keelstore_core::{Error, ErrorKind, Position, Result, Schema};
use serde::{Deserialize, Serialize};

use super::{KnownFiles, Lineage, Place, Round};
use crate::Engine;
use crate::seal::{seal_record, unseal_record};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Request {
    pub table: String,
    /// Which table that must be.
    pub lineage: Option<Lineage>,
    pub reader: u64,
    pub want: Want,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Want {
    Table,
    Round {
        after: Position,
        known: KnownFiles,
        split_bytes: u64,
    },
    Split(Place),
    /// The reader is done with the offers that these splits are in.
    NoMore(Vec<Place>),
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Reply {
    Table(Lineage, Arc<Schema>),
    Round(Box<Round>),
    #[serde(skip)]
    Rows(Bytes),
    /// Also for a split that is no longer kept.
    Nothing,
    Failed(Error),
}

/// Only a request that cannot be read is an error here.
pub(crate) async fn serve(engine: &Engine, request: &[u8]) -> Result<Bytes> {
    let request = unseal_record(request)
        .map_err(|error| Error::invalid(error.message).at("the replication's request"))?;
    match reply(engine, request).await.unwrap_or_else(Reply::Failed) {
        Reply::Rows(rows) => Ok(rows),
        reply => seal_record(&reply).map(Bytes::from),
    }
}

async fn reply(engine: &Engine, request: Request) -> Result<Reply> {
    let Request { table: name, lineage, reader, want } = request;
    let table = engine.table(&name).map_err(|error| match error.kind {
        ErrorKind::NotFound if lineage.is_some() => {
            Error::invalid(format!("table {name:?} was dropped or renamed"))
        }
        ErrorKind::NotFound => Error::invalid(error.message),
        _ => error,
    })?;
    let body = &table.body;
    if lineage.is_some_and(|lineage| lineage != Lineage::of(body)) {
        return Err(Error::invalid(format!(
            "table {name:?} is not the one that was copied: that was dropped, or has another name"
        )));
    }
    Ok(match want {
        Want::Table => Reply::Table(Lineage::of(body), table.schema.clone()),
        Want::Round { after, known, split_bytes } => {
            table.check_filled().await?;
            Reply::Round(Box::new(super::offer(body, reader, after, &known, split_bytes).await?))
        }
        Want::Split(place) => {
            super::fetch(body, reader, &place).await?.map_or(Reply::Nothing, Reply::Rows)
        }
        Want::NoMore(offers) => {
            super::withdraw(body, reader, &offers).await;
            Reply::Nothing
        }
    })
}
