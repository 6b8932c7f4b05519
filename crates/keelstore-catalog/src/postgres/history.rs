//! The tables' histories.

use keelstore_core::{Result, TableId};
use serde::Deserialize;
use tokio_postgres::types::ToSql;

use super::connections::Access;
use super::migrate::tagged;
use super::{PostgresCatalog, answer, number, record};
use crate::model::{HistoryChange, HistoryFilter, HistoryPage};
use crate::rules::{history_changed, stalled_checkpoint};

pub async fn read(
    catalog: &PostgresCatalog,
    table: TableId,
    filter: HistoryFilter,
) -> Result<HistoryPage> {
    let (after, only_bases) =
        if let HistoryFilter::After(after) = filter { (after as i64, false) } else { (0, true) };
    let sql = tagged(
        "SELECT * FROM keelstore.history_TAG($1, $2, $3) ORDER BY record IS NOT NULL, number",
    );
    let rows = catalog
        .connections
        .run(Access::Read, &sql, &[&(table.0 as i64), &after, &only_bases])
        .await?;
    let Some((first, rows)) = rows.split_first() else { return Ok(HistoryPage::default()) };
    let pieces = rows.iter().map(|row| Ok((number(row, "number")?, record(row, "record")?)));
    Ok(HistoryPage { first: number(first, "number")?, pieces: pieces.collect::<Result<_>>()? })
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Done,
    Overtaken,
    Stalled,
}

pub async fn change(catalog: &PostgresCatalog, change: &HistoryChange) -> Result<()> {
    let [table, remove_before, trim_through] =
        [change.table.0, change.remove_before, change.trim_through.0]
            .map(|it| i64::try_from(it).unwrap_or(i64::MAX));
    let (last, epoch) =
        (change.last.map(|it| it as i64), change.new_file().map(|it| it.epoch as i64));
    let (shards, sequences): (Vec<_>, Vec<_>) =
        change.unchanged.iter().map(|&(shard, nth)| (i64::from(shard.0), nth as i64)).unzip();
    let (piece, is_base) =
        (change.add.as_ref().map(|it| catalog.encode(it)).transpose()?, change.adds_a_base());
    let sql = tagged(
        "SELECT keelstore.change_history_TAG($1, $2, $3, $4, $5, $6, $7, $8, $9)::TEXT AS answer",
    );
    let params: [&(dyn ToSql + Sync); _] = [
        &table,
        &last,
        &shards,
        &sequences,
        &epoch,
        &piece,
        &is_base,
        &remove_before,
        &trim_through,
    ];
    match answer(&catalog.connections.run(Access::Bulk, &sql, &params).await?)? {
        Some(Answer::Done) => Ok(()),
        Some(Answer::Overtaken) => Err(history_changed()),
        Some(Answer::Stalled) => Err(stalled_checkpoint()),
        None => Err(catalog.missing(change.table).await),
    }
}
