//! Reads the entries of some rollups as batches.

use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryBuilder, Int64Builder, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::row::RowConverter;
use keelstore_core::{Amount, KeyRange, Merge, Reader, Result, write_amount};
use keelstore_engine::Rollup;
use serde::{Deserialize, Serialize};

use super::amounts::COUNT;
use super::{RollupSpec, Wanted, key_converter, value_converter};

const BATCH_BYTES_MAX: usize = 1 << 20;

/// What a query reads of a rollup.
///
/// Its batches have a column for each key, the number of rows, a total for each of `measures`, and a value for each of
/// `families`. An entry has only the columns of its own family, and NULL in the others.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct RollupRead {
    pub view: String,
    pub fingerprint: u64,
    pub keys: usize,
    /// Whether family 0 is read. Any other family has every group too.
    pub has_rows: bool,
    pub measures: Vec<u8>,
    /// The number of each, and which of its entries it is sorted for.
    pub families: Vec<(u8, Wanted)>,
    /// The sorted bounds of the groups to read, as in a [`KeyRange`].
    pub ranges: Vec<(Vec<u8>, Vec<u8>)>,
}

impl RollupRead {
    pub const ROWS: &str = "$rows";

    pub fn key_name(nth: usize) -> String {
        format!("$key{}", nth + 1)
    }

    pub fn measure_name(number: u8) -> String {
        format!("$total{number}")
    }

    pub fn family_name(number: u8) -> String {
        format!("$value{number}")
    }

    pub fn schema(&self, spec: &RollupSpec) -> SchemaRef {
        let keys =
            spec.keys.iter().enumerate().map(|(nth, key)| (Self::key_name(nth), key.1.clone()));
        let measures =
            self.measures.iter().map(|&number| (Self::measure_name(number), DataType::Binary));
        let family = |&(number, _): &(u8, _)| {
            (Self::family_name(number), spec.families[usize::from(number) - 1].1.clone())
        };
        let all = keys
            .chain([(Self::ROWS.to_owned(), DataType::Int64)])
            .chain(measures)
            .chain(self.families.iter().map(family));
        Arc::new(Schema::new(all.map(|(name, ty)| Field::new(name, ty, true)).collect::<Vec<_>>()))
    }

    /// Whether only some groups are read.
    pub fn is_narrowed(&self) -> bool {
        self.ranges != [(Vec::new(), Vec::new())]
    }

    fn ranges_of(&self, families: impl Iterator<Item = u8>) -> Vec<KeyRange> {
        let range = |family: u8, (low, high): &(Vec<u8>, Vec<u8>)| KeyRange {
            low: [&[family], &low[..]].concat(),
            high: [&[family], &high[..]].concat(),
        };
        families
            .flat_map(|family| self.ranges.iter().map(move |bounds| range(family, bounds)))
            .collect()
    }

    /// Ranges that have about as many entries as are read.
    pub fn ranges_to_count(&self) -> Vec<KeyRange> {
        let others = self
            .families
            .iter()
            .map(|&(number, wanted)| if wanted == Wanted::All { number } else { 0 });
        self.ranges_of(others.chain(self.has_rows.then_some(0)))
    }
}

/// Values in the row format.
#[derive(Default)]
struct Encoded {
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Encoded {
    fn push(&mut self, row: &[u8]) {
        self.bytes.extend_from_slice(row);
        self.ends.push(self.bytes.len());
    }

    fn decode(&self, converter: &RowConverter) -> Result<Vec<ArrayRef>> {
        let (parser, starts) = (converter.parser(), [0].iter().chain(&self.ends));
        let rows =
            starts.zip(&self.ends).map(|(&start, &end)| parser.parse(&self.bytes[start..end]));
        Ok(converter.convert_rows(rows)?)
    }
}

struct Batch {
    keys: Encoded,
    rows: Int64Builder,
    totals: Vec<BinaryBuilder>,
    /// Each family's values, and the batch's rows that have them.
    values: Vec<(Encoded, Vec<usize>)>,
    bytes: usize,
    total: Vec<u8>,
}

impl Batch {
    fn push_group(&mut self, read: &RollupRead, key: &[u8], amounts: &[Amount]) {
        let of = |slot: u64| amounts.iter().find(|it| it.0 == slot).map_or(0, |it| it.1);
        self.keys.push(key);
        self.rows.append_value(of(0) as i64);
        for (&number, totals) in read.measures.iter().zip(&mut self.totals) {
            self.total.clear();
            write_amount(&mut self.total, (COUNT, of(0) - of(number.into())));
            let own = amounts.iter().filter(|it| it.0 as u8 == number && it.0 >> 8 != COUNT);
            own.for_each(|&(slot, amount)| write_amount(&mut self.total, (slot >> 8, amount)));
            totals.append_value(&self.total);
            self.bytes += self.total.len();
        }
    }

