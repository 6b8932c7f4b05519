//! Sends a result's columns, and its rows as they come.

use std::ops::Range;

use arrow::datatypes::Schema;
use bytes::{BufMut, BytesMut};
use futures::TryStreamExt;
use keelstore_core::Error;
use keelstore_formats::postgres::{Cells, CopyFormat, field_type, type_length, type_modifier};
use keelstore_sql::Rows;
use pgwire::messages::data::{FieldDescription, RowDescription};

use super::Connection;
use crate::pg::failure::Result;

pub enum Form {
    /// DataRow messages, with the format codes from Bind.
    Rows(Vec<i16>),
    Copy(CopyFormat),
}

/// Whether the value at `index` is in binary format. A single format code applies to all values,
/// and an empty list means text.
pub fn is_binary(formats: &[i16], index: usize) -> bool {
    formats.get(if formats.len() == 1 { 0 } else { index }) == Some(&1)
}

/// Appends a message whose body `write` produces. If `write` fails, nothing is appended.
fn message(
    tag: u8,
    out: &mut BytesMut,
    write: impl FnOnce(&mut BytesMut) -> Result<(), Error>,
) -> Result<()> {
    let start = out.len();
    out.put_u8(tag);
    out.put_i32(0);
    let too_large = |_| Error::too_large("a row is past the protocol's limit of 2 GiB");
    let len = write(out).and_then(|()| i32::try_from(out.len() - start - 1).map_err(too_large));
    let len = len.inspect_err(|_| out.truncate(start))?;
    out[start + 1..start + 5].copy_from_slice(&len.to_be_bytes());
    Ok(())
}

pub struct Reader {
    rows: Rows,
    form: Form,
    /// Bytes to put at the start of the next COPY message.
    pub before_next: BytesMut,
    /// The columns of the current batch. `unsent` has the rows that are still to be sent.
    columns: Vec<Cells>,
    unsent: Range<usize>,
    pub has_ended: bool,
}

impl Reader {
    pub fn new(rows: Rows, form: Form) -> Self {
        Self {
            rows,
            form,
            before_next: BytesMut::new(),
            columns: Vec::new(),
            unsent: 0..0,
            has_ended: false,
        }
    }

    pub fn schema(&self) -> &Schema {
        &self.rows.schema
    }

    fn write(&mut self, row: usize, out: &mut BytesMut) -> Result<()> {
        match &self.form {
            Form::Copy(format) => message(b'd', out, |out| {
                out.extend_from_slice(&self.before_next.split());
                format.write_row(&self.columns, row, out)
            }),
            Form::Rows(formats) => message(b'D', out, |out| {
                out.put_i16(self.columns.len() as i16);
                let mut columns = self.columns.iter().enumerate();
                columns
                    .try_for_each(|(index, cells)| cells.write(row, is_binary(formats, index), out))
            }),
        }
    }
}

/// Returns a result's number of columns. The protocol counts them in 16 bits, and `SELECT *` over
/// joins can exceed that.
pub fn width(schema: &Schema) -> Result<i16> {
    let too_wide = |_| Error::too_large("a result is past the protocol's limit of 32,767 columns");
    Ok(i16::try_from(schema.fields().len()).map_err(too_wide)?)
}

impl Connection<'_> {
    pub fn send_columns(&mut self, schema: &Schema, formats: &[i16]) -> Result<()> {
        width(schema)?;
        let fields = schema.fields().iter().enumerate().map(|(index, field)| {
            let (ty, format) = (field_type(field), is_binary(formats, index).into());
            let modifier = type_modifier(field);
            FieldDescription::new(
                field.name().clone(),
                0,
                0,
                ty.oid(),
                type_length(&ty),
                modifier,
                format,
            )
        });
        self.wire.send(RowDescription::new(fields.collect()))
    }

    /// Sends up to `rows_max` rows, and returns how many it sent.
    pub async fn send_rows(&mut self, reader: &mut Reader, rows_max: u64) -> Result<u64> {
        self.read_rows(reader, rows_max, true).await
    }

    pub async fn read_rows(
        &mut self,
        reader: &mut Reader,
        rows_max: u64,
        sends: bool,
    ) -> Result<u64> {
        let mut sent = 0;
        while sent < rows_max && !reader.has_ended {
            if let Some(row) = reader.unsent.next() {
                if sends {
                    reader.write(row, &mut self.wire.output)?;
                }
                sent += 1;
                if self.wire.is_full() {
                    self.flush().await?;
                    tokio::task::yield_now().await;
                }
            } else if let Some(batch) =
                self.wire.unless_gone(reader.rows.batches.try_next()).await?
            {
                reader.columns = Cells::columns(&reader.rows.schema, &batch)?;
                reader.unsent = 0..batch.num_rows();
            } else {
                (reader.columns, reader.has_ended) = (Vec::new(), true);
            }
        }
        Ok(sent)
    }
}
