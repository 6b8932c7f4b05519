//! Writes a new file with direct I/O, bypassing the page cache, where the system supports it.
//!
//! The store's files are seldom read again. Copying them into the page cache takes the kernel
//! longer than the rest of the write, and evicts the memory-mapped cache files.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use bytes::Bytes;

/// A direct write's address, offset and length must be multiples of the disk's block size.
const ALIGNMENT: usize = 4096;
const BUFFER_BYTES_MAX: usize = 8 << 20;
/// Files smaller than this gain nothing from direct I/O.
const DIRECT_BYTES_MIN: usize = 256 << 10;

#[cfg(target_os = "linux")]
fn set_direct(file: &File, is_direct: bool) -> io::Result<()> {
    use rustix::fs::{OFlags, fcntl_setfl};
    Ok(fcntl_setfl(file, if is_direct { OFlags::DIRECT } else { OFlags::empty() })?)
}

#[cfg(not(target_os = "linux"))]
fn set_direct(_: &File, _: bool) -> io::Result<()> {
    Ok(())
}

/// Creates a file from `pieces`. The caller must still sync it.
pub fn create(path: &Path, pieces: &[Bytes]) -> io::Result<File> {
    let mut file = File::create_new(path)?;
    let len: usize = pieces.iter().map(Bytes::len).sum();
    let is_direct = len >= DIRECT_BYTES_MIN && set_direct(&file, true).is_ok();
    let padded = if is_direct { len.next_multiple_of(ALIGNMENT) } else { len };
    let mut buffer = Vec::<u8>::with_capacity(padded.min(BUFFER_BYTES_MAX) + ALIGNMENT);
    let start = buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
    buffer.resize(start, 0);
    for mut piece in pieces.iter().map(|piece| &piece[..]).chain([&[0; ALIGNMENT][..padded - len]])
    {
        while !piece.is_empty() {
            let now;
            (now, piece) = piece.split_at(piece.len().min(start + BUFFER_BYTES_MAX - buffer.len()));
            buffer.extend_from_slice(now);
            if buffer.len() == start + BUFFER_BYTES_MAX {
                write(&mut file, &buffer[start..])?;
                buffer.truncate(start);
            }
        }
    }
    write(&mut file, &buffer[start..])?;
    if padded > len {
        file.set_len(len as u64)?;
    }
    Ok(file)
}

fn write(file: &mut File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            // Fall back to buffered I/O: the disk has larger blocks, or a short write has left the
            // rest unaligned.
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                return set_direct(file, false).and_then(|()| file.write_all(bytes));
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_holds_its_pieces_whatever_their_sizes() {
        let folder = tempfile::tempdir().unwrap();
        let mut all = vec![0; 2 * BUFFER_BYTES_MAX + 1];
        fastrand::Rng::with_seed(1).fill(&mut all);
        let all = Bytes::from(all);
        for len in [0, 1, DIRECT_BYTES_MIN, DIRECT_BYTES_MIN + 1, BUFFER_BYTES_MAX, all.len()] {
            let path = folder.path().join(len.to_string());
            create(&path, &[all.slice(..len / 3), Bytes::new(), all.slice(len / 3..len)]).unwrap();
            assert!(std::fs::read(path).unwrap() == all[..len], "{len}");
        }
    }
}
