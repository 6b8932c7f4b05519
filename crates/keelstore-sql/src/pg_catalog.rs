//! The schemas `pg_catalog` and `information_schema`, through which tools list what exists.
//!
//! Tools ask with correlated subqueries, casts to `regclass` and functions that return sets, which
//! DataFusion does not plan. So `fill` puts the definitions into an SQLite database in memory, and
//! a query that names nothing else is `translate`d for it. Any other query sees them as plain tables.

mod fill;
mod functions;
mod provider;
mod translate;

use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use datafusion::sql::sqlparser::ast::{Expr, Query, Statement, TableFactor, Visit, Visitor};
use keelstore_core::{ColumnBuilder, Error, Result};
use keelstore_formats::{Epoch, Raw, convert};
use rusqlite::limits::Limit;
use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, params_from_iter};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::ended;
use crate::names::Names;
use crate::parse::identifier;
use fill::Objects;
pub(crate) use provider::schemas;
use translate::{Translated, Ty};

const TIME_MAX: Duration = Duration::from_secs(10);
const RESULT_BYTES_MAX: usize = 64 << 20;
const VALUE_BYTES_MAX: i32 = 256 << 10;

/// SQLite's memory is outside the budget, so few queries run at once.
static TURNS: Semaphore = Semaphore::const_new(2);

/// Whether a statement asks of `pg_catalog`, and of no user's table.
pub(crate) fn is_asked(statement: &Statement, names: &Names) -> bool {
    let mut search = Search { names, defined: HashSet::new(), is_found: false };
    matches!(statement, Statement::Query(_))
        && statement.visit(&mut search).is_continue()
        && search.is_found
}

struct Search<'a> {
    names: &'a Names,
    /// By WITH.
    defined: HashSet<String>,
    is_found: bool,
}

impl Visitor for Search<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let with = query.with.iter().flat_map(|with| &with.cte_tables);
        self.defined.extend(with.map(|defined| identifier(&defined.alias.name)));
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        use datafusion::catalog::SchemaProvider;
        let TableFactor::Table { name, args, .. } = factor else {
            return ControlFlow::Continue(());
        };
        match translate::qualified(name) {
            (_, name) if args.is_some() && name == "changes" => return ControlFlow::Break(()),
            (None, _) if args.is_some() => {}
            (None, name) if self.defined.contains(&name) => {}
            (None, name) if name.starts_with("pg_") && !self.names.table_exist(&name) => {
                self.is_found = true;
            }
            (Some(schema), _) if schema == "pg_catalog" => self.is_found = true,
            (Some(schema), _) if schema == "information_schema" => {}
            _ => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<()> {
        self.is_found |= translate::needs_the_catalog(expr);
        ControlFlow::Continue(())
    }
}

pub(crate) async fn query(names: &Names, statement: &Statement) -> Result<RecordBatch> {
    let Statement::Query(query) = statement else { return Err(Error::bug("it is no query")) };
    run(names, translate::query(query)?).await
}

async fn run(names: &Names, translated: Translated) -> Result<RecordBatch> {
    let (relations, client) = (names.relations().await, names.client.clone());
    let dropped = CancellationToken::new();
    let _guard = dropped.clone().drop_guard();
    let turn = TURNS.acquire().await;
    let work = move || {
        let _turn = turn;
        let (mut database, objects) = fill::database(&client, &relations)?;
        let deadline = Instant::now() + TIME_MAX;
        let must_stop = move || dropped.is_cancelled() || Instant::now() > deadline;
        database.progress_handler(100, Some(must_stop)).map_err(failed)?;
        database.set_limit(Limit::SQLITE_LIMIT_LENGTH, VALUE_BYTES_MAX).map_err(failed)?;
        database.set_limit(Limit::SQLITE_LIMIT_COLUMN, 256).map_err(failed)?;
        read(&database, &objects, &translated)
    };
    ended(tokio::task::spawn_blocking(work).await)
}

fn failed(error: rusqlite::Error) -> Error {
    if error.sqlite_error_code() == Some(ErrorCode::OperationInterrupted) {
        return Error::too_large("a query of pg_catalog is past the limit of 10 seconds");
    }
    let message = match error {
        rusqlite::Error::SqlInputError { msg, .. } => msg,
        other => other.to_string(),
    };
    match message.split_once(": ") {
        Some(("no such table", name)) => Error::not_found("table", name),
        Some(("no such column", name)) => Error::not_found("column", name),
        _ => Error::invalid(message),
    }
}

fn read(database: &Connection, objects: &Objects, query: &Translated) -> Result<RecordBatch> {
    let mut statement = database.prepare(&query.sql).map_err(failed)?;
    let names: Vec<_> = statement.column_names().map(str::to_owned).collect();
    let types = query.types(&names);
    let shown: Vec<_> = types.iter().map(Ty::shown).collect();
    let mut columns: Vec<_> = shown.iter().map(ColumnBuilder::new).collect();
    let texts = params_from_iter(&query.texts[..statement.parameter_count()]);
    let (mut rows, mut bytes) = (statement.query(texts).map_err(failed)?, 0);
    while let Some(row) = rows.next().map_err(failed)? {
        for (index, column) in columns.iter_mut().enumerate() {
            let raw = match (row.get_ref(index).map_err(failed)?, &types[index]) {
                (ValueRef::Null, _) => Raw::Null,
                (ValueRef::Integer(oid), Ty::Object) => Raw::Text(objects.name(oid).into()),
                (ValueRef::Integer(number), _) => Raw::Number(number.to_string().into()),
                (ValueRef::Real(number), _) => Raw::Number(number.to_string().into()),
                (ValueRef::Text(text) | ValueRef::Blob(text), _) => {
                    bytes += text.len();
                    Raw::Text(String::from_utf8_lossy(text))
                }
            };
            column.push(&convert(&raw, &shown[index], Epoch::Millis).map_err(Error::invalid)?);
            bytes += 16;
        }
        if bytes > RESULT_BYTES_MAX {
            return Err(Error::too_large("a result of pg_catalog is past the limit of 64 MiB"));
        }
    }
    // SQLite tells two columns of one name apart by a colon and a number.
    let field = |(name, ty): (&String, &keelstore_core::ColumnType)| {
        let repeated = name.rsplit_once(':').filter(|(_, number)| number.parse::<u32>().is_ok());
        ty.field(repeated.map_or(name, |(name, _)| name))
    };
    let schema = Arc::new(Schema::new(names.iter().zip(&shown).map(field).collect::<Vec<_>>()));
    Ok(RecordBatch::try_new(schema, columns.into_iter().map(|it| it.finish()).collect())?)
}
