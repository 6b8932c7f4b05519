//! A mirror beside the run's other work. Its source changes rows and runs DDL, and its operator
//! pauses it, has tables copied again and drops its slot.

use keelstore_catalog::{MirrorDefinition, MirrorRecord, MirrorState, stored_name};
use keelstore_core::Result;

use super::{Operation, Search};
use crate::client::mirror::MIRROR;
use crate::workload::pick;
use crate::world::database::TABLES;
use crate::{Client, eventually};

async fn set_state(client: Client, from: MirrorState, to: MirrorState) -> Result<()> {
    let set = |mirror: &mut MirrorRecord| {
        if mirror.state == from {
            mirror.state = to;
        }
        Ok(())
    };
    client.told("ALTER MIRROR", client.engine.alter_mirror(MIRROR, set).await)
}

async fn drop_mirror(client: &Client) -> Result<()> {
    if !client.process.sim.definitions().mirrors.is_empty() {
        client.engine.detach_mirror(MIRROR).await?;
        client.engine.transact(async |it| it.drop_mirror(MIRROR).await.map(drop)).await?;
    }
    client.engine.refresh().await?;
    for name in TABLES
        .map(|own| stored_name(MIRROR, own))
        .iter()
        .filter(|it| client.engine.table(it).is_ok())
    {
        client.engine.transact(async |it| it.purge_table(name, true)).await?;
    }
    Ok(())
}

impl Search {
    pub(super) async fn run_with_a_mirror(&mut self) {
        let (shards, replicas) = (
            Some(self.random.u32(1..4)),
            self.plan.nodes.map(|nodes| self.random.u32(1..=nodes.min(2))),
        );
        let definition = MirrorDefinition { shards, replicas, ..MirrorDefinition::default() };
        self.sim.database.lock().commit(pick(&mut self.random, &[1, 60]), false);
        for _ in 0..self.plan.steps {
            self.step().await;
            self.sim
                .database
                .lock()
                .commit(pick(&mut self.random, &[1, 3, 3, 20]), self.random.u8(..12) == 0);
            let node = self.choose_node();
            if let Some(client) = self.nodes[node].client() {
                let operation = self.mirror_operation(client, definition.clone());
                self.nodes[node].serve(async move { drop(operation.await) });
            }
            tokio::time::sleep(std::time::Duration::from_millis(pick(
                &mut self.random,
                &[0, 10, 200],
            )))
            .await;
        }
        let client = self.stop_faults().await.remove(0);
        if self.plan.nodes.is_none() {
            // Each process of a single machine runs the mirror, and they can take its slot from each other for ever.
            self.nodes.truncate(1);
        }
        let has_caught_up = async || {
            if self.sim.definitions().mirrors.is_empty() {
                client.create_mirror(definition.clone()).await?;
            }
            client.mend_mirror().await?;
            if self.sim.definitions().mirrors[0].state == MirrorState::Paused {
                set_state(client.clone(), MirrorState::Paused, MirrorState::Running).await?;
            }
            client.read_mirror(&[0, 1]).await
        };
        eventually("the mirror equals its source", async || has_caught_up().await == Ok(true))
            .await;
        eventually("the mirror is dropped", async || drop_mirror(&client).await.is_ok()).await;
    }

    fn mirror_operation(&mut self, client: Client, definition: MirrorDefinition) -> Operation {
        let state = self.sim.definitions().mirrors.pop().map(|it| it.state);
        let table = self.random.usize(..TABLES.len());
        match (state, self.random.u8(..200)) {
            (None, _) => Box::pin(async move { client.create_mirror(definition).await }),
            (Some(MirrorState::Failed(_)), 0..80) => {
                Box::pin(async move { client.mend_mirror().await })
            }
            (Some(MirrorState::Paused), 0..80) => {
                Box::pin(set_state(client, MirrorState::Paused, MirrorState::Running))
            }
            (_, 0..4) => Box::pin(set_state(client, MirrorState::Running, MirrorState::Paused)),
            (_, 4..8) => Box::pin(async move {
                client.engine.resync_mirror(MIRROR, Some(&stored_name(MIRROR, TABLES[table]))).await
            }),
            (_, 8) => Box::pin(async move { client.engine.resync_mirror(MIRROR, None).await }),
            (_, 9) => {
                self.sim.database.lock().slot = None;
                Box::pin(async { Ok(()) })
            }
            (_, 10..60) => Box::pin(async move { client.read_mirror(&[table]).await.map(drop) }),
            _ => Box::pin(async move { client.read_mirror(&[0, 1]).await.map(drop) }),
        }
    }
}
