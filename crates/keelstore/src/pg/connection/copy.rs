//! COPY … TO STDOUT and FROM STDIN.

use keelstore_core::{Error, ErrorKind};
use keelstore_formats::postgres::{CopyFormat, CopyReader, CopyStyle};
use keelstore_sql::{Load, Rows};
use pgwire::messages::copy::{CopyData, CopyDone, CopyInResponse, CopyOutResponse};

use super::Connection;
use super::results::{Form, Reader, width};
use crate::pg::failure::{Result, violation};
use crate::pg::wire::Frame;

/// COPY FROM STDIN reads this many bytes before it decodes them.
const STEP_BYTES: usize = 1 << 20;

impl Connection<'_> {
    pub async fn copy_out(&mut self, rows: Rows, format: CopyFormat) -> Result<u64> {
        let (code, width) = (format.style == CopyStyle::Binary, width(&rows.schema)?);
        self.wire.send(CopyOutResponse::new(
            code.into(),
            width,
            vec![code.into(); width as usize],
        ))?;
        let mut start = Default::default();
        format.write_start(&rows.schema, &mut start)?;
        let mut reader = Reader::new(rows, Form::Copy(format.clone()));
        if code {
            // Clients expect the binary format's header in the same message as the first row.
            reader.before_next = start;
        } else if !start.is_empty() {
            self.wire.send(CopyData::new(start.freeze()))?;
        }
        let count = self.send_rows(&mut reader, u64::MAX).await?;
        format.write_end(&mut reader.before_next);
        if code {
            self.wire.send(CopyData::new(reader.before_next.freeze()))?;
        }
        self.wire.send(CopyDone::new()).map(|()| count)
    }

    pub async fn copy_in(&mut self, mut load: Load, mut reader: CopyReader) -> Result<u64> {
        let (code, width) = (reader.style() == CopyStyle::Binary, reader.width());
        self.wire.send(CopyInResponse::new(code.into(), width as i16, vec![code.into(); width]))?;
        self.flush().await?;
        let (mut due, mut is_last) = (STEP_BYTES, false);
        while !is_last {
            match load.wait(async { Ok(self.next_frame(false).await) }).await?? {
                Frame(b'd', bytes) => reader.add(&bytes),
                Frame(b'c', _) => is_last = true,
                Frame(b'f', _) => {
                    return Err(Error::new(
                        ErrorKind::Cancelled,
                        "the client has given the COPY up",
                    )
                    .into());
                }
                Frame(b'H' | b'S', _) => {}
                _ => return Err(violation("only data can come during a COPY")),
            }
            while is_last || reader.unread_bytes() >= due {
                let read = move || Ok((reader.next_batch(is_last)?, reader));
                let batch;
                (batch, reader) = self.services.engine.world().pool.run(read).await?;
                let Some(batch) = batch else {
                    due = reader.unread_bytes() + STEP_BYTES;
                    break;
                };
                load.push(batch).await?;
                due = STEP_BYTES;
            }
        }
        Ok(load.finish().await?)
    }
}
