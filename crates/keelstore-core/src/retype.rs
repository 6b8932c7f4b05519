//! Converts stored rows to a schema that their own does not [lead to](Schema::leads_to): one in which
//! a column has another type, or the table has a new key. The rows keep their hidden state, so late
//! events merge with them as they would have before.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, new_null_array};

use crate::gather::Pick;
use crate::{Chunk, ColumnId, Error, Result, Schema, SqlState, check_rows, plain};

/// Computes a column's new values from rows that have the old schema.
pub type Conversion = Box<dyn Fn(&RecordBatch) -> Result<ArrayRef> + Send + Sync>;

pub struct Retyping {
    from: Arc<Schema>,
    to: Arc<Schema>,
    conversions: HashMap<ColumnId, Conversion>,
    /// If the keys change: for the hash of each new key, the hash of the old key or row id that it
    /// comes from, and whether that row is visible.
    owners: Option<HashMap<u64, (u64, bool)>>,
}

impl Retyping {
    /// The conversion of a key's column must read only the old key.
    pub fn new(
        from: Arc<Schema>,
        to: Arc<Schema>,
        conversions: HashMap<ColumnId, Conversion>,
    ) -> Self {
        let has_new_keys =
            from.key != to.key || to.key.iter().any(|id| conversions.contains_key(id));
        Self { from, to, conversions, owners: has_new_keys.then(HashMap::new) }
    }

    pub fn memory_bytes(&self) -> u64 {
        self.owners.as_ref().map_or(0, |owners| 28 * owners.capacity() as u64)
    }

    /// Converts the chunks of one log entry. `is_later` says that their rows replace some that were
    /// converted before.
    pub fn convert(&mut self, chunks: &[Chunk], is_later: bool) -> Result<Vec<Chunk>> {
        // An entry must not have a key twice. The rows come first, so that a tombstone whose new key
        // is that of a row is left out.
        let mut converted = Vec::new();
        for chunk in chunks {
            let rows: Vec<_> = (0..chunk.rows()).filter(|&row| !chunk.is_tombstone(row)).collect();
            converted.extend(self.convert_rows(chunk, &rows, false)?);
        }
        for chunk in chunks {
            converted.extend(self.convert_tombstones(chunk, is_later)?);
        }
        check_rows(&self.to, &converted).map_err(|error| Error::invalid(error.message))?;
        Ok(converted)
    }

    fn convert_tombstones(&mut self, chunk: &Chunk, is_later: bool) -> Result<Vec<Chunk>> {
        let tombstones: Vec<_> = (0..chunk.rows()).filter(|&row| chunk.is_tombstone(row)).collect();
        let mut converted = Vec::new();
        if !self.from.is_keyed() && is_later && !tombstones.is_empty() && self.to.is_keyed() {
            return Err(Error::conflict(
                "rows were deleted while the table got its key; try again",
            ));
        }
        let mut pending =
            Vec::from_iter(Some(&tombstones[..]).filter(|_| self.from.is_keyed() || is_later));
        while let Some(some) = pending.pop() {
            match self.convert_rows(chunk, some, true) {
                Ok(done) => converted.extend(done),
                // A deleted key that has no form in the new type cannot come back.
                Err(_) if some.len() == 1 => {}
                Err(_) => pending.extend(some.chunks(some.len().div_ceil(2))),
            }
        }
        Ok(converted)
    }

    fn convert_rows(
        &mut self,
        chunk: &Chunk,
        rows: &[usize],
        are_deleted: bool,
    ) -> Result<Option<Chunk>> {
        if rows.is_empty() {
            return Ok(None);
        }
        let picks: Vec<_> = rows.iter().map(|&row| Pick::new(0, row)).collect();
        let old = Chunk::gather(&self.from, &[chunk], &picks)?;
        let mut new = old.with_columns(&self.from, &self.to, self.columns(&old, are_deleted)?);
        if !self.to.is_keyed() {
            return Ok(Some(new.with_copied_ids()));
        }
        new.ids = None;
        let Some(owners) = &mut self.owners else { return Ok(Some(new)) };
        let mut kept = Vec::new();
        for (row, (key, old)) in
            new.keys.hashes().into_iter().zip(old.identity_hashes(0..old.rows())).enumerate()
        {
            match owners.entry(key) {
                Entry::Occupied(owner) if owner.get().0 != old && owner.get().1 => {
                    match are_deleted {
                        true => continue,
                        false => {
                            return Err(SqlState::UniqueViolation
                                .error("two rows would have the same PRIMARY KEY"));
                        }
                    }
                }
                entry => drop(entry.insert_entry((old, !are_deleted))),
            }
            kept.push(Pick::new(0, row));
        }
        (!kept.is_empty()).then(|| Chunk::gather(&self.to, &[&new], &kept)).transpose()
    }

    fn columns(&self, old: &Chunk, are_deleted: bool) -> Result<Vec<ArrayRef>> {
        let cells = self.from.columns.iter().zip(&old.columns);
        let cells =
            cells.map(|(column, cells)| (&column.name, plain(cells, &column.ty.arrow()), true));
        let (batch, mut columns) = (RecordBatch::try_from_iter_with_nullable(cells)?, Vec::new());
        for (index, column) in self.to.columns.iter().enumerate() {
            let is_key = self.to.key_columns().contains(&index);
            let earlier = self.from.columns.iter().position(|it| it.id == column.id);
            let values = match (self.conversions.get(&column.id), earlier) {
                (Some(_), _) if are_deleted && !is_key => {
                    new_null_array(&column.ty.arrow(), old.rows())
                }
                (Some(convert), _) => {
                    let (values, refused) = column.modified(&convert(&batch)?);
                    if let Some(first) = refused.first() {
                        return Err(first.state.error(&first.message));
                    }
                    values
                }
                (None, Some(earlier)) => plain(batch.column(earlier), &column.ty.arrow()),
                (None, None) => self.to.earlier(index, old.rows()).expect("the column is new"),
            };
            let is_required =
                is_key && !self.to.nulls_not_distinct || column.not_null && !are_deleted;
            if is_required && values.null_count() > 0 {
                return Err(SqlState::NotNullViolation
                    .error(format!("column {:?} would have a NULL", column.name)));
            }
            columns.push(values);
        }
        Ok(columns)
    }
}
