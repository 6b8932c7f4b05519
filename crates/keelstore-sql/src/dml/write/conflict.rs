//! INSERT … ON CONFLICT. The table's upsert rules decide what happens on a conflict, so the clause
//! changes nothing. It is accepted only if it describes what those rules do.

use datafusion::sql::sqlparser::ast::{
    AssignmentTarget, ConflictTarget, DoUpdate, Expr, FunctionArg, FunctionArgExpr,
    FunctionArguments, OnConflict, OnConflictAction, OnInsert,
};
use keelstore_core::{Draft, Error, Given, Late, MergeRule, Result, Schema, Upsert, Violation};
use keelstore_engine::Table;

use super::{columns_named, targets};
use crate::parser::identifier;

fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::unsupported(format!(
        "this ON CONFLICT is not supported: {cause}. Without it, INSERT upserts by the table's rules"
    ))
}

/// Checks that the clause agrees with the table's rules. `own` is the table's name in its schema, and
/// `given` lists the columns that the INSERT supplies. For DO UPDATE, returns those of them that must not contain NULL.
pub(super) fn check(
    (table, own): (&Table, &str),
    alias: Option<&str>,
    given: &[usize],
    clause: &OnInsert,
) -> Result<Option<Vec<usize>>> {
    let OnInsert::OnConflict(OnConflict { conflict_target, action }) = clause else {
        return Err(Error::unsupported("ON DUPLICATE KEY is not supported"));
    };
    let (schema, key) = (table.schema(), table.schema().key_columns());
    let is_key = match conflict_target {
        None => schema.is_keyed() || *action == OnConflictAction::DoNothing,
        Some(ConflictTarget::OnConstraint(name)) => {
            let name = name.0.last().and_then(|name| name.as_ident()).map(identifier);
            schema.is_keyed() && name == Some(format!("{own}_pkey"))
        }
        Some(ConflictTarget::Columns(names)) => {
            let named = columns_named(table, names.iter().map(identifier))?;
            named.len() == key.len() && named.iter().all(|column| key.contains(column))
        }
    };
    let keeps_rows =
        matches!(schema.upsert, Upsert::None | Upsert::First) || schema.columns.len() == key.len();
    match action {
        _ if !is_key => Err(refusal("rows conflict only on the whole PRIMARY KEY")),
        OnConflictAction::DoNothing if keeps_rows => Ok(None),
        OnConflictAction::DoNothing => {
            Err(refusal("DO NOTHING is what a table with upsert = 'first' does"))
        }
        OnConflictAction::DoUpdate(_) if schema.upsert == Upsert::First => {
            Err(refusal("a table with upsert = 'first' does nothing"))
        }
        OnConflictAction::DoUpdate(update) => {
            check_update(table, alias.unwrap_or(own), given, update).map(Some)
        }
    }
}

/// Returns the SQL expressions that are equivalent to a merge rule, the preferred one first.
fn spellings(rule: MergeRule, new: &str, old: &str) -> Vec<String> {
    let call = |name| vec![format!("{name}({old}, {new})"), format!("{name}({new}, {old})")];
    match rule {
        MergeRule::Last => vec![new.to_owned()],
        MergeRule::LastNonNull => vec![format!("coalesce({new}, {old})"), new.to_owned()],
        MergeRule::First => vec![format!("coalesce({old}, {new})")],
        MergeRule::Sum => [old, &format!("coalesce({old}, 0)")]
            .iter()
            .flat_map(|old| [format!("{old} + {new}"), format!("{new} + {old}")])
            .collect(),
        MergeRule::Min => call("least"),
        MergeRule::Max => call("greatest"),
        MergeRule::Append => vec![format!("{old} || {new}")],
        MergeRule::Union | MergeRule::Hll => Vec::new(),
    }
}

