//! The end of a run: the faults stop, and everything must catch up by itself.

use std::time::Duration;

use futures::future::join_all;
use keelstore_catalog::{Catalog, SourceState};
use keelstore_core::Position;

use super::{Search, create, set_read_only, set_state};
use crate::faults::Faults;
use crate::run::note;
use crate::world::at_once;
use crate::{Client, Node, eventually};

impl Search {
    pub(super) async fn recover(mut self) {
        let clients = self.stop_faults().await;
        self.repair_tables(&clients[0]).await;
        self.expect_placed(&clients).await;
        self.expect_rest().await;

        for client in clients {
            for table in 0..self.plan.tables.len() {
                let name = self.plan.tables[table].name.clone();
                eventually("each node reads and writes", async || {
                    // An ALTER whose outcome was unknown may still have made the table read-only.
                    let _ = set_read_only(client.clone(), name.clone(), false).await;
                    client.read(&name, &[]).await.is_ok()
                        && self.write(client.clone(), table, 3).await.is_ok()
                        && client.read(&name, &[]).await.is_ok()
                })
                .await;
            }
        }
        self.start_afresh().await;
    }

    pub(super) async fn repair_tables(&self, client: &Client) {
        for table in &self.plan.tables {
            let repair = async || {
                client.engine.refresh().await?;
                // Make every table writable: after a swap, this table's source feeds another table.
                for any in &self.plan.tables {
                    let _ = set_read_only(client.clone(), any.name.clone(), false).await;
                }
                create(client.clone(), table).await?;
                if table.source.is_some() {
                    set_state(client.clone(), table.name.clone(), SourceState::Running).await?;
                }
                client.engine.table(&table.name)?.begin().await.map(drop)
            };
            // A resumed source may stop at a bad record, and then has to be resumed again.
            let sources_are_done = || {
                let mut oracle = self.sim.oracle.lock();
                let mut feeds = oracle.live_tables().flat_map(|(_, history)| &history.feeds);
                feeds.all(|feed| feed.name != table.name || feed.is_caught_up(&self.sim))
            };
            eventually("the table exists, and its source has read everything", async || {
                let is_done = sources_are_done();
                // On one machine, a process learns late of a table that its predecessor has dropped.
                let exists =
                    || self.sim.definitions().tables.iter().any(|it| it.name == table.name);
                repair().await.is_ok() && exists() && is_done && sources_are_done()
            })
            .await;
        }
    }

    /// Stops injecting faults, and returns a client of each remaining node.
    pub(super) async fn stop_faults(&mut self) -> Vec<Client> {
        note(|| "the faults stop".to_owned());
        self.plan.faults = Faults::default();
        self.sim.set_faults(Faults::default());
        eventually("every request is answered", async || {
            self.supervise();
            let is_idle = |node: &mut Node| node.process.is_calm() && node.is_idle();
            self.nodes.iter_mut().all(is_idle)
        })
        .await;
        self.sim.calm_down().await;
        self.repair_cluster().await;
        join_all(self.nodes.iter().map(Node::connect)).await
    }

    /// Checks that background work finishes without any request: the log is flushed, tombstones and
    /// rows expire, and orphan files are deleted.
    async fn expect_rest(&self) {
        let oracle = || self.sim.oracle.lock();
        eventually("deletes and rows expire, and the whole log is flushed and gone", async || {
            let clock_has_jumped = oracle().clock_has_jumped;
            oracle().live_tables().all(|(id, table)| {
                let follows_time = !clock_has_jumped && !table.schema.read_only;
                let expires = follows_time && table.schema.tombstone_ttl < Duration::from_mins(1);
                let cut_off = table.schema.cut_off(self.sim.true_time()).filter(|_| follows_time);
                table.flushed() == table.head()
                    && at_once(self.sim.catalog.read_log(id, Position(0)))
                        .is_ok_and(|log| log.is_empty())
                    && !(expires && table.model_at(table.head()).has_deletes())
                    && cut_off
                        .is_none_or(|time| !table.model_at(table.head()).has_rows_before(time))
            })
        })
        .await;
        eventually("no orphan file is left", async || self.nodes.iter().all(Node::has_no_orphans))
            .await;
    }

    /// A node with an empty cache must find the same rows and digests, and each reject once.
    async fn start_afresh(mut self) {
        self.nodes.clear();
        let client = self.add_node().connect().await;
        for table in &self.plan.tables {
            eventually("a new node serves", async || {
                client.read(&table.name, &[]).await.is_ok()
                    && client.flush(&table.name, false).await.is_ok()
                    && client.check(&table.name).await.is_ok()
            })
            .await;
        }
        let rejects = at_once(self.sim.catalog.rejects(0)).expect("memory does not fail");
        let mut oracle = self.sim.oracle.lock();
        for (id, table) in oracle.live_tables() {
            let listed = rejects.iter().filter(|(_, of, _)| *of == id).count() as u64;
            assert_eq!(listed, table.expected_rejects(), "rejects are lost or listed twice");
        }
        oracle.count_unanswered();
    }
}
