//! `SELECT columns FROM table WHERE key = value`, answered from the key index with no plan.
//!
//! Planning takes many times longer than the lookup itself. A query that is not exactly of this
//! form, and any error, is left to the planner.

use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, Expr, GroupByExpr, Ident, Query, Select, SelectItem, TableFactor,
    TableWithJoins, Value, WildcardAdditionalOptions,
};
use keelstore_core::{Column, ColumnType, Modifier, plain};
use keelstore_formats::postgres::with_declared_type;
use keelstore_formats::{Epoch, Raw, convert};

use crate::client::{Client, Transaction};
use crate::common::action::Action;
use crate::common::presentation::Presentation;
use crate::parser::{Name, Param, identifier, param_number};
use crate::postgres_semantics::types::Type;

/// The longest that a lookup waits. After that it falls back to the planner, so that it is listed
/// in `system.queries` and can be cancelled.
const WAIT_MAX: Duration = Duration::from_millis(50);

pub(crate) struct LookUp {
    table: Name,
    /// Each selected column, with its name in the result. An empty list means all columns.
    columns: Vec<(String, String)>,
    /// Each column in the WHERE, with the value that it must equal.
    terms: Vec<(String, Value)>,
}

fn only_select(query: &Query) -> Option<&Select> {
    let select = query.body.as_select()?;
    let has_more = query.with.is_some()
        || query.order_by.is_some()
        || query.limit_clause.is_some()
        || query.fetch.is_some()
        || !query.locks.is_empty()
        || query.for_clause.is_some()
        || select.distinct.is_some()
        || select.top.is_some()
        || select.into.is_some()
        || !select.lateral_views.is_empty()
        || !select.connect_by.is_empty()
        || select.group_by != GroupByExpr::Expressions(Vec::new(), Vec::new())
        || !(select.cluster_by.is_empty() && select.distribute_by.is_empty())
        || !select.sort_by.is_empty()
        || select.having.is_some()
        || !select.named_window.is_empty()
        || select.qualify.is_some();
    (!has_more).then_some(select)
}

impl LookUp {
    pub fn of(statement: &ast::Statement) -> Option<Self> {
        let ast::Statement::Query(query) = statement else { return None };
        let select = only_select(query)?;
        let [TableWithJoins { relation, joins }] = &select.from[..] else { return None };
        let TableFactor::Table {
            name,
            alias,
            args: None,
            sample: None,
            with_ordinality: false,
            ..
        } = relation
        else {
            return None;
        };
        (joins.is_empty() && alias.as_ref().is_none_or(|it| it.columns.is_empty())).then_some(())?;
        let table = Name::of(name).ok()?;
        let qualifier = alias.as_ref().map_or(table.own.clone(), |alias| identifier(&alias.name));
        let column = |expr: &Expr| match expr {
            Expr::Identifier(name) => Some(identifier(name)),
            Expr::CompoundIdentifier(parts) => match <&[Ident; 2]>::try_from(&parts[..]).ok()? {
                [first, name] if identifier(first) == qualifier => Some(identifier(name)),
                _ => None,
            },
            _ => None,
        };
        let item = |item: &SelectItem| match item {
            SelectItem::UnnamedExpr(expr) => column(expr).map(|name| (name.clone(), name)),
            SelectItem::ExprWithAlias { expr, alias } => Some((column(expr)?, identifier(alias))),
            _ => None,
        };
        let columns = match &select.projection[..] {
            [] => return None,
            [SelectItem::Wildcard(options)] if *options == WildcardAdditionalOptions::default() => {
                Vec::new()
            }
            items => items.iter().map(item).collect::<Option<_>>()?,
        };
        let (mut open, mut terms) = (vec![select.selection.as_ref()?], Vec::new());
        while let Some(term) = open.pop() {
            let Expr::BinaryOp { left, op, right } = term else { return None };
            match (op, &**right) {
                (BinaryOperator::And, _) => open.extend([&**left, &**right]),
                (BinaryOperator::Eq, Expr::Value(it)) => {
                    terms.push((column(left)?, it.value.clone()))
                }
                _ => return None,
            }
        }
        Some(Self { table, columns, terms })
    }