fn check_update(
    table: &Table,
    own: &str,
    given: &[usize],
    update: &DoUpdate,
) -> Result<Vec<usize>> {
    let schema = table.schema();
    let names = |column: usize| {
        let name = &schema.columns[column].name;
        (format!("excluded.{name}"), format!("{own}.{name}"))
    };
    let filter = update.selection.as_ref().map(spelled);
    match schema.version_column().map(names) {
        None if filter.is_none() => {}
        None => return Err(refusal("the table has no version, so it takes no WHERE")),
        Some(_) if schema.upsert == Upsert::Partial && schema.late == Late::Merge => {
            return Err(refusal("the table merges late rows cell by cell, which SET cannot say"));
        }
        Some((new, old)) => {
            let forms = [format!("{new} >= {old}"), format!("{old} <= {new}")];
            if !filter.is_some_and(|filter| forms.contains(&filter)) {
                return Err(refusal(format!("the table drops late rows; add WHERE {}", forms[0])));
            }
        }
    }
    let assigned = update.assignments.iter().map(|assignment| match &assignment.target {
        AssignmentTarget::ColumnName(name) => Ok(name),
        AssignmentTarget::Tuple(_) => Err(refusal("SET takes one column at a time")),
    });
    let assigned = targets(table, assigned.collect::<Result<Vec<_>>>()?.into_iter())?;
    let mut refuses_null = Vec::new();
    for (index, column) in schema.columns.iter().enumerate() {
        let rule = if schema.identifies(index) { MergeRule::Last } else { schema.rule(index) };
        let ((new, old), name) = (names(index), &column.name);
        let forms = spellings(rule, &new, &old);
        let value = assigned.iter().position(|&own| own == index);
        let value = value.map(|nth| spelled(&update.assignments[nth].value));
        let is_changed = schema.upsert == Upsert::Full || given.contains(&index);
        match (value, forms.first()) {
            (None, _) if !is_changed || schema.key_columns().contains(&index) => {}
            (Some(_), _) if !is_changed => {
                return Err(refusal(format!("the table leaves {name:?} alone if INSERT lacks it")));
            }
            (Some(value), _) if forms.contains(&value) => {
                refuses_null.extend(
                    (rule == MergeRule::Sum || rule == MergeRule::LastNonNull && value == new)
                        .then_some(index),
                );
            }
            (_, Some(form)) => return Err(refusal(format!("the table does SET {name} = {form}"))),
            (_, None) => return Err(refusal(format!("SET cannot say what MERGE {rule} does"))),
        }
    }
    Ok(refuses_null)
}

/// Formats an expression for comparison: with its names case-folded, and without outer parentheses.
fn spelled(expr: &Expr) -> String {
    match expr {
        Expr::Nested(inner) => spelled(inner),
        Expr::CompoundIdentifier(parts) => {
            parts.iter().map(identifier).collect::<Vec<_>>().join(".")
        }
        Expr::Value(value) => value.to_string(),
        Expr::BinaryOp { left, op, right } => format!("{} {op} {}", spelled(left), spelled(right)),
        Expr::Function(call) => {
            let FunctionArguments::List(list) = &call.args else { return "?".to_owned() };
            let argument = |argument: &FunctionArg| match argument {
                FunctionArg::Unnamed(FunctionArgExpr::Expr(expr)) => spelled(expr),
                _ => "?".to_owned(),
            };
            let arguments: Vec<_> = list.args.iter().map(argument).collect();
            format!("{}({})", call.name.to_string().to_lowercase(), arguments.join(", "))
        }
        _ => "?".to_owned(),
    }
}

/// Finds the first cell of each column that DO UPDATE would treat differently from the table's
/// rules.
pub(super) fn differences(
    schema: &Schema,
    draft: &Draft,
    refuses_null: &[usize],
) -> Vec<Violation> {
    let first = |(column, given): (usize, &Option<Given>)| {
        let (given, name) = (given.as_ref()?, &schema.columns[column].name);
        let differs = |&event: &usize| match given.is_present(event) {
            true => given.values.is_null(event) && refuses_null.contains(&column),
            false => schema.upsert == Upsert::Partial && !schema.identifies(column),
        };
        let event = (0..given.values.len()).find(differs)?;
        let cell = if given.is_present(event) { "NULL" } else { "DEFAULT" };
        let cause = format!("ON CONFLICT would store this {cell}, and the table would skip it");
        Some(Violation::new(event, format!("column {name:?}: {cause}")))
    };
    draft.columns.iter().enumerate().filter_map(first).collect()
}
