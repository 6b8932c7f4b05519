//! Gathers text and bytes. Text with few distinct values is dictionary-encoded; everything else
//! becomes Arrow views.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, ByteView, DictionaryArray, GenericByteViewArray, UInt8Array,
};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{ByteViewType, StringViewType};
use xxhash_rust::xxh3::xxh3_64;

use super::Pick;
use crate::DictionaryText;

/// The longest value that an Arrow view stores inline. Longer values are in a data buffer.
const INLINE_BYTES_MAX: u32 = 12;

#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    /// One view for each row, or for each dictionary value if `codes` is set.
    views: &'a [u128],
    buffers: &'a [Buffer],
    codes: Option<&'a [u8]>,
}

impl<'a> Source<'a> {
    pub fn plain<T: ByteViewType>(array: &'a GenericByteViewArray<T>) -> Self {
        let (views, buffers) = (array.views(), array.data_buffers());
        Self { views, buffers, codes: None }
    }

    fn of_text(array: &'a dyn Array) -> Self {
        match DictionaryText::of(array) {
            Some(DictionaryText { codes, values }) => {
                Self { codes: Some(codes.values()), ..Self::plain(values) }
            }
            None => Self::plain(array.as_string_view()),
        }
    }

    /// Where a row's value is among `views`.
    #[inline]
    fn place(&self, row: usize) -> usize {
        self.codes.map_or(row, |codes| codes[row].into())
    }

    /// The bytes of a long value.
    #[inline]
    fn bytes(&self, view: u128) -> &'a [u8] {
        let ByteView { length, buffer_index, offset, .. } = ByteView::from(view);
        &self.buffers[buffer_index as usize][offset as usize..][..length as usize]
    }
}

/// Runs `$body` with the index of each cell that is not NULL. This is a macro because a closure
/// would not be inlined into both loops.
macro_rules! for_each_valid {
    ($index:ident in $len:expr, $nulls:expr, $body:block) => {
        match $nulls {
            None => for $index in 0..$len $body,
            Some(nulls) => for $index in nulls.valid_indices() $body,
        }
    };
}

pub(super) fn gather(
    sources: &[&dyn Array],
    picks: &[Pick],
    nulls: Option<NullBuffer>,
) -> ArrayRef {
    let sources: Vec<_> = sources.iter().map(|array| Source::of_text(*array)).collect();
    let Some((mut codes, firsts)) = code(&sources, picks, &nulls) else {
        return Arc::new(copy::<StringViewType>(&sources, picks, nulls));
    };
    let found = copy::<StringViewType>(&sources, &firsts, None);
    let mut order: Vec<usize> = (0..found.len()).collect();
    order.sort_unstable_by_key(|&code| found.value(code));
    let mut sorted_code = [0; DictionaryText::VALUES_MAX];
    (0..=u8::MAX).zip(&order).for_each(|(sorted, &code)| sorted_code[code] = sorted);
    codes.iter_mut().for_each(|code| *code = sorted_code[usize::from(*code)]);
    let order: Vec<_> = order.into_iter().map(|code| Pick::new(0, code)).collect();
    let values = copy::<StringViewType>(&[Source::plain(&found)], &order, None);
    // SAFETY: the code of each cell that is not NULL is the place of one of the values.
    Arc::new(unsafe {
        DictionaryArray::new_unchecked(UInt8Array::new(codes.into(), nulls), Arc::new(values))
    })
}

/// Copies the picked cells into a new view array. `T` must be the type of every source.
pub(super) fn copy<T: ByteViewType>(
    sources: &[Source],
    picks: &[Pick],
    nulls: Option<NullBuffer>,
) -> GenericByteViewArray<T> {
    let mut views = vec![0; picks.len()];
    for_each_valid!(index in picks.len(), &nulls, {
        let source = &sources[picks[index].source()];
        views[index] = source.views[source.place(picks[index].row())];
    });
    let is_long = |view: u128| view as u32 > INLINE_BYTES_MAX;
    let mut long = Vec::with_capacity(picks.len());
    for (&view, pick) in views.iter().zip(picks).filter(|(view, _)| is_long(**view)) {
        long.push(sources[pick.source()].bytes(view));
    }
    let mut bytes = Vec::with_capacity(long.iter().map(|value| value.len()).sum());
    assert!(i32::try_from(bytes.capacity()).is_ok(), "entries and chunks are bounded");
    for block in long.chunks(64) {
        // Prefetch the block, so that its cache misses overlap. The copies below branch, so they
        // would miss one at a time.
        std::hint::black_box(
            block.iter().fold(0, |all, value| all ^ value[0] ^ value[value.len() - 1]),
        );
        block.iter().for_each(|value| bytes.extend_from_slice(value));
    }
    let mut offset = 0;
    for view in views.iter_mut().filter(|view| is_long(**view)) {
        // Keep the view's length and prefix, and point it into the new buffer.
        *view = u128::from(*view as u64) | u128::from(offset) << 96;
        offset += *view as u32;
    }
    let buffers = Vec::from_iter((!bytes.is_empty()).then(|| Buffer::from_vec(bytes)));
    // SAFETY: each view is zero, or a valid one of the same type whose bytes were copied whole to
    // where it now points. Checking them would read every byte again.
    unsafe { GenericByteViewArray::new_unchecked(views.into(), buffers, nulls) }
}

