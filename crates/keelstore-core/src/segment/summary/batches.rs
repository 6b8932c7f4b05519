//! A summary as Arrow batches. `docs/format.md` lists their columns.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Int64Array, RecordBatch, new_null_array,
};
use arrow::buffer::{BooleanBuffer, Buffer};
use arrow::datatypes::Int64Type;

use super::{Block, Summary};
use crate::chunk::{Outline, Zone, id_array};
use crate::secondary::page::{PageOutline, StoredIndex};
use crate::{ColumnBuilder, ColumnType, Error, Micros, Position, Result, RowId, Value};

fn batch<const N: usize>(columns: [(&str, ArrayRef); N]) -> Result<RecordBatch> {
    Ok(RecordBatch::try_from_iter_with_nullable(columns.map(|(name, it)| (name, it, true)))?)
}

fn numbers<T>(all: &[T], number: impl Fn(&T) -> Option<i64>) -> ArrayRef {
    Arc::new(all.iter().map(number).collect::<Int64Array>())
}

impl Summary {
    /// Returns the batches of the zone maps, of the chunks, of the blocks, and of the indexes' pages.
    pub fn to_batches(&self) -> Result<[RecordBatch; 4]> {
        let bounds = |(number, field): (usize, &arrow::datatypes::FieldRef)| {
            let ty =
                ColumnType::of_arrow(field.data_type()).filter(|_| number < self.columns.len());
            let zones = (0..self.chunks.len()).map(|chunk| self.zone(chunk, number));
            let array = match ty {
                Some(ty) => ColumnBuilder::collect(&ty, zones.flat_map(|it| it.bounds.clone())),
                None => new_null_array(field.data_type(), 2 * self.chunks.len()),
            };
            (field.clone(), array)
        };
        let (fields, bounds): (Vec<_>, _) =
            self.fields.fields().iter().enumerate().map(bounds).unzip();
        let nullable = fields.iter().map(|field| field.as_ref().clone().with_nullable(true));
        let nullable = arrow::datatypes::Schema::new(nullable.collect::<Vec<_>>());
        let (chunks, blocks) = (&self.chunks[..], &self.blocks[..]);
        let ids = |end: fn(&(RowId, RowId)) -> RowId| -> ArrayRef {
            Arc::new(id_array(chunks.iter().map(|it| end(&it.ids))))
        };
        let tombstones = chunks.iter().map(|it| Some(it.tombstones.as_ref()?.sliced().to_vec()));
        let pages =
            self.indexes.iter().flat_map(|it| it.pages.iter().map(|page| (it.fingerprint, page)));
        let pages: Vec<_> = pages.collect();
        let keys = |end: fn(&PageOutline) -> &[u8]| -> ArrayRef {
            Arc::new(BinaryArray::from_iter_values(pages.iter().map(|it| end(it.1))))
        };
        Ok([
            RecordBatch::try_new(Arc::new(nullable), bounds)?,
            batch([
                ("rows", numbers(chunks, |it| Some(it.rows as i64))),
                ("bytes", numbers(chunks, |it| Some(it.bytes as i64))),
                ("largest_row", numbers(chunks, |it| Some(it.size_bound as i64))),
                ("first_position", numbers(chunks, |it| Some(it.first.0 as i64))),
                ("first_ordinal", numbers(chunks, |it| Some(it.first.1.into()))),
                ("oldest", numbers(chunks, |it| Some(it.oldest.0 as i64))),
                ("newest", numbers(chunks, |it| Some(it.newest.0 as i64))),
                ("oldest_delete", numbers(chunks, |it| Some(it.delete_times?.0.0))),
                ("newest_delete", numbers(chunks, |it| Some(it.delete_times?.1.0))),
                ("least_id", ids(|ids| ids.0)),
                ("greatest_id", ids(|ids| ids.1)),
                ("tombstones", Arc::new(tombstones.collect::<BinaryArray>())),
                ("has_key", Arc::new(BooleanArray::from(vec![self.has_key; chunks.len()]))),
            ])?,
            batch([
                ("nulls", numbers(blocks, |it| Some(it.zone.nulls.into()))),
                ("same_as", numbers(blocks, |it| Some(it.same_as.into()))),
                ("is_compact", numbers(blocks, |it| Some(it.is_compact.into()))),
            ])?,
            batch([
                ("index", numbers(&pages, |it| Some(it.0 as i64))),
                ("entries", numbers(&pages, |it| Some(it.1.entries.into()))),
                ("first", keys(|page| &page.first)),
                ("last", keys(|page| &page.last)),
            ])?,
        ])
    }

