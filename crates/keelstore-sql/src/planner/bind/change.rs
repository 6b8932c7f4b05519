//! Plans the query behind UPDATE, DELETE, PURGE and MERGE. It has a row for each row to write, with:
//!
//! 1. the number of the clause that applies
//! 2. a fault, which fails the statement unless it is NULL
//! 3. what identifies the stored row: its key, or else its row id
//! 4. the values of each clause in turn, which are NULL in the rows of other clauses
//! 5. the items of RETURNING

use std::mem::take;

use arrow::datatypes::{DataType, Field};
use datafusion::logical_expr::{Expr, Operator, lit};
use datafusion::sql::sqlparser::ast;
use keelstore_core::{Result, Value};

use super::scope::{Place, Scope};
use super::{Binder, Plan, Relation, Target, Typed};
use crate::common::action::Action;
use crate::common::presentation::Presentation;
use crate::exec::plan;
use crate::parser::{Change, Clause, Step};

/// The fault of a row that MERGE would change twice. Any other fault is the index of a key's or a
/// version's column that would change.
pub(crate) const CHANGED_TWICE: i32 = -1;

/// What a clause writes to a column.
pub(crate) enum Cell {
    Written(Box<ast::Expr>),
    Constant(Value<'static>),
    /// The stored value. A table without a key needs it, since an update there writes a new row.
    Kept,
}

/// The cells of one clause, each with its column's index.
pub(crate) type Cells = Vec<(usize, Cell)>;

fn column(value: Typed) -> (Expr, Field) {
    (value.expr, Field::new("", value.ty.arrow(), true))
}

impl Binder<'_> {
    pub fn change(
        &mut self,
        change: &Change,
        target: Target,
        cells: &[Cells],
        presentation: Presentation,
    ) -> Result<Plan> {
        self.in_frame(Place::plain(change.action.name()), |this| {
            let table = target.table.schema().clone();
            this.target = Some(target);
            let plan = this.from(&change.from)?;
            let own = this.frame().scopes[0].ranges[0].clone();
            let stored = |index: usize| own.columns[index].value.clone();
            let mut identity: Vec<_> =
                table.key_columns().iter().map(|&index| stored(index)).collect();
            identity.extend(this.row_id.take());
            let filter = this.clause(change.filter.as_ref(), Place::plain("WHERE"))?;
            let mut rows = Relation {
                plan: this.filter(plan, filter)?,
                outputs: Vec::new(),
                order: Vec::new(),
            };

            let (is_merge, mut number, mut faults) =
                (change.action == Action::Merge, Typed::int(0), Vec::new());
            let is_matched = own
                .never_null
                .clone()
                .filter(|_| own.is_outer_joined)
                .map_or(lit(true), |found| Expr::Column(found).is_not_null());
            if is_merge {
                number = this.clause_number(&mut rows, &change.clauses, &is_matched)?;
            }
            if change.has_join() {
                let repeat = this.fresh_column("repeat", DataType::UInt64);
                let partition =
                    identity.iter().map(|value| this.sort_key(value.clone()).expr).collect();
                rows.plan = plan::window(
                    take(&mut rows.plan),
                    vec![plan::named(plan::row_number(partition, Vec::new()), &repeat)],
                )?;
                match is_merge {
                    true => faults.push((
                        is_matched.and(Expr::Column(repeat).gt(lit(1_u64))),
                        lit(CHANGED_TWICE),
                    )),
                    // As in PostgreSQL, any one of the joined rows is used.
                    false => {
                        rows.plan = plan::filter(
                            take(&mut rows.plan),
                            vec![Expr::Column(repeat).eq(lit(1_u64))],
                        )?
                    }
                }
            }

            let (mut values, mut assigned) = (Vec::new(), Vec::new());
            for (nth, (clause, cells)) in (0..).zip(change.clauses.iter().zip(cells)) {
                let applies = is_merge.then(|| number.expr.clone().eq(lit(nth)));
                for (index, cell) in cells {
                    let to = &table.columns[*index];
                    let mut value = match cell {
                        Cell::Written(expr) => this.for_clause(clause, |this| this.expr(expr))?,
                        Cell::Constant(value) => this.stored_constant(value, to)?,
                        Cell::Kept => stored(*index),
                    };
                    if matches!(value.expr, Expr::Placeholder(_)) {
                        value = this.assigned(value, &to.ty)?;
                    }
                    value = this.once(value);
                    let only_here = |expr: Expr| {
                        applies
                            .clone()
                            .map_or(expr.clone(), |applies| plan::case(vec![(applies, expr)], None))
                    };
                    if clause.is_matched && table.identifies(*index) {
                        let new = this.once_stored(value, to)?;
                        faults.push((
                            only_here(this.compare(
                                Operator::IsDistinctFrom,
                                new,
                                stored(*index),
                            )?),
                            lit(*index as i32),
                        ));
                        continue;
                    } else if change.returning.is_some() && !matches!(cell, Cell::Kept) {
                        assigned.push((*index, this.once_stored(value.clone(), to)?));
                    }
                    let value = this.assigned(value, &to.ty)?;
                    values.push(value.with_expr(only_here(value.expr.clone())));
                }
            }

            let fault = if faults.is_empty() {
                Typed::null(number.ty.clone())
            } else {
                number.with_expr(plan::case(faults, None))
            };
            for (value, &index) in identity.iter_mut().zip(table.key_columns()) {
                *value = this.assigned(value.clone(), &table.columns[index].ty)?;
            }
            let mut columns = Vec::new();
            for mut value in [number, fault].into_iter().chain(identity).chain(values) {
                value.expr = this.attach(&mut rows.plan, value.expr)?;
                columns.push(column(value));
            }
            if let Some(items) = &change.returning {
                this.materialize(&mut rows.plan, assigned.iter_mut().map(|(_, value)| value))?;
                let Scope { ranges, columns: visible } = &mut this.frame().scopes[0];
                for (index, value) in assigned {
                    (ranges[0].columns[index].value, visible[index].value) = (value.clone(), value);
                }
                columns.extend(this.returned(&mut rows, items, presentation)?);
            }
            Self::plan_of(&rows, columns)
        })
    }

