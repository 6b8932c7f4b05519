//! Random tables and events. There are few keys and few versions, and values lie at the limits of
//! their types, so ties, late events and overflows are common.

mod alter;
mod values;

use fastrand::Rng;
use keelstore_core::{
    Column, ColumnBuilder, ColumnDefault, ColumnId, ColumnType, Draft, Events, Given, Grain, Late,
    MergeRule, Micros, Op, PartitionBy, Schema, TableDefinition, Upsert, Value, WriteTime,
};

use crate::Event;
pub(crate) use alter::{FAILS_FOR_NULL, altered, with_spares};
use values::{cell, types, value};

#[derive(Clone)]
pub struct Workload {
    random: Rng,
    pub definition: TableDefinition,
    /// Each key column has at most this many values.
    key_values: u8,
    /// Each non-key column has at most this many values. With few, text is dictionary-encoded.
    cell_values: u8,
    /// This many neighbouring columns are present or absent together in an event, so that they
    /// share their cell versions.
    together: usize,
    /// The current version, which drifts upwards as events are generated.
    version: i64,
}

pub(crate) fn pick<T: Clone>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())].clone()
}

impl Workload {
    pub fn new(mut random: Rng) -> Self {
        use ColumnType::{Array, Double, Json, Real};
        let r = &mut random;
        let upsert = pick(
            r,
            &[
                Upsert::None,
                Upsert::First,
                Upsert::Full,
                Upsert::Full,
                Upsert::Partial,
                Upsert::Partial,
                Upsert::Partial,
                Upsert::Partial,
            ],
        );
        let mut columns = Vec::new();
        let mut add = |ty: ColumnType, merge: Option<MergeRule>, default: Option<ColumnDefault>| {
            let id = ColumnId(columns.len() as u32 + 1);
            columns.push(Column { default, merge, ..Column::new(id, format!("c{id}"), ty) });
            id
        };
        let key_types = types(|ty| !matches!(ty, Real | Double | Json | Array(_)));
        let key_columns = if upsert == Upsert::None { 0 } else { pick(r, &[1, 1, 2]) };
        let key: Vec<_> = (0..key_columns).map(|_| add(pick(r, &key_types), None, None)).collect();
        let has_version = matches!(upsert, Upsert::Full | Upsert::Partial) && r.u8(..4) > 0;
        let version = has_version
            .then(|| add(pick(r, &types(|ty| ty.is_integer() || ty.is_time())), None, None));
        let wants_time = r.u8(..3) == 0;
        for nth in 0..r.usize(1..8) {
            let merge = (upsert == Upsert::Partial).then(|| pick(r, &MergeRule::ALL));
            let ty = pick(
                r,
                &types(|ty| match merge {
                    Some(MergeRule::Sum) => ty.is_number(),
                    Some(MergeRule::Hll) => *ty == ColumnType::Bytea,
                    _ if wants_time
                        && nth == 0
                        && !matches!(merge, Some(MergeRule::Union | MergeRule::Append)) =>
                    {
                        ty.is_time()
                    }
                    Some(MergeRule::Min | MergeRule::Max) => !matches!(ty, Json | Array(_)),
                    Some(MergeRule::Union | MergeRule::Append) => matches!(ty, Array(_)),
                    _ => true,
                }),
            );
            let takes_default = matches!(
                merge,
                None | Some(MergeRule::Last | MergeRule::LastNonNull | MergeRule::Sum)
            );
            let default = match ty.is_time() && r.bool() {
                true => ColumnDefault::Now,
                false => ColumnDefault::Constant(value(&ty, r.u8(..20))),
            };
            add(ty, merge, Some(default).filter(|_| takes_default && r.u8(..3) == 0));
        }
        let late = if has_version && r.u8(..4) == 0 { Late::Drop } else { Late::Merge };
        let times = columns.iter().filter(|column| wants_time && column.ty.is_time());
        let partition_by = r
            .choice(times.collect::<Vec<_>>())
            .map(|column| PartitionBy { grain: pick(r, &Grain::BY_NAME).1, column: column.id });
        let mut definition = TableDefinition {
            nulls_not_distinct: !key.is_empty() && r.u8(..4) == 0,
            shards: pick(r, &[1, 2, 3, 4, 9]),
            key,
            version,
            upsert,
            late,
            partition_by,
            ..TableDefinition::new(columns)
        };
        alter::set_options(r, &mut definition);
        let (key_values, cell_values) = (pick(r, &[2, 6, 15, 200]), pick(r, &[3, 20, 20]));
        let together = pick(r, &[1, 1, 2, 4]);
        Self { key_values, cell_values, together, random, definition, version: -20 }
    }

    /// Returns a workload for another table with the same schema, with its own random numbers.
    pub(crate) fn twin(&mut self) -> Self {
        Self { random: self.random.fork(), ..self.clone() }
    }

    pub fn event(&mut self, schema: &Schema) -> Event {
        let random = &mut self.random;
        let op = match random.u8(..if schema.is_keyed() { 36 } else { 1 }) {
            1..4 => Op::Delete,
            4..7 => Op::Assign,
            7 => Op::Purge,
            8 | 9 => Op::Patch,
            _ => Op::Upsert,
        };
        self.version += i64::from(random.u8(..10) == 0);
        let mut fate = random.u8(..6);
        let field = |(index, column): (usize, &Column)| {
            if schema.key_columns().contains(&index) {
                let is_null = schema.nulls_not_distinct && random.u8(..4) == 0;
                Some(if is_null {
                    Value::Null
                } else {
                    value(&column.ty, random.u8(..self.key_values))
                })
            } else if schema.version_column() == Some(index) {
                let is_given =
                    matches!(op, Op::Upsert | Op::Patch) || op == Op::Delete && random.bool();
                is_given.then(|| Value::Integer(self.version - pick(random, &[0, 0, 1, 2, 5, 40])))
            } else {
                if index % self.together == 0 {
                    fate = random.u8(..6);
                }
                match fate {
                    0 | 1 => None,
                    2 => Some(Value::Null),
                    _ => Some(cell(column, random.u8(..self.cell_values))),
                }
            }
        };
        Event { op, fields: schema.columns.iter().enumerate().map(field).collect() }
    }
}

/// Converts valid model events to the engine's `Events`.
pub fn to_events(schema: &Schema, events: &[Event], now: Micros) -> Events {
    let given = |(index, column): (usize, &Column)| {
        let fields = || events.iter().map(|event| &event.fields[index]);
        fields().any(Option::is_some).then(|| Given {
            values: ColumnBuilder::collect(
                &column.ty,
                fields().map(|field| field.clone().unwrap_or(Value::Null)),
            ),
            present: Some(fields().map(Option::is_some).collect()),
        })
    };
    let columns = schema.columns.iter().enumerate().map(given).collect();
    let draft = Draft { ops: events.iter().map(|event| event.op).collect(), columns };
    let (events, violations) =
        draft.check(schema, WriteTime::utc(now), Vec::new()).expect("checking cannot fail");
    assert!(violations.is_empty(), "{violations:?}");
    events
}
