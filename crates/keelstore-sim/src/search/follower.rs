//! The follower: a second deployment, with its own faults, that replicates the first one's table
//! `a`. Its operator pauses, promotes, drops and recreates the replication, and restores backups. A
//! promoted table is used like any other, so the model shows whether it merges as its source would.

use keelstore_catalog::{Catalog, FormatVersion, RemoteServer, ReplicationState, Upstream};
use keelstore_core::{ErrorKind, Result};
use keelstore_engine::ReplicationOptions;

use super::{Operation, Search};
use crate::run::{note, reach};
use crate::workload::pick;
use crate::world::at_once;
use crate::{Client, Rare, eventually};

const TABLE: &str = "a";
const NAME: &str = "copy";

/// Creates the replication, after dropping any existing table and replication.
async fn replicate(client: Client, options: ReplicationOptions) -> Result<()> {
    drop_all(&client).await?;
    let server = RemoteServer { url: "upstream".to_owned(), user: None, password: None };
    let upstream = Upstream::Table { server, table: TABLE.to_owned() };
    let created = client.engine.create_replication(NAME, TABLE, upstream, options).await;
    client.told("CREATE REPLICATION", created)
}

async fn drop_all(client: &Client) -> Result<()> {
    for status in client.told("the replications", client.engine.replications().await)? {
        client.told("DROP REPLICATION", client.engine.drop_replication(&status.name).await)?;
    }
    Ok(())
}

async fn restore(client: Client, url: String, options: ReplicationOptions) -> Result<()> {
    drop_all(&client).await?;
    match client
        .told("DROP TABLE", client.engine.transact(async |it| it.purge_table(TABLE, true)).await)
    {
        Err(error) if error.kind != ErrorKind::NotFound => Err(error),
        _ => {
            let is_in_format_1 = client.engine.write_version() == FormatVersion::V1;
            match client.engine.restore(TABLE, (&url, None), TABLE, options).await {
                // The backup may come from a deployment that was upgraded first.
                Err(error)
                    if is_in_format_1 && error.message.contains("needs format version 2") =>
                {
                    Err(error)
                }
                restored => client.told("RESTORE", restored),
            }
        }
    }
}

async fn set_state(client: Client, next: ReplicationState) -> Result<()> {
    let set = |_: &mut _, state: &mut _| {
        *state = next;
        Ok(())
    };
    client.told("ALTER REPLICATION", client.engine.alter_replication(NAME, set).await)
}

async fn promote(client: Client) -> Result<()> {
    client.told("PROMOTE", client.engine.promote(NAME).await).map(drop)
}

impl Search {
    pub(super) async fn run_with_a_follower(&mut self) {
        let mut random = self.random.fork();
        let plan = self.plan.follower(&mut random);
        // The later the follower starts, the more rows its initial copy has.
        for _ in 0..pick(&mut random, &[0, 10, 30]) {
            self.step().await;
        }
        let mut follower = Self::start(self.sim.follower(), random, plan).await;
        let faults = follower.plan.faults.clone();
        follower.sim.set_faults(faults.clone());
        for _ in 0..self.plan.steps {
            self.step().await;
            follower.step().await;
        }

        let source = self.stop_faults().await.remove(0);
        if self.sim.installed() > follower.sim.catalog.write_version() {
            // An ALTER whose outcome is unknown is still being sent again.
            tokio::time::sleep(3 * source.engine.settings().tick).await;
        }
        // The first format cannot take indexes, views, or deletes from a table without a key, and says so to the operator.
        if self.sim.installed() == FormatVersion::NEWEST
            && self.sim.definitions().tables.iter().any(|table| {
                !table.schema.is_keyed()
                    || !table.schema.indexes.is_empty()
                    || !table.schema.views.is_empty()
            })
        {
            follower.sim.install(FormatVersion::NEWEST);
            while follower.sim.catalog.write_version() < FormatVersion::NEWEST {
                follower.step().await;
            }
        }
        let copy = follower.stop_faults().await.remove(0);
        self.repair_tables(&source).await;
        follower.catch_up(&copy, self).await;
        eventually("the copy is promoted", async || promote(copy.clone()).await.is_ok()).await;
        // The replica table's tombstones have timestamps from the source's clock, so a jump of that
        // clock affects the follower too.
        follower.sim.oracle.lock().clock_has_jumped |= self.sim.oracle.lock().clock_has_jumped;
        drop((source, copy));

        note(|| "the follower's faults start again".to_owned());
        follower.plan.faults = faults.clone();
        follower.sim.set_faults(faults);
        for _ in 0..20 {
            follower.step().await;
        }
        let client = follower.stop_faults().await.remove(0);
        eventually("no replication is left", async || drop_all(&client).await.is_ok()).await;
        drop(client);
        follower.recover().await;
    }

