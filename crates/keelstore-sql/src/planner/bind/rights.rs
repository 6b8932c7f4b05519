//! Applies privileges and policies where a table or a view enters a plan.
//!
//! - Privileges are those of `acting`: the caller, or the owner of the view that is being bound.
//! - Policies are always the caller's. Their filter lies directly on the scan, under a [`Barrier`].
//! - A column that may not be read is in `denied`, and naming it fails.

use std::mem::{replace, take};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use datafusion::catalog::TableProvider;
use datafusion::logical_expr::{Expr, LogicalPlan, lit};
use keelstore_catalog::{GrantedColumn, Privilege, Role};
use keelstore_core::{Column, ColumnId, Command, Condition, Error, Policy, Result, SqlState};
use keelstore_engine::Table;
use keelstore_formats::Zone;

use super::compare::{all_of, any_of};
use super::materialized::Survey;
use super::scope::{Place, Range, Scope};
use super::{Binder, Output, Plan, Relation, Typed};
use crate::client::{Access, SearchPath};
use crate::exec::can_fail_on_a_row;
use crate::exec::direct::setting;
use crate::exec::plan::Barrier;
use crate::parser::{qualify_columns, stored_expr};
use crate::postgres_semantics::types::Type;

/// Which of a policy's expressions is asked, and for which command.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Test {
    Using(Command),
    /// A policy without WITH CHECK uses its USING.
    Check(Command),
}

impl Test {
    pub const READ: &[Self] = &[Self::Using(Command::Select)];

    pub fn command(self) -> Command {
        let (Self::Using(command) | Self::Check(command)) = self;
        command
    }

    pub fn of(self, policy: &Policy) -> Option<&Condition> {
        policy.check.as_ref().filter(|_| matches!(self, Self::Check(_))).or(policy.using.as_ref())
    }
}

/// The value of each of a table's columns that a scan has.
fn values_of(relation: &Relation, columns: &[Column]) -> Vec<(ColumnId, Typed)> {
    let mut outputs = relation.outputs.iter();
    let value = |column: &Column| {
        Some((column.id, outputs.find(|it| it.name == column.name)?.value.clone()))
    };
    columns.iter().filter_map(value).collect()
}

