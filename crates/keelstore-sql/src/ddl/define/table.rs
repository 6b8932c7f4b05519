//! Builds a table's definition from CREATE TABLE.

use datafusion::sql::sqlparser::ast::{Expr, FunctionArg, FunctionArgExpr, FunctionArguments};
use keelstore_catalog::{Object, ObjectKind};
use keelstore_core::{
    Column, ColumnDefault, ColumnType, Constraint, Error, Modifier, Result, Sequence,
    TableDefinition, Upsert, Value,
};
use keelstore_engine::Transaction;

use super::options::{id_of, set};
use crate::parser::{
    Constraints, CreateTable, DeclaredColumn, Name, no_such_type, not_enforced, stored_expr,
};
use crate::planner::cells::constant;
use crate::planner::query::Planner;
use std::time::Duration;

const TEXT_BYTES_MAX: usize = 8192;
const CONSTRAINTS_MAX: usize = 256;

/// `queried` has the columns of CREATE TABLE … AS.
pub(crate) async fn table(
    planner: &Planner,
    work: &mut Transaction,
    create: &CreateTable,
    mut queried: Vec<Column>,
) -> Result<TableDefinition> {
    if create.names.len() > queried.len() {
        return Err(keelstore_core::SqlState::SyntaxError
            .error("more columns are named than the query has"));
    }
    queried.iter_mut().zip(&create.names).for_each(|(column, name)| column.name.clone_from(name));
    let mut table = TableDefinition::new(queried);
    table.history = planner.names.client.engine.default_history();
    if let Some(like) = &create.like {
        let like = planner.path().table(like)?;
        table = TableDefinition {
            shards: like.shards(),
            row_security: Default::default(),
            ..like.schema().afresh()
        };
        crate::ddl::indexes::rename_copies(planner.path(), &create.name.own, &mut table);
    }
    for declared in &create.columns {
        table.columns.push(column(planner, work, declared).await?);
    }
    if create.is_temporary {
        table.history = Duration::ZERO;
    }
    constrain(&mut table, &create.name.own, &create.constraints)?;
    for (name, value) in &create.options {
        set(&mut table, name, value)?;
    }
    Ok(table)
}

/// Adds a key, and constraints that are NOT ENFORCED. `name` is the table's own.
pub(super) fn constrain(table: &mut TableDefinition, name: &str, new: &Constraints) -> Result<()> {
    let ids =
        |names: &[String]| names.iter().map(|name| id_of(table, name)).collect::<Result<Vec<_>>>();
    let key = ids(&new.key).map_err(|error| error.at("PRIMARY KEY"))?;
    let whole_key = if key.is_empty() { &table.key } else { &key };
    for names in &new.unique {
        if whole_key.is_empty()
            || !ids(names).map(|ids| whole_key.iter().all(|id| ids.contains(id)))?
        {
            return Err(not_enforced(&format!("UNIQUE ({})", names.join(", "))));
        }
    }
    if !key.is_empty() {
        if !table.key.is_empty() {
            return Err(Error::invalid(
                "the key cannot be altered; build a new table and SWAP them",
            ));
        }
        let merges = table.columns.iter().any(|column| column.merge.is_some());
        (table.key, table.nulls_not_distinct) = (key, new.nulls_not_distinct);
        table.upsert = if merges { Upsert::Partial } else { Upsert::Full };
    }
    for (given, text) in &new.unenforced {
        let is_free = |name: &String| table.constraints.iter().all(|it| it.name != *name);
        let name = given
            .clone()
            .or_else(|| (1..).map(|number| format!("{name}_constraint{number}")).find(is_free))
            .unwrap_or_default();
        if !is_free(&name) {
            return Err(Error::already_exists("constraint", &name));
        } else if table.constraints.len() == CONSTRAINTS_MAX
            || name.len() + text.len() > TEXT_BYTES_MAX
        {
            return Err(Error::past_limit(format!(
                "a table takes {CONSTRAINTS_MAX} constraints of up to 8 KiB"
            )));
        }
        table.constraints.push(Constraint { name, text: text.clone() });
    }
    Ok(())
}

