//! The extended query protocol: Parse creates a statement, Bind creates a portal from it, and
//! Execute runs the portal.

use std::sync::Arc;

use arrow::datatypes::Schema;
use bytes::Bytes;
use keelstore_core::limits::STATEMENT_BYTES_MAX;
use keelstore_core::{Error, ErrorKind};
use keelstore_formats::postgres::{TYPES, Type, binary_as_text, field_type};
use keelstore_sql::{Effect, Outcome, Param};
use parking_lot::Mutex;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, Close, CloseComplete, Describe, Execute, Parse, ParseComplete,
    PortalSuspended,
};
use pgwire::messages::response::EmptyQueryResponse;

use super::kept::{Portal, Progress, Statement};
use super::results::{Form, Reader, is_binary};
use super::{Connection, tag};
use crate::pg::failure::{Failure, Result, violation};
use crate::pg::wire::Frame;

/// The approximate memory that a prepared statement uses, apart from its text.
const STATEMENT_BYTES: usize = 1024;
/// The most portals that a connection may have. Each can hold a running query.
const PORTALS_MAX: usize = 32;

fn taken(kind: &str, name: &str) -> Result<()> {
    Err(Error::new(ErrorKind::AlreadyExists, format!("{kind} {name:?} already exists")).into())
}

fn types(schema: &Schema) -> Vec<Type> {
    schema.fields().iter().map(|field| field_type(field)).collect()
}

/// Removes the time zone from a DATE or TIMESTAMP parameter. Drivers append their machine's zone,
/// and PostgreSQL ignores it for these types.
fn without_zone<'a>(text: &'a str, ty: &Type) -> &'a str {
    match (text.as_bytes().get(10), ty) {
        // The era must stay, so that it is refused.
        _ if (*ty == Type::DATE || *ty == Type::TIMESTAMP)
            && text.to_ascii_uppercase().contains("BC") =>
        {
            text
        }
        (Some(b' ' | b'T'), &Type::DATE) => &text[..10],
        (Some(b' ' | b'T'), &Type::TIMESTAMP) => {
            text[10..].find(['+', '-']).map_or(text, |at| text[..10 + at].trim_end())
        }
        _ => text,
    }
}

fn param(oid: u32, bytes: Option<&Bytes>, is_binary: bool) -> Result<Param, String> {
    let Some(bytes) = bytes else { return Ok(Param { text: None, oid }) };
    let text = match (Type::from_oid(oid).filter(|_| oid != Type::UNKNOWN.oid()), is_binary) {
        (Some(ty), true) => binary_as_text(&ty, bytes)?.into_owned(),
        (ty, _) => {
            let text = str::from_utf8(bytes).map_err(|_| "it is not UTF-8")?;
            ty.map_or(text, |ty| without_zone(text, &ty)).to_owned()
        }
    };
    Ok(Param { text: Some(text), oid })
}