impl Binder<'_> {
    /// Makes this a binder of plans that never run. It checks no rights, and applies no policies.
    pub fn only_for_types(self) -> Self {
        Self { acting: None, ..self }
    }

    /// The caller, if policies restrict it on this table.
    fn restricted_caller(&self, table: &Table) -> Option<Access> {
        let names = self.names.filter(|_| self.acting.is_some())?;
        names.access.is_restricted(table).then(|| names.access.clone())
    }

    /// Binds a policy's expression over a row. It sees nothing of the statement.
    fn condition(&mut self, condition: &Condition, row: Vec<Output>) -> Result<Expr> {
        let (expr, zone) = (stored_expr(&condition.text)?, Zone::of_setting(&condition.zone)?);
        let of_views = self.path.as_ref().map(|path| SearchPath::of_views(path.defined.clone()));
        let outer = (take(&mut self.frames), take(&mut self.definitions), self.given.take());
        let (path, zone) =
            (replace(&mut self.path, of_views), replace(&mut self.context.zone, zone));
        let bound = self.in_frame(Place::plain("a policy"), |this| {
            let range =
                Range { name: condition.table_name.clone(), columns: row, ..Range::default() };
            this.frame().scopes.push(Scope::of(range));
            this.predicate(&expr, "a policy")
        });
        (self.frames, self.definitions, self.given) = outer;
        (self.path, self.context.zone) = (path, zone);
        bound
    }

    /// True for a row that some permissive policy admits, and every restrictive one.
    fn admitted(
        &mut self,
        (caller, table): (&Access, &Table),
        test: Test,
        row: &[(ColumnId, Typed)],
    ) -> Result<Expr> {
        let (mut permissive, mut all) = (Vec::new(), Vec::new());
        for policy in caller.rights.policies(&table.schema().row_security, test.command()) {
            let Some(condition) = test.of(policy) else { continue };
            let input = |(name, id): &(String, ColumnId)| {
                let found = row.iter().find(|it| it.0 == *id);
                Ok(Output::new(
                    name,
                    found.ok_or_else(|| Error::not_found("column", name))?.1.clone(),
                ))
            };
            let inputs = condition.inputs.iter().map(input).collect::<Result<_>>();
            let bound =
                inputs.and_then(|it| self.condition(condition, it)).map_err(|mut error| {
                    error.position = None;
                    error.at(format_args!("policy {:?} of table {:?}", policy.name, table.name()))
                })?;
            if policy.is_restrictive { &mut all } else { &mut permissive }.push(bound);
        }
        all.push(if permissive.is_empty() { lit(false) } else { any_of(permissive) });
        Ok(all_of(all))
    }

    /// Keeps the rows that pass all `tests`, and for which `also` is true.
    fn filter_by_policies(
        &mut self,
        (caller, table): (&Access, &Table),
        (plan, row): (LogicalPlan, &[(ColumnId, Typed)]),
        tests: &[Test],
        also: Option<Expr>,
    ) -> Result<LogicalPlan> {
        let settings = &self.names.expect("it has a caller").client.settings;
        if self.stores_result || !settings.lock().applies_policies() {
            let way = if self.stores_result {
                "a materialized view"
            } else {
                "a query with row_security off"
            };
            caller.require_unrestricted(table, way)?;
        } else if self.open_policies.contains(&table.id()) {
            return Err(
                SqlState::InvalidObjectDefinition.error("it reads its own table without end")
            );
        }
        self.open_policies.push(table.id());
        let filtered = self.in_frame(Place::plain("a policy"), |this| {
            let terms = tests.iter().map(|test| this.admitted((caller, table), *test, row));
            let terms = terms.chain(also.map(Ok)).collect::<Result<_>>()?;
            this.filter(plan, Some(all_of(terms)))
        });
        self.open_policies.pop();
        filtered
    }

    /// Hides the rows of a scan that the caller's policies do not admit. `columns` are those of the scan, which may be
    /// one of `table`'s past.
    pub(super) fn restrict(
        &mut self,
        relation: &mut Relation,
        (table, columns): (&Table, &[Column]),
        tests: &[Test],
    ) -> Result<()> {
        let Some(caller) = self.restricted_caller(table) else { return Ok(()) };
        self.materialize_columns(relation)?;
        // In `changes`, a deleted row has only its key, so no policy on other columns can judge it.
        let mut policies = caller.rights.policies(&table.schema().row_security, Command::Select);
        let is_in_key = |(_, id): &(String, ColumnId)| table.schema().key.contains(id);
        let judges_deletes =
            policies.all(|it| it.using.iter().flat_map(|it| &it.inputs).all(is_in_key));
        let op = relation.outputs.first().filter(|it| it.name == "_op" && !judges_deletes);
        let is_no_delete = op.map(|it| it.value.expr.clone().not_eq(Typed::quoted("delete").expr));
        let (row, scan) = (values_of(relation, columns), take(&mut relation.plan));
        let admitted =
            self.filter_by_policies((&caller, table), (scan, &row), tests, is_no_delete)?;
        relation.plan = self.hide_rows(admitted);
        Ok(())
    }

    /// Plans a row with no columns for each of `rows` that passes all `tests`. `rows` has these columns of `table`.
    pub fn passing(
        &mut self,
        table: &Table,
        (rows, columns): (Arc<dyn TableProvider>, &[Column]),
        tests: &[Test],
    ) -> Result<Plan> {
        let caller = &self.names.expect("a write has names").access;
        let mut relation = self.scanned(rows, "written", columns)?;
        self.materialize_columns(&mut relation)?;
        let (row, scan) = (values_of(&relation, columns), take(&mut relation.plan));
        relation.plan = self.filter_by_policies((caller, table), (scan, &row), tests, None)?;
        self.note_hidden_rows(&relation.plan);
        Self::plan_of(&relation, Vec::new())
    }

    /// Checks a new policy's expression, and sets its `inputs`. Each column in a subquery gets the name of its FROM item,
    /// so that it cannot come to mean another one when a table gains or loses a column.
    pub fn settle_condition(
        &mut self,
        table: &Arc<Table>,
        condition: &mut Condition,
    ) -> Result<()> {
        let (names, columns) = (self.names.expect("it has names"), &table.schema().columns);
        let mut relation = self.scanned(names.statement.open(table), "policy", columns)?;
        self.materialize_columns(&mut relation)?;
        (self.survey, self.column_ranges) = (Some(Survey::default()), Some(Default::default()));
        self.condition(condition, relation.outputs.clone())?;
        condition.text =
            qualify_columns(&condition.text, self.column_ranges.take().expect("it was set"));
        self.condition(condition, relation.outputs.clone())?;
        let read = self.survey.take().expect("it was set").read;
        let is_read =
            |output: &Output| output.value.expr.try_as_col().is_some_and(|it| read.contains(it));
        let inputs = columns.iter().zip(&relation.outputs).filter(|it| is_read(it.1));
        condition.inputs = inputs.map(|(column, _)| (column.name.clone(), column.id)).collect();
        Ok(())
    }

    /// Makes it an error to name the outputs that may not be read. `column_of` gives `None` for one that needs no privilege.
    fn deny(
        &mut self,
        outputs: &[Output],
        relation: &str,
        column_of: impl Fn(&Output) -> Option<GrantedColumn>,
    ) {
        let Some(acting) =
            self.acting.as_ref().filter(|it| !it.has(relation, Privilege::Select, None))
        else {
            return;
        };
        for output in outputs {
            if column_of(output)
                .is_some_and(|it| !acting.has(relation, Privilege::Select, Some(&it)))
            {
                let refusal = acting.refusal(relation, Privilege::Select, Some(&output.name));
                let column = output.value.expr.try_as_col().expect("the outputs are plain columns");
                self.denied.insert(column.clone(), refusal);
            }
        }
    }

    pub(super) fn deny_columns(
        &mut self,
        outputs: &[Output],
        (table, columns): (&Table, &[Column]),
    ) {
        let id_of =
            |output: &Output| columns.iter().find(|it| it.name == output.name).map(|it| it.id);
        self.deny(outputs, table.name(), |output| id_of(output).map(GrantedColumn::Id));
    }

    /// Fails if a value is a column that may not be read.
    pub(super) fn check_readable(&self, value: &Typed) -> Result<()> {
        value.expr.try_as_col().and_then(|it| self.denied.get(it)).cloned().map_or(Ok(()), Err)
    }

    /// Makes a scan of a user's table show only what may be read. Its outputs become plain columns.
    pub(super) fn secure(
        &mut self,
        relation: &mut Relation,
        scanned: (&Table, &[Column]),
    ) -> Result<()> {
        let Some(acting) = &self.acting else { return Ok(()) };
        acting.require_some(scanned.0.name(), Privilege::Select)?;
        self.check_refreshed(scanned.0)?;
        self.restrict(relation, scanned, Test::READ)?;
        self.materialize_columns(relation)?;
        self.deny_columns(&relation.outputs, scanned);
        Ok(())
    }

    /// A refreshed view has the rows that its owner sees, so it is refused to whom a policy restricts on any of its tables.
    pub fn check_refreshed(&self, table: &Table) -> Result<()> {
        let (Some(names), Some(view)) = (self.names, &table.schema().materializes) else {
            return Ok(());
        };
        let (caller, way) = (&names.access, format!("the refreshed view {:?}", table.name()));
        for name in view.read_from.iter().filter(|_| !caller.rights.bypasses_policies) {
            match name.as_ref().and_then(|it| caller.defined.tables.get(it)) {
                Some(read) => caller.require_unrestricted(read, &way)?,
                None if caller.owns(table.name()) => {}
                None => {
                    return Err(Error::forbidden(format!(
                        "permission denied for {way}: one of its tables is gone, and with it any policy on its rows; REFRESH it"
                    )));
                }
            }
        }
        Ok(())
    }

    /// A system table shows what the caller may see. So another role's view must not have that stored.
    pub(super) fn check_system_table(&self, name: &str) -> Result<()> {
        match self.acting.as_ref().zip(self.names).filter(|_| self.stores_result) {
            Some((acting, names))
                if !acting.rights.is_admin() && acting.rights.name != names.access.rights.name =>
            {
                Err(Error::forbidden(format!(
                    "permission denied for system.{name}: a materialized view cannot read it through a view of {:?}",
                    acting.rights.name
                )))
            }
            _ => Ok(()),
        }
    }

    /// Tells the statement that `plan` works on rows that the caller may not see.
    fn note_hidden_rows(&self, plan: &LogicalPlan) {
        let Some(statement) = self.names.map(|it| &it.statement) else { return };
        statement.hides_rows.store(true, Ordering::Relaxed);
        statement.may_fail_on_hidden_rows.fetch_or(can_fail_on_a_row(plan), Ordering::Relaxed);
    }

    fn hide_rows(&self, plan: LogicalPlan) -> LogicalPlan {
        self.note_hidden_rows(&plan);
        Barrier::over(plan)
    }

    /// Binds a user's view with its owner's privileges. `in_view` marks an error as one of its query.
    pub(super) fn owned_view(
        &mut self,
        name: &str,
        text: &str,
        in_view: impl Fn(Error) -> Error,
    ) -> Result<Relation> {
        let (Some(reader), Some(names)) = (self.acting.clone(), self.names) else {
            return self.view(name, text).map_err(in_view);
        };
        reader.require_some(name, Privilege::Select)?;
        self.acting = Some(reader.of_owner(name, &names.client.engine.users()));
        let relation = self.view(name, text);
        let may_hide_rows = reader.rights.role < Some(Role::Reader) && !reader.owns(name);
        self.acting = Some(reader);
        let mut relation = relation.map_err(in_view)?;
        if may_hide_rows {
            relation.plan = self.hide_rows(relation.plan);
        }
        self.deny(&relation.outputs, name, |output| {
            Some(GrantedColumn::Name(output.label.clone()))
        });
        Ok(relation)
    }

    /// In a plan that is kept for one role, the functions that policies use need no session.
    pub(super) fn session_value(&self, name: &str, args: &[Typed]) -> Option<Typed> {
        let caller = &self.names.filter(|_| self.is_generic)?.access;
        let expr = match (name, args) {
            ("current_user" | "current_role" | "user", []) => {
                Typed::quoted(&caller.rights.name).expr
            }
            ("current_setting", [name]) => setting(name.constant_text()?),
            ("current_setting", [name, flag]) if flag.ty == Type::Boolean && !flag.is_null() => {
                flag.constant().and(name.constant_text()).map(setting)?
            }
            _ => return None,
        };
        Some(Typed::new(expr, Type::Text))
    }
}