const PLACES: usize = 4 * DictionaryText::VALUES_MAX;

/// Assigns a number to each distinct value, in order of first appearance.
struct Numbering<'a> {
    /// An open-addressed hash table. Each slot has a value's number plus one, or 0 if it is empty.
    table: [u16; PLACES],
    /// Each value's view, or for a long one its length and its bytes.
    values: Vec<(u128, &'a [u8])>,
    firsts: Vec<Pick>,
    values_max: usize,
}

impl<'a> Numbering<'a> {
    #[inline]
    fn home(hash: u64) -> usize {
        (hash >> (64 - PLACES.ilog2())) as usize
    }

    #[inline]
    fn hash_of_short(view: u128) -> u64 {
        let folded = (view as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ (view >> 64) as u64;
        folded.wrapping_mul(0xbf58_476d_1ce4_e5b9)
    }

    /// [`Self::number`] for plain text, with a fast path for a short value that was seen before.
    #[inline(always)]
    fn number_again(&mut self, source: &Source<'a>, pick: Pick) -> Option<u8> {
        let view = source.views[pick.row()];
        let number = self.table[Self::home(Self::hash_of_short(view))].wrapping_sub(1);
        match self.values.get(usize::from(number)) {
            Some((known, [])) if *known == view => Some(number as u8),
            _ => self.number(source, pick),
        }
    }

    /// Returns the number of the picked value, assigning one if the value is new. Returns `None` if
    /// the value is too long or the dictionary is full.
    fn number(&mut self, source: &Source<'a>, pick: Pick) -> Option<u8> {
        let view = source.views[source.place(pick.row())];
        let (view, bytes, hash) = match view as u32 {
            ..=INLINE_BYTES_MAX => (view, &[][..], Self::hash_of_short(view)),
            length if length as usize > DictionaryText::VALUE_BYTES_MAX => return None,
            length => (length.into(), source.bytes(view), xxh3_64(source.bytes(view))),
        };
        let mut at = Self::home(hash);
        while let Some(number) = self.table[at].checked_sub(1) {
            let known = self.values[usize::from(number)];
            if known.0 == view && (bytes.is_empty() || known.1 == bytes) {
                return Some(number as u8);
            }
            at = (at + 1) % PLACES;
        }
        if self.values.len() == self.values_max {
            return None;
        }
        self.values.push((view, bytes));
        self.firsts.push(pick);
        self.table[at] = self.values.len() as u16;
        Some((self.values.len() - 1) as u8)
    }
}

/// Dictionary-encodes the picked cells. Returns each cell's code and each code's first cell, or
/// `None` if a value is too long or there are too many distinct values.
fn code(
    sources: &[Source],
    picks: &[Pick],
    nulls: &Option<NullBuffer>,
) -> Option<(Vec<u8>, Vec<Pick>)> {
    const UNKNOWN: u16 = u16::MAX;
    let values_max =
        Some(DictionaryText::VALUES_MAX.min(picks.len() / 2)).filter(|&most| most > 0)?;
    let (table, values, firsts) = ([0; _], Vec::new(), Vec::new());
    let mut numbering = Numbering { table, values, firsts, values_max };
    // `recoded` maps the sources' codes to the new codes. Dictionaries are sorted, so most sources
    // have the same dictionary as the previous source and share its range of `recoded`.
    let (mut recoded, mut last) = (Vec::new(), None::<&Source>);
    let mut starts = Vec::with_capacity(sources.len());
    for source in sources {
        let is_same = |last: &Source| last.views == source.views && last.buffers == source.buffers;
        if source.codes.is_some() && !last.replace(source).is_some_and(is_same) {
            recoded.resize(recoded.len() + source.views.len(), UNKNOWN);
        }
        starts.push(recoded.len() - last.map_or(0, |last| last.views.len()));
    }
    let mut codes = vec![0; picks.len()];
    for_each_valid!(index in picks.len(), nulls, {
        let (pick, source) = (picks[index], &sources[picks[index].source()]);
        codes[index] = match source.codes {
            None => numbering.number_again(source, pick)?,
            Some(codes) => {
                let known = &mut recoded[starts[pick.source()] + usize::from(codes[pick.row()])];
                if *known == UNKNOWN {
                    *known = numbering.number(source, pick)?.into();
                }
                *known as u8
            }
        };
    });
    Some((codes, numbering.firsts))
}
