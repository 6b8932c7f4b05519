//! Writes the deleted rows of data files: as position deletes for format 2, and as deletion vectors for format 3.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema};
use keelstore_core::Result;
use roaring::RoaringTreemap;
use serde_json::json;

use super::contents::{DataFile, DeleteFile, FileNames};
use super::data::{parquet_writer, unwritable, with_id};
use super::row_set::RowSet;

pub(super) const FILE_PATH_ID: i64 = 2_147_483_546;
const POSITION_ID: i64 = 2_147_483_545;
/// The id of `_pos`, the column that a deletion vector is about.
const ROW_POSITION_ID: i64 = 2_147_483_645;
const PUFFIN_MAGIC: &[u8] = b"PFA1";
const VECTOR_MAGIC: [u8; 4] = [0xd1, 0xd3, 0x39, 0x64];
const BATCH_ROWS: usize = 8192;

/// Writes one file. Each data file comes with the rows that readers see of it so far, and those that they should see.
pub fn position_deletes(
    names: &FileNames,
    mut files: Vec<(DataFile, RowSet, RowSet)>,
) -> Result<(Vec<DeleteFile>, Vec<u8>)> {
    files.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    let fields = Arc::new(Schema::new(vec![
        with_id(Field::new("file_path", DataType::Utf8, false), FILE_PATH_ID),
        with_id(Field::new("pos", DataType::Int64, false), POSITION_ID),
    ]));
    let (mut writer, mut rows) = (parquet_writer(fields.clone())?, 0);
    for (file, before, now) in &files {
        let lost =
            Vec::from_iter(file.written.positions_lost(before, now).into_iter().map(i64::from));
        let paths =
            StringArray::new_repeated(names.data_url(&file.name), lost.len().min(BATCH_ROWS));
        for positions in lost.chunks(BATCH_ROWS) {
            let columns: Vec<ArrayRef> = vec![
                Arc::new(paths.slice(0, positions.len())),
                Arc::new(Int64Array::from(positions.to_vec())),
            ];
            writer.write(&RecordBatch::try_new(fields.clone(), columns)?).map_err(unwritable)?;
        }
        rows += lost.len() as u64;
    }
    let bytes = writer.into_inner().map_err(unwritable)?;
    let file = DeleteFile {
        name: format!("{}-deletes.parquet", names.uuid()),
        targets: [0, files.len() - 1].map(|nth| files[nth].0.name.clone()),
        added: names.stamp,
        bytes: bytes.len() as u64,
        rows,
        blob: None,
    };
    Ok((vec![file], bytes))
}

/// Writes one Puffin file. It takes what [`position_deletes`] does, but a vector has all of a file's deleted rows.
pub fn deletion_vectors(
    names: &FileNames,
    files: Vec<(DataFile, RowSet, RowSet)>,
) -> Result<(Vec<DeleteFile>, Vec<u8>)> {
    let (mut bytes, mut vectors, mut blobs) = (PUFFIN_MAGIC.to_vec(), Vec::new(), Vec::new());
    for (file, _, now) in files {
        let mut lost = file.written.positions_lost(&file.written, &now);
        lost.optimize();
        let (rows, offset, mut vector) = (lost.len(), bytes.len() as u64, VECTOR_MAGIC.to_vec());
        RoaringTreemap::from_bitmaps([(0, lost)])
            .serialize_into(&mut vector)
            .expect("memory does not fail");
        bytes.extend((vector.len() as u32).to_be_bytes());
        bytes.extend(&vector);
        bytes.extend(crc32fast::hash(&vector).to_be_bytes());
        let length = bytes.len() as u64 - offset;
        blobs.push(json!({
            "type": "deletion-vector-v1", "fields": [ROW_POSITION_ID], "snapshot-id": -1, "sequence-number": -1,
            "offset": offset, "length": length,
            "properties": {"referenced-data-file": names.data_url(&file.name), "cardinality": rows.to_string()},
        }));
        vectors.push(DeleteFile {
            name: format!("{}-deletes.puffin", names.uuid()),
            targets: [file.name.clone(), file.name],
            added: names.stamp,
            bytes: 0,
            rows,
            blob: Some([offset, length]),
        });
    }
    let footer = json!({"blobs": blobs, "properties": {"created-by": "Keelstore"}}).to_string();
    let (length, flags) = ((footer.len() as u32).to_le_bytes(), [0; 4]);
    bytes.extend([PUFFIN_MAGIC, footer.as_bytes(), &length, &flags, PUFFIN_MAGIC].concat());
    vectors.iter_mut().for_each(|vector| vector.bytes = bytes.len() as u64);
    Ok((vectors, bytes))
}