/// Returns the modifier for a column of the named enum.
pub(super) fn enum_named(
    planner: &Planner,
    work: &mut Transaction,
    name: &Name,
) -> Result<Modifier> {
    let own = planner.path().enum_type(name).ok_or_else(|| no_such_type(name))?;
    // The commit then fails if the type has changed, so that no column misses a new label.
    if let Some(object) = planner.path().defined.objects.get(ObjectKind::Enum, &own.name) {
        work.set_object(ObjectKind::Enum, &own.name, Some(object.clone()))?;
    }
    Ok(Modifier::Enum(own))
}

pub(super) async fn column(
    planner: &Planner,
    work: &mut Transaction,
    declared: &DeclaredColumn,
) -> Result<Column> {
    let mut column = declared.column.clone();
    if let Some(name) = &declared.user_type {
        let place = format!("column {:?}", column.name);
        column.modifier = Some(enum_named(planner, work, name).map_err(|error| error.at(place))?);
    }
    if let Some(expr) = &declared.default {
        column.default = default(planner, work, &column, expr).await?;
    }
    Ok(column)
}

pub(super) async fn default(
    planner: &Planner,
    work: &mut Transaction,
    column: &Column,
    expr: &Expr,
) -> Result<Option<ColumnDefault>> {
    let (text, place) = (expr.to_string(), format!("the DEFAULT of column {:?}", column.name));
    let spelled = text.to_lowercase();
    let is_today = spelled == "current_date" && column.ty == ColumnType::Date;
    if is_today || ["now()", "current_timestamp", "current_timestamp()"].contains(&spelled.as_str())
    {
        return Ok(Some(ColumnDefault::Now));
    } else if let Some(name) = sequence_in(expr) {
        return take_sequence(planner, work, &name)
            .map(|it| Some(ColumnDefault::Serial(it)))
            .map_err(|error| error.at(place));
    }
    let evaluated = async {
        Ok::<_, Error>(match (constant(planner, expr, &column.ty).await?, &column.modifier) {
            (Some(Value::Null), _) => None,
            (Some(value), Some(modifier)) => Some(ColumnDefault::Constant(modifier.apply(value)?)),
            (Some(value), None) => Some(ColumnDefault::Constant(value)),
            (None, _) if text.len() > TEXT_BYTES_MAX => {
                return Err(Error::past_limit("it is past the limit of 8 KiB"));
            }
            (None, _) => stored_expr(&text).map(|_| Some(ColumnDefault::Expression(text)))?,
        })
    };
    evaluated.await.map_err(|error| error.at(place))
}

/// Returns the argument of `nextval('name')` or `nextval('name'::regclass)`.
fn sequence_in(expr: &Expr) -> Option<String> {
    let Expr::Function(call) = expr else { return None };
    let FunctionArguments::List(list) = &call.args else { return None };
    let [FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))] = &list.args[..] else {
        return None;
    };
    let argument = if let Expr::Cast { expr, .. } = argument { expr } else { argument };
    let Expr::Value(name) = argument else { return None };
    name.value
        .clone()
        .into_string()
        .filter(|_| Name::of(&call.name).is_ok_and(|it| it.own == "nextval"))
}

/// Makes a sequence a part of a column, so that backups and replica tables have it too.
fn take_sequence(planner: &Planner, work: &mut Transaction, text: &str) -> Result<Sequence> {
    let names = work.names()?;
    let sequence = |stored: &str| names.objects.get(ObjectKind::Sequence, stored);
    let stored = planner.path().find(&Name::of_text(text)?, |stored| sequence(stored).is_some());
    match stored.as_deref().and_then(|stored| Some((stored, sequence(stored)?))) {
        Some((stored, Object::Sequence(own))) => {
            let record = keelstore_catalog::Securable::Sequence(stored.to_owned());
            planner.names.access.require_owner_of(&record, &format!("sequence {stored:?}"))?;
            work.forget_privileges(&record)?;
            work.set_object(ObjectKind::Sequence, stored, None).map(|()| *own)
        }
        _ => Err(Error::invalid(format!(
            "sequence {text:?} does not exist, or another column has it; a sequence serves one column"
        ))),
    }
}
