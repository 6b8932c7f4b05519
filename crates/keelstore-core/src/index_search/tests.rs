use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::ArrayRef;
use fastrand::Rng;
use futures::FutureExt;

use super::*;
use crate::chunk::index_builder::IndexBuilder;
use crate::secondary::page::{Page, StoredIndex};
use crate::{
    Chunk, Column, ColumnBuilder, ColumnId, ColumnType, Error, IndexDefinition, IndexExpression,
    IndexExpressions, IndexKey, IndexPart, IndexSource, KeyRange, Part, Reader, Result, Schema,
    TableDefinition, Value,
};

struct NoExpressions;

impl IndexExpressions for NoExpressions {
    fn evaluate(
        &self,
        _: &TableDefinition,
        _: &IndexExpression,
        _: Vec<ArrayRef>,
    ) -> Result<ArrayRef> {
        Err(Error::invalid("it fails"))
    }
}

fn value(random: &mut Rng, ty: &ColumnType) -> Value<'static> {
    match ty {
        _ if random.u8(..8) == 0 => Value::Null,
        ColumnType::BigInt => {
            Value::Integer([i64::MIN, -1, 0, 1, 256, i64::MAX][random.usize(..6)])
        }
        ColumnType::Double => {
            Value::Float([f64::NEG_INFINITY, -1.5, -0.0, 0.0, 2.0, f64::NAN][random.usize(..6)])
        }
        _ => {
            let start = "x".repeat([0, 0, 14, 126, 200][random.usize(..5)]);
            let rest = (0..random.usize(..3)).map(|_| ['\0', '\u{1}', 'a', 'é'][random.usize(..4)]);
            Value::Text(start.chars().chain(rest).collect())
        }
    }
}

fn order(a: &Value, b: &Value) -> Ordering {
    match (a, b) {
        (Value::Integer(a), Value::Integer(b)) => a.cmp(b),
        (Value::Float(a), Value::Float(b)) => {
            a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
        }
        (Value::Text(a), Value::Text(b)) => a.cmp(b),
        _ => (*a == Value::Null).cmp(&(*b == Value::Null)),
    }
}

struct Sample {
    schema: Schema,
    rows: IndexedParts,
}

impl Sample {
    fn new(random: &mut Rng, sources: Vec<IndexSource>) -> Self {
        let types = [ColumnType::BigInt, ColumnType::Double, ColumnType::Text];
        let column =
            |id: u32| Column::new(ColumnId(id), format!("c{id}"), types[random.usize(..3)].clone());
        let mut definition = TableDefinition::new((1..=2).map(column).collect());
        let part = |source| IndexPart { source, is_descending: false, has_nulls_first: false };
        let parts = sources.into_iter().map(part).collect();
        definition.indexes.push(IndexDefinition { name: "i".into(), parts, is_of_elements: false });
        let schema = Schema::new(definition).unwrap();
        let part = |_| {
            let rows = random.usize(1..200);
            let cells = |it: &Column| {
                ColumnBuilder::collect(&it.ty, (0..rows).map(|_| value(random, &it.ty)))
            };
            let columns = schema.columns.iter().map(cells).collect();
            let (positions, ordinals) = (vec![1; rows].into(), vec![0; rows].into());
            let chunk = Chunk::new(&schema, columns, Default::default(), positions, ordinals, None);
            Part::new(chunk.into(), (0..rows).map(|_| random.u8(..4) > 0).collect())
        };
        Self { rows: IndexedParts::new((0..3).map(part).collect()), schema }
    }

    fn of_columns(random: &mut Rng) -> Self {
        Self::new(random, [1, 2].map(|id| IndexSource::Column(ColumnId(id))).into())
    }

    fn search(&self) -> IndexSearch<'_> {
        static READER: Reader = Reader::FOREGROUND;
        IndexSearch {
            schema: &self.schema,
            rows: &self.rows,
            expressions: &NoExpressions,
            reader: &READER,
        }
    }

    fn chunk(&self, part: u32) -> &Arc<Chunk> {
        self.rows.parts[part as usize].chunk.in_memory().unwrap()
    }

    fn live(&self) -> Vec<((u32, u16), [Value<'_>; 2])> {
        let mut all = Vec::new();
        for (number, part) in (0..).zip(&self.rows.parts) {
            let cells =
                |row| [0, 1].map(|column| Value::at(self.chunk(number).column(column), row));
            all.extend(part.live.set_indices().map(|row| ((number, row as u16), cells(row))));
        }
        all
    }

    fn find(&self, ranges: Vec<KeyRange>) -> Hits {
        let condition = IndexCondition::Ranges { index: 0, ranges };
        self.search().find(&condition, usize::MAX).now_or_never().unwrap().unwrap().unwrap()
    }
}

