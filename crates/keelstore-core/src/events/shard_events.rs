//! A shard batch (one shard's events of a log entry), and how it is stored in the log.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, RecordBatch, UInt8Array, UInt32Array};
use arrow::buffer::ScalarBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt8Type, UInt32Type};

use super::{Events, Given, Op};
use crate::encoding::{is_encoding_of, reduce_bit_width};
use crate::{Error, HashRange, Result, Schema, WriteTime};

/// Events with their ordinals: their places in the entry, before it was split by shard.
#[derive(Clone, Debug)]
pub struct ShardEvents {
    pub events: Events,
    pub ordinals: ScalarBuffer<u32>,
}

impl Events {
    /// Splits the events among a number of shards. Returns the ordinals for each hash range that gets any.
    /// Without a key, all events go to the range that has `any_hash`.
    pub fn route(&self, schema: &Schema, shards: u32, any_hash: u64) -> Vec<(HashRange, Vec<u32>)> {
        let mut rows = vec![Vec::new(); shards as usize];
        if schema.is_keyed() {
            for (ordinal, hash) in self.keys(schema).hashes().into_iter().enumerate() {
                rows[HashRange::index_of(hash, shards)].push(ordinal as u32);
            }
        } else {
            rows[HashRange::index_of(any_hash, shards)] = (0..self.len() as u32).collect();
        }
        let routes = (0..).zip(rows).filter(|(_, rows)| !rows.is_empty());
        routes.map(|(index, rows)| (HashRange::nth(index, shards), rows)).collect()
    }

    /// Copies the events with these ordinals into a shard batch.
    pub fn shard_events(&self, schema: &Schema, ordinals: Vec<u32>) -> Result<ShardEvents> {
        let mut events = self.take(&ordinals)?;
        for (column, given) in events.columns.iter_mut().enumerate() {
            if let Some(given) = given {
                given.values = schema.reduce_bit_width(column, given.values.clone());
            }
        }
        Ok(ShardEvents { events, ordinals: ordinals.into() })
    }
}

impl ShardEvents {
    pub(crate) fn slice(&self, range: Range<usize>) -> Self {
        let ordinals = self.ordinals.slice(range.start, range.len());
        Self { events: self.events.slice(range), ordinals }
    }

    /// Keeps only the events whose keys' hashes pass a test.
    pub fn select(&self, schema: &Schema, is_kept: impl Fn(u64) -> bool) -> Result<Self> {
        let own = (0..).zip(self.events.keys(schema).hashes());
        let kept = own.filter(|(_, hash)| is_kept(*hash));
        let kept: Vec<u32> = kept.map(|(event, _)| event).collect();
        let ordinals = kept.iter().map(|&event| self.ordinals[event as usize]).collect();
        Ok(Self { events: self.events.take(&kept)?, ordinals })
    }

    pub fn to_batch(&self, schema: &Schema) -> Result<RecordBatch> {
        let ops = UInt8Array::from_iter_values(self.events.ops.iter().map(|&op| op as u8));
        let mut columns: Vec<(String, ArrayRef)> = vec![
            ("_op".to_owned(), Arc::new(ops)),
            (
                "_ordinal".to_owned(),
                reduce_bit_width(Arc::new(UInt32Array::new(self.ordinals.clone(), None))),
            ),
        ];
        for (column, given) in schema.columns.iter().zip(&self.events.columns) {
            let Some(given) = given else { continue };
            columns.push((column.stored_name(), given.values.clone()));
            if let Some(present) = &given.present {
                let present = BooleanArray::new(present.clone(), None);
                columns.push((format!("p{}", column.id), Arc::new(present)));
            }
        }
        let nullable = columns.into_iter().map(|(name, array)| (name, array, true));
        Ok(RecordBatch::try_from_iter_with_nullable(nullable)?)
    }

    pub fn from_batch(schema: &Schema, batch: &RecordBatch, now: WriteTime) -> Result<Self> {
        let damaged = || Error::corrupt("its columns are not those of this table's events");
        let named = |name: &str| batch.column_by_name(name);
        let ops = named("_op").and_then(|ops| ops.as_primitive_opt::<UInt8Type>());
        let ordinals = named("_ordinal").and_then(|array| cast(array, &DataType::UInt32).ok());
        let (ops, ordinals) = ops.zip(ordinals).ok_or_else(damaged)?;
        let op = |&code: &u8| Op::ALL.get(usize::from(code)).copied();
        let ops = ops.values().iter().map(op).collect::<Option<_>>().ok_or_else(damaged)?;
        let mut columns = Vec::new();
        for (index, column) in schema.columns.iter().enumerate() {
            let values = named(&column.stored_name());
            let fits = |values: &ArrayRef| is_encoding_of(values, &column.ty.arrow());
            if !values.map_or(!schema.identifies(index), fits) {
                return Err(damaged());
            }
            let present = named(&format!("p{}", column.id)).and_then(|bits| bits.as_boolean_opt());
            let present = present.map(|bits| bits.values().clone());
            columns.push(values.map(|values| Given { values: values.clone(), present }));
        }
        Ok(Self {
            events: Events { ops, columns, now },
            ordinals: ordinals.as_primitive::<UInt32Type>().values().clone(),
        })
    }
}