impl Connection<'_> {
    pub async fn parse(&mut self, frame: Frame) -> Result<()> {
        let Parse { name, query, type_oids, .. } = frame.decode(2)?;
        let name = name.unwrap_or_default();
        if !name.is_empty() && self.kept.statements.contains_key(&name) {
            return taken("prepared statement", &name);
        }
        self.kept.remove_statement(&name);
        let bytes = STATEMENT_BYTES + name.len() + query.len() + 4 * type_oids.len();
        self.kept.admit(bytes)?;
        let texts = self.split(query).await?;
        if texts.places.len() > 1 {
            return Err(keelstore_core::SqlState::SyntaxError
                .error("syntax error: a prepared statement takes one statement")
                .into());
        }
        // A parameter of a type that Keelstore lacks is treated as untyped, like a literal.
        let is_known = |ty: Type| TYPES.iter().any(|(own, array, _)| ty == *own || ty == *array);
        let known = |oid| if Type::from_oid(oid).is_some_and(is_known) { oid } else { 0 };
        let (mut prepared, mut oids) = (None, type_oids.into_iter().map(known).collect());
        let before = texts.places.first().map_or("", |place| &texts.text[..place.start]).to_owned();
        if let Some(place) = texts.places.first() {
            let own = self.services.prepare(texts.text[place.clone()].to_owned()).await;
            let own = prepared.insert(Arc::new(own.map_err(|error| texts.placed(error, place))?));
            oids = self.wire.unless_gone(self.services.infer(&self.client, own, oids)).await?;
        }
        let bytes = bytes + 4 * oids.len();
        self.kept.statement_bytes += bytes;
        let statement = Statement { prepared, before, oids, described: Mutex::default(), bytes };
        self.kept.statements.insert(name, Arc::new(statement));
        self.wire.send(ParseComplete::new())
    }

    pub fn bind(&mut self, frame: Frame) -> Result<()> {
        let bind: Bind = frame.decode(2)?;
        let statement = self.kept.statement(bind.statement_name.as_deref().unwrap_or_default())?;
        let (name, formats) = (bind.portal_name.unwrap_or_default(), bind.parameter_format_codes);
        if self.kept.portals.remove(&name).is_some() && !name.is_empty() {
            return taken("portal", &name);
        } else if self.kept.portals.len() == PORTALS_MAX {
            return Err(
                Error::too_large(format!("a connection keeps {PORTALS_MAX} portals")).into()
            );
        }
        let (wanted, given) = (statement.oids.len(), bind.parameters.len());
        let mut codes = formats.iter().chain(&bind.result_column_format_codes);
        if wanted != given {
            let cause = format!("the statement takes {wanted} parameters, and {given} were given");
            return Err(Error::invalid(cause).into());
        } else if ![0, 1, given].contains(&formats.len())
            || codes.any(|code| !(0..=1).contains(code))
        {
            return Err(violation("the formats of Bind are wrong"));
        }
        let (mut params, mut text_bytes) = (Vec::new(), 0);
        for (index, (&oid, value)) in statement.oids.iter().zip(&bind.parameters).enumerate() {
            let param = param(oid, value.as_ref(), is_binary(&formats, index))
                .map_err(|cause| Error::invalid(format!("parameter ${}: {cause}", index + 1)))?;
            // A binary value can be far longer as text.
            text_bytes += param.text.as_ref().map_or(0, String::len);
            if text_bytes > STATEMENT_BYTES_MAX {
                return Err(Error::too_large("the parameters are past the limit of 16 MiB").into());
            }
            params.push(param);
        }
        let bytes = statement.bytes + name.len() + text_bytes + 32 * params.len();
        self.kept.admit(bytes)?;
        let (formats, progress) = (bind.result_column_format_codes, Progress::Bound(params));
        self.kept.portals.insert(name, Portal { statement, formats, progress, bytes });
        self.wire.send(BindComplete::new())
    }

    pub async fn describe(&mut self, frame: Frame) -> Result<()> {
        let Describe { target_type, name, .. } = frame.decode(1)?;
        let name = name.unwrap_or_default();
        if target_type == b'S' {
            let statement = self.kept.statement(&name)?;
            let oids =
                statement.oids.iter().map(|&oid| if oid == 0 { Type::TEXT.oid() } else { oid });
            self.wire.send(ParameterDescription::new(oids.collect()))?;
            return self.describe_unrun(&statement, &[]).await;
        }
        if let Some(columns) =
            self.client.cursor_columns(&name).filter(|_| !self.kept.portals.contains_key(&name))
        {
            return self.send_columns(&columns, &[]);
        }
        let mut portal = self.kept.take_portal(&name)?;
        // A query's result describes its columns best.
        self.start_query(&mut portal).await?;
        match &portal.progress {
            Progress::Reading(_, reader) => {
                self.tell(&portal.statement, reader.schema(), &portal.formats)?
            }
            _ => self.describe_unrun(&portal.statement, &portal.formats).await?,
        }
        self.kept.portals.insert(name, portal);
        Ok(())
    }

    /// Starts the portal if it is a query, which has no side effects.
    async fn start_query(&mut self, portal: &mut Portal) -> Result<()> {
        if let Some(prepared) = portal.statement.prepared.as_ref().filter(|it| it.action.is_query())
            && let Progress::Bound(params) = &mut portal.progress
            && let Outcome { action, effect: Effect::Rows(rows) } =
                self.run(prepared, std::mem::take(params)).await?
        {
            portal.progress =
                Progress::Reading(action, Reader::new(rows, Form::Rows(portal.formats.clone())));
        }
        Ok(())
    }

    /// Runs a MOVE on a portal, and returns how many rows it has skipped.
    pub async fn skip_rows(&mut self, name: String, count: u64) -> Result<u64> {
        let mut portal =
            self.kept.portals.remove(&name).ok_or_else(|| Error::not_found("cursor", &name))?;
        self.start_query(&mut portal).await?;
        let skipped = match &mut portal.progress {
            Progress::Reading(_, reader) => self.read_rows(reader, count, false).await?,
            _ => 0,
        };
        self.kept.portals.insert(name, portal);
        Ok(skipped)
    }

    async fn describe_unrun(&mut self, statement: &Statement, formats: &[i16]) -> Result<()> {
        let Some(prepared) = &statement.prepared else { return self.wire.send(NoData::new()) };
        let described = self.services.describe(&self.client, prepared, statement.oids.clone());
        match self
            .wire
            .unless_gone(described)
            .await
            .map_err(|failure| failure.placed(&statement.before, &prepared.text))?
        {
            Some(schema) => self.tell(statement, &schema, formats),
            None => self.wire.send(NoData::new()),
        }
    }

    fn tell(&mut self, statement: &Statement, schema: &Schema, formats: &[i16]) -> Result<()> {
        *statement.described.lock() = Some(types(schema));
        self.send_columns(schema, formats)
    }

    pub async fn execute(&mut self, frame: Frame) -> Result<()> {
        let Execute { name, max_rows, .. } = frame.decode(1)?;
        let name = name.unwrap_or_default();
        let Portal { statement, formats, progress, bytes } = self.kept.take_portal(&name)?;
        let (mut rows, mut progress) = (0, progress);
        let Some(prepared) = &statement.prepared else {
            return self.wire.send(EmptyQueryResponse::new());
        };
        if let Progress::Bound(params) = progress {
            self.client.set_last(self.wire.sync_is_next()).await;
            let Outcome { action, effect } = self
                .run(prepared, params)
                .await
                .map_err(|failure| failure.placed(&statement.before, &prepared.text))?;
            progress = match effect {
                Effect::Rows(result) => {
                    if statement
                        .described
                        .lock()
                        .as_ref()
                        .is_some_and(|told| *told != types(&result.schema))
                    {
                        return Err(Failure::ChangedResult);
                    }
                    Progress::Reading(action, Reader::new(result, Form::Rows(formats.clone())))
                }
                effect => {
                    rows = self.complete(effect).await?;
                    Progress::Done(action)
                }
            };
        }
        if let Progress::Reading(action, reader) = &mut progress {
            let rows_max =
                u64::try_from(max_rows).ok().filter(|&most| most > 0).unwrap_or(u64::MAX);
            self.client.authorize(*action)?;
            rows = self.send_rows(reader, rows_max).await?;
            if reader.has_ended {
                progress = Progress::Done(*action);
            }
        }
        match progress {
            Progress::Done(action) => self.wire.send(tag(action, rows))?,
            _ => self.wire.send(PortalSuspended::new())?,
        }
        self.kept.portals.insert(name, Portal { statement, formats, progress, bytes });
        Ok(())
    }

    pub fn close(&mut self, frame: Frame) -> Result<()> {
        let Close { target_type, name, .. } = frame.decode(1)?;
        match (target_type, name.unwrap_or_default()) {
            (b'S', name) => self.kept.remove_statement(&name),
            (_, name) => drop(self.kept.portals.remove(&name)),
        }
        self.wire.send(CloseComplete::new())
    }
}