    /// Waits until the replication reaches the head of its source table, as a running one must when
    /// there are no faults.
    async fn catch_up(&mut self, client: &Client, source: &Self) {
        let options = self.copy_options();
        eventually("the copy catches up", async || {
            let all = self.sim.definitions();
            let record = all.replications.into_iter().find(|record| record.name == NAME);
            let is_current = |id| {
                let mut oracle = source.sim.oracle.lock();
                oracle
                    .live_tables()
                    .find(|(of, it)| *of == id && it.name == TABLE)
                    .map(|(_, it)| it.head())
            };
            let head =
                record.as_ref().and_then(|record| is_current(record.definition.identity.table));
            // Replace a replication that failed with a rename pending: the name may be taken.
            let record = record.filter(|it| {
                it.definition.takeover.is_none() || !matches!(it.state, ReplicationState::Failed(_))
            });
            let Some(record) = record.filter(|it| it.owns_its_table() && head.is_some()) else {
                let _ = replicate(client.clone(), options).await;
                return false;
            };
            if record.state != ReplicationState::Running {
                let _ = set_state(client.clone(), ReplicationState::Running).await;
            }
            let position =
                self.sim.oracle.lock().table(record.table).copy.as_ref().and_then(|it| it.position);
            let cursor = at_once(self.sim.catalog.replication_cursor(record.id)).ok();
            let exported_sources =
                cursor.and_then(|(cursor, _)| cursor.applied).map(|shown| shown.sources.len());
            let feeds =
                source.sim.oracle.lock().table(record.definition.identity.table).feeds.len();
            position == head
                && exported_sources == Some(feeds)
                && record.definition.takeover.is_none()
                && client.read(TABLE, &[]).await.is_ok()
        })
        .await;
    }

    fn copy_options(&mut self) -> ReplicationOptions {
        let shards = pick(&mut self.random, &[None, Some(1), Some(2), Some(5)]);
        let replicas = self.plan.nodes.map(|nodes| self.random.u32(1..=nodes.min(2)));
        ReplicationOptions { shards, replicas, resync: true, ..ReplicationOptions::default() }
    }

    /// Chooses an operation that is specific to a follower. `None` means that the caller should
    /// choose an ordinary table operation.
    pub(super) fn follower_operation(&mut self, client: &Client) -> Option<Operation> {
        self.sim.upstream.as_ref()?;
        let all = self.sim.definitions();
        let state =
            all.replications.iter().find(|it| it.owns_its_table()).map(|it| it.state.clone());
        let is_missing = client.engine.table(TABLE).is_err();
        let (client, options) = (client.clone(), self.copy_options());
        let manifests = self
            .sim
            .backups
            .lock()
            .keys()
            .rfind(|path| path.starts_with("a-") && path.ends_with(".manifest"))
            .cloned();
        let backup = manifests.and_then(|path| Some(path.split_once('/')?.0.to_owned()));
        Some(match (state, self.random.u8(..100), backup) {
            (_, 0, Some(url)) | (None, 1 | 2, Some(url)) => Box::pin(restore(client, url, options)),
            (None, ..) if is_missing => Box::pin(replicate(client, options)),
            (None, 4..9, _) | (Some(ReplicationState::Failed(_)), 0..30, _) => {
                Box::pin(replicate(client, options))
            }
            (None, ..) => return None,
            (Some(ReplicationState::Paused), 0..30, _) => {
                Box::pin(set_state(client, ReplicationState::Running))
            }
            (_, 1..=3, _) => Box::pin(set_state(client, ReplicationState::Paused)),
            (_, 4, _) => {
                Box::pin(
                    async move { promote(client).await.map(|()| reach(Rare::PromotedUnderFaults)) },
                )
            }
            (_, 5..70, _) => {
                let probes = self.plan.tables[0].events(3);
                Box::pin(async move { client.read(TABLE, &probes).await.map(drop) })
            }
            _ if is_missing => Box::pin(async { Ok(()) }),
            _ => return None,
        })
    }
}