#[test]
fn a_range_has_every_live_row_in_it_and_no_other_unless_keys_are_cut() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let sample = Sample::of_columns(random);
        let [first, low, high] =
            [0, 1, 1].map(|column| value(random, &sample.schema.columns[column].ty));
        let [low, high] = [&low, &high].map(|bound| Some(bound).filter(|it| **it != Value::Null));
        let hits = sample.find(vec![IndexKey::default().then(&first).between(low, high)]);
        let is_exact = sample.schema.columns.iter().all(|column| column.ty != ColumnType::Text);
        let live = sample.live();
        for (hit, [a, b]) in &live {
            let is_in = order(a, &first).is_eq()
                && *b != Value::Null
                && low.is_none_or(|low| order(b, low).is_ge())
                && high.is_none_or(|high| order(b, high).is_le());
            let is_hit = hits.rows.contains(hit);
            assert!(is_hit == is_in || is_hit && !is_exact, "seed {seed}: {a:?}, {b:?}");
        }
        assert!(hits.rows.iter().all(|hit| live.iter().any(|it| it.0 == *hit)), "seed {seed}");
    }
}

#[test]
fn the_first_rows_come_with_their_ties() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let sample = Sample::of_columns(random);
        let (is_descending, parts, count) =
            (random.bool(), random.usize(1..=2), random.usize(1..60));
        let ranges = vec![IndexKey::default().range()];
        let wanted = IndexOrder { index: 0, ranges, is_descending, parts };
        let first = |most| {
            sample.search().first_rows(&wanted, count, most).now_or_never().unwrap().unwrap()
        };
        let (hits, is_all) = first(usize::MAX).unwrap();
        let by = |a: &[Value; 2], b: &[Value; 2]| {
            let own =
                (0..parts).map(|it| order(&a[it], &b[it])).fold(Ordering::Equal, Ordering::then);
            if is_descending { own.reverse() } else { own }
        };
        let mut live = sample.live();
        live.sort_by(|a, b| by(&a.1, &b.1));
        assert_eq!(is_all, live.len() < count, "seed {seed}");
        // A search that may keep few rows gives up or finds the same.
        assert!(first(count).is_none_or(|(own, _)| own.rows == hits.rows), "seed {seed}");
        let count = count.min(live.len());
        let needed: Vec<_> =
            live.iter().filter(|it| by(&it.1, &live[count - 1].1).is_le()).collect();
        assert!(needed.iter().all(|it| hits.rows.contains(&it.0)), "seed {seed}");
        let is_exact = sample.schema.columns.iter().all(|column| column.ty != ColumnType::Text);
        assert!(!is_exact || needed.len() == hits.rows.len(), "seed {seed}");
    }
}

#[test]
fn small_pages_find_what_one_page_does() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let sample = Sample::of_columns(random);
        let key = IndexKey::default();
        let range = match value(random, &sample.schema.columns[0].ty) {
            Value::Text(text) if random.bool() => key.starting_with(&text),
            low if random.bool() => key.between(Some(&low), None),
            own => key.then(&own).range(),
        };
        let rows = |page_entries| {
            let mut builder = IndexBuilder::default();
            builder
                .add(&sample.schema.indexes[0], &sample.schema, sample.chunk(0), &NoExpressions)
                .unwrap();
            let (pages, blocks): (_, Vec<_>) = builder.finish(page_entries).into_iter().unzip();
            let pages = blocks[StoredIndex { fingerprint: 0, pages }.pages_of(&range)]
                .iter()
                .map(Page::new);
            Vec::from_iter(
                pages.flat_map(|page| page.entries_in(&range).map(move |it| page.row(it))),
            )
        };
        assert_eq!(rows(random.usize(1..9)), rows(usize::MAX), "seed {seed}");
    }
}

#[test]
fn rows_whose_expression_fails_are_all_candidates() {
    let expression =
        IndexExpression { text: "1 / c1".into(), inputs: vec![("c1".into(), ColumnId(1))] };
    let sample = Sample::new(&mut Rng::with_seed(0), vec![IndexSource::Expression(expression)]);
    let hits = sample.find(vec![IndexKey::default().then(&Value::Integer(1)).range()]);
    assert_eq!(hits.count(&sample.rows.parts), sample.live().len());
}
