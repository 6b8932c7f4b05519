//! A chunk as a record batch, hidden state included. `docs/format.md` lists the columns.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, UInt32Array, UInt64Array};
use arrow::datatypes::{DataType, Field, Int64Type, SchemaRef, UInt32Type, UInt64Type};

use super::versions::{CellVersions, Groups};
use super::{CHUNK_ROWS_MAX, Chunk, Deletes};
use crate::encoding::is_encoding_of;
use crate::widen::is_narrower;
use crate::{Column, ColumnType, Error, ROW_ID, Result, Schema, plain};

pub(crate) const POSITION: &str = "_position";
const ORDINAL: &str = "_ordinal";
const TOMBSTONE: &str = "_tombstone";

fn stored_field(name: &str, ty: DataType) -> Field {
    Field::new(name, ty, ![POSITION, ORDINAL, TOMBSTONE, ROW_ID].contains(&name))
}

/// Which hidden columns a chunk has.
pub(crate) struct Shape {
    pub groups: Groups,
    pub has_deletes: bool,
    pub has_ids: bool,
}

/// The Arrow columns, visible and hidden, in which one or more chunks are stored.
pub struct Layout {
    pub schema: SchemaRef,
    groups: Groups,
    with_deletes: bool,
    with_ids: bool,
}

impl Layout {
    /// Returns a layout that can store any rows of chunks with these shapes. Its columns are plain-encoded.
    pub(crate) fn common(schema: &Schema, shapes: &[Shape]) -> Self {
        let types = schema.columns.iter().map(|column| column.ty.arrow());
        let groups = Groups::common(schema, shapes.iter().map(|shape| &shape.groups));
        let any = |has: fn(&Shape) -> bool| shapes.iter().any(has);
        Self::new(schema, types, groups, any(|it| it.has_deletes), any(|it| it.has_ids))
    }

    /// Returns the layout of plain-encoded chunks that have these fields, and were written under `schema`
    /// or an earlier one.
    pub fn for_fields(schema: &Schema, fields: &SchemaRef) -> Self {
        let has = |name| fields.column_with_name(name).is_some();
        let groups = Groups::of_fields(schema, fields, |field| field);
        Self::common(schema, &[Shape { groups, has_deletes: has(TOMBSTONE), has_ids: has(ROW_ID) }])
    }

    /// Gives fields the nullability that they have in a layout.
    pub(crate) fn fields_like(fields: &SchemaRef) -> SchemaRef {
        let field =
            |field: &Arc<Field>| Arc::new(stored_field(field.name(), field.data_type().clone()));
        Arc::new(arrow::datatypes::Schema::new(
            fields.fields().iter().map(field).collect::<Vec<_>>(),
        ))
    }

    /// Returns the chunk's own layout, so that storing the chunk converts nothing.
    pub fn of(schema: &Schema, chunk: &Chunk) -> Self {
        let types = chunk.columns.iter().map(|array| array.data_type().clone());
        Self::new(
            schema,
            types,
            chunk.versions.groups.clone(),
            chunk.has_deletes(),
            chunk.ids.is_some(),
        )
    }

    fn new(
        schema: &Schema,
        types: impl Iterator<Item = DataType>,
        groups: Groups,
        with_deletes: bool,
        with_ids: bool,
    ) -> Self {
        let columns = schema.columns.iter().zip(types);
        let columns = columns.map(|(column, ty)| Field::new(column.stored_name(), ty, true));
        let mut fields: Vec<_> = columns.chain(groups.fields(schema)).collect();
        fields.push(stored_field(POSITION, DataType::UInt64));
        fields.push(stored_field(ORDINAL, DataType::UInt32));
        if with_deletes {
            fields.push(stored_field(TOMBSTONE, DataType::Boolean));
            fields.push(stored_field("_delete_version", DataType::Int64));
            fields.push(stored_field("_delete_time", DataType::Int64));
        }
        fields.extend(with_ids.then(|| stored_field(ROW_ID, DataType::FixedSizeBinary(16))));
        Self {
            schema: Arc::new(arrow::datatypes::Schema::new(fields)),
            groups,
            with_deletes,
            with_ids,
        }
    }
}

impl Chunk {
    pub(crate) fn shape(&self) -> Shape {
        let groups = self.versions.groups.clone();
        Shape { groups, has_deletes: self.has_deletes(), has_ids: self.ids.is_some() }
    }

