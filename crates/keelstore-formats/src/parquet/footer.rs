//! Reads a Parquet footer, and corrects the known mistakes of some writers.

use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, FooterTail, ParquetMetaData, ParquetMetaDataReader};
use parquet::file::reader::ChunkReader;

/// The ids of the fields that lead to a column chunk's `bloom_filter_length`.
const BLOOM_FILTER_LENGTH: [u64; 4] = [4, 1, 3, 15];
const DEPTH_MAX: usize = 32;
/// The codes of types in Thrift's compact protocol.
const LIST: u8 = 9;
const STRUCT: u8 = 12;

pub(super) fn read(input: &impl ChunkReader) -> Result<ParquetMetaData, ParquetError> {
    let too_short = || ParquetError::EOF("the file is shorter than its footer".to_owned());
    let end = input.len().checked_sub(8).ok_or_else(too_short)?;
    let len = FooterTail::try_from(&input.get_bytes(end, 8)?[..])?.metadata_length();
    let mut bytes =
        input.get_bytes(end.checked_sub(len as u64).ok_or_else(too_short)?, len)?.to_vec();
    // If the walk fails, the library says what is wrong.
    let _ = Walk { bytes: &mut bytes, at: 0, path: Vec::new() }.value(STRUCT);
    mended(ParquetMetaDataReader::decode_metadata(&bytes)?)
}

/// Dremio wrote a list of its own under the id that later became `bloom_filter_length`. Thrift's
/// readers skip a field of the wrong type, but the library misreads it. This walks the footer, and
/// gives that field an id that means nothing.
struct Walk<'a> {
    bytes: &'a mut [u8],
    at: usize,
    path: Vec<u64>,
}

impl Walk<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.at += 1;
        self.bytes.get(self.at - 1).copied()
    }

    fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                break;
            }
        }
        Some(number)
    }

    fn value(&mut self, ty: u8) -> Option<()> {
        match ty {
            // A boolean in a list, or a byte.
            1..=3 => self.byte().map(drop),
            4..=6 => self.number().map(drop),
            // A double, or bytes with their length.
            7 | 8 => {
                let len = if ty == 7 { 8 } else { self.number()?.min(self.bytes.len() as u64) };
                self.at += len as usize;
                Some(())
            }
            LIST => {
                let head = self.byte().filter(|head| head & 15 != LIST)?;
                let len = if head >> 4 == 15 { self.number()? } else { u64::from(head >> 4) };
                (0..len).try_for_each(|_| {
                    self.value(head & 15).filter(|()| self.at <= self.bytes.len())
                })
            }
            STRUCT if self.path.len() < DEPTH_MAX => self.fields(),
            _ => None,
        }
    }

    fn fields(&mut self) -> Option<()> {
        let mut id = 0;
        while let head @ 1.. = self.byte()? {
            let (step, ty) = (head >> 4, head & 15);
            id = if step == 0 { self.number()? >> 1 } else { id + u64::from(step) };
            self.path.push(id);
            if self.path == BLOOM_FILTER_LENGTH && ty == LIST && step > 0 {
                self.bytes[self.at - 1] |= 0xf0;
            }
            // A boolean field has its value in its head.
            if ty > 2 {
                self.value(ty)?;
            }
            self.path.pop();
        }
        Some(())
    }
}

/// Corrects a total of rows that is not that of the row groups, and a
/// dictionary page offset of 0 for a column that has none.
fn mended(footer: ParquetMetaData) -> Result<ParquetMetaData, ParquetError> {
    let (mut groups, file) = (footer.row_groups().to_vec(), footer.file_metadata());
    for chunk in groups.iter_mut().flat_map(|group| group.columns_mut()) {
        if chunk.dictionary_page_offset() == Some(0) {
            *chunk = chunk.clone().into_builder().set_dictionary_page_offset(None).build()?;
        }
    }
    let rows = groups.iter().try_fold(0_i64, |sum, group| {
        sum.checked_add(group.num_rows()).filter(|_| group.num_rows() >= 0)
    });
    let file = FileMetaData::new(
        file.version(),
        rows.ok_or_else(|| ParquetError::General("its number of rows is impossible".to_owned()))?,
        file.created_by().map(str::to_owned),
        file.key_value_metadata().cloned(),
        file.schema_descr_ptr(),
        file.column_orders().cloned(),
    );
    Ok(ParquetMetaData::new(file, groups))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_in_place_of_the_bloom_filter_length_gets_another_id() {
        // Row groups, columns and metadata; then field 13 as a number, and field 15 of each type.
        for (field, mended) in [([0x29, 0x15, 7], 0xf9), ([0x25, 0x80, 7], 0x25)] {
            let mut bytes =
                [&[0x49, 0x1c, 0x19, 0x1c, 0x3c, 0xd5, 1][..], &field, &[0; 4]].concat();
            Walk { bytes: &mut bytes, at: 0, path: Vec::new() }.value(STRUCT).unwrap();
            assert_eq!(bytes[7], mended);
        }
    }
}
