//! Dictionary encoding for short text with few distinct values: a one-byte code for each row.
//!
//! Any text column of a chunk or of a shard batch may be dictionary-encoded or plain. The
//! dictionary is sorted. It contains no NULL, and no value that the column's rows never had.

use arrow::array::{Array, AsArray, StringViewArray, UInt8Array};
use arrow::datatypes::UInt8Type;

#[derive(Clone, Copy)]
pub struct DictionaryText<'a> {
    /// Each row's index into `values`. Where the text is NULL, the code is NULL too and its byte is
    /// meaningless.
    pub codes: &'a UInt8Array,
    pub values: &'a StringViewArray,
}

impl<'a> DictionaryText<'a> {
    pub const VALUES_MAX: usize = 256;
    /// The longest value that a dictionary may contain. Log entries and segments are limited by
    /// their stored size, and a long value that is stored once could expand far past that limit.
    pub const VALUE_BYTES_MAX: usize = 64;

    pub fn of(array: &'a dyn Array) -> Option<Self> {
        let dictionary = array.as_dictionary_opt::<UInt8Type>()?;
        Some(Self { codes: dictionary.keys(), values: dictionary.values().as_string_view_opt()? })
    }

    /// Builds a lookup table of `about(code)` for each dictionary value. The table has 256 items,
    /// so any byte is a valid index.
    pub fn table<T: Copy + Default>(
        self,
        about: impl Fn(usize) -> T,
    ) -> [T; DictionaryText::VALUES_MAX] {
        std::array::from_fn(
            |code| if code < self.values.len() { about(code) } else { T::default() },
        )
    }

    pub fn plain(self) -> StringViewArray {
        let Self { codes, values } = self;
        let views = self.table(|code| values.views()[code]);
        let views = codes.values().iter().map(|&code| views[usize::from(code)]).collect();
        let (buffers, nulls) = (values.data_buffers().to_vec(), codes.nulls().cloned());
        // SAFETY: each view is zero, or one of `values` with the same buffers. Checking them would
        // read each row's text.
        unsafe { StringViewArray::new_unchecked(views, buffers, nulls) }
    }
}
