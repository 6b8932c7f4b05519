//! GROUP BY and DISTINCT.

use std::collections::HashSet;

use arrow::datatypes::DataType;
use datafusion::common::Column;
use datafusion::logical_expr::{
    Aggregate, Expr, GroupingSet, LogicalPlan, Operator, binary_expr, lit,
};
use datafusion::sql::sqlparser::ast::{
    self, FunctionArg, FunctionArgExpr, FunctionArguments, GroupByExpr,
};
use datafusion::sql::sqlparser::tokenizer::Span;
use keelstore_core::{Error, Result, SqlState};

use super::call::Written;
use super::casts::arrow_cast;
use super::expr::unparenthesized;
use super::scope::Place;
use super::select::Terms;
use super::steps::in_order;
use super::{Binder, Typed, check_width, located, refuse};
use crate::exec::{ANY_VALUE, plan};
use crate::parser::GROUPING_SETS;
use crate::postgres_semantics::types::Type;

/// The limit on grouping sets, as in PostgreSQL.
const SETS_MAX: usize = 4096;
/// The limit on keys in grouping sets. DataFusion identifies a set by one bit for each key, and
/// needs more bits for repeated sets.
const KEYS_OF_SETS_MAX: usize = 48;

/// Grouping sets. Each set lists its keys by their indexes.
type Sets = Vec<Vec<usize>>;

pub(super) struct Grouping {
    keys: Vec<Typed>,
    sets: Sets,
    /// Whether the SELECT has a GROUP BY. Without one, it is grouped only if it has an aggregate or
    /// a HAVING.
    pub is_written: bool,
}

fn too_many(what: &str, limit: usize) -> Error {
    Error::past_limit(format!("GROUP BY is past the limit of {limit} {what}"))
}

/// Returns the name and items of a ROLLUP, CUBE or GROUPING SETS, which the parser represents as
/// function calls.
fn as_sets(item: &ast::Expr) -> Option<(String, Vec<&ast::Expr>)> {
    let ast::Expr::Function(ast::Function { name, args: FunctionArguments::List(list), .. }) = item
    else {
        return None;
    };
    let name = Some(name.to_string().to_lowercase())
        .filter(|name| ["rollup", "cube", GROUPING_SETS].contains(&name.as_str()))?;
    let items = list.args.iter().map(|arg| {
        if let FunctionArg::Unnamed(FunctionArgExpr::Expr(it)) = arg { Some(it) } else { None }
    });
    Some((name, items.collect::<Option<_>>().filter(|items: &Vec<_>| !items.is_empty())?))
}

