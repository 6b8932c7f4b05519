//! Delivers the changes of a table.

use std::sync::Arc;

use futures::future::try_join;
use keelstore_core::{ChangedRows, Error, ErrorKind, HashRange, Position, Result, Schema};
use keelstore_formats::{Records, RowChanges};
use xxhash_rust::xxh3::xxh3_64;

use super::marker::Reached;
use super::{Encoder, Output};
use crate::read::{self, PinnedRead, ReplicaPreference, Selection, StoredRows};
use crate::table::Table;

/// The table at a position.
#[derive(Clone)]
pub(super) struct Baseline {
    pinned: Arc<PinnedRead>,
    schema: Arc<Schema>,
}

fn key_shape(schema: &Schema, is_avro: bool) -> u64 {
    let columns = schema.key_columns().iter().map(|&column| &schema.columns[column]);
    // JSON writes all integers alike.
    let shape = columns.map(|it| {
        format!(
            "{:?} {}",
            it.name,
            if it.ty.is_integer() && !is_avro { "INTEGER".to_owned() } else { it.ty.to_string() }
        )
    });
    xxh3_64(Vec::from_iter(shape).join(",").as_bytes())
}

impl Baseline {
    /// Returns `None` if the history no longer has the position.
    async fn of_the_past(table: &Table, position: Position) -> Result<Option<Self>> {
        match read::pin_past(&table.handle, position).await {
            Ok(pinned) => {
                tracing::debug!("a sink reads the past");
                let schema = table.handle.pins.get(pinned.pin)?.schema.clone();
                Ok(Some(Self { pinned: Arc::new(pinned), schema }))
            }
            Err(error) if error.kind == ErrorKind::Invalid => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn is_local(&self) -> bool {
        self.pinned.nodes.iter().all(|it| it.node == self.pinned.own_node())
    }

    /// Whether each node has the same keys in both.
    fn lies_beside(&self, other: &Self) -> bool {
        let layout = |own: &Self| {
            Vec::from_iter(own.pinned.nodes.iter().map(|it| (it.node.clone(), it.shards.clone())))
        };
        self.is_local() && other.is_local() || layout(self) == layout(other)
    }

    /// Whether every key that was deleted since then still has its tombstone.
    fn has_tombstones_since(&self, then: Reached) -> bool {
        let state = &self.pinned.state;
        state.horizon <= then.position
            && state.cut_offs.retained_from == then.retained_from
            && state.lifted.is_none_or(|it| it.at <= then.position)
    }
}

/// Brings every key up to the present. `held` is the state that the last round has delivered.
pub(super) async fn deliver(
    output: &mut Output<'_>,
    encoder: &mut Encoder<'_>,
    held: &mut Option<Baseline>,
) -> Result<Position> {
    let (sink, target) = (encoder.sink, encoder.target);
    let (table, pinned) = sink.pin(ReplicaPreference::Near).await?;
    let now = Baseline { pinned: Arc::new(pinned), schema: table.schema.clone() };
    let goal = Reached {
        position: now.pinned.position,
        retained_from: now.pinned.state.cut_offs.retained_from,
        key_shape: key_shape(&now.schema, target.is_avro),
    };
    let (mut round, mut due) =
        (Round { output, encoder, table: &table, position: goal.position }, Vec::new());
    for (hashes, then) in
        round.output.marker.ranges().into_iter().filter(|it| it.1.position != goal.position)
    {
        sink.check_not_behind(goal.position, then.position)?;
        let rows = ChangedRows { after: then.position, hashes, with_before: target.is_debezium };
        let can_do_without = then.position == Position(0)
            || then.key_shape == goal.key_shape && now.has_tombstones_since(then);
        let mut before = held
            .clone()
            .filter(|it| it.pinned.position == then.position && then.position > Position(0));
        let mut after = now.clone();
        if !before.as_ref().is_some_and(|it| it.lies_beside(&now)) {
            before = None;
            if !can_do_without || target.is_debezium && then.position > Position(0) {
                before = Baseline::of_the_past(&table, then.position).await?;
            }
            if before.is_some() && !now.is_local() {
                after = Baseline::of_the_past(&table, goal.position)
                    .await?
                    .ok_or_else(|| Error::unavailable("the table's history has just ended"))?;
            }
        }
        match before {
            // Old and new keys cannot be matched. All the old ones go first, since some may have a new one's bytes.
            Some(before)
                if then.key_shape != goal.key_shape || !before.schema.leads_to(&now.schema) =>
            {
                round
                    .send(&before, rows, |rows| Selection::AllDeleted { rows }, Reached::default())
                    .await?;
                due.push((None, now.clone(), ChangedRows { after: Position(0), ..rows }));
            }
            None if !can_do_without => {
                let cause = format!(
                    "rows have left the table without a tombstone since position {}, and its history no longer says which, so the topic keeps them",
                    then.position
                );
                return Err(sink.needs_resync(cause));
            }
            before => due.push((before, after, rows)),
        }
    }
    for (before, after, rows) in due {
        let base = before.as_ref().map(|it| it.pinned.pin);
        round.send(&after, rows, |rows| Selection::Changes { base, rows }, goal).await?;
    }
    *held = Some(now);
    Ok(goal.position)
}

struct Round<'r, 'a, 'b> {
    output: &'r mut Output<'a>,
    encoder: &'r mut Encoder<'b>,
    table: &'r Table,
    position: Position,
}

impl Round<'_, '_, '_> {
    /// Sends the changes of a range of hashes, in as many transactions as they need.
    async fn send(
        &mut self,
        from: &Baseline,
        all: ChangedRows,
        selection: impl Fn(ChangedRows) -> Selection,
        reached: Reached,
    ) -> Result<()> {
        let (mut first, mut width) = (all.hashes.first, all.hashes.last - all.hashes.first);
        loop {
            let hashes =
                HashRange { first, last: first.saturating_add(width).min(all.hashes.last) };
            let selection = selection(ChangedRows { hashes, ..all });
            let knows_before = matches!(selection, Selection::Changes { base: Some(_), .. });
            let Some(rows) =
                StoredRows::select(&self.table.handle, &from.pinned, None, selection).await?
            else {
                tracing::debug!("a sink's round takes several transactions");
                width /= 2;
                continue;
            };
            // An error here must not look as if nothing had been sent.
            let sent = self.send_rows(rows, all.after, knows_before).await;
            sent.map_err(|error| {
                if error.kind == ErrorKind::Outdated {
                    Error::unavailable(error.message)
                } else {
                    error
                }
            })?;
            self.output.marker.set(hashes, reached);
            self.output.commit().await?;
            if hashes.last == all.hashes.last {
                return Ok(());
            }
            first = hashes.last + 1;
        }
    }

    /// Encodes each split while the one before is sent.
    async fn send_rows(
        &mut self,
        mut rows: StoredRows<'_>,
        after: Position,
        knows_before: bool,
    ) -> Result<()> {
        let Self { output, encoder, table, position } = self;
        let mut ready = Some(Records::default());
        while let Some(records) = ready {
            let encode = async {
                let (schema, Some((chunks, _))) = (rows.schema.clone(), rows.next().await?) else {
                    return Ok(None);
                };
                let changes = table
                    .handle
                    .node
                    .world
                    .pool
                    .run(move || RowChanges::of_table(&schema, &chunks, after))
                    .await?;
                encoder.encode(changes, (&table.name, *position), knows_before).await.map(Some)
            };
            ready = try_join(output.send(records), encode).await?.1;
        }
        Ok(())
    }
}
