//! Group codes: one integer for each combination of the values of some dictionary-encoded columns.
//! A combination has the same code in every chunk.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray, UInt32Array};
use arrow::compute::take;
use datafusion::common::Result;
use keelstore_core::{Columns, DictionaryText, Part, Reader};

use super::select::Selection;

/// The maximum number of plain text rows to read. Small chunks store plain text, which must be read
/// during planning to find its distinct values.
const PLAIN_ROWS_MAX: usize = 1 << 15;
const VALUES_MAX: usize = 1 << 12;

/// One column's digit in the mixed-radix group code. NULL is 0, and the values are numbered from 1.
#[derive(Debug)]
pub(super) struct Digit {
    column: usize,
    weight: u32,
    numbers: HashMap<Box<str>, u32>,
    /// The column's distinct values, indexed by their numbers.
    values: StringViewArray,
}

impl Digit {
    /// Numbers the column's distinct values in `parts`. Returns `None` unless there are few of them
    /// and they are cheap to find.
    fn new<'a>(
        column: usize,
        weight: u32,
        parts: impl Iterator<Item = &'a Part> + Clone,
    ) -> Option<Self> {
        // Planning waits for no block. The scan loads those that are missing, so the next plan has them.
        let resident = |part: &Part| {
            Some(part.chunk.resident_columns(&[column], &Reader::BACKGROUND)?.get(column).clone())
        };
        let arrays = parts.map(resident).collect::<Option<Vec<_>>>()?;
        let plain_rows = arrays
            .iter()
            .filter(|array| DictionaryText::of(array).is_none())
            .map(|array| array.len());
        if plain_rows.sum::<usize>() > PLAIN_ROWS_MAX {
            return None;
        }
        let (mut numbers, mut values, mut last) =
            (HashMap::new(), vec![None], None::<&StringViewArray>);
        for array in &arrays {
            let texts = DictionaryText::of(array)
                .map(|encoded| encoded.values)
                .or(array.as_string_view_opt())?;
            let is_same = |last: &StringViewArray| {
                (last.views(), last.data_buffers(), last.nulls())
                    == (texts.views(), texts.data_buffers(), texts.nulls())
            };
            if last.replace(texts).is_some_and(is_same) {
                continue;
            }
            for text in texts.iter().flatten() {
                if !numbers.contains_key(text) {
                    (values.len() < VALUES_MAX && text.len() < 1024).then_some(())?;
                    numbers.insert(Box::from(text), values.len() as u32);
                    values.push(Some(text));
                }
            }
        }
        Some(Self { column, weight, numbers, values: values.into() })
    }

    fn add_to(&self, codes: &mut [u32], chunk: &Columns, selection: &Selection) -> Result<()> {
        let worth = |text: &str| self.numbers[text] * self.weight;
        let Some(encoded) = DictionaryText::of(chunk.get(self.column)) else {
            let texts = selection.of(chunk.get(self.column), self.values.data_type())?;
            codes
                .iter_mut()
                .zip(texts.as_string_view())
                .for_each(|(code, text)| *code += text.map_or(0, worth));
            return Ok(());
        };
        let (worths, own) = (
            encoded.table(|code| worth(encoded.values.value(code))),
            selection.of_fixed(encoded.codes),
        );
        let pairs = codes.iter_mut().zip(own.values());
        match own.nulls() {
            None => pairs.for_each(|(code, &own)| *code += worths[usize::from(own)]),
            Some(nulls) => pairs.zip(nulls).for_each(|((code, &own), is_valid)| {
                *code += worths[usize::from(own)] * u32::from(is_valid);
            }),
        }
        Ok(())
    }

    /// Returns the column's value for each of the group codes.
    pub fn decode(&self, codes: &UInt32Array) -> Result<ArrayRef> {
        let numbers: UInt32Array =
            codes.unary(|code| code / self.weight % self.values.len() as u32);
        Ok(take(&self.values, &numbers, None)?)
    }
}

#[derive(Debug, Default)]
pub(super) struct GroupCodes(Vec<Arc<Digit>>);

impl GroupCodes {
    /// Adds `column` as the next digit of the code. Returns `None` if the column is unsuitable or
    /// the code would overflow.
    pub fn add<'a>(
        &mut self,
        column: usize,
        parts: impl Iterator<Item = &'a Part> + Clone,
    ) -> Option<Arc<Digit>> {
        let weight = self.0.last().map_or(1, |last| last.weight * last.values.len() as u32);
        let digit = Arc::new(Digit::new(column, weight, parts)?);
        weight.checked_mul(digit.values.len() as u32)?;
        self.0.push(digit.clone());
        Some(digit)
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> {
        self.0.iter().map(|digit| digit.column)
    }

    pub fn of(&self, chunk: &Columns, selection: &Selection) -> Result<ArrayRef> {
        let mut codes = vec![0; selection.len()];
        self.0.iter().try_for_each(|digit| digit.add_to(&mut codes, chunk, selection))?;
        Ok(Arc::new(UInt32Array::from(codes)))
    }
}
