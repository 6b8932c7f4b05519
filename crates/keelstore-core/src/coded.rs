//! Short text with few distinct values, as a byte for each row and a dictionary.
//!
//! Any text column of a chunk, or of a shard's share of an entry, may be coded or plain. Its
//! dictionary is sorted, and holds no NULL and no value that its rows never had.

use arrow::array::{Array, AsArray, StringViewArray, UInt8Array};
use arrow::datatypes::UInt8Type;

#[derive(Clone, Copy)]
pub struct Coded<'a> {
    /// NULL where the text is. Such a row's byte means nothing.
    pub codes: &'a UInt8Array,
    pub values: &'a StringViewArray,
}

impl<'a> Coded<'a> {
    pub const VALUES_MAX: usize = 256;
    /// Entries and segments are bounded by their stored bytes. A long value that is stored once
    /// would stand for any number of them.
    pub const VALUE_BYTES_MAX: usize = 64;

    pub fn of(array: &'a dyn Array) -> Option<Self> {
        let dictionary = array.as_dictionary_opt::<UInt8Type>()?;
        Some(Self { codes: dictionary.keys(), values: dictionary.values().as_string_view_opt()? })
    }

    /// Something about each value, in a table that any byte can index.
    pub fn table<T: Copy + Default>(self, about: impl Fn(usize) -> T) -> [T; Coded::VALUES_MAX] {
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
