//! The schema `public`, for one statement: the tables and views as they were when it began.
//!
//! Each name is resolved once, so all uses of a table read one position, also those in views.

use std::collections::HashMap;
use std::fmt;
use std::ops::ControlFlow;
use std::sync::{Arc, Weak};

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::view::ViewTable;
use datafusion::catalog::{SchemaProvider, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::execution::SessionState;
use datafusion::logical_expr::{Expr, LogicalPlan, TableType};
use datafusion::sql::sqlparser::ast::{Statement, visit_expressions};
use keelstore_core::{Error, Position, Result};
use keelstore_engine::Table;
use parking_lot::Mutex;

use crate::client::HeldTables;
use crate::error::{from_datafusion, to_datafusion};
use crate::parse::{GROWTH_MAX, stored_query, too_heavy};
use crate::query::Planner;
use crate::scan::{Changes, TableAtOnePosition};
use crate::system::{self, SystemTables};
use crate::{Client, pg_catalog, session};

/// Before a table's name, these name it as the target of a statement. No statement can hold them.
pub(crate) const TO_CHANGE: &str = "\0c";
pub(crate) const TO_PURGE: &str = "\0p";

/// A table or a view, as tools list it.
pub struct Relation {
    pub schema: &'static str,
    pub name: String,
    /// A broken view has none.
    pub columns: SchemaRef,
    /// Neither of these is set for a system table.
    pub table: Option<Arc<Table>>,
    pub query: Option<String>,
}

const VIEW_DEPTH_MAX: usize = 32;
/// A view is written out wherever it is named, so views of views could double with each level.
const VIEW_TERMS_MAX: u64 = GROWTH_MAX / 16;
const TERMS_PER_STEP: u64 = 32;

pub(crate) struct Names {
    this: Weak<Self>,
    pub client: Arc<Client>,
    held: HeldTables,
    session: Arc<SessionState>,
    names: Arc<keelstore_engine::Names>,
    resolving: Mutex<Resolving>,
}

#[derive(Default)]
struct Resolving {
    done: HashMap<String, Arc<dyn TableProvider>>,
    /// The views that are being planned, the outermost first.
    open: Vec<String>,
    failure: Option<Error>,
}

impl Names {
    pub fn new(client: &Arc<Client>, session: &Arc<SessionState>, held: HeldTables) -> Arc<Self> {
        let (names, client, session) = (client.engine.names(), client.clone(), session.clone());
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            client,
            held,
            session,
            names,
            resolving: Mutex::default(),
        })
    }

    pub fn state(self: &Arc<Self>) -> SessionState {
        let system = Arc::new(SystemTables(self.client.clone()));
        let mut schemas = vec![("public", self.clone() as _), ("system", system as _)];
        schemas.extend(pg_catalog::schemas(self));
        let mut state = session::for_statement(&self.session, schemas);
        state.register_udtf("changes", self.clone());
        state
    }

    /// The table that the statement's queries also know by this name.
    pub fn table_named(&self, name: &str) -> Result<Arc<Table>> {
        let missing = || self.client.engine.table(name).err().unwrap_or_else(Error::outdated);
        self.names.tables.get(name).cloned().ok_or_else(missing)
    }

    fn at_one_position(&self, table: &Arc<Table>) -> Arc<dyn TableProvider> {
        let held = self.held.get(&table.id()).cloned();
        let new = || Arc::new(TableAtOnePosition::new(table.clone(), held)) as _;
        self.resolving.lock().done.entry(table.name().to_owned()).or_insert_with(new).clone()
    }

    fn changes(&self, arguments: &[Expr]) -> Result<Changes> {
        let usage = || {
            Error::invalid(
                "changes takes a table's name and a position, as in changes('orders', 1200)",
            )
        };
        let [Expr::Literal(name, _), Expr::Literal(after, _)] = arguments else {
            return Err(usage());
        };
        let name = name.try_as_str().flatten().ok_or_else(usage)?;
        let after =
            Some(after).filter(|it| it.data_type().is_integer() || it.try_as_str().is_some());
        let after = after.and_then(|after| after.to_string().parse().ok()).ok_or_else(usage)?;
        let table = self.at_one_position(&self.table_named(name)?);
        let table = table.downcast_ref::<TableAtOnePosition>().expect("no view has a table's name");
        Ok(Changes::new(table.clone(), Position(after)))
    }

    /// For the same client, with nothing resolved.
    pub fn afresh(&self) -> Arc<Self> {
        Self::new(&self.client, &self.session, HeldTables::new())
    }

    pub async fn relations(&self) -> Vec<Relation> {
        // Apart, so that a broken view does not fail the statement.
        let apart = self.afresh();
        let mut relations = Vec::new();
        for name in apart.table_names() {
            let found = apart.table(&name).await.ok().flatten();
            let columns = found.map_or_else(|| Arc::new(Schema::empty()), |it| it.schema());
            let (table, query) =
                (apart.names.tables.get(&name).cloned(), apart.names.views.get(&name).cloned());
            relations.push(Relation { schema: "public", name, columns, table, query });
        }
        relations.extend(system::list(&self.client).map(|(name, columns)| Relation {
            schema: "system",
            name: name.to_owned(),
            columns,
            table: None,
            query: None,
        }));
        relations
    }

    /// Why a view was passed off as missing. One that is broken must not fail a listing of all.
    pub fn take_failure(&self) -> Option<Error> {
        self.resolving.lock().failure.take()
    }

    /// Refuses a statement that has grown too much by the views in it.
    pub fn check_growth(&self, statement: &Statement, plan: &LogicalPlan) -> Result<()> {
        if !self.resolving.lock().done.keys().any(|name| self.names.views.contains_key(name)) {
            return Ok(());
        }
        let mut terms_max = GROWTH_MAX;
        let _ = visit_expressions(statement, |_| {
            terms_max += 8;
            ControlFlow::<()>::Continue(())
        });
        if has_more_terms(plan, terms_max)? { Err(too_heavy()) } else { Ok(()) }
    }

    pub async fn plan_view(self: &Arc<Self>, name: &str, query: &str) -> Result<LogicalPlan> {
        {
            let open = &mut self.resolving.lock().open;
            if open.iter().any(|outer| outer == name) {
                return Err(Error::invalid("it depends on itself"));
            } else if open.len() == VIEW_DEPTH_MAX {
                return Err(Error::invalid(format!(
                    "views nest past the limit of {VIEW_DEPTH_MAX}"
                )));
            }
            open.push(name.to_owned());
        }
        let plan =
            async { Planner::new(self.clone()).plan_view(*stored_query(query)?).await }.await;
        self.resolving.lock().open.pop();
        let plan = plan?;
        if has_more_terms(&plan, VIEW_TERMS_MAX)? {
            let limit =
                format!("a view is past the limit of {VIEW_TERMS_MAX} terms, with the views in it");
            return Err(Error::invalid(limit));
        }
        Ok(plan)
    }
}

