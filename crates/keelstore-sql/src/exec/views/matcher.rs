//! Expresses an aggregation by the entries of a rollup.
//!
//! For a new view the rollup starts empty, and **grows** by whatever the view's own query needs. So that query always
//! matches its rollup.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, ScalarValue, TableReference, plan_datafusion_err};
use datafusion::logical_expr::expr::AggregateFunction;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Aggregate, BinaryExpr, Expr, ExprSchemable, LogicalPlan, Operator};

use super::calls::{Nature, nature_of};
use super::shape::{Shape, Step, reads_inputs, reads_only_inputs};
use super::times;
use crate::exec::call::call_of;
use crate::exec::evaluate::evaluate_constant;
use crate::exec::plan;
use crate::exec::rollup::{
    MEASURES_MAX, Measure, RollupRead, RollupSpec, TALLY, Wanted, tally_call,
};
use crate::exec::scan::RollupAtOnePosition;

/// The error says why a view cannot be live. Nobody reads it if a query does not match.
type Match<T> = Result<T, String>;

const LISTED_MAX: usize = 64;

/// An aggregation, over the columns of a [`RollupRead`] and those of the joins' other sides.
pub(super) struct Matched {
    pub read: RollupRead,
    /// See [`Rewritten::assumed`](super::Rewritten::assumed).
    pub assumed: Vec<(Expr, Expr)>,
    qualifier: TableReference,
    steps: Vec<Step>,
    /// Each key under the name that it has in `groups`.
    keys: Vec<Expr>,
    groups: Vec<Expr>,
    calls: Vec<Expr>,
}

impl Matched {
    /// The terms that every entry must pass, over unqualified columns.
    pub fn terms_on_keys(&self) -> Vec<Expr> {
        let is_own = |term: &&Expr| {
            term.column_refs().iter().all(|it| it.relation.as_ref() == Some(&self.qualifier))
        };
        let terms = self.steps.iter().filter(|step| step.drops_rows()).flat_map(|step| &step.terms);
        terms.filter(is_own).cloned().map(unnormalize_col).collect()
    }

    pub fn plan(self, rollup: RollupAtOnePosition) -> keelstore_core::Result<LogicalPlan> {
        let mut plan = plan::scan(self.qualifier.table(), Arc::new(rollup))?;
        for Step { join, terms, is_barrier } in self.steps {
            plan = match join {
                Some((kind, other)) => plan::join(plan, Arc::unwrap_or_clone(other), kind, terms)?,
                None if is_barrier => plan::Barrier::over(plan),
                None => plan::filter(plan, terms)?,
            };
        }
        let computed = self.keys.into_iter().filter(|key| key.try_as_col().is_none()).collect();
        plan::aggregate(plan::extend(plan, computed)?, self.groups, self.calls)
    }
}

pub(super) struct Matcher<'a> {
    spec: Cow<'a, RollupSpec>,
    /// The owner's inputs, if the rollup may grow.
    input: Option<&'a DFSchema>,
    shape: &'a Shape,
    read: RollupRead,
}

/// Whether `term` allows only a few values of something, and `implied` is true for each.
fn implies(term: &Expr, implied: &Expr) -> bool {
    let (subject, values) = match term {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
            (left, std::slice::from_ref(&**right))
        }
        Expr::InList(list) if !list.negated && list.list.len() <= LISTED_MAX => {
            (&list.expr, &list.list[..])
        }
        _ => return false,
    };
    values.iter().all(|value| {
        // Equal floats can differ in their sign.
        let is_plain = value.as_literal().is_some_and(|it| !it.data_type().is_floating());
        let put_in =
            plan::replace(implied.clone(), |node| (node == &**subject).then(|| value.clone()));
        is_plain
            && !put_in.any_column_refs()
            && evaluate_constant(&put_in).is_ok_and(|it| it == ScalarValue::Boolean(Some(true)))
    })
}

/// A cast that has not failed is NULL only if its operand is.
fn without_cast(expr: &Expr) -> &Expr {
    match (expr, call_of(expr)) {
        (Expr::Cast(cast), _) => &cast.expr,
        (_, Some((call, [operand])))
            if call.function.name == "$cast" && call.args[0].digits().is_some() =>
        {
            operand
        }
        _ => expr,
    }
}

impl<'a> Matcher<'a> {
    pub fn grow(aggregate: &Aggregate, shape: &'a Shape, input: &'a DFSchema) -> Match<RollupSpec> {
        let terms =
            shape.steps.iter().filter(|step| step.drops_rows()).flat_map(|step| &step.terms);
        let mut spec = RollupSpec::default();
        for term in terms.filter(|term| reads_only_inputs(term)) {
            spec.terms.extend((!spec.terms.contains(term)).then(|| term.clone()));
        }
        let mut matcher =
            Self { spec: Cow::Owned(spec), input: Some(input), shape, read: RollupRead::default() };
        matcher.aggregation(aggregate)?;
        Ok(matcher.spec.into_owned())
    }

