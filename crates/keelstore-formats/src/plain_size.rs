//! How large Arrow data is once every value is written out.
//!
//! Dictionaries, runs and views let a few bytes stand for terabytes. Measuring stops at the limit,
//! and every cell counts at least one byte, so it takes bounded time as well.

use std::ops::Range;

use arrow::array::{
    Array, AsArray, GenericListViewArray, OffsetSizeTrait, RecordBatch, downcast_dictionary_array,
    downcast_run_array, make_array,
};
use arrow::datatypes::{ArrowNativeType, DataType};

/// The size of a batch's rows.
pub fn plain_bytes(batch: &RecordBatch) -> usize {
    const MOST: u64 = 1 << 60;
    let mut allowance = Allowance(MOST);
    allowance.spend_rows(batch).map_or(MOST, |()| MOST - allowance.0) as usize
}

/// A budget of bytes. Its methods return `None` once the budget runs out.
pub(crate) struct Allowance(pub u64);

impl Allowance {
    /// Spends the size of a batch's rows.
    pub fn spend_rows(&mut self, batch: &RecordBatch) -> Option<()> {
        self.take(batch.num_rows() * usize::from(batch.num_columns() == 0))?;
        batch.columns().iter().try_for_each(|column| self.spend(column, 0..column.len()))
    }

    /// Spends the size that converting a batch can produce. Conversion also unpacks values that no
    /// row refers to, so those count too.
    pub fn spend_all(&mut self, batch: &RecordBatch) -> Option<()> {
        let mut unreferenced = Self(self.0);
        self.spend_rows(batch)?;
        batch.columns().iter().try_for_each(|column| unreferenced.spend_children(column))?;
        self.0 = self.0.min(unreferenced.0);
        Some(())
    }

    fn spend_children(&mut self, array: &dyn Array) -> Option<()> {
        for child in array.to_data().child_data().iter().cloned().map(make_array) {
            if let DataType::Dictionary(..)
            | DataType::RunEndEncoded(..)
            | DataType::ListView(_)
            | DataType::LargeListView(_)
            | DataType::Utf8View
            | DataType::BinaryView = child.data_type()
            {
                self.spend(&child, 0..child.len())?;
            }
            self.spend_children(&child)?;
        }
        Some(())
    }

    fn take(&mut self, bytes: usize) -> Option<()> {
        self.0 = self.0.checked_sub(bytes as u64)?;
        Some(())
    }

    fn spend(&mut self, array: &dyn Array, mut rows: Range<usize>) -> Option<()> {
        use DataType as A;
        if rows.is_empty() {
            return Some(());
        }
        if let Some(width) = array.data_type().primitive_width() {
            return self.take(rows.len().checked_mul(width)?);
        }
        self.take(rows.len())?;
        // A view's low 32 bits are its length.
        let viewed = |views: &[u128]| views.iter().map(|&view| view as u32 as usize).sum();
        match array.data_type() {
            A::Utf8 => self.take(span(array.as_string::<i32>().offsets(), rows).len()),
            A::LargeUtf8 => self.take(span(array.as_string::<i64>().offsets(), rows).len()),
            A::Binary => self.take(span(array.as_binary::<i32>().offsets(), rows).len()),
            A::LargeBinary => self.take(span(array.as_binary::<i64>().offsets(), rows).len()),
            A::Utf8View => self.take(viewed(&array.as_string_view().views()[rows])),
            A::BinaryView => self.take(viewed(&array.as_binary_view().views()[rows])),
            A::FixedSizeBinary(width) => self.take(rows.len().checked_mul(width.as_usize())?),
            A::List(_) => {
                let list = array.as_list::<i32>();
                self.spend(list.values(), span(list.offsets(), rows))
            }
            A::LargeList(_) => {
                let list = array.as_list::<i64>();
                self.spend(list.values(), span(list.offsets(), rows))
            }
            A::Map(..) => {
                self.spend(array.as_map().entries(), span(array.as_map().offsets(), rows))
            }
            A::FixedSizeList(_, len) => {
                let items = rows.start * len.as_usize()..rows.end * len.as_usize();
                self.spend(array.as_fixed_size_list().values(), items)
            }
            A::ListView(_) => self.spend_list_views(array.as_list_view::<i32>(), rows),
            A::LargeListView(_) => self.spend_list_views(array.as_list_view::<i64>(), rows),
            // A struct is read as JSON, which repeats the field names in every row.
            A::Struct(fields) => {
                fields.iter().zip(array.as_struct().columns()).try_for_each(|(field, column)| {
                    self.take(rows.len().checked_mul(field.name().len())?)?;
                    self.spend(column, rows.clone())
                })
            }
            A::Union(..) => rows.try_for_each(|row| {
                let (union, at) = (array.as_union(), array.as_union().value_offset(row));
                self.spend(union.child(union.type_id(row)), at..at + 1)
            }),
            A::Dictionary(..) => downcast_dictionary_array! {
                array => rows.filter_map(|row| array.key(row))
                    .try_for_each(|at| self.spend(array.values(), at..at + 1)),
                _ => None
            },
            A::RunEndEncoded(..) => downcast_run_array! {
                array => rows.map(|row| array.get_physical_index(row))
                    .try_for_each(|at| self.spend(array.values(), at..at + 1)),
                _ => None
            },
            _ => Some(()),
        }
    }

    fn spend_list_views<O: OffsetSizeTrait>(
        &mut self,
        lists: &GenericListViewArray<O>,
        mut rows: Range<usize>,
    ) -> Option<()> {
        rows.try_for_each(|row| {
            let start = lists.value_offset(row).as_usize();
            self.spend(lists.values(), start..start + lists.value_size(row).as_usize())
        })
    }
}

fn span<O: OffsetSizeTrait>(offsets: &[O], rows: Range<usize>) -> Range<usize> {
    offsets[rows.start].as_usize()..offsets[rows.end].as_usize()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, DictionaryArray, Int32Array, ListArray, StringArray};
    use arrow::buffer::OffsetBuffer;
    use arrow::datatypes::Field;

    use super::*;

    fn spent(array: ArrayRef, spend: fn(&mut Allowance, &RecordBatch) -> Option<()>) -> u64 {
        let (batch, mut allowance) =
            (RecordBatch::try_from_iter([("a", array)]), Allowance(10_000));
        spend(&mut allowance, &batch.unwrap()).unwrap();
        10_000 - allowance.0
    }

    #[test]
    fn a_value_counts_as_often_as_it_is_used() {
        let text = Arc::new(StringArray::from(vec!["x".repeat(98)]));
        let ten: ArrayRef = Arc::new(DictionaryArray::new(Int32Array::from(vec![0; 10]), text));
        assert_eq!(spent(ten.clone(), Allowance::spend_rows), 1000);
        assert_eq!(spent(ten.slice(0, 2), Allowance::spend_rows), 200);

        // Its only row has one element, but converting it unpacks all ten.
        let item = Arc::new(Field::new_list_field(ten.data_type().clone(), true));
        let list = Arc::new(ListArray::new(item, OffsetBuffer::from_lengths([1]), ten, None));
        assert_eq!(spent(list.clone(), Allowance::spend_rows), 101);
        assert_eq!(spent(list, Allowance::spend_all), 1000);
    }
}
