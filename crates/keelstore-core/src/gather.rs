//! Copies chosen cells into a new column that shares no memory with its sources.
//!
//! Arrow's kernels would copy a long text's view but not its bytes, so that one live row would keep
//! a whole dead chunk in memory. They also cannot mix different encodings of a column.

mod fixed;
mod text;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::interleave;
use arrow::datatypes::{
    BinaryViewType, DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int16Type,
    TimestampMicrosecondType,
};

use crate::{Result, is_encoding_of, plain};

/// A cell to copy: which source, and which row of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pick {
    source: u32,
    row: u32,
}

impl Pick {
    /// A pick that produces NULL.
    pub const NONE: Self = Self { source: u32::MAX, row: 0 };

    #[inline]
    pub fn new(source: usize, row: usize) -> Self {
        Self { source: source as u32, row: row as u32 }
    }

    #[inline]
    pub fn source(self) -> usize {
        self.source as usize
    }

    #[inline]
    pub fn row(self) -> usize {
        self.row as usize
    }

    /// Returns the item of `list` for this pick's source. `list` has one item for each source, and
    /// a last one for `NONE`.
    #[inline]
    fn of<T>(self, list: &[T]) -> &T {
        &list[self.source().min(list.len() - 1)]
    }
}

/// Copies the picked cells into a new array. `ty` may be the type of any encoding of the column.
/// Text with few distinct values comes out [dictionary-encoded](crate::DictionaryText), and
/// integers come out no wider than their sources.
pub(crate) fn gather(ty: &DataType, sources: &[&dyn Array], picks: &[Pick]) -> Result<ArrayRef> {
    Ok(match ty {
        DataType::Int16 => fixed::gather::<Int16Type>(ty, sources, picks),
        _ if ty.is_integer() => fixed::integers(ty, sources, picks),
        DataType::Float32 => fixed::gather::<Float32Type>(ty, sources, picks),
        DataType::Float64 => fixed::gather::<Float64Type>(ty, sources, picks),
        DataType::Decimal128(..) => fixed::gather::<Decimal128Type>(ty, sources, picks),
        DataType::Date32 => fixed::gather::<Date32Type>(ty, sources, picks),
        DataType::Timestamp(..) => fixed::gather::<TimestampMicrosecondType>(ty, sources, picks),
        DataType::Utf8View | DataType::Dictionary(..) => {
            text::gather(sources, picks, nulls(sources, picks))
        }
        DataType::BinaryView => {
            let views = sources.iter().map(|array| text::Source::plain(array.as_binary_view()));
            let views: Vec<_> = views.collect();
            Arc::new(text::copy::<BinaryViewType>(&views, picks, nulls(sources, picks)))
        }
        _ => {
            let null = new_null_array(ty, 1);
            let sources = [sources, &[&null]].concat();
            let pair = |pick: &Pick| (pick.source().min(sources.len() - 1), pick.row());
            interleave(&sources, &picks.iter().map(pair).collect::<Vec<_>>())?
        }
    })
}

/// Like [`gather`], but does not copy the bytes under a NULL, because they may be a value that must
/// be erased.
pub(crate) fn gather_blanked(
    ty: &DataType,
    sources: &[&dyn Array],
    picks: &[Pick],
) -> Result<ArrayRef> {
    let array = gather(ty, sources, picks)?;
    if !hides_values(&array) {
        return Ok(array);
    }
    let pick = |(row, &pick)| if array.is_null(row) { Pick::NONE } else { pick };
    gather(ty, sources, &picks.iter().enumerate().map(pick).collect::<Vec<_>>())
}

/// Like [`gather_blanked`], but a source may have a type from before its column was widened to `ty`.
pub(crate) fn gather_widened(
    ty: &DataType,
    sources: &[&dyn Array],
    picks: &[Pick],
) -> Result<ArrayRef> {
    if sources.iter().all(|source| is_encoding_of(*source, ty)) {
        return gather_blanked(ty, sources, picks);
    }
    // Copy from each source apart, so that only the picked cells are converted.
    let mut of_source = vec![Vec::new(); sources.len()];
    let renumber = |pick: &Pick| {
        let own = &mut of_source[pick.source()];
        own.push(Pick::new(0, pick.row()));
        Pick::new(pick.source(), own.len() - 1)
    };
    let picks: Vec<_> = picks.iter().map(renumber).collect();
    let converted = |(source, picks): (&&dyn Array, &Vec<Pick>)| {
        Ok(plain(&gather(source.data_type(), &[*source], picks)?, ty))
    };
    let converted = sources.iter().zip(&of_source).map(converted).collect::<Result<Vec<_>>>()?;
    gather_blanked(ty, &Vec::from_iter(converted.iter().map(AsRef::as_ref)), &picks)
}

/// Whether a NULL cell still has a value underneath it. Gathered text never does.
fn hides_values(array: &ArrayRef) -> bool {
    let Some(nulls) = array.nulls() else { return false };
    let (rows, data) = (!nulls.inner(), array.to_data());
    let width = match array.data_type() {
        DataType::List(_) => {
            return rows.set_indices().any(|row| array.as_list::<i32>().value_length(row) > 0);
        }
        DataType::Boolean => return (array.as_boolean().values() & &rows).count_set_bits() > 0,
        DataType::FixedSizeBinary(width) => Some(*width as usize),
        ty => ty.primitive_width(),
    };
    width.is_some_and(|width| {
        let run = |(start, end)| &data.buffers()[0][start * width..end * width];
        rows.set_slices().map(run).any(|bytes| bytes.iter().fold(0, |all, byte| all | byte) != 0)
    })
}

