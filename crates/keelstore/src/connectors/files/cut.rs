//! Cuts a file of any size into pieces, in a [child](crate::platform::child).
//!
//! The child reads one line of JSON from standard input, and then the file. For each piece it
//! writes the number of the format (one byte), the length (eight bytes) and the piece itself.

use std::io::{self, BufRead, Write};
use std::path::Path;
use std::pin::pin;
use std::process::ExitCode;

use async_trait::async_trait;
use bytes::Bytes;
use clap::Args;
use futures::future::{BoxFuture, Fuse};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use keelstore_core::limits::REQUEST_BYTES_MAX;
use keelstore_core::{Error, Result};
use keelstore_engine::Pieces;
use keelstore_formats::{Cutting, Format, Piece, cut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::platform::child::{self, failed};

pub const COMMAND: &str = "cut-file";

const PIECE_BYTES: usize = 4 << 20;

#[derive(Args)]
pub struct CutFile {
    name: String,
}

fn number(format: Format) -> u8 {
    Format::BY_NAME.iter().position(|(_, known)| *known == format).expect("it has a name") as u8
}

fn numbered(number: usize) -> Option<Format> {
    Format::BY_NAME.get(number).map(|(_, format)| *format)
}

impl CutFile {
    pub fn serve_parent(self) -> ExitCode {
        child::serve(None, || {
            let (mut input, mut line) = (io::stdin().lock(), String::new());
            input.read_line(&mut line).map_err(failed)?;
            let cutting = serde_json::from_str(&line).map_err(failed)?;
            let mut out = io::stdout().lock();
            let mut sink = |Piece { format, bytes }| {
                let head = [&[number(format)][..], &(bytes.len() as u64).to_be_bytes()].concat();
                out.write_all(&head)
                    .and_then(|()| out.write_all(&bytes))
                    .and_then(|()| out.flush())
                    .map_err(failed)
            };
            cut(&self.name, input, &cutting, PIECE_BYTES, tempfile::tempfile, &mut sink)
        })
    }
}

struct Cutter {
    child: Child,
    /// The future that writes the file to the child. It runs only while a piece is awaited.
    feeding: Fuse<BoxFuture<'static, Result<()>>>,
}

pub(super) fn start(
    name: &str,
    cutting: &Cutting,
    scratch: &Path,
    blocks: impl Stream<Item = Result<Bytes>> + Send + 'static,
) -> Result<Box<dyn Pieces>> {
    let mut command = Command::from(child::command(COMMAND).map_err(failed)?);
    command.args(["--", name]);
    let line = Bytes::from(serde_json::to_string(cutting).map_err(failed)? + "\n");
    let mut child = command.env("TMPDIR", scratch).kill_on_drop(true).spawn().map_err(failed)?;
    let mut input = child.stdin.take().expect("it is piped");
    let feeding = async move {
        let mut blocks = pin!(stream::iter([Ok(line)]).chain(blocks));
        // A write error is ignored: if the child stops reading, its exit status says why.
        while let Some(block) = blocks.try_next().await?
            && input.write_all(&block).await.is_ok()
        {}
        Ok(())
    };
    Ok(Box::new(Cutter { child, feeding: feeding.boxed().fuse() }))
}

async fn next_piece(child: &mut Child) -> Result<Option<Piece>> {
    let out = child.stdout.as_mut().expect("it is piped");
    let read = async {
        let (format, len) = (out.read_u8().await?, out.read_u64().await? as usize);
        let Some(format) = numbered(format.into()).filter(|_| len <= REQUEST_BYTES_MAX) else {
            return Ok(None);
        };
        let mut bytes = vec![0; len];
        out.read_exact(&mut bytes).await?;
        io::Result::Ok(Some(Piece { format, bytes }))
    };
    match read.await {
        Ok(None) => return Err(Error::too_large("a record is past the limit of 16 MiB")),
        Ok(piece) => return Ok(piece),
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
        Err(error) => return Err(failed(error)),
    }
    let mut said = Vec::new();
    child.stderr.as_mut().expect("it is piped").read_to_end(&mut said).await.map_err(failed)?;
    let excess = "it is damaged, or is past the limit of 2 GiB of memory to read it";
    child::outcome(child.wait().await.map_err(failed)?, &said, excess).map(|()| None)
}

#[async_trait]
impl Pieces for Cutter {
    /// Returns the next piece. Do not call this again after an outage: the child takes the
    /// interrupted input for the end of the file.
    async fn next(&mut self) -> Result<Option<Piece>> {
        tokio::select! {
            biased;
            Err(outage) = &mut self.feeding => Err(outage),
            piece = next_piece(&mut self.child) => piece,
        }
    }
}
