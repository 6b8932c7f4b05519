//! Works out what a table's indexes can do for a scan's terms and for the order of its first rows.

use std::collections::BTreeSet;

use datafusion::logical_expr::utils::{split_binary, split_conjunction};
use datafusion::logical_expr::{BinaryExpr, Expr, Operator, SortExpr};
use keelstore_core::{IndexCondition, IndexKey, IndexOrder, KeyRange, Value};

use super::index_plan::IndexPlan;
use super::wanted::{Subject, Wanted};

/// The most ranges that the lists of several columns are multiplied to.
const RANGES_MAX: usize = 4096;
/// An OR inside more than this many others is left to the scan.
const DEPTH_MAX: usize = 4;

#[derive(Debug)]
pub(crate) struct Index {
    /// The parts, as far as their expressions still bind.
    pub parts: Vec<Subject>,
    pub is_of_elements: bool,
}

/// A table's indexes, in the schema's order.
#[derive(Debug, Default)]
pub(crate) struct Indexes(pub Vec<Index>);

/// Only the first `count` rows of this order are needed.
#[derive(Clone, Debug)]
pub(crate) struct FirstRows {
    /// Its columns have no qualifier.
    pub order: Vec<SortExpr>,
    pub count: usize,
}

/// The numbers of the terms that something is derived from.
type Used = BTreeSet<usize>;

struct Candidate {
    condition: IndexCondition,
    used: Used,
    /// How many parts have a list of values. More of them usually means fewer rows.
    listed: usize,
}

/// What the terms ask of one part.
#[derive(Default)]
struct Asked<'a> {
    values: Option<Vec<Value<'a>>>,
    from: Option<Value<'a>>,
    to: Option<Value<'a>>,
    start: Option<&'a str>,
    used: Used,
}

impl<'a> Asked<'a> {
    fn of(part: &Subject, terms: &[&'a Expr]) -> Self {
        let mut asked = Self::default();
        for (nth, term) in terms.iter().enumerate() {
            match part.wanted_by(term) {
                Some(Wanted::Values(all)) => {
                    return Self { values: Some(all), used: [nth].into(), ..Self::default() };
                }
                Some(Wanted::From(value)) if asked.from.is_none() => asked.from = Some(value),
                Some(Wanted::To(value)) if asked.to.is_none() => asked.to = Some(value),
                Some(Wanted::StartingWith(start)) if asked.start.is_none() => {
                    asked.start = Some(start)
                }
                _ => continue,
            }
            asked.used.insert(nth);
        }
        asked
    }

    /// The range that has those values after `key`, if they are no list.
    fn range(&self, key: &IndexKey) -> Option<KeyRange> {
        match (self.start, &self.from, &self.to) {
            (Some(start), ..) => Some(key.starting_with(start)),
            (_, None, None) => None,
            (_, from, to) => Some(key.between(from.as_ref(), to.as_ref())),
        }
    }
}

fn ranges_of(index: usize, mut ranges: Vec<KeyRange>) -> IndexCondition {
    ranges.sort_unstable();
    ranges.dedup();
    IndexCondition::Ranges { index, ranges }
}

fn joined(
    mut all: Vec<IndexCondition>,
    join: fn(Vec<IndexCondition>) -> IndexCondition,
) -> Option<IndexCondition> {
    if all.len() < 2 { all.pop() } else { Some(join(all)) }
}

impl Index {
    fn candidates(&self, index: usize, terms: &[&Expr], found: &mut Vec<Candidate>) {
        if let (true, [array]) = (self.is_of_elements, &self.parts[..]) {
            for (nth, term) in terms.iter().enumerate() {
                let ranges = |values: Vec<Value>| {
                    ranges_of(
                        index,
                        values.iter().map(|it| IndexKey::default().then(it).range()).collect(),
                    )
                };
                let all = array.elements_wanted_by(term).into_iter().flatten().map(ranges);
                let condition = joined(all.collect(), IndexCondition::All);
                found.extend(condition.map(|condition| Candidate {
                    condition,
                    used: [nth].into(),
                    listed: 1,
                }));
            }
            return;
        }
        let (mut keys, mut used, mut listed, mut last) =
            (vec![IndexKey::default()], Used::new(), 0, None);
        for asked in self.parts.iter().map(|part| Asked::of(part, terms)) {
            let Some(values) = &asked.values else {
                used.extend(&asked.used);
                last = Some(asked);
                break;
            };
            if listed > 0 && keys.len() * values.len() > RANGES_MAX {
                break;
            }
            keys = keys.iter().flat_map(|key| values.iter().map(|it| key.then(it))).collect();
            used.extend(asked.used);
            listed += 1;
        }
        if !used.is_empty() {
            let range = |key: IndexKey| {
                last.as_ref().and_then(|it| it.range(&key)).unwrap_or_else(|| key.range())
            };
            found.push(Candidate {
                condition: ranges_of(index, keys.into_iter().map(range).collect()),
                used,
                listed,
            });
        }
    }

