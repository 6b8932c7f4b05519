//! The database that a mirror follows: a table with a key, one without, their log, and one slot.
//! It keeps every state that it has had, so that a mirror's answers can be looked up among them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use fastrand::Rng;
use keelstore_catalog::{Lsn, UpstreamColumn, UpstreamPart, UpstreamTable, Visibility};
use keelstore_core::ColumnType;
use keelstore_engine::{LogPiece, Survey};

/// The first has the key.
pub const TABLES: [&str; 2] = ["accounts", "history"];
pub const BLOCKS: u32 = 5;
/// The column whose value an update may leave out of the log.
const LARGE: usize = 2;

pub type Cells = Vec<i64>;

#[derive(Clone)]
struct StoredRow {
    block: u32,
    writer: u32,
    cells: Cells,
}

#[derive(Clone)]
struct Relation {
    description: UpstreamTable,
    rows: Vec<StoredRow>,
}

/// A transaction's id is its place in the log.
struct Transaction {
    messages: Vec<Bytes>,
    after: [Relation; 2],
}

pub struct Slot {
    pub created_at: Lsn,
    pub confirmed: Lsn,
    /// Counts the readers. Only the last one is connected.
    pub reader: u32,
}

pub struct Database {
    random: Rng,
    log: Vec<Transaction>,
    /// The columns that any survey has had, by their table's id and their number.
    surveyed: BTreeSet<(u32, u32)>,
    pub slot: Option<Slot>,
    pub readers: u32,
}

fn end_of(transaction: usize) -> Lsn {
    Lsn(10 * transaction as u64 + 5)
}

fn column(number: u32) -> UpstreamColumn {
    UpstreamColumn {
        number,
        name: format!("c{number}"),
        ty: ColumnType::BigInt,
        modifier: None,
        version: 0,
        meaning: Vec::new(),
    }
}

