//! Delivers the changes of a live view, by comparing all its rows with those of the last round.

use keelstore_catalog::SinkView;
use keelstore_core::{Error, ErrorKind, Position, Result};
use keelstore_formats::RowChanges;

use super::{Encoder, Output};
use crate::runtime::{MemoryUse, Reservation, ViewState};

/// The rows that were last delivered.
pub(super) struct Baseline {
    state: ViewState,
    /// Under other definitions, a name in the view can stand for another table.
    revision: u64,
    _memory: Reservation,
}

pub(super) async fn deliver(
    output: &mut Output<'_>,
    encoder: &mut Encoder<'_>,
    view: &SinkView,
    held: &mut Option<Baseline>,
) -> Result<Position> {
    let (sink, delivered) = (encoder.sink, output.marker.tables.clone());
    sink.refresh().await?;
    let revision = sink.state.lock().table.0;
    let (node, owner) = (&sink.node, sink.table().await?.id());
    let position_in = |tables: &std::collections::BTreeMap<_, Position>| {
        tables.get(&owner).copied().unwrap_or_default()
    };
    if held.as_ref().is_some_and(|it| it.revision == revision) {
        let heads = node.world.catalog.heads_of(&Vec::from_iter(delivered.keys().copied())).await;
        if heads.is_ok_and(|heads| heads.iter().eq(delivered.values())) {
            return Ok(position_in(&delivered));
        }
    }
    let reader = node
        .views
        .get()
        .and_then(std::sync::Weak::upgrade)
        .ok_or_else(|| Error::unavailable("the server is starting"))?;
    let now = reader.read(&sink.record, None).await?;
    let position = position_in(&now.positions);
    sink.check_not_behind(position, position_in(&delivered))?;
    let mut memory = node.memory.reservation(MemoryUse::Queries);
    memory.resize(now.rows.memory_bytes());
    let before = match held {
        Some(held) => Some(held.state.rows.clone()),
        None if delivered.is_empty() => None,
        None if delivered == now.positions => Some(now.rows.clone()),
        None => match reader.read(&sink.record, Some(&delivered)).await {
            Err(error) if matches!(error.kind, ErrorKind::Invalid | ErrorKind::NotFound) => {
                return Err(
                    sink.needs_resync(error.at("the view cannot be read as it was last delivered"))
                );
            }
            past => Some(past?.rows),
        },
    };
    let (rows, key, knows_before) = (now.rows.clone(), view.key.clone(), before.is_some());
    let changes =
        node.world.pool.run(move || RowChanges::of_view(before.as_ref(), &rows, &key)).await?;
    output.send(encoder.encode(changes, (&now.name, position), knows_before).await?).await?;
    output.marker.tables = now.positions.clone();
    output.commit().await?;
    *held = Some(Baseline { state: now, revision, _memory: memory });
    Ok(position)
}