    pub fn from_batches(batches: &[RecordBatch]) -> Result<Self> {
        Self::of_batches(batches).ok_or_else(|| Error::corrupt("its summary cannot be read"))
    }

    fn of_batches(batches: &[RecordBatch]) -> Option<Self> {
        let [zones, chunks, blocks, pages] = batches else { return None };
        let number = |batch: &RecordBatch, column: usize, row: usize| {
            let numbers = batch.columns().get(column)?.as_primitive_opt::<Int64Type>()?;
            (row < numbers.len() && numbers.is_valid(row)).then(|| numbers.value(row))
        };
        let ids = |name| Some(RowId::all_in(chunks.column_by_name(name)?));
        let (least, greatest) = (ids("least_id")?, ids("greatest_id")?);
        let tombstones = chunks.column_by_name("tombstones")?.as_binary_opt::<i32>()?;
        let outline = |(chunk, tombstones): (usize, Option<&[u8]>)| {
            let of = |column| number(chunks, column, chunk);
            let rows = of(0)? as usize;
            Some(Outline {
                rows,
                bytes: of(1)? as u64,
                size_bound: of(2)? as usize,
                first: (of(3)? as u64, of(4)? as u32),
                oldest: Position(of(5)? as u64),
                newest: Position(of(6)? as u64),
                delete_times: of(7).map(Micros).zip(of(8).map(Micros)),
                ids: (least[chunk], greatest[chunk]),
                tombstones: tombstones.map(|bits| BooleanBuffer::new(Buffer::from(bits), 0, rows)),
            })
        };
        let outlines: Vec<_> = tombstones.iter().enumerate().map(outline).collect::<Option<_>>()?;
        let width = zones.num_columns();
        let block = |block: usize| {
            let (cells, chunk) = (zones.column(block % width), block / width);
            let bounds = [0, 1].map(|end| Value::at(cells, 2 * chunk + end).into_owned());
            Some(Block {
                zone: Zone { bounds, nulls: number(blocks, 0, block)? as u32 },
                same_as: number(blocks, 1, block)? as u16,
                is_compact: number(blocks, 2, block)? != 0,
            })
        };
        let all = (0..outlines.len() * width).map(block).collect::<Option<_>>()?;
        let has_key = chunks.column_by_name("has_key")?.as_boolean_opt()?.true_count() > 0;
        let keys = |name| pages.column_by_name(name)?.as_binary_opt::<i32>();
        let mut indexes = Vec::<StoredIndex>::new();
        for (page, (first, last)) in keys("first")?.iter().zip(keys("last")?).enumerate() {
            let (fingerprint, entries) =
                (number(pages, 0, page)? as u64, number(pages, 1, page)? as u32);
            let outline = PageOutline { first: first?.into(), last: last?.into(), entries };
            match indexes.last_mut().filter(|index| index.fingerprint == fingerprint) {
                Some(index) => index.pages.push(outline),
                None => indexes.push(StoredIndex { fingerprint, pages: vec![outline] }),
            }
        }
        Some(Self::new(
            crate::Layout::fields_like(zones.schema_ref()),
            outlines,
            all,
            has_key,
            indexes,
        ))
    }
}
