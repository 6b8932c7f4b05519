//! Starts and stops tasks to match the catalog, and runs the two that every node has: one follows
//! the catalog, and one collects files.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelstore_catalog::{Definitions, ReplicationState, SourceState, TableRecord};
use keelstore_core::Result;
use tokio::time::{Instant, sleep, timeout};

use super::{EngineState, Names};
use crate::maintenance::Collector;
use crate::read::TableHandle;
use crate::replication::Replication;
use crate::runtime::NodeContext;
use crate::source::Source;
use crate::table::Table;

impl EngineState {
    pub(super) async fn reconcile(&self) -> Result<()> {
        let known = self.running.lock().revision;
        let Some(Definitions { revision, tables, views, sources, replications, users, placement }) =
            self.node.world.catalog.definitions(known).await?
        else {
            return Ok(());
        };
        let running = &mut *self.running.lock();
        if running.is_stopped || running.revision >= Some(revision) {
            return Ok(());
        }
        let _runtime = self.runtime.enter();
        let (mut before, mut by_id) = (std::mem::take(&mut running.tables), BTreeMap::new());
        for record in tables {
            let started = before.remove(&record.id).unwrap_or_else(|| {
                TableHandle::start(self.node.clone(), &self.registries, &record)
            });
            let (handle, TableRecord { id, name, schema, .. }) = (started.0.clone(), record);
            handle.storage.set_name(&name);
            if self.node.cluster.is_some() {
                handle.applier.assign(placement.shards_on(self.node.name(), id));
            }
            let replicated_by =
                replications.iter().find(|it| it.claims(id)).map(|it| it.name.clone());
            by_id.insert(id, Arc::new(Table { handle, name, schema, replicated_by }));
            running.tables.insert(id, started);
        }
        self.sweep_is_wanted.fetch_or(!before.is_empty(), Ordering::SeqCst);

        let node_of = |id| match self.node.cluster {
            None => Some(self.node.name().to_owned()),
            Some(_) => placement.sources.get(&id).cloned(),
        };
        let mut before = std::mem::take(&mut running.sources);
        for record in sources {
            let (id, table) = (record.id, by_id[&record.table].clone());
            let node = node_of(id).filter(|_| record.state == SourceState::Running);
            let kept =
                before.remove(&id).filter(|(source, _)| source.is_as(&record, &table, &node));
            running.sources.insert(id, kept.unwrap_or_else(|| Source::start(record, table, node)));
        }
        let mut before = std::mem::take(&mut running.replications);
        for record in replications {
            let (id, table) = (record.id, by_id[&record.table].clone());
            let node = node_of(id).filter(|_| record.state == ReplicationState::Running);
            let kept = before.remove(&id).filter(|(it, _)| it.is_as(&record, &table, &node));
            let started = kept.unwrap_or_else(|| Replication::start(record, table, node));
            running.replications.insert(id, started);
        }
        if let Some(cluster) = &self.node.cluster {
            cluster.set_placement(revision, placement);
        }
        let tables = by_id.into_values().map(|table| (table.name.clone(), table)).collect();
        running.users = Arc::new(users);
        (running.names, running.revision) = (Arc::new(Names { tables, views }), Some(revision));
        Ok(())
    }

    pub(super) async fn follow_catalog(self: Arc<Self>) {
        let NodeContext { settings, cluster, .. } = &*self.node;
        let mut was_failing = false;
        loop {
            let interval =
                if cluster.is_some() { settings.catalog_poll_interval } else { settings.tick };
            let _ = timeout(interval, self.node.definitions_changed.notified()).await;
            let result = self.poll_heads().await;
            if let Some(error) = result.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!(error = error.message, "cannot read the catalog");
            }
            was_failing = result.is_err();
        }
    }

    async fn poll_heads(&self) -> Result<()> {
        let (heads, mut result) = (self.node.world.catalog.heads().await?, Ok(()));
        if self.running.lock().revision < Some(heads.revision) {
            result = self.reconcile().await;
        }
        for table in self.tables() {
            if let Some(&head) = heads.tables.get(&table.id) {
                result = result.and(table.applier.observe_head(head).await);
            }
        }
        result
    }

    pub(super) async fn collect(self: Arc<Self>) {
        let (mut collector, mut swept_at) = (Collector::new(self.node.clone()), Instant::now());
        let mut was_failing = false;
        loop {
            let ids: Vec<_> = self.tables().iter().map(|table| table.id).collect();
            self.registries.leases.expire(&ids, self.node.settings.export_lease_ttl);
            let mut result = collector.trim_logs(&self.tables()).await;
            let is_due = swept_at.elapsed() >= self.node.settings.sweep_interval;
            if self.sweep_is_wanted.swap(false, Ordering::SeqCst) || is_due {
                swept_at = Instant::now();
                result = result.and(collector.sweep(&self.tables()).await);
            }
            let result = collector.delete_discarded().await.and(result);
            if let Some(error) = result.as_ref().err().filter(|_| !was_failing) {
                tracing::warn!(error = error.message, "cannot collect files");
            }
            was_failing = result.is_err();
            sleep(self.node.settings.tick).await;
        }
    }
}
