//! A file of log entries that have left the catalog, with their inline payloads.

use std::io::Write;

use bytes::{Buf, Bytes};
use keelstore_catalog::records::{EnvelopeKind, enclose, from_json, open_envelope, to_json};
use keelstore_catalog::{FormatVersion, LogEntry};
use keelstore_core::{Error, Result};

/// The envelope has one zstd frame. In it each entry is its record and then its inline payload, each after its length.
pub fn encode_log_archive(entries: &[LogEntry], version: FormatVersion) -> Result<Bytes> {
    let records =
        entries.iter().map(|logged| to_json(logged, version)).collect::<Result<Vec<_>>>()?;
    let write = |out: &mut _| {
        let mut frame = zstd::Encoder::new(out, 1)?;
        for part in records
            .iter()
            .zip(entries)
            .flat_map(|(record, logged)| [record, &logged.entry.inline[..]])
        {
            frame.write_all(&(part.len() as u32).to_le_bytes())?;
            frame.write_all(part)?;
        }
        frame.finish().map(drop)
    };
    enclose(EnvelopeKind::LogArchive, version, 0, write).map(Bytes::from)
}

pub fn decode_log_archive(file: &[u8]) -> Result<Vec<LogEntry>> {
    let body = zstd::decode_all(open_envelope(EnvelopeKind::LogArchive, file)?);
    let (mut rest, mut entries) =
        (Bytes::from(body.map_err(|error| Error::corrupt(error.to_string()))?), Vec::new());
    let part = |rest: &mut Bytes| match rest.try_get_u32_le() {
        Ok(length) if length as usize <= rest.len() => Ok(rest.split_to(length as usize)),
        _ => Err(Error::corrupt("it ends within an entry")),
    };
    while !rest.is_empty() {
        let logged = entries.push_mut(from_json::<LogEntry>(&part(&mut rest)?)?);
        logged.entry.inline = part(&mut rest)?;
    }
    Ok(entries)
}