impl Binder<'_> {
    pub(super) fn grouping_clause(
        &mut self,
        clause: &GroupByExpr,
        terms: &mut Terms,
    ) -> Result<Grouping> {
        let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = clause;
        refuse(&[(!modifiers.is_empty(), "GROUP BY … WITH")])?;
        let (mut keys, mut sets, level) = (Vec::new(), vec![Vec::new()], self.frames.len() - 1);
        let GroupByExpr::Expressions(items, _) = clause else {
            let values = terms
                .outputs
                .iter()
                .map(|output| &output.value)
                .filter(|value| value.constant().is_none());
            keys = values
                .filter(|value| {
                    !self.has_aggregate(level, &value.expr) && !self.has_window(&value.expr)
                })
                .cloned()
                .collect();
            let mut seen = HashSet::new();
            keys.retain(|key: &Typed| seen.insert(key.expr.clone()));
            return Ok(Grouping { sets: vec![(0..keys.len()).collect()], keys, is_written: true });
        };
        check_width(items.len())?;
        for item in items {
            let more = self
                .in_place(Place { takes_sets: true, ..Place::plain("GROUP BY") }, |this| {
                    this.grouping_sets(item, terms, &mut keys)
                })?;
            if sets.len() * more.len() > SETS_MAX {
                return Err(too_many("grouping sets", SETS_MAX));
            }
            sets = sets
                .iter()
                .flat_map(|set: &Vec<_>| more.iter().map(move |more| [&set[..], more].concat()))
                .collect();
            self.spend(
                sets.iter().map(|set| set.len() as u64).sum::<u64>() * u64::from(sets.len() > 1),
            )?;
        }
        if keys.iter().any(|key| self.has_aggregate(level, &key.expr)) {
            return Err(SqlState::GroupingError.error("an aggregate is not allowed in GROUP BY"));
        } else if keys.iter().any(|key| self.has_window(&key.expr)) {
            return Err(
                SqlState::WindowingError.error("a window function is not allowed in GROUP BY")
            );
        }
        refuse(&[(
            sets.len() > 1 && terms.has_twin_keys(),
            "naming two outputs with one value in grouping sets",
        )])?;
        Ok(Grouping { keys, sets, is_written: !items.is_empty() })
    }

    fn grouping_sets(
        &mut self,
        item: &ast::Expr,
        terms: &mut Terms,
        keys: &mut Vec<Typed>,
    ) -> Result<Sets> {
        let mut list =
            |this: &mut Self, item| this.key_list(std::slice::from_ref(item), terms, keys);
        let Some((name, items)) = as_sets(item) else { return Ok(vec![list(self, item)?]) };
        let mut sets = Sets::new();
        if name == GROUPING_SETS {
            for item in items {
                sets.extend(self.grouping_sets(item, terms, keys)?);
                if sets.len() > SETS_MAX {
                    return Err(too_many("grouping sets", SETS_MAX));
                }
            }
            return Ok(sets);
        } else if items.len()
            > if name == "cube" { SETS_MAX.ilog2() as usize } else { KEYS_OF_SETS_MAX }
        {
            return Err(if name == "cube" {
                too_many("grouping sets", SETS_MAX)
            } else {
                too_many("keys in grouping sets", KEYS_OF_SETS_MAX)
            });
        }
        let lists = items.into_iter().map(|item| list(self, item)).collect::<Result<Sets>>()?;
        let chosen = |bits: usize| {
            lists
                .iter()
                .enumerate()
                .filter(|(nth, _)| bits >> nth & 1 == 0)
                .flat_map(|(_, list)| list.clone())
                .collect()
        };
        Ok(match name.as_str() {
            "cube" => (0..1 << lists.len()).map(chosen).collect(),
            _ => (0..=lists.len()).rev().map(|kept| lists[..kept].concat()).collect(),
        })
    }

    /// Returns the index of each item in `keys`, and appends the items that are not there yet.
    fn key_list(
        &mut self,
        items: &[ast::Expr],
        terms: &mut Terms,
        keys: &mut Vec<Typed>,
    ) -> Result<Vec<usize>> {
        let mut places = Vec::new();
        for item in items {
            if let ast::Expr::Tuple(inner) = unparenthesized(item) {
                places.extend(self.key_list(inner, terms, keys)?);
                continue;
            }
            let key = self.group_term(item, terms)?;
            places.push(keys.iter().position(|known| known.is_same_as(&key)).unwrap_or_else(
                || {
                    keys.push(key);
                    keys.len() - 1
                },
            ));
            check_width(keys.len())?;
        }
        Ok(places)
    }

    /// Binds a call to the SQL function `grouping`.
    pub(super) fn grouping(&mut self, written: &Written) -> Result<Typed> {
        let place = self.frame().place;
        if !place.takes_aggregates || !(1..32).contains(&written.args.len()) {
            return Err(SqlState::GroupingError
                .error("grouping takes 1 to 31 keys, and stands only where an aggregate can"));
        }
        let args =
            self.in_place(Place::plain("grouping"), |this| this.arguments(written.args))?.values;
        let args: Vec<_> = args.into_iter().map(|arg| arg.expr).collect();
        let known = self
            .frame()
            .groupings
            .iter()
            .find(|(own, _)| *own == args)
            .map(|(_, column)| column.clone());
        let column = known.unwrap_or_else(|| {
            let column = self.fresh_column("grouping", DataType::Int32);
            self.frame().groupings.push((args, column.clone()));
            column
        });
        Ok(Typed::new(Expr::Column(column), Type::Int))
    }

    /// Groups the rows, and rewrites `exprs` to refer to the grouped plan's columns.
    pub(super) fn group(
        &mut self,
        mut plan: LogicalPlan,
        grouping: Grouping,
        exprs: Vec<&mut Expr>,
    ) -> Result<LogicalPlan> {
        let Grouping { keys, sets, .. } = grouping;
        self.attach_sets(&mut plan, &keys.iter().map(|key| &key.expr).collect::<Vec<_>>(), false)?;
        let named = self.named_keys(&mut plan, &keys)?;
        let mut regrouped = Regrouped {
            keys: keys.iter().map(|key| &key.expr).zip(named.iter().map(|it| &it.1)).collect(),
            seen: HashSet::new(),
            ungrouped: Vec::new(),
        };
        for expr in exprs {
            // A constant matches a key only if it is a whole output, as in
            // `SELECT 1, 1 + count(*) … GROUP BY 1`.
            let as_key = regrouped
                .keys
                .iter()
                .find(|(key, _)| **key == *expr)
                .map(|(_, column)| Expr::Column((*column).clone()));
            *expr = as_key.unwrap_or_else(|| self.regroup(&plan, expr.clone(), &mut regrouped));
        }
        let is_always_key = |column: &Column| {
            sets.iter()
                .all(|set| set.iter().any(|&key| keys[key].expr.try_as_col() == Some(column)))
        };
        let mut calls = Vec::new();
        for column in regrouped.ungrouped {
            self.check_dependent(&column, is_always_key)?;
            calls.push(plan::named(ANY_VALUE.call(vec![Expr::Column(column.clone())]), &column));
        }
        for (call, column) in std::mem::take(&mut self.frame().aggregates) {
            calls.push(plan::named(self.attach(&mut plan, call)?, &column));
        }
        let mut groupings = Vec::new();
        for (args, column) in std::mem::take(&mut self.frame().groupings) {
            let places = args
                .iter()
                .map(|arg| keys.iter().position(|key| key.expr == *arg))
                .collect::<Option<Vec<_>>>();
            groupings.push((
                places.ok_or_else(|| {
                    SqlState::GroupingError.error("grouping takes only keys of its own GROUP BY")
                })?,
                column,
            ));
        }
        if sets.len() > 1 {
            return self.by_sets(plan, named, &sets, calls, groupings);
        }
        let plan = self.by_keys(plan, named, calls)?;
        plan::extend(
            plan,
            groupings.iter().map(|(_, column)| plan::named(lit(0_i32), column)).collect(),
        )
    }

    /// Returns each key's expression over `plan`, with the column that contains the key after
    /// grouping.
    fn named_keys(
        &mut self,
        plan: &mut LogicalPlan,
        keys: &[Typed],
    ) -> Result<Vec<(Typed, Column)>> {
        let mut named = Vec::new();
        for key in keys {
            let once = if key.ty.needs_key() { self.once(key.clone()) } else { key.clone() };
            let expr = self.attach(plan, once.expr)?;
            let column = expr
                .try_as_col()
                .cloned()
                .unwrap_or_else(|| self.fresh_column("key", key.ty.arrow()));
            named.push((key.with_expr(expr), column));
        }
        Ok(named)
    }

    fn regroup(&mut self, input: &LogicalPlan, expr: Expr, state: &mut Regrouped) -> Expr {
        let key_of = |node: &Expr| {
            state.keys.iter().find(|(key, _)| *key == node && node.as_literal().is_none())
        };
        let expr = plan::replace(expr, |node| {
            key_of(node).map(|(_, column)| Expr::Column((*column).clone()))
        });
        in_order(&expr).into_iter().for_each(|column| self.regroup_column(input, column, state));
        expr
    }

    fn regroup_column(&mut self, input: &LogicalPlan, column: &Column, state: &mut Regrouped) {
        if state.keys.iter().any(|(_, key)| *key == column) || !state.seen.insert(column.clone()) {
            return;
        }
        let Some(mut step) = self.steps.of(column).cloned() else {
            return state.ungrouped.extend(plan::has(input, column).then(|| column.clone()));
        };
        for outer in step.subquery().into_iter().flat_map(plan::outer_columns) {
            self.regroup_column(input, &outer, state);
        }
        if let Some(expr) = step.expr() {
            *expr = self.regroup(input, expr.clone(), state);
            *self.steps.of(column).expect("it has one") = step;
        }
    }

    /// Checks that an ungrouped column has one value per group. That is so only if the group keys
    /// include the whole primary key of the column's table.
    fn check_dependent(&mut self, column: &Column, is_key: impl Fn(&Column) -> bool) -> Result<()> {
        let scopes = &self.frame().scopes;
        let is_it = |output: &&super::Output| output.value.expr.try_as_col() == Some(column);
        let owner = scopes
            .iter()
            .flat_map(|scope| &scope.ranges)
            .find_map(|range| Some((range, range.columns.iter().find(is_it)?)));
        let name = match owner {
            Some((range, _)) if !range.key.is_empty() && range.key.iter().all(is_key) => {
                return Ok(());
            }
            Some((range, output)) => format!("{}.{}", range.name, output.label),
            None => scopes
                .iter()
                .flat_map(|scope| &scope.columns)
                .find(is_it)
                .map_or("*", |output| &output.label)
                .to_owned(),
        };
        let error = SqlState::GroupingError
            .error(format!("column {name:?} must be in GROUP BY, or in an aggregate"));
        Err(located(error, || self.frame().mentions.get(column).copied().unwrap_or(Span::empty())))
    }

    /// Groups the rows by `keys`. Where equal values can look different, as 1.0 and 1.00 do, a
    /// group shows any one of them.
    pub(super) fn by_keys(
        &mut self,
        mut plan: LogicalPlan,
        keys: Vec<(Typed, Column)>,
        mut calls: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let mut groups = Vec::new();
        for (value, column) in keys {
            if value.ty.needs_key() {
                calls.push(plan::named(ANY_VALUE.call(vec![value.expr.clone()]), &column));
                groups.push(self.key(value).expr.alias(self.fresh_name("key")));
            } else {
                groups.push(plan::named(value.expr, &column));
            }
        }
        if groups.is_empty() && calls.is_empty() {
            calls.push(plan::count_rows().alias(self.fresh_name("count")));
        }
        // For a lone `count(DISTINCT x)`, group by `x` too and count those groups. That is faster
        // than keeping a set for each group, and can spill.
        if let [Expr::Alias(named)] = &mut calls[..]
            && let Expr::AggregateFunction(call) = &mut *named.expr
            && call.func.name() == "count"
            && call.params.distinct
            && call.params.filter.is_none()
            && !groups.is_empty()
        {
            let value = Column::from_name(self.fresh_name("value"));
            let counted = std::mem::replace(&mut call.params.args[0], Expr::Column(value.clone()));
            plan = plan::aggregate(
                plan,
                [&groups[..], &[plan::named(counted, &value)]].concat(),
                Vec::new(),
            )?;
            (groups, call.params.distinct) = (plan::columns(&plan)[..groups.len()].to_vec(), false);
        }
        plan::aggregate(plan, groups, calls)
    }

    fn by_sets(
        &mut self,
        plan: LogicalPlan,
        keys: Vec<(Typed, Column)>,
        sets: &Sets,
        mut calls: Vec<Expr>,
        groupings: Vec<(Vec<usize>, Column)>,
    ) -> Result<LogicalPlan> {
        if keys.len() > KEYS_OF_SETS_MAX {
            return Err(too_many("keys in grouping sets", KEYS_OF_SETS_MAX));
        } else if keys.is_empty() {
            return super::unsupported("GROUPING SETS with no key");
        }
        let name_of = |call: &Expr| {
            if let Expr::Alias(it) = call {
                Some(Expr::Column(Column::new(it.relation.clone(), &it.name)))
            } else {
                None
            }
        };
        let (mut outputs, mut computed, mut columns): (Vec<_>, _, _) =
            (calls.iter().filter_map(name_of).collect(), Vec::new(), Vec::new());
        for (value, column) in keys {
            let key = Column::from_name(self.fresh_name("key"));
            let mut shown = Expr::Column(key.clone());
            if value.ty.needs_key() {
                let any = Column::from_name(self.fresh_name("value"));
                calls.push(plan::named(ANY_VALUE.call(vec![value.expr.clone()]), &any));
                shown = plan::case(vec![(shown.is_not_null(), Expr::Column(any))], None);
            }
            computed.push(plan::named(self.key(value).expr, &key));
            outputs.push(plan::named(shown, &column));
            columns.push(Expr::Column(key));
        }
        let listed = |set: &Vec<usize>| {
            (0..columns.len())
                .filter(|key| set.contains(key))
                .map(|key| columns[key].clone())
                .collect()
        };
        let sets = GroupingSet::GroupingSets(sets.iter().map(listed).collect());
        let plan = plan::aggregate(
            plan::extend(plan, computed)?,
            vec![Expr::GroupingSet(sets.clone())],
            calls,
        )?;
        // A grouping set's id has a bit for each key that the set omits. The last key has the
        // lowest bit.
        let (order, id) = (
            sets.distinct_expr(),
            Expr::Column(Column::from_name(Aggregate::INTERNAL_GROUPING_ID)),
        );
        let id = arrow_cast(id, &DataType::Null, DataType::Int64);
        for (places, column) in groupings {
            let bits = places.iter().rev().enumerate().map(|(nth, &key)| {
                let bit = order
                    .iter()
                    .rev()
                    .position(|own| **own == columns[key])
                    .expect("each key is in a set");
                let is_left_out = binary_expr(id.clone(), Operator::BitwiseAnd, lit(1_i64 << bit))
                    .not_eq(lit(0_i64));
                plan::case(vec![(is_left_out, lit(1_i32 << nth))], Some(lit(0_i32)))
            });
            outputs.extend(
                bits.reduce(|a, b| binary_expr(a, Operator::BitwiseOr, b))
                    .map(|bits| plan::named(bits, &column)),
            );
        }
        plan::project(plan, outputs)
    }

    /// Returns a plan with one row for each distinct combination of `values`, which are rewritten
    /// to its columns. The aggregate `calls` also become columns.
    pub(super) fn distinct(
        &mut self,
        mut plan: LogicalPlan,
        mut values: Vec<&mut Typed>,
        calls: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let (mut keys, mut places) = (Vec::<Typed>::new(), Vec::new());
        for value in &mut values {
            **value = self.resolved(value.clone())?;
            places.push(
                keys.iter()
                    .position(|key| key.is_same_as(value) && !key.expr.is_volatile())
                    .unwrap_or_else(|| {
                        keys.push(value.clone());
                        keys.len() - 1
                    }),
            );
        }
        let named = self.named_keys(&mut plan, &keys)?;
        values
            .into_iter()
            .zip(places)
            .for_each(|(value, place)| value.expr = Expr::Column(named[place].1.clone()));
        self.by_keys(plan, named, calls)
    }
}

/// The state kept while expressions are rewritten to refer to the grouped plan's columns.
struct Regrouped<'a> {
    keys: Vec<(&'a Expr, &'a Column)>,
    seen: HashSet<Column>,
    /// The input columns that are referenced but are not group keys.
    ungrouped: Vec<Column>,
}
