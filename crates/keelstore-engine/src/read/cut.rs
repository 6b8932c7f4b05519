//! A **cut** pins several tables at positions that their logs all had at one moment. So a commit to
//! several tables is in it entirely or not at all.
//!
//! An applier cannot go back. So each is paused where it is, one query of the catalog then gives
//! all the heads, and each applier advances to exactly its head.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_core::{Error, ErrorKind, Micros, Position, Result, TableId};

use super::handle::TableHandle;
use super::{PinnedRead, ReplicaPreference, choose, open, pause, take, with_retries};
use keelstore_catalog::ExportedSource;

/// On one machine, a cut fails only if the catalog is so slow that a pause runs out.
const ATTEMPTS_MAX: u32 = 3;

pub(crate) struct Cut {
    pub pinned: Vec<PinnedRead>,
    /// The heads of the pinned tables, or of all tables if they were asked for.
    pub heads: BTreeMap<TableId, Position>,
}

async fn paused(tables: &[Arc<TableHandle>]) -> Result<Vec<PinnedRead>> {
    let opened =
        |table| open(table, choose::one_each(table, ReplicaPreference::Near)?, Position(0));
    let mut pinned = tables.iter().map(opened).collect::<Result<Vec<_>>>()?;
    try_join_all(pinned.iter_mut().map(pause)).await?;
    Ok(pinned)
}

async fn attempt(tables: &[Arc<TableHandle>], asks_for_all: bool) -> Result<Cut> {
    let mut pinned = paused(tables).await?;
    let (catalog, ids) =
        (&tables[0].node.world.catalog, Vec::from_iter(tables.iter().map(|table| table.id)));
    let heads: BTreeMap<_, _> = if asks_for_all {
        catalog.heads().await?.tables.into_iter().map(|(id, table)| (id, table.head)).collect()
    } else {
        let heads = catalog.heads_of(&ids).await.map_err(|error| tables[0].explain(error))?;
        ids.into_iter().zip(heads).collect()
    };
    for read in &mut pinned {
        read.position = *heads.get(&read.table.id).ok_or_else(Error::outdated)?;
    }
    let pinned = try_join_all(pinned.into_iter().map(|read| take(read, true, None, false))).await?;
    Ok(Cut { pinned, heads })
}

/// Takes a cut of the `needed` tables. It includes the `spare` ones too, unless that fails. Together
/// they must have at least one table.
pub(crate) async fn cut(needed: &[Arc<TableHandle>], spare: &[Arc<TableHandle>]) -> Result<Cut> {
    try_join_all(needed.iter().map(|table| table.wait_until_loaded())).await?;
    if !spare.is_empty() {
        match attempt(&[needed, spare].concat(), true).await {
            Err(_) if !needed.is_empty() => {}
            taken => return taken,
        }
    }
    let asks_for_all = !spare.is_empty();
    for _ in 1..if needed[0].node.cluster.is_none() { ATTEMPTS_MAX } else { 0 } {
        match attempt(needed, asks_for_all).await {
            Err(error) if error.kind == ErrorKind::Unavailable => {}
            taken => return taken,
        }
    }
    with_retries(&needed[0], || attempt(needed, asks_for_all)).await
}

/// A table at one position, and how far its sources had read there.
pub(crate) struct PinnedExport {
    pub pinned: PinnedRead,
    pub sources: Vec<ExportedSource>,
    /// It has every write that was acknowledged before this time.
    pub asked_at: Micros,
}

/// Takes a cut of at least one table, with the cursors that the same query of the catalog gives.
pub(crate) async fn cut_with_sources(tables: &[Arc<TableHandle>]) -> Result<Vec<PinnedExport>> {
    let (world, ids) = (&tables[0].node.world, Vec::from_iter(tables.iter().map(|table| table.id)));
    let asked_at = world.clock.now();
    try_join_all(tables.iter().map(|table| table.wait_until_loaded())).await?;
    let attempt = || async {
        let mut pinned = paused(tables).await?;
        let ends =
            world.catalog.exported_sources(&ids).await.map_err(|error| tables[0].explain(error))?;
        pinned.iter_mut().zip(&ends).for_each(|(read, end)| read.position = end.head);
        let pinned =
            try_join_all(pinned.into_iter().map(|read| take(read, true, None, false))).await?;
        Ok(pinned
            .into_iter()
            .zip(ends)
            .map(|(pinned, end)| PinnedExport { pinned, sources: end.sources, asked_at })
            .collect())
    };
    with_retries(&tables[0], attempt).await
}
