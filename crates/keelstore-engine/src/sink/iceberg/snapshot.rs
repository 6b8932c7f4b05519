//! Writes the data files and the delete files that take an Iceberg table to a pinned position.

use std::collections::BTreeMap;

use keelstore_core::{Error, Result, ShardId};
use keelstore_formats::iceberg::{
    Columns, Contents, DataFile, DataWriter, FileNames, Metadata, Origin, RowSet, deletion_vectors,
    position_deletes,
};

use super::Folders;
use crate::read::{PinnedRead, Selection, StoredRows, VisibleRows};
use crate::runtime::MemoryUse;
use crate::table::Table;

/// A reader opens every file of position deletes, so this many are merged into one.
const DELETE_FILES_MAX: usize = 16;

type Visible = BTreeMap<Origin, RowSet>;

pub(super) struct Draft<'a> {
    pub table: &'a Table,
    pub pinned: PinnedRead,
    pub metadata: &'a Metadata,
    pub folders: &'a Folders,
    pub names: &'a FileNames,
    pub created: Vec<String>,
}

impl Draft<'_> {
    /// Returns the new contents, unless they are those from `before`, with the rows that readers see of each file.
    /// `seen` is the same for `before`, and `now` for the pinned table.
    pub async fn write(
        &mut self,
        before: &Contents,
        (seen, now): (Option<Visible>, BTreeMap<Origin, VisibleRows>),
        has_moved: bool,
    ) -> Result<(Option<Contents>, Visible)> {
        let (schema, mut contents) = (&self.table.schema, before.clone());
        let known = if before.columns == Columns::default() {
            self.metadata.columns()
        } else {
            before.columns.clone()
        };
        contents.columns = known.followed_by(schema, self.metadata.last_column_id());
        let files_fit = before.columns.still_fit(schema);
        let is_kept = |file: &DataFile| match now.get(&file.origin).filter(|_| files_fit) {
            Some(own) if file.origin.segment.is_some() => own.rows.is_within(&file.written),
            Some(own) => !has_moved && own.count == file.rows,
            None => false,
        };
        contents.data.retain(is_kept);
        let kept = BTreeMap::from_iter(contents.data.iter().map(|it| (it.origin, it.name.clone())));
        let has_stale_deletes =
            before.data.iter().any(|it| it.deleted_rows > 0 && !kept.contains_key(&it.origin));
        self.write_deletes(
            &mut contents,
            &now,
            seen.filter(|_| !has_stale_deletes),
            has_stale_deletes,
        )
        .await?;
        for (&origin, rows) in now.iter().filter(|it| !kept.contains_key(it.0)) {
            let file = self.write_data(&contents.columns, origin, rows).await?;
            contents.data.push(file);
        }
        let has_changed = has_moved || !self.created.is_empty() || kept.len() < before.data.len();
        Ok((
            has_changed.then_some(contents),
            now.into_iter().map(|(origin, it)| (origin, it.rows)).collect(),
        ))
    }

    /// Lets go of the table. After an error it also deletes what it can of its files, which no commit refers to.
    pub async fn finish<T>(self, written: Result<T>) -> Result<T> {
        drop(self.pinned);
        for name in self.created.iter().filter(|_| written.is_err()) {
            if self.folders.data.delete(name).await.is_err() {
                break;
            }
        }
        written
    }

    async fn create(&mut self, name: &str, bytes: Vec<u8>) -> Result<()> {
        self.created.push(name.to_owned());
        // No other attempt has this name, so a file that exists is from a request that was sent twice.
        self.folders.data.create(name, bytes.into()).await.map(drop)
    }

    /// Some readers count rows from a snapshot's totals. So no row is deleted twice, and no delete outlives its file.
    async fn write_deletes(
        &mut self,
        contents: &mut Contents,
        now: &BTreeMap<Origin, VisibleRows>,
        seen: Option<Visible>,
        has_stale: bool,
    ) -> Result<()> {
        let has_vectors = self.metadata.version() > 2;
        let deleted = |file: &DataFile| file.rows - now[&file.origin].count;
        let is_touched = |file: &DataFile| deleted(file) != file.deleted_rows;
        if !has_stale && !contents.data.iter().any(is_touched) {
            return Ok(());
        }
        let seen = seen.filter(|_| !has_vectors && contents.deletes.len() < DELETE_FILES_MAX);
        if has_vectors {
            let untouched = Vec::from_iter(
                contents.data.iter().filter(|it| !is_touched(it)).map(|it| &it.name),
            );
            contents.deletes.retain(|vector| untouched.contains(&&vector.targets[0]));
        } else if seen.is_none() {
            contents.deletes.clear();
            contents.data.iter_mut().for_each(|file| file.deleted_rows = 0);
        }
        let mut files = Vec::new();
        for file in contents.data.iter_mut().filter(|it| is_touched(it)) {
            let before = seen.as_ref().map_or(&file.written, |seen| &seen[&file.origin]);
            files.push((file.clone(), before.clone(), now[&file.origin].rows.clone()));
            file.deleted_rows = deleted(file);
        }
        if !files.is_empty() {
            let (write, names) =
                (if has_vectors { deletion_vectors } else { position_deletes }, self.names.clone());
            let (deletes, bytes) =
                self.table.handle.node.world.pool.run(move || write(&names, files)).await?;
            self.create(&deletes[0].name, bytes).await?;
            contents.deletes.extend(deletes);
        }
        Ok(())
    }

    async fn write_data(
        &mut self,
        columns: &Columns,
        origin: Origin,
        visible: &VisibleRows,
    ) -> Result<DataFile> {
        let (handle, node) = (&self.table.handle, &self.table.handle.node);
        let selection = Selection::Origin { shard: ShardId(origin.shard), segment: origin.segment };
        let rows = StoredRows::select(handle, &self.pinned, Some(&visible.node), selection).await?;
        let mut rows = rows.ok_or_else(|| Error::bug("a segment has too many rows"))?;
        let (mut writer, mut memory) = (
            DataWriter::new(self.table.schema.clone(), columns)?,
            node.memory.reservation(MemoryUse::Queries),
        );
        while let Some((chunks, bytes)) = rows.next().await? {
            memory.resize(writer.memory_bytes() + bytes);
            writer = node
                .world
                .pool
                .run(move || {
                    chunks.iter().try_for_each(|chunk| writer.write(chunk)).map(|()| writer)
                })
                .await?;
        }
        let (names, nth, written) = (self.names.clone(), self.created.len(), visible.rows.clone());
        let (file, bytes) =
            node.world.pool.run(move || writer.finish(&names, nth, origin, written)).await?;
        if file.rows != visible.count {
            return Err(Error::bug(format!(
                "a data file has {} rows of {}",
                file.rows, visible.count
            )));
        }
        self.create(&file.name, bytes).await.map(|()| file)
    }
}
