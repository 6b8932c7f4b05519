//! The part of a WHERE clause that a scan evaluates itself, and the key look-ups and chunk pruning
//! derived from it.

use std::collections::{BTreeSet, HashSet, VecDeque};
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, UInt64Array};
use arrow::buffer::BooleanBuffer;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::Session;
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::{Column, DFSchema, Result, ScalarValue};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{BinaryExpr, Expr, Like, Operator};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::{self, IsNullExpr, Literal, NotExpr};
use datafusion::physical_expr::utils::{Guarantee, LiteralGuarantee, split_conjunction};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use keelstore_core::{ColumnBuilder, ColumnType, Columns, Part, Schema, Value, Zone};
use keelstore_engine::KeyColumns;

use super::select::Selection;
use super::term::Term;

/// The maximum number of keys to look up. A filter with more keys uses a scan instead, because
/// look-ups run on the table's own task.
const KEYS_MAX: usize = 4096;

/// Whether `expr` can never raise an error. A scan also evaluates its filter on dead rows when that
/// is faster than skipping them. So it accepts no filter that could fail: a deleted row must not
/// cause a division by zero.
pub(super) fn cannot_fail(expr: &Expr) -> bool {
    use Operator::{And, Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq, Or};
    match expr {
        Expr::Column(_) | Expr::Literal(..) => true,
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            matches!(
                op,
                And | Or | Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom
            ) && cannot_fail(left)
                && cannot_fail(right)
        }
        Expr::Not(inner)
        | Expr::IsNull(inner)
        | Expr::IsNotNull(inner)
        | Expr::IsTrue(inner)
        | Expr::IsNotTrue(inner)
        | Expr::IsNotFalse(inner)
        | Expr::IsFalse(inner) => cannot_fail(inner),
        Expr::InList(list) => cannot_fail(&list.expr) && list.list.iter().all(cannot_fail),
        Expr::Like(Like { expr, pattern, .. }) => {
            cannot_fail(expr) && matches!(**pattern, Expr::Literal(..))
        }
        _ => false,
    }
}

#[derive(Debug)]
pub(super) struct Filter {
    /// The indexes of the table's columns that the filter reads.
    pub columns: Vec<usize>,
    schema: SchemaRef,
    pub predicate: Arc<dyn PhysicalExpr>,
    terms: Vec<Term>,
    pub takes_tombstones: bool,
}

impl Filter {
    pub fn new(state: &dyn Session, table: &SchemaRef, filters: &[Expr]) -> Result<Option<Self>> {
        let Some(expr) = conjunction(filters.iter().cloned()) else { return Ok(None) };
        let columns = expr.column_refs().into_iter().map(|column| table.index_of(&column.name));
        let columns = Vec::from_iter(columns.collect::<Result<BTreeSet<_>, _>>()?);
        let schema = DFSchema::try_from(table.project(&columns)?)?;
        Self::of(table, columns, state.create_physical_expr(expr, &schema)?).map(Some)
    }

    /// Creates a filter from a physical predicate, whose input schema consists of only `columns`.
    pub fn of(
        table: &SchemaRef,
        columns: Vec<usize>,
        predicate: Arc<dyn PhysicalExpr>,
    ) -> Result<Self> {
        let terms =
            split_conjunction(&predicate).into_iter().map(|term| Term::new(table, term.clone()));
        Ok(Self {
            terms: terms.collect::<Result<_>>()?,
            schema: Arc::new(table.project(&columns)?),
            columns,
            predicate,
            takes_tombstones: false,
        })
    }

    /// Returns the `wanted` rows of a chunk that pass the filter. Terms on dictionary-encoded
    /// columns run first, because comparing codes is cheap. Once few rows remain, each further term
    /// reads only those rows.
    pub fn select(&self, chunk: &Columns, mut wanted: BooleanBuffer) -> Result<Selection> {
        let mut plain = VecDeque::new();
        for term in &self.terms {
            match term.evaluate_dictionary(chunk) {
                Some(passed) => wanted = &wanted & &passed?,
                None => plain.push_back(term),
            }
        }
        while let Some(term) = plain.pop_front_if(|_| wanted.count_set_bits() > chunk.rows / 3) {
            wanted = &wanted & &term.evaluate(chunk, &Selection::All(chunk.rows))?;
        }
        let narrow = |rows: Selection, term: &Term| Ok(rows.narrow(&term.evaluate(chunk, &rows)?));
        plain.into_iter().try_fold(Selection::new(&wanted), narrow)
    }