fn has_more_terms(plan: &LogicalPlan, terms_max: u64) -> Result<bool> {
    let mut terms = 0;
    let mut add = |more| {
        terms += more;
        Ok(if terms > terms_max { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    };
    let weighed = plan.apply_with_subqueries(|step| {
        step.apply_expressions(|expr| expr.apply(|_| add(1)))?;
        add(TERMS_PER_STEP)
    });
    Ok(weighed.map_err(from_datafusion)? == TreeNodeRecursion::Stop)
}

impl fmt::Debug for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("public")
    }
}

impl TableFunctionImpl for Names {
    fn call_with_args(
        &self,
        args: TableFunctionArgs,
    ) -> datafusion::common::Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(self.changes(args.exprs()).map_err(to_datafusion)?))
    }
}

#[async_trait]
impl SchemaProvider for Names {
    fn table_names(&self) -> Vec<String> {
        self.names.tables.keys().chain(self.names.views.keys()).cloned().collect()
    }

    async fn table(
        &self,
        name: &str,
    ) -> datafusion::common::Result<Option<Arc<dyn TableProvider>>> {
        let marked = [(TO_CHANGE, false), (TO_PURGE, true)].into_iter();
        if let Some((name, is_purge)) =
            marked.filter_map(|(mark, is_purge)| Some((name.strip_prefix(mark)?, is_purge))).next()
        {
            let plain = self.table(name).await?;
            let plain = plain.as_ref().and_then(|plain| plain.downcast_ref::<TableAtOnePosition>());
            return Ok(plain.map(|plain| Arc::new(plain.to_change(is_purge)) as _));
        }
        if let Some(done) = self.resolving.lock().done.get(name) {
            return Ok(Some(done.clone()));
        }
        let provider: Arc<dyn TableProvider> =
            match (self.names.tables.get(name), self.names.views.get(name)) {
                (Some(table), _) => self.at_one_position(table),
                (None, None) => return Ok(None),
                (None, Some(query)) => {
                    match self.this.upgrade().expect("it is in use").plan_view(name, query).await {
                        Ok(plan) => Arc::new(ViewTable::new(plan, Some(query.clone()))),
                        Err(error) => {
                            self.resolving.lock().failure =
                                Some(error.at(format_args!("view {name:?}")));
                            return Ok(None);
                        }
                    }
                }
            };
        self.resolving.lock().done.insert(name.to_owned(), provider.clone());
        Ok(Some(provider))
    }

    async fn table_type(&self, name: &str) -> datafusion::common::Result<Option<TableType>> {
        let is_view = self.names.views.contains_key(name);
        Ok(self.table_exist(name).then_some(if is_view {
            TableType::View
        } else {
            TableType::Base
        }))
    }

    fn table_exist(&self, name: &str) -> bool {
        self.names.tables.contains_key(name) || self.names.views.contains_key(name)
    }
}