    pub fn to_batch(&self, layout: &Layout) -> Result<RecordBatch> {
        let convert = |(array, field): (ArrayRef, &Arc<Field>)| {
            if array.data_type() == field.data_type() {
                array
            } else {
                plain(&array, field.data_type())
            }
        };
        let columns = self.fields(layout).into_iter().zip(layout.schema.fields()).map(convert);
        Ok(RecordBatch::try_new(layout.schema.clone(), columns.collect())?)
    }

    /// Returns the cells of each field of a layout, in the encodings that they have in this chunk. Fields
    /// whose versions the chunk shares get the same `Arc`.
    pub(crate) fn fields(&self, layout: &Layout) -> Vec<ArrayRef> {
        let mut columns = self.columns.clone();
        let versions = self.versions.arrays.iter().map(|array| Arc::new(array.clone()) as ArrayRef);
        let versions: Vec<_> = versions.collect();
        for members in layout.groups.members() {
            let group = self.versions.groups.of(members[0]);
            assert!(members.iter().all(|&column| self.versions.groups.of(column) == group));
            columns.push(versions[group].clone());
        }
        columns.push(Arc::new(UInt64Array::new(self.positions.clone(), None)));
        columns.push(Arc::new(UInt32Array::new(self.ordinals.clone(), None)));
        if self.has_deletes() || layout.with_deletes {
            let deletes = self.deletes.clone().unwrap_or_else(|| Deletes::none(self.rows()));
            columns.push(Arc::new(BooleanArray::new(deletes.tombstones, None)));
            columns.push(Arc::new(deletes.versions));
            columns.push(Arc::new(deletes.times));
        }
        columns.extend(layout.with_ids.then(|| self.row_ids()));
        columns
    }

    /// Rebuilds a chunk from a batch, which may have been stored under an earlier schema.
    pub fn from_batch(schema: &Schema, batch: &RecordBatch) -> Result<Self> {
        Self::of_stored(schema, batch)
            .ok_or_else(|| Error::corrupt("its columns are not those of this table's rows"))
    }

    fn of_stored(schema: &Schema, batch: &RecordBatch) -> Option<Self> {
        let rows = Some(batch.num_rows()).filter(|rows| (1..=CHUNK_ROWS_MAX).contains(rows))?;
        let names = batch.schema_ref().fields().iter().map(|field| field.name().as_str());
        let named: HashMap<_, _> = names.zip(batch.columns()).collect();
        let column = |(index, column): (usize, &Column)| match named.get(&*column.stored_name()) {
            Some(&array) => {
                let ty = column.ty.arrow();
                let fits = match schema.identifies(index) {
                    true => {
                        let own = ColumnType::of_arrow(array.data_type());
                        let is_narrower = is_narrower(array, &ty)
                            && own.is_some_and(|own| own.widens_in_a_key_to(&column.ty));
                        (is_encoding_of(array, &ty) || is_narrower)
                            && !array.data_type().is_unsigned_integer()
                    }
                    false => is_encoding_of(array, &ty) || is_narrower(array, &ty),
                };
                fits.then(|| array.clone())
            }
            None => schema.earlier(index, rows),
        };
        let columns = schema.columns.iter().enumerate().map(column).collect::<Option<_>>()?;
        let versions = CellVersions::named(schema, batch)?;
        Some(
            Self::with_hidden_state(schema, columns, versions, &named)?
                .noting_narrow_columns(schema),
        )
    }

    /// Makes a chunk whose positions, deletes and ids are among the `named` fields.
    pub(crate) fn with_hidden_state(
        schema: &Schema,
        columns: Vec<ArrayRef>,
        versions: CellVersions,
        named: &HashMap<&str, &ArrayRef>,
    ) -> Option<Self> {
        let numbers = |name| named.get(name)?.as_primitive_opt::<Int64Type>().cloned();
        let mut deletes = None;
        if let Some(tombstones) = named.get(TOMBSTONE) {
            let tombstones = tombstones.as_boolean_opt()?.values().clone();
            let (versions, times) = (numbers("_delete_version")?, numbers("_delete_time")?);
            deletes = (versions.null_count() < versions.len()).then_some(Deletes {
                tombstones,
                versions,
                times,
            });
        }
        let positions = named.get(POSITION)?.as_primitive_opt::<UInt64Type>()?.values().clone();
        let ordinals = named.get(ORDINAL)?.as_primitive_opt::<UInt32Type>()?.values().clone();
        let chunk = Self::new(schema, columns, versions, positions, ordinals, deletes);
        let ids = match named.get(ROW_ID) {
            Some(ids) => {
                Some(ids.as_fixed_size_binary_opt().filter(|ids| ids.value_length() == 16)?.clone())
            }
            None => None,
        };
        Some(Self { ids, ..chunk })
    }
}
