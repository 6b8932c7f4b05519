//! Puts literals in the place of the functions that tell of the client and the server.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Select, SelectItem, Statement,
    Value, VisitMut, VisitorMut,
};
use keelstore_core::{Error, Result};

use crate::Client;
use crate::parse::identifier;

pub(super) fn fill_in(statement: &mut Statement, client: &Client) -> Result<()> {
    statement.visit(&mut Filler(client)).break_value().map_or(Ok(()), Err)
}

struct Filler<'a>(&'a Client);

impl Filler<'_> {
    /// The function's name, and its value.
    fn value(&self, expr: &Expr) -> Option<(String, Result<String>)> {
        let (name, arguments) = match expr {
            Expr::Function(call) => (identifier(call.name.0.last()?.as_ident()?), Some(&call.args)),
            Expr::Identifier(name)
                if name.quote_style.is_none()
                    && name.value.eq_ignore_ascii_case("current_schema") =>
            {
                (identifier(name), None)
            }
            _ => return None,
        };
        let setting = |name: &str| Ok(self.0.settings.lock().get(name)?.1.to_owned());
        let value = match (name.as_str(), arguments) {
            ("version", _) => setting("server_version").map(|it| format!("PostgreSQL {it}")),
            ("current_database" | "current_catalog", _) => Ok("keelstore".to_owned()),
            ("current_schema", _) => Ok("public".to_owned()),
            ("current_user" | "session_user" | "user", _) => {
                Ok(self.0.user_name().unwrap_or("admin").to_owned())
            }
            ("current_setting", Some(FunctionArguments::List(list))) => match list.args.first()? {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(name))) => {
                    setting(&name.value.clone().into_string()?)
                }
                _ => return None,
            },
            _ => return None,
        };
        Some((name, value))
    }
}

impl VisitorMut for Filler<'_> {
    type Break = Error;

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(expr) = item
                && let Some((name, _)) = self.value(expr)
            {
                *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias: Ident::new(name) };
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        match self.value(expr) {
            Some((_, Ok(value))) => *expr = Expr::value(Value::SingleQuotedString(value)),
            Some((_, Err(error))) => return ControlFlow::Break(error),
            None => {}
        }
        // PostgreSQL keeps all its functions there.
        if let Expr::Function(call) = expr
            && let [schema, _] = &call.name.0[..]
            && schema.as_ident().is_some_and(|schema| identifier(schema) == "pg_catalog")
        {
            call.name.0.remove(0);
        }
        ControlFlow::Continue(())
    }
}
