//! UPDATE, DELETE, PURGE and MERGE. Each becomes a join with its table, and clauses that say what
//! to do with the joined rows.

use std::ops::ControlFlow;

use datafusion::sql::sqlparser::ast::{
    self, Assignment, AssignmentTarget, Expr, FromTable, Join, JoinConstraint, JoinOperator,
    ObjectName, SelectItem, TableFactor, TableWithJoins, UpdateTableFromKind, visit_expressions,
};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use keelstore_core::{Error, Result, SqlState};

use super::{Words, refuse, syntax};
use crate::common::action::Action;

pub(crate) struct Change {
    pub action: Action,
    pub table: ObjectName,
    /// The first relation is the table to change.
    pub from: Vec<TableWithJoins>,
    pub filter: Option<Expr>,
    /// A row takes the first clause that fits it.
    pub clauses: Vec<Clause>,
    pub returning: Option<Vec<SelectItem>>,
}

pub(crate) struct Clause {
    /// `false` for a row of MERGE's source that has no row in the table.
    pub is_matched: bool,
    pub condition: Option<Expr>,
    pub step: Step,
}

pub(crate) enum Step {
    Update(Vec<(ObjectName, Expr)>),
    Delete,
    /// Without names, the values fill the first columns.
    Insert {
        names: Vec<ObjectName>,
        values: Vec<Expr>,
        overrides_identity: bool,
    },
    Nothing,
}

fn assignments(written: Vec<Assignment>) -> Result<Step> {
    let mut pairs = Vec::new();
    for Assignment { target, value } in written {
        match (target, value) {
            (AssignmentTarget::ColumnName(name), value) => pairs.push((name, value)),
            (AssignmentTarget::Tuple(names), Expr::Tuple(values))
                if names.len() == values.len() =>
            {
                pairs.extend(names.into_iter().zip(values))
            }
            (_, Expr::Tuple(_)) => {
                return Err(
                    SqlState::SyntaxError.error("SET has another number of values than of columns")
                );
            }
            _ => {
                return Err(Error::unsupported(
                    "SET of a list of columns from one value is not supported; assign each",
                ));
            }
        }
    }
    Ok(Step::Update(pairs))
}

impl Change {
    fn new(
        action: Action,
        from: Vec<TableWithJoins>,
        filter: Option<Expr>,
        step: Step,
        returning: Option<Vec<SelectItem>>,
    ) -> Result<Self> {
        let (TableFactor::Table { name, args: None, .. }, []) =
            (&from[0].relation, &from[0].joins[..])
        else {
            return Err(Error::invalid(format!("{} changes one table", action.name())));
        };
        let clauses = vec![Clause { is_matched: true, condition: None, step }];
        Ok(Self { action, table: name.clone(), from, filter, clauses, returning })
    }

    pub(super) fn of_update(update: ast::Update) -> Result<Self> {
        let is_odd = update.or.is_some()
            || update.limit.is_some()
            || update.output.is_some()
            || !update.order_by.is_empty();
        refuse(&[(is_odd, "this form of UPDATE")])?;
        let mut from = vec![update.table];
        if let Some(UpdateTableFromKind::AfterSet(more) | UpdateTableFromKind::BeforeSet(more)) =
            update.from
        {
            from.extend(more);
        }
        Self::new(
            Action::Update,
            from,
            update.selection,
            assignments(update.assignments)?,
            update.returning,
        )
    }

    pub(super) fn of_delete(delete: ast::Delete) -> Result<Self> {
        let (FromTable::WithFromKeyword(mut from) | FromTable::WithoutKeyword(mut from)) =
            delete.from;
        refuse(&[
            (from.len() != 1 || !delete.tables.is_empty(), "DELETE from several tables"),
            (
                delete.limit.is_some() || delete.output.is_some() || !delete.order_by.is_empty(),
                "this form of DELETE",
            ),
        ])?;
        from.extend(delete.using.into_iter().flatten());
        Self::new(Action::Delete, from, delete.selection, Step::Delete, delete.returning)
    }