/// `None` is a value that an update has left unchanged.
fn logged_row(kind: u8, cells: impl ExactSizeIterator<Item = Option<i64>>) -> Vec<u8> {
    let mut row = [&[kind][..], &(cells.len() as u16).to_be_bytes()].concat();
    for cell in cells.map(|cell| cell.map(|it| it.to_string())) {
        row.extend(cell.map_or(vec![b'u'], |text| {
            [b"t", &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat()
        }));
    }
    row
}

impl Relation {
    fn new(oid: u32, key: Vec<u32>) -> Self {
        let (columns, parts) =
            ((1..=3).map(column).collect(), [(oid, UpstreamPart::default())].into());
        Self {
            description: UpstreamTable {
                oid,
                columns,
                columns_ever: 3,
                key,
                parts,
                ..UpstreamTable::default()
            },
            rows: Vec::new(),
        }
    }

    fn message(&self, kind: u8, rest: &[&[u8]]) -> Bytes {
        [&[kind][..], &self.description.oid.to_be_bytes(), &rest.concat()].concat().into()
    }

    fn describing_message(&self) -> Bytes {
        let UpstreamTable { columns, key, .. } = &self.description;
        let own = |it: &UpstreamColumn| {
            [&[u8::from(key.is_empty() || key.contains(&it.number))], it.name.as_bytes(), &[0; 9]]
                .concat()
        };
        self.message(
            b'R',
            &[
                b"\0\0d",
                &(columns.len() as u16).to_be_bytes(),
                &Vec::from_iter(columns.iter().flat_map(own)),
            ],
        )
    }

    fn part(&mut self) -> &mut UpstreamPart {
        self.description.parts.values_mut().next().expect("it has one")
    }

    /// Makes one random change, and returns what the log has of it.
    fn change(&mut self, random: &mut Rng, writer: u32) -> Option<Bytes> {
        let is_keyed = !self.description.key.is_empty();
        let mut cells = Vec::from_iter(
            self.description.columns.iter().map(|_| random.i64(0..if is_keyed { 30 } else { 2 })),
        );
        let whole = |kind, cells: &Cells| logged_row(kind, cells.iter().copied().map(Some));
        let same_key = self.rows.iter().position(|it| is_keyed && it.cells[0] == cells[0]);
        let old = same_key.or_else(|| {
            (!self.rows.is_empty() && random.u8(..4) == 0).then(|| random.usize(..self.rows.len()))
        });
        let message = match (old.map(|row| self.rows.remove(row).cells), random.u8(..4)) {
            (None, _) => self.message(b'I', &[&whole(b'N', &cells)]),
            (Some(old), 0) => return Some(self.message(b'D', &[&whole(b'O', &old)])),
            (Some(old), choice) => {
                let keeps = is_keyed && choice == 1;
                cells[LARGE] = if keeps { old[LARGE] } else { cells[LARGE] };
                let new = logged_row(
                    b'N',
                    cells
                        .iter()
                        .enumerate()
                        .map(|(nth, cell)| (!keeps || nth != LARGE).then_some(*cell)),
                );
                self.message(
                    b'U',
                    &[&if same_key.is_some() { Vec::new() } else { whole(b'O', &old) }, &new],
                )
            }
        };
        self.rows.push(StoredRow { block: random.u32(..BLOCKS), writer, cells });
        Some(message)
    }

    /// Runs one random DDL statement. Of these, the log has only TRUNCATE.
    fn redefine(&mut self, random: &mut Rng) -> Option<Bytes> {
        match random.u8(..5) {
            0 | 1 => {
                self.description.columns_ever += 1;
                let (new, default) = (column(self.description.columns_ever), random.i64(0..2));
                self.part().earlier.insert(new.name.clone(), default.to_string());
                self.description.columns.push(new);
                self.rows.iter_mut().for_each(|row| row.cells.push(default));
            }
            2 if self.description.columns.len() > LARGE + 1 => {
                self.description.columns.pop();
                self.rows
                    .iter_mut()
                    .for_each(|row| row.cells.truncate(self.description.columns.len()));
            }
            2 | 3 => {
                self.description.columns[1].version += 1;
                *self.part() =
                    UpstreamPart { file: self.part().file + 1, ..UpstreamPart::default() };
                self.rows.iter_mut().for_each(|row| row.cells[1] += 100);
            }
            _ => {
                *self.part() = UpstreamPart { file: self.part().file + 1, ..self.part().clone() };
                self.rows.clear();
                return Some(
                    [&b"T\0\0\0\x01\0"[..], &self.description.oid.to_be_bytes()].concat().into(),
                );
            }
        }
        None
    }
}

impl Database {
    pub fn new(random: Rng) -> Self {
        let after = [Relation::new(1, vec![1]), Relation::new(2, Vec::new())];
        Self {
            random,
            log: vec![Transaction { messages: Vec::new(), after }],
            surveyed: BTreeSet::new(),
            slot: None,
            readers: 0,
        }
    }

    /// The last transaction.
    pub fn head(&self) -> usize {
        self.log.len() - 1
    }

    pub fn flushed(&self) -> Lsn {
        end_of(self.head())
    }

    /// Commits a transaction that makes this many changes. With `has_ddl`, one of them is DDL.
    pub fn commit(&mut self, changes: usize, has_ddl: bool) {
        let (id, mut after) = (self.log.len() as u32, self.log[self.head()].after.clone());
        let begin =
            [&b"B"[..], &(end_of(self.log.len()).0 - 5).to_be_bytes(), &[0; 8], &id.to_be_bytes()]
                .concat();
        let (mut messages, ddl) =
            (vec![Bytes::from(begin)], has_ddl.then(|| self.random.usize(..changes)));
        for nth in 0..changes {
            let relation = &mut after[self.random.usize(..2)];
            let message = if ddl == Some(nth) {
                relation.redefine(&mut self.random)
            } else {
                relation.change(&mut self.random, id)
            };
            messages.extend(
                message.into_iter().flat_map(|message| [relation.describing_message(), message]),
            );
        }
        messages.push(Bytes::from_static(b"C"));
        self.log.push(Transaction { messages, after });
    }

    pub fn survey(&mut self) -> Survey {
        let relations = &self.log[self.head()].after;
        for UpstreamTable { oid, columns, .. } in relations.iter().map(|it| &it.description) {
            self.surveyed.extend(columns.iter().map(|column| (*oid, column.number)));
        }
        let tables = TABLES
            .iter()
            .zip(relations)
            .map(|(name, it)| (("public".to_owned(), name.to_string()), it.description.clone()));
        let seen = Visibility { next: self.log.len() as u32, running: Vec::new() };
        Survey { tables: Arc::new(BTreeMap::from_iter(tables)), seen, flushed: self.flushed() }
    }

    /// Returns lines in COPY's format: a table's rows as a transaction has left them.
    pub fn copy(
        &self,
        transaction: usize,
        table: usize,
        blocks: Range<u32>,
        since: Option<u32>,
    ) -> Bytes {
        let rows = self.log[transaction].after[table]
            .rows
            .iter()
            .filter(|it| blocks.contains(&it.block) && Some(it.writer) >= since);
        String::from_iter(
            rows.map(|it| Vec::from_iter(it.cells.iter().map(i64::to_string)).join("\t") + "\n"),
        )
        .into()
    }

    /// Reads on from a message of a transaction, and moves that place.
    pub fn read_log(&mut self, (transaction, message): &mut (usize, usize)) -> LogPiece {
        let (mut messages, is_whole) = (Vec::new(), self.random.u8(..4) > 0);
        let length = self.random.usize(1..60);
        while let Some(Transaction { messages: own, .. }) = self.log.get(*transaction)
            && (messages.len() < length || is_whole && *message > 0)
        {
            messages.push(own[*message].clone());
            (*transaction, *message) = if *message + 1 == own.len() {
                (*transaction + 1, 0)
            } else {
                (*transaction, *message + 1)
            };
        }
        LogPiece { messages, position: (*message == 0).then(|| end_of(*transaction - 1)) }
    }

    /// The first transaction after a position.
    pub fn first_after(position: Lsn) -> usize {
        position.0 as usize / 10 + 1
    }

    /// Returns the last transaction after which these tables, by their places in `TABLES`, had these rows.
    pub fn last_state_with(&self, tables: &[(usize, Vec<Cells>)]) -> Option<usize> {
        let sorted = |mut rows: Vec<Cells>| {
            rows.sort();
            rows
        };
        let tables =
            Vec::from_iter(tables.iter().map(|(table, rows)| (*table, sorted(rows.clone()))));
        self.log.iter().rposition(|it| {
            tables.iter().all(|(table, rows)| {
                // A mirror never sees a column that was added and dropped between two of its surveys.
                let (then, now) = (&it.after[*table], &self.log[self.head()].after[*table]);
                let UpstreamTable { oid, columns, .. } = &then.description;
                let is_seen = |number| {
                    self.surveyed.contains(&(*oid, number))
                        || now.description.columns.iter().any(|it| it.number == number)
                };
                let width = columns.iter().take_while(|column| is_seen(column.number)).count();
                sorted(then.rows.iter().map(|row| row.cells[..width].to_vec()).collect()) == *rows
            })
        })
    }
}
