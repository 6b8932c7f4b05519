//! What a statement takes and gives, before it runs.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use keelstore_core::Result;

use crate::client::HeldTables;
use crate::look_up::LookUp;
use crate::parse::{ClientStatement, CopiesStatement, Statement};
use crate::types::Type;
use crate::{
    Action, Client, Param, Params, Sql, client, copies, define, preview, rows, system, write,
};

/// A statement whose syntax is sound. It is planned anew each time that it runs.
pub struct Prepared {
    pub text: String,
    pub action: Action,
    /// How many it takes.
    pub params: usize,
    look_up: Option<LookUp>,
}

impl Prepared {
    /// The whole result, if it is one key's row and is quickly found. It computes next to nothing.
    pub async fn look_up(&self, client: &Client, params: &[Param]) -> Option<RecordBatch> {
        self.look_up.as_ref()?.run(client, &*client.transaction.lock().await, params).await
    }
}

impl Sql {
    pub fn prepare(&self, text: String) -> Result<Prepared> {
        let (statement, params, _) = self.parse(&text, Params::Open)?;
        let look_up =
            if let Statement::Query(query) = &statement { LookUp::of(query) } else { None };
        Ok(Prepared { text, action: statement.action(), params, look_up })
    }

    /// Gives a type to each parameter whose `oids` is 0, where its place in the statement tells one.
    pub async fn infer(
        &self,
        client: &Arc<Client>,
        prepared: &Prepared,
        mut oids: Vec<u32>,
    ) -> Result<Vec<u32>> {
        oids.resize(oids.len().max(prepared.params), 0);
        if oids.contains(&0) {
            self.engine.refresh().await?;
            client.authorize(prepared.action)?;
            let (statement, _, _memory) = self.parse(&prepared.text, Params::Open)?;
            let planner = self.planner(client, HeldTables::new());
            let mut binder = planner.binder();
            let known =
                |&oid: &u32| Type::of_oid(oid).filter(|ty| !matches!(ty, Type::Text | Type::Char));
            (binder.params, binder.is_describing) = (oids.iter().map(known).collect(), true);
            // Describing or running it will report an error.
            let _ = match statement {
                Statement::Query(query)
                | Statement::CopyOut { query, .. }
                | Statement::CopyToFile { query, .. } => {
                    binder.statement(&query, client.presentation()).map(drop)
                }
                other => write::bind(&planner, &mut binder, other),
            };
            for (oid, ty) in oids.iter_mut().zip(binder.params).filter(|(oid, _)| **oid == 0) {
                *oid = ty.map_or(0, |ty| ty.wire_type().oid());
            }
        }
        Ok(oids)
    }

    /// The columns of its result; `None` if it gives no rows, or only their number.
    pub async fn describe(
        &self,
        client: &Arc<Client>,
        prepared: &Prepared,
        oids: &[u32],
    ) -> Result<Option<SchemaRef>> {
        let engine = &self.engine;
        engine.refresh().await?;
        client.authorize(prepared.action)?;
        let nulls: Vec<_> = oids.iter().map(|&oid| Param { text: None, oid }).collect();
        let params = if prepared.action.is_query() { Params::Typed(&nulls) } else { Params::Open };
        let (statement, _, _memory) = self.parse(&prepared.text, params)?;
        Ok(Some(match statement {
            Statement::Query(query) => {
                let planner = self.planner(client, HeldTables::new());
                let mut binder = planner.binder();
                binder.is_describing = true;
                binder.statement(&query, client.presentation())?.schema
            }
            Statement::ShowCreateTable(name) => define::show_table(&*engine.table(&name)?)?.schema,
            Statement::Client(ClientStatement::Show(name)) => {
                client::show(client, &*client.transaction.lock().await, name.as_deref())?.schema
            }
            Statement::PreviewSource { name, .. } => {
                preview::rows(engine.preview_source(&name, 0).await?)?.schema
            }
            Statement::Check(_) => rows::schema(system::CHECK_COLUMNS),
            Statement::Rebalance { .. } => rows::schema(system::REBALANCE_COLUMNS),
            Statement::Copies(CopiesStatement::Promote(_)) => rows::schema(copies::PROMOTE_COLUMNS),
            Statement::Copies(CopiesStatement::BackUp { .. }) => {
                rows::schema(copies::BACKUP_COLUMNS)
            }
            _ => return Ok(None),
        }))
    }
}
