//! Binds and runs the queries of one statement, which share one value of `now()`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::Schema;
use datafusion::catalog::TableProvider;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast;
use futures::{StreamExt, TryStreamExt};
use keelstore_core::{Error, ErrorKind, Micros, Result, SqlState, WriteTime};

use keelstore_engine::ReadView;

use super::bind::{Binder, Plan};
use super::names::{Names, Relation};
use crate::client::SearchPath;
use crate::common::presentation::Presentation;
use crate::common::rows::Rows;
use crate::exec;
use crate::exec::statement::StatementContext;
use crate::parser::{quoted, stored_query};
use crate::postgres_semantics::functions::Context;

pub(crate) struct Planner {
    pub names: Arc<Names>,
    pub context: Context,
}

/// Replaces the message of an error that an expression may have raised.
fn without_details(error: Error) -> Error {
    use ErrorKind::{Invalid, NotFound, TooLarge};
    if !matches!(error.kind, Invalid | NotFound | TooLarge)
        || error.state() == SqlState::DivisionByZero
    {
        return error;
    }
    let message = "an expression has failed; the details are left out, because a policy or a view \
                   may have failed on a row that this role cannot see";
    Error { message: message.to_owned(), ..error }
}

/// Edits the result of EXPLAIN. Its scans were planned without a look at the chunks, so their counts mean nothing.
fn without_chunk_counts(plans: &RecordBatch) -> Result<RecordBatch> {
    let counts = regex::Regex::new(r"\d+ of \d+ chunks").expect("it is valid");
    let edit = |column: &ArrayRef| {
        let texts = column.as_string::<i32>().iter();
        Arc::new(StringArray::from_iter(texts.map(|it| Some(counts.replace_all(it?, "chunks")))))
            as _
    };
    Ok(RecordBatch::try_new(plans.schema(), plans.columns().iter().map(edit).collect())?)
}

impl Planner {
    pub fn new(names: Arc<Names>) -> Self {
        let (zone, now) = (
            names.client.zone(),
            names.past.now().unwrap_or_else(|| chrono::Utc::now().timestamp_micros()),
        );
        Self { context: Context { zone, now, catalog: Some(names.built_in.server_info()) }, names }
    }

    /// Lists the user's tables and views, with the columns that a query of each has. This binds every
    /// view.
    pub fn relations(&self, presentation: Presentation) -> Vec<Relation> {
        let (path, mut relations) = (&self.names.path, Vec::new());
        let is_own =
            |name: &str| path.temporary.as_deref() == Some(path.defined.objects.split(name).0);
        let tables = path
            .defined
            .tables
            .iter()
            .chain(path.defined.temporary.iter().filter(|it| is_own(it.0)));
        let views =
            path.defined.views.iter().map(|(name, view)| (name, None, Some(view.query.clone())));
        for (stored, table, query) in
            tables.map(|(name, table)| (name, Some(table.clone()), None)).chain(views)
        {
            let (schema, name) = path.defined.objects.split(stored);
            let columns = match (&table, &query) {
                (Some(table), _)
                    if !table.schema().columns.iter().any(|it| it.ty.is_stored_as_text()) =>
                {
                    Ok(self.names.statement.open(table).schema())
                }
                (_, Some(query)) => {
                    self.binder().only_for_types().view_columns(stored, query, presentation)
                }
                _ => stored_query(&format!("TABLE {}.{}", quoted(schema), quoted(name))).and_then(
                    |all| Ok(self.binder().only_for_types().statement(&all, presentation)?.schema),
                ),
            };
            let columns = columns.unwrap_or_else(|_| Arc::new(Schema::empty()));
            relations.push(Relation {
                schema: schema.to_owned(),
                name: name.to_owned(),
                columns,
                table,
                query,
            });
        }
        relations
    }

    /// A planner for the same statement that reads its tables in another view.
    pub fn in_view(&self, view: ReadView) -> Self {
        let Names { client, access, statement, built_in, path, past } = &*self.names;
        let statement =
            StatementContext::new(statement.session.clone(), view, super::index_keys::indexes);
        let names = Names {
            client: client.clone(),
            access: access.clone(),
            statement,
            built_in: built_in.clone(),
            path: path.clone(),
            past: past.clone(),
        };
        Self { names: Arc::new(names), context: self.context.clone() }
    }

    pub fn path(&self) -> &SearchPath {
        &self.names.path
    }

    pub fn now(&self) -> WriteTime {
        self.context.write_time(Micros(self.context.now))
    }

    pub fn binder(&self) -> Binder<'_> {
        Binder::new(&self.names.statement.session, Some(&self.names), self.context.clone())
    }

    pub async fn execute(&self, Plan { steps, schema }: Plan) -> Result<Rows> {
        self.names.statement.pin(&self.names.client.engine).await?;
        let hides_counts = matches!(steps, LogicalPlan::Explain(_))
            && self.names.statement.hides_rows.load(Relaxed);
        let hides_details = self.names.statement.may_fail_on_hidden_rows.load(Relaxed);
        let shown = move |error| if hides_details { without_details(error) } else { error };
        let (mut batches, own) =
            (exec::run(&self.names.statement, steps).await.map_err(shown)?, schema.clone());
        if hides_details {
            batches = batches.map_err(shown).boxed();
        }
        if hides_counts {
            batches = batches.map(|batch| without_chunk_counts(&batch?)).boxed();
        }
        Ok(Rows {
            schema,
            batches: batches.map(move |batch| exec::with_schema(&batch?, &own)).boxed(),
        })
    }

    pub async fn run(
        &self,
        statement: &ast::Statement,
        presentation: Presentation,
    ) -> Result<Rows> {
        let plan = self.binder().statement(statement, presentation)?;
        self.execute(plan).await
    }
}