    fn push_value(&mut self, family: usize, key: &[u8], value: &[u8]) {
        self.values[family].0.push(value);
        self.values[family].1.push(self.keys.ends.len());
        self.keys.push(key);
        self.rows.append_null();
        self.totals.iter_mut().for_each(BinaryBuilder::append_null);
    }
}

/// The least key that is above all those that start with `prefix`.
fn after(prefix: &[u8]) -> Option<Vec<u8>> {
    let mut next = prefix[..=prefix.iter().rposition(|&byte| byte < u8::MAX)?].to_vec();
    *next.last_mut()? += 1;
    Some(next)
}

pub(crate) struct Entries {
    read: Arc<RollupRead>,
    schema: SchemaRef,
    reader: Reader,
    ranges: Vec<KeyRange>,
    /// The rollups that are left. The last is being read.
    rollups: Vec<Rollup>,
    /// That rollup's entries, and the number of the range that they are in.
    current: Option<(Merge, usize)>,
}

impl Entries {
    /// `schema` is that of [`RollupRead::schema`].
    pub fn new(
        read: Arc<RollupRead>,
        schema: SchemaRef,
        rollups: Vec<Rollup>,
        reader: Reader,
    ) -> Self {
        let mut families: Vec<_> =
            read.families.iter().map(|it| it.0).chain(read.has_rows.then_some(0)).collect();
        families.sort_unstable();
        Self {
            ranges: read.ranges_of(families.into_iter()),
            read,
            schema,
            reader,
            rollups,
            current: None,
        }
    }

    pub fn is_done(&self) -> bool {
        self.rollups.is_empty() || self.ranges.is_empty()
    }

    /// Adds the next entry to the batch, or goes on to the next range or rollup.
    async fn step(&mut self, batch: &mut Batch) -> Result<()> {
        let runs = self.rollups.last().expect("it is not done");
        let Some((merge, nth)) = &mut self.current else {
            let (merge, _) = self.current.insert((Merge::new(runs, self.reader.clone()), 0));
            return merge.seek(&self.ranges[0].low).await;
        };
        let mut skips_to = None;
        if let Some((key, amounts)) = merge.next(&self.ranges[*nth]).await? {
            batch.bytes += key.len();
            let Some(family) = self.read.families.iter().position(|it| it.0 == key[0]) else {
                batch.push_group(&self.read, &key[1..], amounts);
                return Ok(());
            };
            let (key, length) =
                key.split_last_chunk().expect("it ends with the length of the group's key");
            let (group, value) = key.split_at(1 + usize::from(u16::from_be_bytes(*length)));
            batch.push_value(family, &group[1..], value);
            if self.read.families[family].1 == Wanted::All {
                return Ok(());
            }
            skips_to = after(group);
        }
        if let Some(next_group) = skips_to {
            return merge.seek(&next_group).await;
        }
        *nth += 1;
        if let Some(range) = self.ranges.get(*nth) {
            return merge.seek(&range.low).await;
        }
        runs.iter().try_for_each(|run| run.check_unchanged())?;
        (self.current, _) = (None, self.rollups.pop());
        Ok(())
    }

    /// The batch may be empty.
    pub async fn next_batch(&mut self, rows_max: usize) -> Result<RecordBatch> {
        let mut batch = Batch {
            keys: Encoded::default(),
            rows: Int64Builder::with_capacity(128),
            totals: self
                .read
                .measures
                .iter()
                .map(|_| BinaryBuilder::with_capacity(128, 1024))
                .collect(),
            values: self.read.families.iter().map(|_| Default::default()).collect(),
            bytes: 0,
            total: Vec::new(),
        };
        while !self.is_done() && batch.keys.ends.len() < rows_max && batch.bytes < BATCH_BYTES_MAX {
            self.step(&mut batch).await?;
        }
        let (fields, count) = (self.schema.fields(), batch.keys.ends.len());
        let mut columns = batch
            .keys
            .decode(&key_converter(fields[..self.read.keys].iter().map(|it| it.data_type()))?)?;
        columns.push(Arc::new(batch.rows.finish()));
        columns.extend(batch.totals.iter_mut().map(|totals| Arc::new(totals.finish()) as ArrayRef));
        for ((values, rows), (_, wanted)) in batch.values.iter().zip(&self.read.families) {
            let values =
                values.decode(&value_converter(fields[columns.len()].data_type(), *wanted)?)?;
            let mut places = vec![None; count];
            (0..).zip(rows).for_each(|(place, &row)| places[row] = Some(place));
            columns.push(take(&values[0], &UInt32Array::from(places), None)?);
        }
        Ok(RecordBatch::try_new(self.schema.clone(), columns)?)
    }
}

/// The text for EXPLAIN.
impl std::fmt::Display for RollupRead {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.ranges.len() {
            _ if !self.is_narrowed() => write!(f, "view={}, all groups", self.view),
            1 => write!(f, "view={}, 1 range of groups", self.view),
            count => write!(f, "view={}, {count} ranges of groups", self.view),
        }
    }
}
