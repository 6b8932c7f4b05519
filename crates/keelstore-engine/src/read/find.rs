//! What a mirror needs to know of a pinned table's rows before it can change them.

use futures::future::try_join_all;
use keelstore_core::{Reader, Result, RowId, RowSearch, Value, plain};

use super::protocol::{PeerResponse, TableRequest};
use super::{NodePin, PinnedRead, TableHandle, ask};

impl PinnedRead {
    /// Returns the oldest rows that match, in a table without a key.
    pub(crate) async fn search(&self, search: &RowSearch) -> Result<Vec<RowId>> {
        let on_node = async |NodePin { node, .. }: &NodePin| {
            let RowSearch { columns, probes, wanted } = search.clone();
            ask(&self.table, node, self.pin, TableRequest::Search { columns, probes, wanted })
                .await?
                .searched()
        };
        let found = try_join_all(self.nodes.iter().map(on_node)).await?.concat();
        Ok(search.oldest(found).into_iter().map(|(_, id)| id).collect())
    }

    /// Returns the row of the one key that this read has looked up.
    pub(crate) async fn found_row(&self) -> Result<Option<Vec<Value<'static>>>> {
        match self.nodes.iter().find(|it| it.found > 0) {
            Some(it) => {
                ask(&self.table, &it.node, self.pin, TableRequest::FoundRow).await?.found_row()
            }
            None => Ok(None),
        }
    }
}

pub(super) async fn search(
    table: &TableHandle,
    pin: u64,
    search: RowSearch,
) -> Result<PeerResponse> {
    let snapshot = table.pins.get(pin)?;
    let parts = snapshot.parts().cloned().collect();
    let run = async move { search.run(&snapshot.schema, parts).await };
    table.node.world.pool.drive(run).await.map(PeerResponse::Searched)
}

pub(super) async fn found_row(table: &TableHandle, pin: u64) -> Result<PeerResponse> {
    let snapshot = table.pins.get(pin)?;
    let found =
        snapshot.found.iter().find_map(|part| Some((part, part.visible().set_indices().next()?)));
    let Some((part, row)) = found else { return Ok(PeerResponse::FoundRow(None)) };
    let chunk = part.chunk.load(&Reader::BACKGROUND).await?;
    let cells = snapshot.schema.columns.iter().enumerate().map(|(index, column)| {
        Value::at(&plain(&chunk.column(index).slice(row, 1), &column.ty.arrow()), 0).into_owned()
    });
    Ok(PeerResponse::FoundRow(Some(cells.collect())))
}
