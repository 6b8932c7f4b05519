//! Gives a table a definition that its stored rows do not fit: another type for a column, or a key.
//!
//! One commit truncates the table, alters it, and puts every row back in its new form. The table
//! keeps its id and its log, so its sources, backups and replica tables follow without further steps.
//!
//! The rows are converted in rounds, while other writers go on. Each round takes the rows that changed
//! during the one before. Only the last round, which is short, holds the table's turn.

use std::collections::HashMap;
use std::sync::Arc;

use keelstore_catalog::{FormatVersion, LogAction};
use keelstore_core::{
    ColumnId, Conversion, CutOffs, Error, ErrorKind, Position, Result, Retyping, Schema,
    TableDefinition,
};
use tokio::time::Instant;

use super::Transaction;
use crate::read::{PinnedRead, StoredRows, point_of};
use crate::runtime::{MemoryUse, Reservation};
use crate::table::Table;

/// After this many rounds, the other writers must wait, even if the rounds have not become short.
const OPEN_ROUNDS_MAX: u32 = 8;

struct Rewrite<'a> {
    table: &'a Table,
    schema: Arc<Schema>,
    /// It is `None` only while the pool works with it.
    retyping: Option<Retyping>,
    memory: Reservation,
}

impl Transaction {
    /// `conversions` computes the columns whose cells change. If the transaction has already read the
    /// table or written to it, there is only one round, and any other write is a conflict.
    pub async fn rewrite_table(
        &mut self,
        table: &Arc<Table>,
        definition: TableDefinition,
        conversions: HashMap<ColumnId, Conversion>,
    ) -> Result<()> {
        let node = self.engine.node.clone();
        node.write_version().require(FormatVersion::V2, "rewriting a table")?;
        table.check_writable()?;
        let (schema, view) = (table.altered(definition)?, self.read_view());
        let is_alone = !view.has_own_writes(table)
            && !self.is_repeatable()
            && !self.first_reads.lock().contains_key(&table.id());
        self.engine.pin(&view, std::slice::from_ref(table)).await?;
        let (mut pinned, _) = view.table(table, None).await?;
        if is_alone {
            self.first_reads.lock().remove(&table.id());
        }
        self.truncate(table).await?;
        self.edited = None;
        self.write_to(table)?.push_action(LogAction::Alter(schema.clone())).await?;

        let retyping = Some(Retyping::new(table.schema.clone(), schema.clone(), conversions));
        let memory = node.memory.reservation(MemoryUse::Queries);
        let (mut rewrite, mut after) = (Rewrite { table, schema, retyping, memory }, Position(0));
        let mut is_last = !is_alone;
        for round in 1.. {
            let start = Instant::now();
            self.copy(&mut rewrite, &pinned, after).await?;
            if is_last {
                break;
            } else if start.elapsed() < node.settings.tick / 10 || round == OPEN_ROUNDS_MAX {
                self.take_turn(table, start.elapsed()).await;
                is_last = true;
            }
            after = pinned.position;
            pinned = Arc::new(table.read(None).await?);
            let state = pinned.state;
            let horizon =
                if table.schema.is_keyed() { state.horizon } else { state.expired_through };
            if horizon.max(state.truncated_at) > after {
                return Err(Error::conflict(
                    "rows were removed while the table was rewritten; try again",
                ));
            }
        }
        let (_, write) = self.writes.get_mut(&table.id()).expect("it was truncated");
        // Retention may have removed rows since they were copied.
        let from = pinned.state.cut_offs.retained_from;
        if from != CutOffs::default().retained_from
            && rewrite.schema.retention == table.schema.retention
        {
            write.push_action(LogAction::Retain { from }).await?;
        }
        if is_alone {
            write.note_read_of_all(point_of(&pinned));
        }
        Ok(())
    }

    /// Converts the rows that changed after a position, and adds them to the table's write.
    async fn copy(
        &mut self,
        rewrite: &mut Rewrite<'_>,
        pinned: &PinnedRead,
        after: Position,
    ) -> Result<()> {
        let (handle, node) = (&rewrite.table.handle, self.engine.node.clone());
        let mut rows = StoredRows::open(handle, pinned, after).await?;
        let (_, write) = self.writes.get_mut(&handle.id).expect("it was truncated");
        let copy = async {
            while let Some((chunks, bytes)) = rows.next().await? {
                let mut retyping = rewrite.retyping.take().expect("it is back");
                let convert =
                    move || Ok((retyping.convert(&chunks, after > Position(0))?, retyping));
                let (chunks, retyping) = node.world.pool.run(convert).await?;
                if retyping.memory_bytes() > rewrite.memory.available() {
                    let cause =
                        "checking that the new keys are distinct needs more memory; raise --memory";
                    return Err(Error::new(ErrorKind::Exhausted, cause));
                }
                rewrite.memory.resize(retyping.memory_bytes());
                rewrite.retyping = Some(retyping);
                if !chunks.is_empty() {
                    write.push_rows(&rewrite.schema, chunks, bytes, true).await?;
                }
            }
            handle.check_capacity(0)
        };
        let copied = copy.await;
        rows.close().await;
        copied
    }
}
