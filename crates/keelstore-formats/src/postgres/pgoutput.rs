//! The messages of `pgoutput`, PostgreSQL's plugin for logical replication, in version 1 of its protocol.

use bytes::Bytes;
use keelstore_core::{Error, Micros, Result};

use super::EPOCH_MICROS;

pub enum LogicalMessage {
    /// A transaction has committed, and its changes follow. `commit` is the position of its commit record.
    Begin {
        commit: u64,
        time: Micros,
        id: u32,
    },
    Commit,
    /// The columns that the relation's rows have from here on.
    Relation(u32, Vec<RelationColumn>),
    Row(u32, RowChange),
    Truncate(Vec<u32>),
    /// A message about a type or an origin.
    Other,
}

pub struct RelationColumn {
    pub name: String,
    /// Whether the log has the column's old value when a row is changed.
    pub identifies: bool,
}

/// An insert, an update or a delete. Its rows are parsed only when they are needed.
pub struct RowChange(Bytes);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoggedCell<'a> {
    Null,
    /// A large value that an update has left alone. The log does not repeat it.
    Unchanged,
    Text(&'a str),
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn number(&mut self) -> Option<u32> {
        self.array().map(u32::from_be_bytes)
    }

    fn name(&mut self) -> Option<&'a str> {
        let name = self.0.split_off(..=memchr::memchr(0, self.0)?)?;
        str::from_utf8(&name[..name.len() - 1]).ok()
    }

    fn row(&mut self, cells: &mut Vec<LoggedCell<'a>>) -> Option<()> {
        for _ in 0..u16::from_be_bytes(self.array()?) {
            cells.push(match self.byte()? {
                b'n' => LoggedCell::Null,
                b'u' => LoggedCell::Unchanged,
                b't' => {
                    let len = self.number()? as usize;
                    LoggedCell::Text(str::from_utf8(self.0.split_off(..len)?).ok()?)
                }
                _ => return None,
            });
        }
        Some(())
    }
}

fn unreadable() -> Error {
    Error::unavailable("the source has sent a message that is not in pgoutput's format")
}

impl LogicalMessage {
    pub fn parse(message: Bytes) -> Result<Self> {
        Self::read(message).ok_or_else(unreadable)
    }

    fn read(message: Bytes) -> Option<Self> {
        let mut rest = Cursor(&message);
        Some(match rest.byte()? {
            b'B' => Self::Begin {
                commit: u64::from_be_bytes(rest.array()?),
                time: Micros(i64::from_be_bytes(rest.array()?).saturating_add(EPOCH_MICROS)),
                id: rest.number()?,
            },
            b'C' => Self::Commit,
            b'R' => {
                let (oid, _schema, _name, _identity) =
                    (rest.number()?, rest.name()?, rest.name()?, rest.byte()?);
                let columns = (0..u16::from_be_bytes(rest.array()?)).map(|_| {
                    let (flags, name, _type) =
                        (rest.byte()?, rest.name()?.to_owned(), rest.array::<8>()?);
                    Some(RelationColumn { name, identifies: flags & 1 == 1 })
                });
                Self::Relation(oid, columns.collect::<Option<_>>()?)
            }
            b'I' | b'U' | b'D' => Self::Row(rest.number()?, RowChange(message)),
            b'T' => {
                let (count, _options) = (rest.number()?, rest.byte()?);
                Self::Truncate((0..count).map(|_| rest.number()).collect::<Option<_>>()?)
            }
            b'Y' | b'O' => Self::Other,
            _ => return None,
        })
    }
}

impl RowChange {
    pub fn is_insert(&self) -> bool {
        self.0[0] == b'I'
    }

    pub fn is_delete(&self) -> bool {
        self.0[0] == b'D'
    }

    /// Reads the row from before the change and the one after it. Each must have `width` cells, and is left
    /// empty if the message lacks it. An update has no old row if it has kept the identifying columns.
    pub fn read<'a>(
        &'a self,
        width: usize,
        old: &mut Vec<LoggedCell<'a>>,
        new: &mut Vec<LoggedCell<'a>>,
    ) -> Result<()> {
        old.clear();
        new.clear();
        let mut rest = Cursor(&self.0[5..]);
        while let Some(kind) = rest.byte() {
            let cells = if kind == b'N' { &mut *new } else { &mut *old };
            rest.row(cells).filter(|()| cells.len() == width).ok_or_else(unreadable)?;
        }
        let needed = if self.is_delete() { old } else { new };
        if needed.is_empty() { Err(unreadable()) } else { Ok(()) }
    }
}
