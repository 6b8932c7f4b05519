//! Turns a request's Parquet file into an Arrow stream, in a [child](crate::platform::child).

use std::io::{self, Read, Write};
use std::process::ExitCode;

use bytes::Bytes;
use keelstore_core::Result;
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_formats::{request_too_large, unpack_parquet};

use crate::platform::child::{self, failed};

/// The hidden command that runs [`serve_parent`].
pub const COMMAND: &str = "unpack-parquet";

const CPU_SECONDS_MAX: u64 = 120;

/// Converts a Parquet file to an Arrow stream. Blocks until the child process has ended.
pub fn in_child(parquet: &[u8]) -> Result<Bytes> {
    let mut child =
        child::command(COMMAND).and_then(|mut command| command.spawn()).map_err(failed)?;
    // The child reads all its input before it writes, so this cannot deadlock. If it stops reading,
    // its exit status says why.
    let _ = child.stdin.take().expect("it is piped").write_all(parquet);
    let mut stream = Vec::new();
    let mut out = child.stdout.take().expect("it is piped").take(REQUEST_BYTES_MAX as u64 + 1);
    let read = out.read_to_end(&mut stream);
    drop(out);
    let ended = child.wait_with_output().map_err(failed)?;
    if read.map_err(failed)? > REQUEST_BYTES_MAX {
        return Err(request_too_large());
    }
    let excess = format!(
        "the input is not valid Parquet, or is past the limit of 2 GiB of memory and {CPU_SECONDS_MAX} seconds to read it"
    );
    child::outcome(ended.status, &ended.stderr, &excess).map(|()| stream.into())
}

/// The child's side: Parquet from standard input, Arrow to standard output.
pub fn serve_parent() -> ExitCode {
    child::serve(Some(CPU_SECONDS_MAX), || {
        let mut parquet = Vec::new();
        io::stdin().read_to_end(&mut parquet).map_err(failed)?;
        parquet.shrink_to_fit();
        unpack_parquet(parquet.into(), io::BufWriter::with_capacity(1 << 16, io::stdout().lock()))
    })
}
