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

/// The Arrow columns, visible and hidden, in which one or more chunks are stored.
pub struct Layout {
    pub schema: SchemaRef,
    groups: Groups,
    with_deletes: bool,
    with_ids: bool,
}

impl Layout {
    /// Returns a layout that can store any rows of these chunks. Its columns are plain-encoded.
    pub fn common<'a>(schema: &Schema, chunks: impl Iterator<Item = &'a Chunk> + Clone) -> Self {
        let types = schema.columns.iter().map(|column| column.ty.arrow());
        let groups = Groups::common(schema, chunks.clone().map(|chunk| &chunk.versions.groups));
        let with_ids = chunks.clone().any(|chunk| chunk.ids.is_some());
        Self::new(schema, types, groups, chunks.into_iter().any(Chunk::has_deletes), with_ids)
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
        fields.push(Field::new("_position", DataType::UInt64, false));
        fields.push(Field::new("_ordinal", DataType::UInt32, false));
        if with_deletes {
            fields.push(Field::new("_tombstone", DataType::Boolean, false));
            fields.push(Field::new("_delete_version", DataType::Int64, true));
            fields.push(Field::new("_delete_time", DataType::Int64, true));
        }
        fields.extend(with_ids.then(|| Field::new(ROW_ID, DataType::FixedSizeBinary(16), false)));
        Self {
            schema: Arc::new(arrow::datatypes::Schema::new(fields)),
            groups,
            with_deletes,
            with_ids,
        }
    }
}

impl Chunk {
    pub fn to_batch(&self, layout: &Layout) -> Result<RecordBatch> {
        let convert = |(array, field): (&ArrayRef, &Arc<Field>)| {
            if array.data_type() == field.data_type() {
                array.clone()
            } else {
                plain(array, field.data_type())
            }
        };
        let mut columns: Vec<_> =
            self.columns.iter().zip(layout.schema.fields()).map(convert).collect();
        for members in layout.groups.members() {
            let group = self.versions.groups.of(members[0]);
            assert!(members.iter().all(|&column| self.versions.groups.of(column) == group));
            columns.push(Arc::new(self.versions.arrays[group].clone()));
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
        Ok(RecordBatch::try_new(layout.schema.clone(), columns)?)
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
        let numbers = |name| named.get(name)?.as_primitive_opt::<Int64Type>().cloned();
        let mut deletes = None;
        if let Some(tombstones) = named.get("_tombstone") {
            let tombstones = tombstones.as_boolean_opt()?.values().clone();
            let (versions, times) = (numbers("_delete_version")?, numbers("_delete_time")?);
            deletes =
                (versions.null_count() < rows).then_some(Deletes { tombstones, versions, times });
        }
        let positions = named.get("_position")?.as_primitive_opt::<UInt64Type>()?.values().clone();
        let ordinals = named.get("_ordinal")?.as_primitive_opt::<UInt32Type>()?.values().clone();
        let versions = CellVersions::named(schema, batch)?;
        let chunk = Self::new(schema, columns, versions, positions, ordinals, deletes);
        let ids = match named.get(ROW_ID) {
            Some(ids) => {
                Some(ids.as_fixed_size_binary_opt().filter(|ids| ids.value_length() == 16)?.clone())
            }
            None => None,
        };
        Some(Self { ids, ..chunk.noting_narrow_columns(schema) })
    }
}

/// The file that a chunk's memory is mapped from. Unlike other memory, it can change under us.
pub trait MappedFile: std::fmt::Debug + Send + Sync {
    /// Fails if anything has written to the file since its checksum was verified. It reads no data.
    fn check_unchanged(&self) -> Result<()>;

    /// Verifies the checksum again. This also finds damage that the disk itself has caused.
    fn verify(&self) -> Result<()>;
}
