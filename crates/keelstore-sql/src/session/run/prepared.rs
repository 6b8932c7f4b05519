//! SQL's PREPARE and EXECUTE. As in the protocol, a prepared statement is its text, and is planned each
//! time it runs.

use std::sync::Arc;

use arrow::array::AsArray;
use datafusion::sql::sqlparser::ast::{CastKind, DataType, Expr};
use keelstore_core::{ColumnType, Result, SqlState};

use crate::client::{Client, PreparedText};
use crate::parser::{Execution, Param, Preparation, stored_expr};
use crate::planner::cells::evaluate;
use crate::postgres_semantics::types::Type;
use crate::session::Sql;

impl Sql {
    pub(super) async fn prepare_in_sql(
        &self,
        client: &Arc<Client>,
        Preparation { name, types, text }: Preparation,
    ) -> Result<()> {
        client.require_connection("PREPARE")?;
        let planner = self.planner(client, &mut *client.transaction.lock().await)?;
        let oid = |ty| Ok(planner.binder().type_named(ty)?.wire_type().oid());
        let (oids, prepared) = (types.iter().map(oid).collect::<Result<_>>()?, self.prepare(text)?);
        client.authorize(prepared.action)?;
        let oids = self.infer(client, &prepared, oids).await?;
        self.describe(client, &prepared, &oids).await?;
        client.connection.lock().prepare(name, PreparedText { text: prepared.text, oids })
    }

    /// Returns the statement that EXECUTE names, and the values of its parameters.
    pub(super) async fn to_execute(
        &self,
        client: &Arc<Client>,
        Execution { name, arguments }: Execution,
    ) -> Result<(Arc<PreparedText>, Vec<Param>)> {
        let prepared = client.connection.lock().prepared(&name)?;
        let (wanted, given) = (prepared.oids.len(), arguments.len());
        if wanted != given {
            return Err(SqlState::SyntaxError.error(format!(
                "statement {name:?} takes {wanted} parameters, and {given} were given"
            )));
        }
        let (planner, mut params) =
            (self.planner(client, &mut *client.transaction.lock().await)?, Vec::new());
        for (value, &oid) in arguments.into_iter().zip(&prepared.oids) {
            let ty = Type::of_oid(oid)
                .filter(|ty| *ty != Type::Char)
                .map(|ty| stored_expr(&format!("NULL::{ty}")))
                .transpose()?;
            let data_type = if let Some(Expr::Cast { data_type, .. }) = ty {
                data_type
            } else {
                DataType::Text
            };
            let typed = Expr::Cast {
                kind: CastKind::Cast,
                expr: Box::new(value),
                data_type,
                array: false,
                format: None,
            };
            let plan = planner.binder().cells(&[(&typed, &ColumnType::Text)])?;
            let text = evaluate(&planner, plan).await?[0]
                .as_string_view()
                .iter()
                .flatten()
                .next()
                .map(str::to_owned);
            params.push(Param { text, oid });
        }
        Ok((prepared, params))
    }
}
