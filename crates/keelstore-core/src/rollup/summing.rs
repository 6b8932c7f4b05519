//! Adds up what a difference of snapshots changes in a view's rollup.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray};
use arrow::compute::{FilterBuilder, concat};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::{Run, Tally};
use crate::snapshot::LOADS_AT_ONCE;
use crate::{Difference, Error, ErrorKind, Part, Reader, Result, Schema, plain};

/// The rows of several chunks are summed together until they are this many.
const BATCH_ROWS: usize = 4096;
const BATCH_CHUNKS_BYTES: u64 = 64 << 20;

/// Computes the SQL of live views.
pub trait Summarizers: Send + Sync {
    /// Adds some rows to the rollup of the table's `view`th view, or subtracts them if `sign` is -1. `inputs` has
    /// the cells of the view's inputs, in their plain types. After an error, the tally is of no use.
    fn summarize(
        &self,
        table: &Schema,
        view: usize,
        inputs: Vec<ArrayRef>,
        rows: usize,
        sign: i128,
        tally: &mut Tally,
    ) -> Result<()>;
}

pub enum Progress {
    More,
    Done,
    /// The view's query fails for some row, or a row is damaged. Trying again would not help.
    Failed(Error),
}

/// Some visible rows of one chunk.
struct Piece {
    cells: Vec<ArrayRef>,
    rows: usize,
    /// The size of the chunk, whose memory the cells may share.
    bytes: u64,
}

pub struct Summing {
    schema: Arc<Schema>,
    view: usize,
    summarizers: Arc<dyn Summarizers>,
    /// The rows that are left, each side with its sign.
    sides: Vec<(i128, BoxStream<'static, Result<Piece>>)>,
    tally: Tally,
}

async fn piece(schema: Arc<Schema>, columns: Arc<[usize]>, part: Part) -> Result<Piece> {
    let loaded = part.chunk.load_columns(&columns, &Reader::BACKGROUND).await?;
    let visible = FilterBuilder::new(&BooleanArray::new(part.visible(), None)).optimize().build();
    let cells = |&column: &usize| {
        Ok(plain(&visible.filter(loaded.get(column))?, &schema.columns[column].ty.arrow()))
    };
    let cells = columns.iter().map(cells).collect::<Result<_>>()?;
    Ok(Piece { cells, rows: visible.count(), bytes: part.chunk.bytes() })
}

impl Summing {
    pub fn new(
        schema: Arc<Schema>,
        view: usize,
        summarizers: Arc<dyn Summarizers>,
        rows: Difference,
    ) -> Self {
        let columns = schema.views[view]
            .inputs
            .iter()
            .map(|it| schema.place_of(it.1).expect("it was checked"));
        let columns: Arc<[usize]> = columns.collect();
        let side = |(sign, parts): (i128, Vec<Part>)| {
            let (schema, columns) = (schema.clone(), columns.clone());
            let loads =
                stream::iter(parts).map(move |part| piece(schema.clone(), columns.clone(), part));
            (sign, loads.buffered(LOADS_AT_ONCE).boxed())
        };
        let sides = [(-1, rows.gone), (1, rows.new)].map(side).into();
        Self { schema, view, summarizers, sides, tally: Tally::default() }
    }

    /// Adds one batch of rows.
    pub async fn step(&mut self) -> Result<Progress> {
        let Some((sign, side)) = self.sides.last_mut() else { return Ok(Progress::Done) };
        let (sign, mut pieces, mut rows, mut bytes) = (*sign, Vec::new(), 0, 0);
        while rows < BATCH_ROWS && bytes < BATCH_CHUNKS_BYTES {
            match side.try_next().await {
                Ok(Some(piece)) => {
                    (rows, bytes) = (rows + piece.rows, bytes + piece.bytes);
                    pieces.push(piece.cells);
                }
                Ok(None) => {
                    self.sides.pop();
                    break;
                }
                Err(error) if error.kind == ErrorKind::Corrupt => {
                    return Ok(Progress::Failed(error));
                }
                Err(error) => return Err(error),
            }
        }
        if rows == 0 {
            return Ok(Progress::More);
        }
        let column = |nth: usize| {
            concat(&pieces.iter().map(|cells| cells[nth].as_ref()).collect::<Vec<_>>())
        };
        let inputs = (0..pieces[0].len()).map(column).collect::<Result<_, _>>()?;
        let added = self.summarizers.summarize(
            &self.schema,
            self.view,
            inputs,
            rows,
            sign,
            &mut self.tally,
        );
        Ok(added.map_or_else(Progress::Failed, |()| Progress::More))
    }

    pub fn bytes(&self) -> u64 {
        self.tally.bytes()
    }

    /// Takes what has been added since the last call.
    pub fn take_run(&mut self) -> Arc<Run> {
        std::mem::take(&mut self.tally).into_run()
    }
}