    pub fn matching(
        aggregate: &Aggregate,
        shape: &'a Shape,
        spec: &'a RollupSpec,
    ) -> Option<Matched> {
        Self { spec: Cow::Borrowed(spec), input: None, shape, read: RollupRead::default() }
            .aggregation(aggregate)
            .ok()
    }

    fn column(&self, name: String) -> Expr {
        Expr::Column(Column::new(Some(self.shape.scan.table_name.clone()), name))
    }

    fn inline(&self, expr: &Expr) -> Match<Expr> {
        self.shape.inline(expr).ok_or_else(|| "its query is too intricate".to_owned())
    }

    fn aggregation(&mut self, aggregate: &Aggregate) -> Match<Matched> {
        let (mut steps, mut assumed) = (self.shape.steps.clone(), Vec::new());
        for own in &self.spec.terms {
            assumed.extend(Self::take_term(&mut steps, own)?);
        }
        let (outputs, mut keys) = (aggregate.schema.columns(), Vec::new());
        let groups = match &aggregate.group_expr[..] {
            [Expr::GroupingSet(_)] if self.input.is_some() => {
                return Err("it has grouping sets".to_owned());
            }
            [Expr::GroupingSet(sets)] => (sets.distinct_expr(), aggregate.group_expr.clone()),
            all => (
                all.iter().collect(),
                outputs[..all.len()].iter().cloned().map(Expr::Column).collect(),
            ),
        };
        for (key, output) in groups.0.into_iter().zip(&outputs) {
            let key = self.inline(key)?;
            // Each family has every group, so one that is read alone can supply one more key.
            let is_alone = aggregate.aggr_expr.is_empty() && self.read.families.is_empty();
            let value = self
                .over_keys(&key)
                .or_else(|| is_alone.then(|| self.family(&key, Wanted::All))?);
            keys.push(plan::named(value.map_or_else(|| self.with_new_keys(&key), Ok)?, output));
        }
        for term in steps.iter_mut().flat_map(|step| &mut step.terms) {
            *term = self.with_new_keys(term)?;
        }
        let (first, mut calls) = (outputs.len() - aggregate.aggr_expr.len(), Vec::new());
        for (nth, named) in (first..).zip(&aggregate.aggr_expr) {
            let Expr::AggregateFunction(call) = self.inline(named)? else {
                return Err(String::new());
            };
            let call = self.call(call, aggregate.schema.field(nth).data_type())?;
            calls.push(plan::named(Expr::AggregateFunction(call), &outputs[nth]));
        }
        self.read.has_rows |= self.read.families.is_empty();
        (self.read.fingerprint, self.read.keys) = (self.spec.fingerprint, self.spec.keys.len());
        let (read, qualifier) =
            (std::mem::take(&mut self.read), self.shape.scan.table_name.clone());
        Ok(Matched { read, assumed, qualifier, steps, keys, groups: groups.1, calls })
    }

    /// Checks that the query wants no row that fails one of the rollup's terms. Returns what that check has assumed.
    fn take_term(steps: &mut [Step], own: &Expr) -> Match<Option<(Expr, Expr)>> {
        let mut is_found = false;
        for step in steps.iter_mut().filter(|step| step.drops_rows()) {
            is_found |= step.terms.extract_if(.., |term| term == own).count() > 0;
            is_found |= step.terms.iter().any(|term| implies(term, own));
        }
        let may_equal = |term: &mut Expr| {
            term.column_refs() == own.column_refs()
                && plan::contains(term, |node| matches!(node, Expr::ScalarVariable(..)))
        };
        match is_found {
            true => Ok(None),
            false => {
                let mut open = steps.iter_mut().filter(|step| step.drops_rows());
                let term = open.find_map(|step| step.terms.extract_if(.., may_equal).next());
                Ok(Some((term.ok_or_else(String::new)?, own.clone())))
            }
        }
    }

    /// Rewrites an expression to read the rollup's keys in the place of the table's columns.
    fn over_keys(&self, expr: &Expr) -> Option<Expr> {
        let keys = || self.spec.keys.iter().enumerate().map(|(nth, key)| (&key.0, nth));
        let column = |nth| self.column(RollupRead::key_name(nth));
        let rewritten = plan::replace(expr.clone(), |node| {
            let same = keys().find(|it| it.0 == node).map(|it| column(it.1));
            same.or_else(|| keys().find_map(|(key, nth)| times::derived(node, key, column(nth))))
        });
        (!reads_inputs(&rewritten)).then_some(rewritten)
    }

