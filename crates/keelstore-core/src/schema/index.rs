//! An index as its table declares it.

use std::fmt::Write;

use arrow::array::ArrayRef;
use xxhash_rust::xxh3::xxh3_64;

use crate::{Column, ColumnId, ColumnType, Error, Modifier, Result, TableDefinition};

const INDEXES_MAX: usize = 64;
const PARTS_MAX: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexDefinition {
    pub name: String,
    pub parts: Vec<IndexPart>,
    /// Whether the only part is an array, and the index has an entry for each element.
    pub is_of_elements: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexPart {
    pub source: IndexSource,
    /// These two are only shown. An index can be read in either direction.
    pub is_descending: bool,
    pub has_nulls_first: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IndexSource {
    /// A column's stored cells.
    Column(ColumnId),
    Expression(IndexExpression),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexExpression {
    /// SQL, as it was written.
    pub text: String,
    /// The columns that it reads, under the names that they have in `text`.
    pub inputs: Vec<(String, ColumnId)>,
}

/// Computes the SQL of indexes.
pub trait IndexExpressions: Send + Sync {
    /// `inputs` has the cells of the expression's inputs, in their plain types. The result must have the
    /// Arrow type of some [`ColumnType`].
    fn evaluate(
        &self,
        table: &TableDefinition,
        expression: &IndexExpression,
        inputs: Vec<ArrayRef>,
    ) -> Result<ArrayRef>;
}

impl IndexSource {
    pub fn columns(&self) -> Vec<ColumnId> {
        match self {
            Self::Column(id) => vec![*id],
            Self::Expression(expression) => expression.inputs.iter().map(|it| it.1).collect(),
        }
    }
}

impl IndexDefinition {
    pub fn reads(&self, column: ColumnId) -> bool {
        self.parts.iter().any(|part| part.source.columns().contains(&column))
    }
}

impl TableDefinition {
    /// Returns the index of the column with this id.
    pub fn place_of(&self, id: ColumnId) -> Option<usize> {
        self.columns.iter().position(|column| column.id == id)
    }

    /// Checks the indexes, and returns a fingerprint of each. Two indexes with the same fingerprint have
    /// the same entries, so a segment's index stays valid for as long as its fingerprint does.
    pub(crate) fn fingerprints(&self) -> Result<Vec<u64>> {
        if self.indexes.len() > INDEXES_MAX
            || self.indexes.iter().any(|index| !(1..=PARTS_MAX).contains(&index.parts.len()))
        {
            let limit =
                format!("a table takes {INDEXES_MAX} indexes, of up to {PARTS_MAX} columns");
            return Err(Error::past_limit(limit));
        }
        self.indexes.iter().map(|index| self.fingerprint(index)).collect()
    }

    fn fingerprint(&self, index: &IndexDefinition) -> Result<u64> {
        let column = |id: ColumnId| -> Result<&Column> {
            let missing = || Error::invalid(format!("index {:?} lacks a column", index.name));
            Ok(&self.columns[self.place_of(id).ok_or_else(missing)?])
        };
        let mut text = String::from(if index.is_of_elements { "elements" } else { "values" });
        for part in &index.parts {
            let expression = match &part.source {
                IndexSource::Column(id) => {
                    // All integers have the same keys.
                    let own = &column(*id)?.ty;
                    let ty = if own.is_integer() { &ColumnType::BigInt } else { own };
                    let _ = write!(text, "\n{id} {ty}");
                    continue;
                }
                IndexSource::Expression(expression) => expression,
            };
            let _ = write!(text, "\n{}", expression.text);
            for (name, id) in &expression.inputs {
                let Column { ty, modifier, .. } = column(*id)?;
                let _ = match modifier {
                    Some(Modifier::Enum(own)) => {
                        write!(text, "\0{name} {id} {}", own.labels.join("\0"))
                    }
                    Some(Modifier::Char(length)) => write!(text, "\0{name} {id} {ty} {length}"),
                    _ => write!(text, "\0{name} {id} {ty}"),
                };
            }
        }
        Ok(xxh3_64(text.as_bytes()))
    }
}