    /// Adds a column with the number of each row's clause, and drops the rows to which nothing happens.
    fn clause_number(
        &mut self,
        rows: &mut Relation,
        clauses: &[Clause],
        is_matched: &Expr,
    ) -> Result<Typed> {
        let mut branches = Vec::new();
        for (nth, clause) in (0..).zip(clauses) {
            let kind = if clause.is_matched { is_matched.clone() } else { !is_matched.clone() };
            let condition = self.for_clause(clause, |this| {
                this.clause(clause.condition.as_ref(), Place::plain("WHEN"))
            })?;
            let condition = condition.map_or(kind.clone(), |condition| {
                plan::case(vec![(kind, condition)], Some(lit(false)))
            });
            branches.push((
                condition,
                lit(if matches!(clause.step, Step::Nothing) { -1 } else { nth }),
            ));
        }
        let mut number = Typed::int(0).with_expr(plan::case(branches, Some(lit(-1))));
        self.materialize(&mut rows.plan, [&mut number].into_iter())?;
        rows.plan = plan::filter(take(&mut rows.plan), vec![number.expr.clone().gt_eq(lit(0))])?;
        Ok(number)
    }

    /// Calls `bind` with the names that a clause can use. WHEN NOT MATCHED sees only the source.
    fn for_clause<T>(
        &mut self,
        clause: &Clause,
        bind: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if clause.is_matched {
            return bind(self);
        }
        let mut source = self.frame().scopes[0].clone();
        let own = source.ranges.remove(0);
        source.columns.drain(..own.columns.len());
        self.seeing(&mut vec![source], bind)
    }
}