    fn type_of(&self, expr: &Expr) -> Match<DataType> {
        expr.get_type(self.input.ok_or_else(String::new)?).map_err(|error| error.to_string())
    }

    /// Like [`Self::over_keys`]. If the rollup may grow, the largest parts that read only its table become keys.
    fn with_new_keys(&mut self, expr: &Expr) -> Match<Expr> {
        if let Some(known) = self.over_keys(expr) {
            return Ok(known);
        }
        self.input.ok_or_else(String::new)?;
        // A group also shows one of its values, and that cannot be computed from its `$key`.
        if reads_only_inputs(expr)
            && call_of(expr).is_none_or(|(call, _)| call.function.name != "$key")
        {
            let ty = self.type_of(expr)?;
            self.spec.to_mut().keys.push((expr.clone(), ty));
            return Ok(self.column(RollupRead::key_name(self.spec.keys.len() - 1)));
        }
        let operand = |own| {
            self.with_new_keys(&own)
                .map(Transformed::yes)
                .map_err(|cause| plan_datafusion_err!("{cause}"))
        };
        expr.clone().map_children(operand).map(|it| it.data).map_err(|error| error.to_string())
    }

    /// Returns the column with the totals of an expression, if the rollup has them.
    fn measure(&mut self, expr: &Expr, wanted: Measure) -> Option<Expr> {
        let is_it = |(own, measure): &(Expr, Measure)| {
            measure.includes(wanted)
                && (own == expr || wanted == Measure::Count && without_cast(own) == expr)
        };
        let number = self.spec.measures.iter().position(is_it)? as u8 + 1;
        self.read.measures.extend((!self.read.measures.contains(&number)).then_some(number));
        self.read.has_rows = true;
        Some(self.column(RollupRead::measure_name(number)))
    }

    /// Returns the column with the wanted values of an expression, if the rollup has them.
    fn family(&mut self, expr: &Expr, wanted: Wanted) -> Option<Expr> {
        let nth = self.spec.families.iter().position(|it| it.0 == *expr && it.2 == wanted)?;
        let family = (nth as u8 + 1, wanted);
        self.read.families.extend((!self.read.families.contains(&family)).then_some(family));
        Some(self.column(RollupRead::family_name(family.0)))
    }

    /// Returns the column that serves an aggregate of `expr`. With `adds`, the rollup gets one if it has none.
    fn kept(&mut self, expr: &Expr, nature: &Nature, adds: bool) -> Match<Option<Expr>> {
        let known = match nature {
            Nature::Linear(outcome) => self.measure(expr, outcome.measure()),
            Nature::OfValues(wanted) => {
                self.family(expr, *wanted).or_else(|| self.family(expr, Wanted::All))
            }
            Nature::OfAnyRow => return Ok(None),
        };
        if known.is_some() || !adds || !reads_only_inputs(expr) {
            return Ok(known);
        } else if self.spec.measures.len().max(self.spec.families.len()) == MEASURES_MAX {
            return Err(format!("it has more than {MEASURES_MAX} aggregates"));
        }
        let ty = self.type_of(expr)?;
        match nature {
            Nature::Linear(outcome) => {
                self.spec.to_mut().measures.push((expr.clone(), outcome.measure()))
            }
            Nature::OfValues(wanted) => {
                self.spec.to_mut().families.push((expr.clone(), ty, *wanted))
            }
            Nature::OfAnyRow => {}
        }
        self.kept(expr, nature, false)
    }

    fn call(&mut self, mut call: AggregateFunction, result: &DataType) -> Match<AggregateFunction> {
        let (nature, grows) = (nature_of(&call, result)?, self.input.is_some());
        let (value, mut filter) =
            (call.params.args[0].clone(), call.params.filter.take().map(|it| *it));
        let mut kept = None;
        if let Some(condition) = filter.clone() {
            let adds = grows && self.over_keys(&condition).is_none();
            kept = self.kept(&plan::case(vec![(condition, value.clone())], None), &nature, adds)?;
            filter.take_if(|_| kept.is_some());
        }
        if kept.is_none() && self.over_keys(&value).is_none() {
            kept = self.kept(&value, &nature, grows)?;
        }
        call.params.filter = filter.map(|it| self.with_new_keys(&it)).transpose()?.map(Box::new);
        let rows = kept.is_none().then(|| self.column(RollupRead::ROWS.to_owned()));
        let input = kept.map_or_else(|| self.with_new_keys(&value), Ok)?;
        match nature {
            Nature::Linear(outcome) => {
                self.read.has_rows = true;
                (call.func, call.params.args) =
                    (TALLY.clone(), tally_call(input, rows, result, &outcome));
            }
            _ => call.params.args[0] = input,
        }
        Ok(call)
    }
}
