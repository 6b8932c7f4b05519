//! Describes a statement's parameters and result columns before it runs.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use keelstore_core::{Error, Result};
use keelstore_formats::postgres;

use super::{Sql, client_statements};
use crate::client::{Client, Record};
use crate::common::action::Action;
use crate::common::rows;
use crate::ddl::{backups, define, preview, replications};
use crate::dml::write;

use crate::parser::{
    ClientStatement, CursorStatement, Param, Params, ReplicationStatement, Statement, Template,
};
use crate::postgres_semantics::types::Type;
use crate::system;

/// A statement whose syntax has been checked.
pub struct Prepared {
    pub text: String,
    pub action: Action,
    /// The number of parameters that the statement takes.
    pub params: usize,
    /// Whether the statement may return rows, and not just a row count.
    pub may_return_rows: bool,
    template: Option<Template>,
}

impl Prepared {
    /// A statement that fails before it runs is logged like one that fails later.
    fn log_failure(&self, client: &Arc<Client>, error: &Error) {
        let record = Record::begin(client);
        record.describe(Some(self.action), &self.text);
        record.end(Some(error));
    }
}

impl Sql {
    /// [`Self::answer_directly`] for a prepared statement.
    pub async fn answer_prepared(
        &self,
        client: &Arc<Client>,
        prepared: &Prepared,
        params: &[Param],
    ) -> Option<RecordBatch> {
        self.answer(client, prepared.template.as_ref()?, Params::Typed(params), false).await
    }
    pub fn prepare(&self, text: String) -> Result<Prepared> {
        let (statement, params, _) = self.parse(&text, Params::Open)?;
        let template = Template::of(&text);
        let (action, writes_and_returns) = (statement.action(), statement.returns_written_rows());
        Ok(Prepared {
            text,
            action,
            params,
            may_return_rows: action.may_return_rows() || writes_and_returns,
            template,
        })
    }

    /// Infers a type for each parameter whose entry in `oids` is 0, if its context in the statement
    /// determines one.
    pub async fn infer(
        &self,
        client: &Arc<Client>,
        prepared: &Prepared,
        mut oids: Vec<u32>,
    ) -> Result<Vec<u32>> {
        oids.resize(oids.len().max(prepared.params), 0);
        if oids.contains(&0) {
            self.engine.refresh().await?;
            client
                .authorize(prepared.action)
                .inspect_err(|error| prepared.log_failure(client, error))?;
            let (statement, _, _memory) = self.parse(&prepared.text, Params::Open)?;
            let planner = self.planner(client, &mut *client.transaction.lock().await)?;
            let mut binder = planner.binder();
            let known =
                |&oid: &u32| Type::of_oid(oid).filter(|ty| !matches!(ty, Type::Text | Type::Char));
            (binder.params, binder.is_describing) = (oids.iter().map(known).collect(), true);
            // An error is ignored here, because describing or running the statement will report it.
            let _ = match statement {
                Statement::Query(query)
                | Statement::Cursor(CursorStatement::Declare { query, .. })
                | Statement::CopyOut { query, .. }
                | Statement::CopyToFile { query, .. } => {
                    binder.statement(&query, client.presentation()).map(drop)
                }
                Statement::CreateTable { create, .. } => {
                    create.query.map_or(Ok(()), |query| binder.table_of(&query).map(drop))
                }
                Statement::Insert(_) | Statement::Change(_) => {
                    write::bind(&planner, &mut binder, &statement).map(drop)
                }
                _ => Ok(()),
            };
            for index in
                binder.oid_params.into_iter().filter(|&index| oids[index] == 0).collect::<Vec<_>>()
            {
                let is_array =
                    binder.params[index].as_ref().is_some_and(|ty| ty.element().is_some());
                oids[index] =
                    if is_array { postgres::Type::OID_ARRAY } else { postgres::Type::OID }.oid();
            }
            for (oid, ty) in oids.iter_mut().zip(binder.params).filter(|(oid, _)| **oid == 0) {
                *oid = ty.map_or(0, |ty| ty.wire_type().oid());
            }
        }
        Ok(oids)
    }

    /// Returns the columns of the statement's result, or `None` if it returns no rows or only a row
    /// count.
    pub async fn describe(
        &self,
        client: &Arc<Client>,
        prepared: &Prepared,
        oids: &[u32],
    ) -> Result<Option<SchemaRef>> {
        loop {
            let described = self.try_to_describe(client, prepared, oids).await;
            let mut transaction = client.transaction.lock().await;
            if described.is_ok() || !self.look_up_past(client, &mut transaction).await? {
                transaction.past = Arc::default();
                return described.inspect_err(|error| prepared.log_failure(client, error));
            }
        }
    }

    async fn try_to_describe(
        &self,
        client: &Arc<Client>,
        prepared: &Prepared,
        oids: &[u32],
    ) -> Result<Option<SchemaRef>> {
        let engine = &self.engine;
        engine.refresh().await?;
        client.authorize(prepared.action)?;
        let nulls: Vec<_> = oids.iter().map(|&oid| Param { text: None, oid }).collect();
        let params = if prepared.action.is_query() || prepared.action.changes_rows() {
            Params::Typed(&nulls)
        } else {
            Params::Open
        };
        let (statement, _, _memory) = self.parse(&prepared.text, params)?;
        Ok(Some(match statement {
            Statement::Query(query) => {
                let planner = self.planner(client, &mut *client.transaction.lock().await)?;
                let mut binder = planner.binder();
                binder.is_describing = true;
                binder.statement(&query, client.presentation())?.schema
            }
            Statement::Insert(_) | Statement::Change(_) => {
                let planner = self.planner(client, &mut *client.transaction.lock().await)?;
                let mut binder = planner.binder();
                binder.is_describing = true;
                let columns = write::bind(&planner, &mut binder, &statement)?;
                return Ok(statement.returns_written_rows().then_some(columns));
            }
            Statement::Cursor(CursorStatement::Fetch { name, is_move: false, .. }) => {
                return Ok(client.cursor_columns(&name));
            }
            Statement::Execute(execution) => {
                let own = client.connection.lock().prepared(&execution.name)?;
                return Box::pin(self.describe(
                    client,
                    &self.prepare(own.text.clone())?,
                    &own.oids,
                ))
                .await;
            }
            Statement::ShowCreate(..) => rows::schema(define::SHOW_COLUMNS),
            Statement::Client(ClientStatement::Show(name)) => {
                client_statements::show(client, &*client.transaction.lock().await, name.as_deref())?
                    .schema
            }
            Statement::PreviewSource { name, .. } => {
                preview::rows(engine.preview_source(&name, 0).await?)?.schema
            }
            Statement::Token(crate::parser::TokenStatement::Create { .. }) => {
                rows::schema(crate::ddl::users::tokens::COLUMNS)
            }
            Statement::Mirror(crate::parser::MirrorStatement::Preview { .. }) => {
                rows::schema(super::run::mirrors::PREVIEW_COLUMNS)
            }
            Statement::Check(_) => rows::schema(system::CHECK_COLUMNS),
            Statement::Rebalance { .. } => rows::schema(system::REBALANCE_COLUMNS),
            Statement::Replication(ReplicationStatement::Promote(_)) => {
                rows::schema(replications::PROMOTE_COLUMNS)
            }
            Statement::Backup(statement) => {
                return Ok(backups::columns(&statement).map(rows::schema));
            }
            _ => return Ok(None),
        }))
    }
}