    /// Returns the values that can pass for each key column, if the filter restricts every key
    /// column to a list of values.
    pub fn key_lists(&self, table: &Schema) -> Option<Vec<Vec<ScalarValue>>> {
        let guarantees = LiteralGuarantee::analyze(&self.predicate);
        let mut lists = Vec::new();
        for &column in table.key_columns() {
            let column = &table.columns[column];
            let is_list = |g: &&LiteralGuarantee| {
                g.guarantee == Guarantee::In && g.column.name == column.name
            };
            let list = match guarantees.iter().find(is_list) {
                Some(list) => {
                    list.literals.iter().filter(|value| !value.is_null()).cloned().collect()
                }
                None => {
                    let mut terms = split_conjunction(&self.predicate).into_iter();
                    vec![terms.find_map(|term| only_value(term.as_ref(), column))?]
                }
            };
            if list.iter().any(|value| value.data_type() != column.ty.arrow()) {
                return None;
            }
            lists.push(list);
        }
        Some(lists).filter(|lists| !lists.is_empty())
    }

    /// Returns the only keys that can pass, if there are at most [`KEYS_MAX`].
    pub fn keys(&self, table: &Schema) -> Option<KeyColumns> {
        let lists = self.key_lists(table)?;
        let count = lists.iter().map(Vec::len).try_fold(1, usize::checked_mul)?;
        if !(1..=KEYS_MAX).contains(&count) {
            return None;
        }
        // Build every combination of the values. The first column changes fastest.
        let (mut columns, mut stride) = (Vec::new(), 1);
        for (list, &column) in lists.iter().zip(table.key_columns()) {
            let values = (0..count).map(|key| list[key / stride % list.len()].clone());
            let array = ScalarValue::iter_to_array(values).ok()?;
            let values = (0..count).map(|key| Value::at(&array, key).into_owned());
            columns.push((table.columns[column].ty.clone(), values.collect()));
            stride *= list.len();
        }
        Some(columns)
    }

    /// Removes the chunks whose zone maps and NULL counts show that no row can pass.
    pub fn prune(&self, parts: Vec<Part>) -> Result<Vec<Part>> {
        let pruning = PruningPredicateBuilder::new()
            .with_file_schema(self.schema.clone())
            .try_build(self.predicate.clone());
        let Some(pruning) =
            pruning.ok().filter(|pruning| !parts.is_empty() && !pruning.always_true())
        else {
            return Ok(parts);
        };
        let may_pass = pruning.prune(&Ranges { filter: self, parts: &parts })?;
        Ok(parts.into_iter().zip(may_pass).filter_map(|(part, may)| may.then_some(part)).collect())
    }
}

/// Returns the only value of `column` that passes a term without `=`: `c IS NULL`, `NOT c`,
/// `c IS NOT DISTINCT FROM` a literal, or a bare `c`.
fn only_value(term: &dyn PhysicalExpr, column: &keelstore_core::Column) -> Option<ScalarValue> {
    let is_it = |expr: &dyn PhysicalExpr| {
        expr.downcast_ref::<expressions::Column>().is_some_and(|named| named.name() == column.name)
    };
    if let Some(test) = term.downcast_ref::<IsNullExpr>() {
        ScalarValue::try_from(column.ty.arrow()).ok().filter(|_| is_it(test.arg().as_ref()))
    } else if let Some(not) = term.downcast_ref::<NotExpr>() {
        is_it(not.arg().as_ref()).then_some(false.into())
    } else if let Some(test) = term.downcast_ref::<expressions::BinaryExpr>() {
        let is_test = *test.op() == Operator::IsNotDistinctFrom && is_it(test.left().as_ref());
        Some(test.right().downcast_ref::<Literal>().filter(|_| is_test)?.value().clone())
    } else {
        is_it(term).then_some(true.into())
    }
}

struct Ranges<'a> {
    filter: &'a Filter,
    parts: &'a [Part],
}

impl Ranges<'_> {
    /// Returns a column's type, and its zone map in each chunk.
    fn zones(&self, column: &Column) -> Option<(ColumnType, impl Iterator<Item = Zone>)> {
        let nth = self.filter.schema.index_of(&column.name).ok()?;
        let ty = ColumnType::of_arrow(self.filter.schema.field(nth).data_type())?;
        let (index, own) = (self.filter.columns[nth], ty.clone());
        Some((ty, self.parts.iter().map(move |part| part.chunk.zone(index, &own))))
    }

    /// Returns one bound from each chunk's zone map: the minimum if `end` is 0, the maximum if it is 1.
    fn extremes(&self, column: &Column, end: usize) -> Option<ArrayRef> {
        // A query compares NaN and the two signed zeros differently from how a chunk orders them.
        let is_ordered = |ty: &ColumnType| !ty.arrow().is_floating() && !ty.arrow().is_nested();
        let (ty, zones) = self.zones(column).filter(|(ty, _)| is_ordered(ty))?;
        let bound = |mut zone: Zone| std::mem::replace(&mut zone.bounds[end], Value::Null);
        Some(ColumnBuilder::collect(&ty, zones.map(bound)))
    }
}

impl PruningStatistics for Ranges<'_> {
    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.extremes(column, 0)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.extremes(column, 1)
    }

    fn num_containers(&self) -> usize {
        self.parts.len()
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_iter_values(
            self.zones(column)?.1.map(|zone| zone.nulls.into()),
        )))
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_iter_values(
            self.parts.iter().map(|part| part.chunk.rows() as u64),
        )))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