    /// Runs the lookup, or returns `None` to leave the query to the planner. It works only on a
    /// single machine, because a node of a cluster must first refresh its definitions from the
    /// catalog.
    pub async fn run(
        &self,
        client: &Client,
        transaction: &mut Transaction,
        params: &[Param],
    ) -> Option<RecordBatch> {
        transaction.start_statement(client, Action::Query);
        let table = client.search_path(transaction.work.names().ok()?).table(&self.table).ok()?;
        let schema = table.schema();
        if client.engine.world().member.is_some()
            || self.terms.len() != schema.key_columns().len()
            || transaction.work.has_changed(table.id())
            || transaction.work.is_repeatable()
            || transaction.admit(client, Action::Query).is_err()
            || client.authorize(Action::Query).is_err()
        {
            return None;
        }
        let key_column = |&column: &usize| {
            let column = &schema.columns[column];
            let (_, value) = self.terms.iter().find(|(name, _)| *name == column.name)?;
            // The planner pads a CHAR, and refuses a label that an enum lacks.
            (!matches!(column.modifier, Some(Modifier::Char(_) | Modifier::Enum(_))))
                .then_some(())?;
            Some((column.ty.clone(), vec![key_value(value, params, &column.ty)?]))
        };
        let key = schema.key_columns().iter().map(key_column).collect::<Option<_>>()?;
        let columns: Vec<(usize, &String)> = match &self.columns[..] {
            [] => schema.columns.iter().map(|column| &column.name).enumerate().collect(),
            named => {
                let each =
                    named.iter().map(|(name, shown)| Some((schema.column_named(name)?, shown)));
                each.collect::<Option<_>>()?
            }
        };
        let field = |column: &Column, name: &str| {
            let (field, is_postgres) =
                (column.ty.field(name), client.presentation() == Presentation::Postgres);
            match &column.modifier {
                // Only the PostgreSQL port can take these types as their stored text.
                _ if column.ty.is_stored_as_text() && !is_postgres => None,
                Some(Modifier::Char(_)) if !is_postgres => None,
                _ if column.ty.is_stored_as_text() && column.ty != ColumnType::Numeric => None,
                Some(_) if is_postgres => Some(with_declared_type(field, column)),
                _ if column.ty == ColumnType::Numeric => Some(with_declared_type(field, column)),
                _ => Some(field),
            }
        };
        let fields: Vec<_> = columns
            .iter()
            .map(|&(column, name)| field(&schema.columns[column], name))
            .collect::<Option<_>>()?;
        if client.zone().fixed_offset() != Some(0)
            && columns.iter().any(|&(column, _)| {
                Type::from(&schema.columns[column].ty).innermost() == &Type::TimestampTz
            })
        {
            return None;
        }
        let shape = Arc::new(Schema::new(fields));

        let timer = Action::Query.start_timer();
        let pinned = tokio::time::timeout(WAIT_MAX, table.read(Some(key))).await;
        let pinned = pinned.ok().and_then(Result::ok);
        let Some(snapshot) = pinned.as_ref().and_then(|pinned| pinned.own()) else {
            // The query falls back to the planner, which records its latency.
            timer.stop_and_discard();
            return None;
        };
        let Some(found) = snapshot.found.iter().find(|part| part.visible_rows() > 0) else {
            return Some(RecordBatch::new_empty(shape));
        };
        let (found, arrays) = (found.chunk.in_memory()?, columns.iter().zip(shape.fields()));
        let arrays = arrays.map(|(&(c, _), field)| plain(found.column(c), field.data_type()));
        RecordBatch::try_new(shape.clone(), arrays.collect()).ok()
    }
}

/// Converts a literal or a parameter to a key value, but only if that involves no rounding and no
/// other type could be meant.
fn key_value(
    value: &Value,
    params: &[Param],
    ty: &ColumnType,
) -> Option<keelstore_core::Value<'static>> {
    let (text, own) = match value {
        Value::Number(digits, _) => (digits, Some(ColumnType::BigInt)),
        Value::SingleQuotedString(text) => (text, None),
        Value::Placeholder(name) => {
            let param = params.get(param_number(name)?)?;
            let own = if param.oid == 0 { None } else { Some(param.column_type()?) };
            (param.text.as_ref()?, own)
        }
        _ => return None,
    };
    let fits = match ty {
        ColumnType::Text | ColumnType::Uuid => own.is_none_or(|own| own == *ty),
        _ => {
            ty.is_integer() && own.is_none_or(|own| own.is_integer()) && text.parse::<i64>().is_ok()
        }
    };
    let raw = Raw::Text(text.into());
    Some(convert(&raw, ty, Epoch::default()).ok().filter(|_| fits)?.into_owned())
}
