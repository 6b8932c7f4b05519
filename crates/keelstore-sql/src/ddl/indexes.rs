//! Creates, drops and shows secondary indexes. An index is a part of its table's definition.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::execution::SessionState;
use datafusion::sql::sqlparser::ast::{Expr, Ident, visit_expressions};
use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{
    Column, ColumnType, Error, IndexDefinition, IndexExpression, IndexPart, IndexSource, Result,
    SqlState, TableDefinition,
};
use keelstore_engine::{Table, Transaction};

use crate::client::SearchPath;
use crate::parser::{CreateIndex, DeclaredPart, IndexStatement, Name, identifier, stored_expr};
use crate::planner::index_keys::bind_key;
use crate::planner::query::Planner;
use crate::postgres_semantics::types::Type;

/// The definition is in every checkpoint.
const EXPRESSION_BYTES_MAX: usize = 4096;

pub(crate) async fn run(
    planner: &Planner,
    work: &mut Transaction,
    statement: IndexStatement,
) -> Result<()> {
    let (names, table, if_exists) = match statement {
        IndexStatement::Create(declared) => return create(planner, work, declared).await,
        IndexStatement::Drop { names, table, if_exists } => (names, table, if_exists),
    };
    for name in names {
        let path = SearchPath { defined: work.names()?, ..planner.path().clone() };
        let owners = match &table {
            Some(table) => Vec::from_iter(Some(path.table(table)?).filter(|it| has(it, &name.own))),
            None => path
                .searched(&name)
                .map(|it| owners(&path, it, &name.own))
                .find(|it| !it.is_empty())
                .unwrap_or_default(),
        };
        match &owners[..] {
            [] if let Some(table) = name.own.strip_suffix("_pkey")
                && path
                    .table(&Name { own: table.to_owned(), ..name.clone() })
                    .is_ok_and(|it| it.schema().is_keyed()) =>
            {
                return Err(SqlState::DependentObjectsStillExist.error(format!(
                    "index {:?} is the primary key of table {table:?}, and cannot be dropped",
                    name.own
                )));
            }
            [] if if_exists => {}
            [] => return Err(path.missing(&name, "index").with_state(SqlState::UndefinedObject)),
            [owner] => {
                planner.names.access.require_owner(owner.name())?;
                let mut definition = owner.schema().definition().clone();
                definition.indexes.retain(|index| index.name != name.own);
                work.alter_table(owner, definition).await?;
            }
            [a, b, ..] => {
                let (own, a, b) = (&name.own, a.name(), b.name());
                return Err(Error::invalid(format!(
                    "tables {a:?} and {b:?} both have an index {own:?}; add ON and the table's name"
                )));
            }
        }
    }
    Ok(())
}

fn has(table: &Table, index: &str) -> bool {
    table.schema().indexes.iter().any(|it| it.name == index)
}

/// The tables of a schema that have an index of this name.
fn owners(path: &SearchPath, schema: &str, index: &str) -> Vec<Arc<Table>> {
    let (defined, stored) = (&path.defined, path.within(schema, index));
    let Some(schema) = stored.as_deref().map(|stored| defined.objects.split(stored).0) else {
        return Vec::new();
    };
    let all = defined.tables.values().chain(defined.temporary.values());
    all.filter(|it| has(it, index) && defined.objects.split(it.name()).0 == schema)
        .cloned()
        .collect()
}

async fn create(planner: &Planner, work: &mut Transaction, declared: CreateIndex) -> Result<()> {
    let (path, session) = (planner.path(), &planner.names.statement.session);
    if path
        .relation(&declared.table, "table")
        .is_ok_and(|it| path.defined.live_views.contains_key(&it))
    {
        return Err(SqlState::WrongObjectType.error("a live view takes no index; it is kept in the order of its GROUP BY, so put the columns that you filter on first"));
    }
    let table = path.table(&declared.table)?;
    let mut definition = table.schema().definition().clone();
    let parts = declared.parts.iter().map(|it| part(&definition, it, declared.is_of_elements));
    let parts = parts.collect::<Result<Vec<_>>>()?;

    let (schema, own) = path.defined.objects.split(table.name());
    let is_taken = |name: &str| {
        let named = Name { schema: Some(schema.to_owned()), own: name.to_owned() };
        path.relation(&named, "").is_ok()
            || name == format!("{own}_pkey")
            || !owners(path, schema, name).is_empty()
    };
    let name = match declared.name {
        Some(name) if is_taken(&name) && declared.if_not_exists => return Ok(()),
        Some(name) if is_taken(&name) => {
            return Err(
                Error::already_exists("relation", &name).with_state(SqlState::DuplicateTable)
            );
        }
        Some(name) if name.len() > NAME_BYTES_MAX => {
            return Err(Error::invalid(format!("a name has 1 to {NAME_BYTES_MAX} bytes")));
        }
        Some(name) => name,
        None => free_name(own, &definition, &parts, is_taken),
    };
    definition.indexes.push(IndexDefinition {
        name,
        parts,
        is_of_elements: declared.is_of_elements,
    });
    check(session, &definition)?;
    work.alter_table(&table, definition).await
}

