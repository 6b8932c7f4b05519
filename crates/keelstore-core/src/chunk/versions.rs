//! The versions of a chunk's cells.
//!
//! Columns that are always set together have the same versions, and then share one array of them.
//! So the cost follows the number of kinds of update, not the number of columns.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Int64Type, SchemaRef};
use xxhash_rust::xxh3::xxh3_64;

use super::CHUNK_ROWS_MAX;
use crate::gather::{Pick, gather};
use crate::{ColumnId, Result, Schema};

/// The group number of each of a table's versioned columns. The columns of a group share one array
/// of versions. Groups are numbered in order of first appearance.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Groups(Arc<[u16]>);

impl Groups {
    /// Columns with equal labels form a group.
    pub(crate) fn by<T: std::hash::Hash + Eq>(labels: impl Iterator<Item = T>) -> Self {
        let mut numbers = HashMap::new();
        let number = |label| {
            let next = numbers.len() as u16;
            *numbers.entry(label).or_insert(next)
        };
        Self(labels.map(number).collect())
    }

    /// Returns a grouping in which two columns share a group only if they do so in every grouping
    /// of `all`.
    pub(crate) fn common<'a>(schema: &Schema, all: impl Iterator<Item = &'a Self>) -> Self {
        let mut common = Self(schema.versioned_columns().iter().map(|_| 0).collect());
        let mut last = None;
        for groups in all {
            if *groups != common && last.replace(groups) != Some(groups) {
                common = Self::by(common.0.iter().zip(groups.0.iter()));
            }
        }
        common
    }

    /// Returns the grouping of a stored chunk. Two fields with the same `array_of` count as one.
    pub(crate) fn of_fields(
        schema: &Schema,
        fields: &SchemaRef,
        array_of: impl Fn(usize) -> usize,
    ) -> Self {
        let field_of = fields_by_column(fields).unwrap_or_default();
        let ids = schema.versioned_columns().iter().map(|&column| schema.columns[column].id);
        Self::by(ids.map(|id| field_of.get(&id).map(|&field| array_of(field))))
    }

    #[inline]
    pub(crate) fn of(&self, column: usize) -> usize {
        self.0[column].into()
    }

    /// The columns of each group.
    pub(crate) fn members(&self) -> Vec<Vec<usize>> {
        let mut members = Vec::new();
        for (column, &group) in self.0.iter().enumerate() {
            members.resize(members.len().max(usize::from(group) + 1), Vec::new());
            members[usize::from(group)].push(column);
        }
        members
    }

    /// A field for each group, named after the ids of its columns: `v3_4_7`.
    pub(crate) fn fields(&self, schema: &Schema) -> Vec<Field> {
        let id =
            |&column: &usize| schema.columns[schema.versioned_columns()[column]].id.to_string();
        let name = |members: &[usize]| members.iter().map(id).collect::<Vec<_>>().join("_");
        let field =
            |members: Vec<_>| Field::new(format!("v{}", name(&members)), DataType::Int64, true);
        self.members().into_iter().map(field).collect()
    }
}

/// The inverse of [`Groups::fields`]: the number of the field that has each column's versions.
fn fields_by_column(fields: &SchemaRef) -> Option<HashMap<ColumnId, usize>> {
    let mut field_of = HashMap::new();
    for (number, field) in fields.fields().iter().enumerate() {
        for id in field.name().strip_prefix('v').into_iter().flat_map(|ids| ids.split('_')) {
            field_of.insert(ColumnId(id.parse().ok()?), number);
        }
    }
    Some(field_of)
}

/// The version of each cell in a chunk. A column index here is an index into the table's versioned
/// columns, not into all its columns.
#[derive(Clone, Debug, Default)]
pub(crate) struct CellVersions {
    pub groups: Groups,
    /// One array of versions for each group. NULL means that no event set the cell.
    pub arrays: Vec<Int64Array>,
}

impl CellVersions {
    /// Takes one array for each group, and merges the groups whose arrays are equal.
    pub fn new(groups: &Groups, arrays: Vec<ArrayRef>) -> Self {
        let (mut distinct, mut by_hash) = (Vec::<Int64Array>::new(), HashMap::new());
        let mut place = |array: &ArrayRef| {
            let array = array.as_primitive::<Int64Type>();
            let hash = if arrays.len() > 1 { xxh3_64(array.values().inner()) } else { 0 };
            let known = *by_hash.entry(hash).or_insert(distinct.len());
            if distinct.get(known) == Some(array) {
                return known as u16;
            }
            distinct.push(array.clone());
            distinct.len() as u16 - 1
        };
        let places: Vec<u16> = arrays.iter().map(&mut place).collect();
        let groups = Groups(groups.0.iter().map(|&group| places[usize::from(group)]).collect());
        Self { groups, arrays: distinct }
    }

    /// Reads the version arrays of a stored batch, by the names from [`Groups::fields`]. If no
    /// array names a column, then no event has set that column's cells.
    pub fn named(schema: &Schema, batch: &RecordBatch) -> Option<Self> {
        let (mut field_of, mut firsts) = (fields_by_column(batch.schema_ref())?, HashMap::new());
        for field in field_of.values_mut() {
            *field = *firsts.entry(Arc::as_ptr(batch.column(*field)).addr()).or_insert(*field);
        }
        let array = |field| batch.column(field).as_primitive_opt().cloned();
        Self::regrouped(schema, batch.num_rows(), |id| field_of.get(&id).copied(), array)
    }

    /// Returns these versions regrouped for the later schema `to`.
    pub fn altered(&self, from: &Schema, to: &Schema, rows: usize) -> Self {
        let ids = from.versioned_columns().iter().map(|&column| from.columns[column].id);
        let group_of: HashMap<_, _> =
            ids.zip(0..).map(|(id, nth)| (id, self.groups.of(nth))).collect();
        let array = |group: usize| Some(self.arrays[group].clone());
        Self::regrouped(to, rows, |id| group_of.get(&id).copied(), array)
            .expect("it has each array")
    }

    fn regrouped(
        schema: &Schema,
        rows: usize,
        group_of: impl Fn(ColumnId) -> Option<usize>,
        array_of: impl Fn(usize) -> Option<Int64Array>,
    ) -> Option<Self> {
        static UNSET: LazyLock<Int64Array> = LazyLock::new(|| Int64Array::new_null(CHUNK_ROWS_MAX));
        let columns = schema.versioned_columns().iter().map(|&column| &schema.columns[column]);
        let old: Vec<_> = columns.map(|column| group_of(column.id)).collect();
        let groups = Groups::by(old.iter());
        let array = |members: Vec<usize>| match old[members[0]] {
            Some(group) => array_of(group),
            None => Some(UNSET.slice(0, rows)),
        };
        Some(Self {
            arrays: groups.members().into_iter().map(array).collect::<Option<_>>()?,
            groups,
        })
    }

    #[inline]
    pub fn of(&self, column: usize) -> &Int64Array {
        &self.arrays[self.groups.of(column)]
    }

    pub fn gather(schema: &Schema, sources: &[&Self], picks: &[Pick]) -> Result<Self> {
        let groups = Groups::common(schema, sources.iter().map(|source| &source.groups));
        let of_group = |members: Vec<usize>| {
            let arrays: Vec<_> =
                sources.iter().map(|all| all.of(members[0]) as &dyn Array).collect();
            gather(&DataType::Int64, &arrays, picks)
        };
        Ok(Self::new(&groups, groups.members().into_iter().map(of_group).collect::<Result<_>>()?))
    }
}