    /// Whether the statement may read a column of its table, so that the policies for SELECT apply too.
    pub fn reads_rows(&self) -> bool {
        let may_read = |expr: &Expr| match expr {
            Expr::Value(_) | Expr::UnaryOp { .. } | Expr::TypedString(_) | Expr::Cast { .. } => {
                ControlFlow::Continue(())
            }
            _ => ControlFlow::Break(()),
        };
        let reads = |clause: &Clause| matches!(&clause.step, Step::Update(pairs) if pairs.iter().any(|it| visit_expressions(&it.1, may_read).is_break()));
        self.filter.is_some()
            || self.returning.is_some()
            || self.has_join()
            || self.clauses.iter().any(reads)
    }

    /// Whether one row of the table can be joined with several others.
    pub fn has_join(&self) -> bool {
        self.from.len() > 1 || self.action == Action::Merge
    }
}

impl Words<'_> {
    pub(super) fn merge(&mut self) -> Result<Change> {
        self.require("INTO")?;
        self.take_only();
        let target = TableWithJoins {
            relation: self.0.parse_table_factor().map_err(syntax)?,
            joins: Vec::new(),
        };
        let mut merge = Change::new(Action::Merge, vec![target], None, Step::Nothing, None)?;
        self.require("USING")?;
        let source = self.0.parse_table_and_joins().map_err(syntax)?;
        let relation = match source.joins.is_empty() {
            true => source.relation,
            false => TableFactor::NestedJoin { table_with_joins: Box::new(source), alias: None },
        };
        self.require("ON")?;
        let on = JoinConstraint::On(self.expr()?);
        merge.clauses.clear();
        while merge.clauses.is_empty() || self.is_word(0, "WHEN") {
            let clause = self.merge_clause()?;
            if merge
                .clauses
                .iter()
                .any(|it| it.is_matched == clause.is_matched && it.condition.is_none())
            {
                return Err(SqlState::SyntaxError
                    .error("no row can reach a WHEN that follows one without a condition"));
            }
            merge.clauses.push(clause);
        }
        refuse(&[(self.is_word(0, "RETURNING"), "RETURNING in MERGE")])?;
        let is_inner = merge.clauses.iter().all(|clause| clause.is_matched);
        let join_operator =
            if is_inner { JoinOperator::Inner(on) } else { JoinOperator::Right(on) };
        merge.from[0].joins.push(Join { relation, global: false, join_operator });
        Ok(merge)
    }

    fn merge_clause(&mut self) -> Result<Clause> {
        self.require("WHEN")?;
        let is_matched = !self.take("NOT");
        self.require("MATCHED")?;
        refuse(&[(self.take("BY SOURCE"), "WHEN NOT MATCHED BY SOURCE")])?;
        let condition = self.take("AND").then(|| self.expr()).transpose()?;
        self.require("THEN")?;
        let step = if self.take("DO NOTHING") {
            Step::Nothing
        } else if is_matched && self.take("DELETE") {
            Step::Delete
        } else if is_matched && self.take("UPDATE SET") {
            assignments(self.0.parse_comma_separated(Parser::parse_assignment).map_err(syntax)?)?
        } else if !is_matched && self.take("INSERT") {
            let (mut names, mut values) = (Vec::new(), Vec::new());
            if self.0.peek_token_ref().token == Token::LParen {
                self.list(|words| {
                    words.0.parse_object_name(false).map(|name| names.push(name)).map_err(syntax)
                })?;
            }
            let overrides_identity = self.take("OVERRIDING SYSTEM VALUE");
            if !self.take("DEFAULT VALUES") {
                self.require("VALUES")?;
                self.list(|words| words.expr().map(|value| values.push(value)))?;
            }
            Step::Insert { names, values, overrides_identity }
        } else {
            return self.expected(if is_matched {
                "UPDATE, DELETE or DO NOTHING"
            } else {
                "INSERT or DO NOTHING"
            });
        };
        Ok(Clause { is_matched, condition, step })
    }
}
