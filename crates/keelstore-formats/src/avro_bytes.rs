//! Avro's two primitive encodings, for what `arrow-avro` cannot write: a container whose header has keys of its own,
//! and records that are not columns.

pub(crate) trait AvroBytes {
    fn long(&mut self, value: i64);
    /// A string is encoded in the same way.
    fn counted(&mut self, bytes: impl AsRef<[u8]>);
}

impl AvroBytes for Vec<u8> {
    fn long(&mut self, value: i64) {
        prost_reflect::prost::encoding::encode_varint(((value << 1) ^ (value >> 63)) as u64, self);
    }

    fn counted(&mut self, bytes: impl AsRef<[u8]>) {
        self.long(bytes.as_ref().len() as i64);
        self.extend_from_slice(bytes.as_ref());
    }
}

const MAGIC: &[u8] = b"Obj\x01";
const SYNC_MARKER: &[u8; 16] = b"\xf3\x8b\x1d\x07keel\xc4\x5e\x92\xaa\x60\x0d\xe7\x39";

/// A container file with one uncompressed block of `count` records.
pub(crate) fn container(header: &[(&str, String)], count: usize, records: &[u8]) -> Vec<u8> {
    let mut file = MAGIC.to_vec();
    file.long(header.len() as i64 + 1);
    for (key, value) in header.iter().chain([&("avro.codec", "null".to_owned())]) {
        file.counted(key);
        file.counted(value);
    }
    file.long(0);
    file.extend(SYNC_MARKER);
    if count > 0 {
        file.long(count as i64);
        file.counted(records);
        file.extend(SYNC_MARKER);
    }
    file
}

/// Finds a key in the header of a [`container`].
pub(crate) fn header_value<'a>(file: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let length = |rest: &mut &[u8]| {
        usize::try_from(prost_reflect::prost::encoding::decode_varint(rest).ok()? >> 1).ok()
    };
    let mut rest = file.strip_prefix(MAGIC)?;
    for _ in 0..length(&mut rest)? {
        let mut next = || length(&mut rest).and_then(|length| rest.split_off(..length));
        if let (own, value) = (next()?, next()?)
            && own == key.as_bytes()
        {
            return Some(value);
        }
    }
    None
}