/// Makes a name for an index of the table `own`.
fn free_name(
    own: &str,
    table: &TableDefinition,
    parts: &[IndexPart],
    is_taken: impl Fn(&str) -> bool,
) -> String {
    let word = |part: &IndexPart| match &part.source {
        IndexSource::Column(id) => {
            table.columns[table.place_of(*id).expect("it was bound")].name.clone()
        }
        IndexSource::Expression(expression) => word_for(&expression.text),
    };
    let start =
        [own.to_owned()].into_iter().chain(parts.iter().map(word)).collect::<Vec<_>>().join("_");
    let start = &start[..start.floor_char_boundary(NAME_BYTES_MAX - 16)];
    let numbered = (1..).map(|number| format!("{start}_idx{number}"));
    [format!("{start}_idx")]
        .into_iter()
        .chain(numbered)
        .find(|it| !is_taken(it))
        .expect("some name is free")
}

/// Gives new names to the indexes that the table `own` has copied with LIKE.
pub(crate) fn rename_copies(path: &SearchPath, own: &str, table: &mut TableDefinition) {
    for nth in 0..table.indexes.len() {
        let is_taken = |name: &str| {
            let mut others = path.defined.tables.values().chain(path.defined.temporary.values());
            table.indexes[..nth].iter().any(|it| it.name == name) || others.any(|it| has(it, name))
        };
        table.indexes[nth].name = free_name(own, table, &table.indexes[nth].parts, is_taken);
    }
}

fn unparenthesized(mut expr: &Expr) -> &Expr {
    while let Expr::Nested(inner) = expr {
        expr = inner;
    }
    expr
}

/// What a part adds to the name of an index that was given none.
fn word_for(text: &str) -> String {
    match stored_expr(text).as_ref().map(unparenthesized) {
        Ok(Expr::Identifier(name)) => identifier(name),
        Ok(Expr::Function(call)) if let Ok(name) = Name::of(&call.name) => name.own,
        _ => "expr".to_owned(),
    }
}

/// The names in an expression that are the table's columns.
fn columns_in<'a>(expr: &Expr, table: &'a TableDefinition) -> Vec<&'a Column> {
    let mut found = Vec::<&Column>::new();
    let _ = visit_expressions(expr, |node| {
        if let Expr::Identifier(name) = node
            && let Some(column) = table.columns.iter().find(|it| it.name == identifier(name))
            && !found.iter().any(|it| it.id == column.id)
        {
            found.push(column);
        }
        ControlFlow::<()>::Continue(())
    });
    found
}

/// Whether SQL compares these values as their stored cells compare. An enum's labels only tell equality.
fn compares_as_stored(ty: &ColumnType, own: &Type) -> bool {
    !ty.is_stored_as_text() && (!own.needs_key() || matches!(own, Type::Enum(_)))
}

fn part(
    table: &TableDefinition,
    declared: &DeclaredPart,
    is_of_elements: bool,
) -> Result<IndexPart> {
    let DeclaredPart { text, is_descending, has_nulls_first } = declared;
    let expr = stored_expr(text)?;
    let named = |name: &Ident| {
        table.id_of(&identifier(name)).map(|id| table.columns.iter().find(|it| it.id == id))
    };
    let column =
        if let Expr::Identifier(name) = unparenthesized(&expr) { named(name)? } else { None };
    let source = match column {
        Some(column)
            if is_of_elements || compares_as_stored(&column.ty, &Type::of_column(column)) =>
        {
            IndexSource::Column(column.id)
        }
        _ if text.len() > EXPRESSION_BYTES_MAX => {
            return Err(Error::past_limit("an index's expression is past the limit of 4 KiB"));
        }
        _ => {
            let inputs = columns_in(&expr, table).into_iter().map(|it| (it.name.clone(), it.id));
            IndexSource::Expression(IndexExpression {
                text: text.clone(),
                inputs: inputs.collect(),
            })
        }
    };
    Ok(IndexPart { source, is_descending: *is_descending, has_nulls_first: *has_nulls_first })
}

/// Fails unless every index can be built for a table with this definition.
pub(super) fn check(session: &SessionState, table: &TableDefinition) -> Result<()> {
    for index in &table.indexes {
        let place = |mut error: Error| {
            error.position = None;
            error.at(format_args!("index {:?}", index.name))
        };
        if index.is_of_elements {
            let column = match index.parts[..] {
                [IndexPart { source: IndexSource::Column(id), .. }] => {
                    table.columns.iter().find(|it| it.id == id)
                }
                _ => None,
            };
            let fits = |it: &Column| {
                it.ty != *it.ty.scalar()
                    && compares_as_stored(it.ty.scalar(), Type::of_column(it).innermost())
            };
            if !column.is_some_and(fits) {
                return Err(place(Error::unsupported(
                    "gin takes one column, an array of any type but NUMERIC, CHAR, TIME, INTERVAL and JSON; \
                     for JSON, index an expression such as (attrs ->> 'sku')",
                )));
            }
        }
        for part in &index.parts {
            if let IndexSource::Expression(expression) = &part.source {
                bind_key(session, table, expression).map_err(place)?;
                if expression.inputs.is_empty() {
                    return Err(place(Error::invalid("its expression must read a column")));
                }
            }
        }
    }
    Ok(())
}
