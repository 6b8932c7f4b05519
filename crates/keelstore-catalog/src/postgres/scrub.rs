//! Erases removed payloads, rejects and passwords from PostgreSQL's pages. A plain VACUUM only marks their
//! space as free, so their tables are rewritten with VACUUM FULL.

use std::time::Duration;

use keelstore_core::{Error, Result, TableId};
use tokio::time::sleep;

use super::column;
use super::connections::{Access, Connections};

const LOOKS_MAX: u32 = 200;
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

pub async fn scrub(connections: &Connections, rejects_of: Option<TableId>) -> Result<()> {
    let Some(table) = rejects_of else { return rewrite(connections, &["keelstore.log"]).await };
    let sql = "DELETE FROM keelstore.rejects WHERE table_id = $1";
    connections.run(Access::Bulk, sql, &[&(table.0 as i64)]).await?;
    rewrite(connections, &["keelstore.log", "keelstore.rejects"]).await
}

pub async fn scrub_passwords(connections: &Connections, is_forced: bool) -> Result<()> {
    let mark = connections.run(Access::Read, "SELECT FROM keelstore.unscrubbed", &[]).await?;
    if is_forced || !mark.is_empty() {
        rewrite(
            connections,
            &[
                "keelstore.sources",
                "keelstore.replications",
                "keelstore.mirrors",
                "keelstore.objects",
            ],
        )
        .await?;
        connections.run(Access::Write, "DELETE FROM keelstore.unscrubbed", &[]).await?;
    }
    Ok(())
}

async fn rewrite(connections: &Connections, tables: &[&str]) -> Result<()> {
    let rows =
        connections.run(Access::Write, "SELECT pg_current_xact_id()::TEXT AS now", &[]).await?;
    outlive_snapshots(connections, column(&rows[0], "now")?).await?;
    for table in tables {
        let file = async || {
            let sql = "SELECT pg_relation_filenode($1::TEXT::REGCLASS)::BIGINT AS file";
            column::<i64>(&connections.run(Access::Read, sql, &[&table]).await?[0], "file")
        };
        let before = file().await?;
        connections.run(Access::Bulk, &format!("VACUUM FULL {table}"), &[]).await?;
        // For a role that does not own the table, VACUUM FULL only warns, so check that it ran.
        if file().await? == before {
            let cause = format!("only the owner of {table} can have its removed rows erased");
            return Err(Error::invalid(cause).at(connections.name()));
        }
    }
    Ok(())
}

/// Waits until no snapshot is as old as `transaction`. VACUUM FULL keeps a removed row for as long
/// as any snapshot could see it.
async fn outlive_snapshots(connections: &Connections, transaction: &str) -> Result<()> {
    let sql = "SELECT FROM (
            SELECT backend_xmin AS held FROM pg_stat_activity
            WHERE coalesce(datname = current_database(), true)
                AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
            UNION ALL SELECT xmin FROM pg_replication_slots
            UNION ALL SELECT pg_snapshot_xmin(pg_current_snapshot())::XID
        ) every WHERE age(held) >= age($1::TEXT::XID8::XID)";
    for _ in 0..LOOKS_MAX {
        if connections.run(Access::Read, sql, &[&transaction]).await?.is_empty() {
            return Ok(());
        }
        sleep(LOOK_INTERVAL).await;
    }
    let cause = "an old transaction, standby or replication slot keeps its removed rows; end that";
    Err(Error::unavailable(cause).at(connections.name()))
}
