//! Builds an index from chunks.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};

use crate::secondary::key;
use crate::secondary::page::{self, PageOutline};
use crate::{Chunk, ColumnId, Error, Result, Schema, Value, is_encoding_of, plain};
use crate::{IndexDefinition, IndexExpressions, IndexSource};

/// How many entries a page of a segment has.
pub(crate) const PAGE_ENTRIES: usize = 4096;
/// How many of a key's bytes fit in a `u128` beside the entry's number.
const SORTED_BYTES: usize = 12;

#[derive(Default)]
pub(crate) struct IndexBuilder {
    keys: Vec<u8>,
    /// Where each entry's key ends in `keys`, and its row.
    entries: Vec<(u32, u32)>,
    rows: u32,
}

fn values_of(
    source: &IndexSource,
    schema: &Schema,
    chunk: &Chunk,
    expressions: &dyn IndexExpressions,
) -> Result<ArrayRef> {
    let cells = |id: ColumnId| {
        let column = schema.place_of(id).expect("the schema was checked");
        (chunk.column(column), schema.columns[column].ty.arrow())
    };
    match source {
        IndexSource::Column(id) => {
            let (cells, ty) = cells(*id);
            Ok(if is_encoding_of(cells, &ty) { cells.clone() } else { plain(cells, &ty) })
        }
        IndexSource::Expression(expression) => {
            let inputs = expression.inputs.iter().map(|it| cells(it.1));
            expressions.evaluate(
                schema,
                expression,
                inputs.map(|(it, ty)| plain(it, &ty)).collect(),
            )
        }
    }
}

impl IndexBuilder {
    /// Fails if an expression fails for any row. The builder is then of no use.
    pub fn add(
        &mut self,
        index: &IndexDefinition,
        schema: &Schema,
        chunk: &Chunk,
        expressions: &dyn IndexExpressions,
    ) -> Result<()> {
        let mut parts = Vec::new();
        for part in &index.parts {
            let values = values_of(&part.source, schema, chunk, expressions)?;
            let is_number = values.data_type().is_integer() || values.data_type().is_temporal();
            parts.push(if is_number { cast(&values, &DataType::Int64)? } else { values });
        }
        match parts[0].as_list_opt::<i32>().filter(|_| index.is_of_elements) {
            Some(lists) => {
                for row in (0..lists.len()).filter(|&row| lists.is_valid(row)) {
                    for element in lists.value_offsets()[row]..lists.value_offsets()[row + 1] {
                        let value = Value::at(lists.values(), element as usize);
                        self.push(row, |out| key::append(out, &value))?;
                    }
                }
            }
            None => {
                let numbers: Vec<_> =
                    parts.iter().map(|it| it.as_primitive_opt::<Int64Type>()).collect();
                for row in 0..chunk.rows() {
                    self.push(row, |out| {
                        for (values, numbers) in parts.iter().zip(&numbers) {
                            match numbers.filter(|numbers| numbers.is_valid(row)) {
                                Some(numbers) => key::append_integer(out, numbers.value(row)),
                                None => key::append(out, &Value::at(values, row)),
                            }
                        }
                    })?;
                }
            }
        }
        self.rows += chunk.rows() as u32;
        Ok(())
    }

    #[inline]
    fn push(&mut self, row: usize, append: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let start = self.keys.len();
        append(&mut self.keys);
        key::cut(&mut self.keys, start);
        let end = u32::try_from(self.keys.len())
            .map_err(|_| Error::past_limit("an index is too large"))?;
        self.entries.push((end, self.rows + row as u32));
        Ok(())
    }

    /// The memory that the builder takes when it finishes.
    pub fn bytes(&self) -> u64 {
        (2 * self.keys.len() + 27 * self.entries.len()) as u64
    }

    #[inline]
    fn key(&self, entry: usize) -> &[u8] {
        let start = entry.checked_sub(1).map_or(0, |before| self.entries[before].0);
        &self.keys[start as usize..self.entries[entry].0 as usize]
    }

    /// The places at which not all keys have the same byte.
    fn varying_bytes(&self) -> Vec<usize> {
        let (mut any, mut all, mut shortest) = (Vec::new(), Vec::new(), usize::MAX);
        for key in (0..self.entries.len()).map(|entry| self.key(entry)) {
            if key.len() > any.len() {
                any.resize(key.len(), 0_u8);
                all.resize(key.len(), u8::MAX);
            }
            shortest = shortest.min(key.len());
            for ((any, all), byte) in any.iter_mut().zip(&mut all).zip(key) {
                (*any, *all) = (*any | byte, *all & byte);
            }
        }
        (0..any.len()).filter(|&at| any[at] != if at < shortest { all[at] } else { 0 }).collect()
    }

    /// Returns the entries' numbers, in the low bits, in the order of their keys and then their rows.
    fn sorted(&self) -> Vec<u128> {
        let varying = self.varying_bytes();
        let packed = |entry: usize| {
            let (key, mut bytes) = (self.key(entry), (entry as u128).to_be_bytes());
            for (byte, &at) in bytes[..SORTED_BYTES].iter_mut().zip(&varying) {
                *byte = key.get(at).copied().unwrap_or(0);
            }
            u128::from_be_bytes(bytes)
        };
        let mut order: Vec<_> = (0..self.entries.len()).map(packed).collect();
        order.sort_unstable();
        if varying.len() > SORTED_BYTES {
            for ties in order.chunk_by_mut(|a, b| a >> 32 == b >> 32) {
                ties.sort_by_key(|&entry| self.key(entry as u32 as usize));
            }
        }
        order
    }

    /// Returns at least one page.
    pub fn finish(self, page_entries: usize) -> Vec<(PageOutline, ArrayRef)> {
        let page = |order: &[u128]| {
            let numbers = order.iter().map(|&entry| entry as u32 as usize);
            page::encode(&Vec::from_iter(numbers.map(|it| (self.key(it), self.entries[it].1))))
        };
        match self.entries.is_empty() {
            true => vec![page(&[])],
            false => self.sorted().chunks(page_entries).map(page).collect(),
        }
    }
}