fn nulls(sources: &[&dyn Array], picks: &[Pick]) -> Option<NullBuffer> {
    let sources = sources.iter().map(|array| array.nulls());
    if sources.clone().flatten().all(|nulls| nulls.null_count() == 0)
        && picks.iter().fold(0, |all, pick| all | pick.source) != Pick::NONE.source
    {
        return None;
    }
    // For each source: its validity bits, their offset, and a row mask. For a source without NULLs,
    // the mask maps every row to one constant bit.
    let bits = sources.map(|nulls| match nulls {
        Some(nulls) if nulls.null_count() > 0 => (nulls.validity(), nulls.offset(), usize::MAX),
        _ => (&[1][..], 0, 0),
    });
    let bits: Vec<_> = bits.chain([(&[0][..], 0, 0)]).collect();
    let valid = BooleanBuffer::collect_bool(picks.len(), |index| {
        let (bytes, offset, mask) = picks[index].of(&bits);
        let at = offset + (picks[index].row() & mask);
        bytes[at / 8] >> (at % 8) & 1 == 1
    });
    Some(NullBuffer::new(valid)).filter(|nulls| nulls.null_count() > 0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoding::{is_encoding_of, reduce_bit_width};
    use crate::{ColumnBuilder, ColumnType, DictionaryText, Value, plain};

    #[test]
    fn integers_keep_their_values_whatever_the_widths_of_their_sources() {
        let ends = [-1, 0, 255, 256, 65_535, 65_536, i32::MAX.into(), u32::MAX.into(), 1 << 32];
        let mut forms = std::collections::BTreeSet::new();
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (ty, ends) = match random.bool() {
                true => (ColumnType::Int, &ends[..7]),
                false => (ColumnType::BigInt, &ends[..]),
            };
            let mut source = |_| {
                let end = random.choice(ends).map(|end| Value::Integer(*end)).unwrap();
                let values = [Value::Null, if random.u8(..4) == 0 { Value::Null } else { end }];
                (reduce_bit_width(ColumnBuilder::collect(&ty, values.clone())), values)
            };
            let sources: Vec<_> = (0..3).map(&mut source).collect();
            let arrays: Vec<&dyn Array> = sources.iter().map(|(array, _)| array.as_ref()).collect();
            let picks: Vec<_> = (0..6).map(|nth| Pick::new(nth / 2, nth % 2)).collect();
            let gathered =
                reduce_bit_width(gather(arrays[0].data_type(), &arrays, &picks).unwrap());
            assert!(is_encoding_of(&gathered, &ty.arrow()));
            let expected = sources.iter().flat_map(|(_, values)| values.clone());
            assert_eq!(&plain(&gathered, &ty.arrow()), &ColumnBuilder::collect(&ty, expected));
            forms.insert(gathered.data_type().clone());
        }
        assert_eq!(forms.len(), 5);
    }

    #[test]
    fn a_long_value_is_not_coded_however_often_it_comes() {
        for bytes in [DictionaryText::VALUE_BYTES_MAX, DictionaryText::VALUE_BYTES_MAX + 1] {
            let text =
                ColumnBuilder::collect(&ColumnType::Text, [Value::Text("x".repeat(bytes).into())]);
            let gathered = gather(&DataType::Utf8View, &[&text], &[Pick::new(0, 0); 100]).unwrap();
            assert_eq!(
                gathered.get_buffer_memory_size() >= 100 * bytes,
                bytes > DictionaryText::VALUE_BYTES_MAX
            );
        }
    }

    #[test]
    fn text_keeps_its_values_whichever_sources_are_dictionary_encoded() {
        let (mut encoded, mut as_views) = (0, 0);
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut arrays = Vec::new();
            for _ in 0..3 {
                let kinds = random.choice([1, 3, 200, 257, 600]).unwrap();
                let mut value = |_| match random.usize(..=kinds) {
                    0 => Value::Null,
                    kind => Value::Text(format!("{}{kind}", "é".repeat(kind % 9)).into()),
                };
                let array = ColumnBuilder::collect(&ColumnType::Text, (0..1000).map(&mut value));
                arrays.push(array.slice(3, 997));
            }
            // Each iteration's output becomes a source for the next.
            for _ in 0..6 {
                let sources: Vec<&dyn Array> = arrays.iter().map(AsRef::as_ref).collect();
                let (first, len) = (random.usize(..sources.len()), random.usize(1..1500));
                let pick = |_| match random.usize(first..=sources.len()) {
                    source if source == sources.len() => Pick::NONE,
                    source => Pick::new(source, random.usize(..sources[source].len())),
                };
                let picks: Vec<_> = (0..len).map(pick).collect();
                let gathered = gather(&DataType::Utf8View, &sources, &picks).unwrap();
                gathered.to_data().validate_full().unwrap();
                let decoded = plain(&gathered, &DataType::Utf8View);
                decoded.to_data().validate_full().unwrap();
                for (row, pick) in picks.iter().enumerate() {
                    let source = sources.get(pick.source());
                    let expected =
                        source.map_or(Value::Null, |array| Value::at(*array, pick.row()));
                    assert_eq!(Value::at(&gathered, row), expected, "seed {seed}");
                    assert_eq!(Value::at(&decoded, row), expected, "seed {seed}");
                }
                match DictionaryText::of(&gathered) {
                    Some(DictionaryText { values, .. }) => {
                        let used: std::collections::BTreeSet<_> =
                            decoded.as_string_view().iter().flatten().collect();
                        assert!(values.iter().flatten().eq(used), "seed {seed}");
                        encoded += 1;
                    }
                    None => as_views += 1,
                }
                arrays.push(gathered);
            }
        }
        assert!(encoded > 100 && as_views > 100);
    }
}