    /// The index has an order if the terms fix its first parts, and the next ones are the order's.
    fn order(
        &self,
        index: usize,
        terms: &[&Expr],
        order: &[SortExpr],
    ) -> Option<(IndexOrder, Used)> {
        let (mut key, mut used, mut fixed) = (IndexKey::default(), Used::new(), 0);
        let asked = loop {
            let asked = Asked::of(self.parts.get(fixed).filter(|_| !self.is_of_elements)?, terms);
            let Some([value]) = asked.values.as_deref() else { break asked };
            (key, fixed) = (key.then(value), fixed + 1);
            used.extend(asked.used);
        };
        let is_fixed =
            |term: &&SortExpr| self.parts[..fixed].iter().any(|part| part.expr == term.expr);
        let (mut order, mut parts) =
            (order.iter().filter(|term| !is_fixed(term)), self.parts[fixed..].iter());
        let first =
            order.next().filter(|term| parts.next().is_some_and(|it| it.expr == term.expr))?;
        let agrees = |(term, part): &(&SortExpr, &Subject)| {
            term.expr == part.expr && term.asc == first.asc && term.nulls_first != term.asc
        };
        let parts = fixed + 1 + order.zip(parts).take_while(agrees).count();
        let mut ranges = Vec::from_iter(asked.range(&key));
        if ranges.is_empty() && first.nulls_first != first.asc {
            // The index has NULL as its greatest value too.
            ranges.push(key.range());
        } else if ranges.is_empty() {
            ranges = vec![key.between(None, None), key.then(&Value::Null).range()];
            // A key that was cut short no longer tells NULL from a value.
            (ranges[0] != ranges[1]).then_some(())?;
            ranges.rotate_left(first.nulls_first.into());
        } else {
            used.extend(asked.used);
        }
        Some((IndexOrder { index, ranges, is_descending: !first.asc, parts }, used))
    }
}

impl Indexes {
    /// Whether some index serves terms that a scan does not evaluate itself.
    pub fn have_calls(&self) -> bool {
        let is_call = |part: &Subject| part.expr.try_as_col().is_none();
        self.0.iter().any(|index| index.is_of_elements || index.parts.iter().any(is_call))
    }

    /// Returns conditions that all rows pass which pass the terms, the most promising first.
    fn candidates(&self, terms: &[&Expr], depth: usize) -> Vec<Candidate> {
        let mut found = Vec::new();
        self.0.iter().enumerate().for_each(|(nth, index)| index.candidates(nth, terms, &mut found));
        for (nth, term) in terms.iter().enumerate().filter(|_| depth < DEPTH_MAX) {
            if matches!(term, Expr::BinaryExpr(BinaryExpr { op: Operator::Or, .. }))
                && !found.iter().any(|it| it.used.contains(&nth))
            {
                let branch =
                    |branch| all_of(self.candidates(&split_conjunction(branch), depth + 1));
                let branches = split_binary(term, Operator::Or).into_iter().map(branch);
                let condition = branches.collect::<Option<_>>().map(IndexCondition::Any);
                found.extend(condition.map(|condition| Candidate {
                    condition,
                    used: [nth].into(),
                    listed: 0,
                }));
            }
        }
        found.sort_by_key(|it| std::cmp::Reverse((it.listed, it.used.len())));
        let mut used = Used::new();
        found.retain(|it| it.used.iter().filter(|&&nth| used.insert(nth)).count() > 0);
        found
    }

    /// The terms' columns must have no qualifier.
    pub fn plan(&self, terms: &[&Expr], first: Option<&FirstRows>) -> Option<IndexPlan> {
        let mut candidates = self.candidates(terms, 0);
        let first = first.and_then(|FirstRows { order, count }| {
            let orders =
                self.0.iter().enumerate().filter_map(|(nth, it)| it.order(nth, terms, order));
            let (order, used) = orders.max_by_key(|(order, used)| (used.len(), order.parts))?;
            let is_enough = candidates.iter().all(|it| it.used.is_subset(&used));
            Some((order, *count, is_enough))
        });
        let mut used = candidates.iter().flat_map(|it| &it.used);
        let saves_calls = used.any(|&nth| !super::filter::cannot_fail(terms[nth]));
        candidates.truncate(8);
        let plan = IndexPlan {
            condition: all_of(candidates),
            prefers_order: first.as_ref().is_some_and(|it| it.2),
            first: first.map(|(order, count, _)| (order, count)),
            saves_calls,
        };
        (plan.condition.is_some() || plan.first.is_some()).then_some(plan)
    }
}

fn all_of(candidates: Vec<Candidate>) -> Option<IndexCondition> {
    joined(candidates.into_iter().map(|it| it.condition).collect(), IndexCondition::All)
}
