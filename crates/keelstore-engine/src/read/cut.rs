//! A **cut** pins several tables at positions that their logs all had at one moment. So a commit to
//! several tables is in it entirely or not at all.
//!
//! An applier cannot go back. So each is paused where it is, one query of the catalog then gives
//! all the heads, and each applier advances to exactly its head.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::try_join_all;
use keelstore_core::{Error, ErrorKind, Position, Result, TableId};

use super::handle::TableHandle;
use super::{PinnedRead, ReplicaPreference, choose, open, pause, take, with_retries};

/// On one machine, a cut fails only if the catalog is so slow that a pause runs out.
const ATTEMPTS_MAX: u32 = 3;

pub(crate) struct Cut {
    pub pinned: Vec<PinnedRead>,
    /// The heads of the pinned tables, or of all tables if they were asked for.
    pub heads: BTreeMap<TableId, Position>,
}

async fn attempt(tables: &[Arc<TableHandle>], asks_for_all: bool) -> Result<Cut> {
    let opened =
        |table| open(table, choose::one_each(table, ReplicaPreference::Near)?, Position(0));
    let mut pinned = tables.iter().map(opened).collect::<Result<Vec<_>>>()?;
    try_join_all(pinned.iter_mut().map(pause)).await?;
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
