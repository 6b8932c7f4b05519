//! Starts and stops tasks to match the catalog, and runs the two that every node has: one follows
//! the catalog, and one collects files.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use keelstore_catalog::{
    Definitions, MirrorState, ReplicationState, ShardSet, SinkState, SourceState, draft_owner,
};
use keelstore_core::Result;
use tokio::time::{Instant, sleep, timeout};

use super::drafts::AbandonedDrafts;
use super::{EngineState, Names, Running};
use crate::commit::start_table;
use crate::maintenance::Collector;

use super::dropped::DroppedSizes;
use crate::mirror::Mirror;
use crate::replication::Replication;
use crate::runtime::NodeContext;
use crate::sink::Sink;
use crate::source::Source;

impl Running {
    /// The names that `all` gives to the running tables, made from those that `before` gives them.
    pub(super) fn names_in(&self, before: (&Definitions, &Names), all: &Definitions) -> Names {
        before.1.changed(before.0, all, |id| self.tables[&id].0.clone())
    }
}

impl EngineState {
    pub(super) async fn reconcile(&self) -> Result<()> {
        let known = self.running.lock().revision;
        let Some(mut all) = self.node.world.catalog.definitions(known).await? else {
            return Ok(());
        };
        let of_sources = all.sources.iter_mut().flat_map(|it| it.definition.passwords());
        let of_copies = all.replications.iter_mut().flat_map(|it| it.definition.passwords());
        let of_mirrors = all.mirrors.iter_mut().flat_map(|it| &mut it.definition.password);
        for password in of_sources.chain(of_copies).chain(of_mirrors).chain(all.objects.passwords())
        {
            self.node.world.keyring.decrypt(password);
        }
        let running = &mut *self.running.lock();
        if running.is_stopped || running.revision >= Some(all.revision) {
            return Ok(());
        }
        let _runtime = self.runtime.enter();

        let (before, placement) = (running.definitions.clone(), &all.placement);
        let mut changed = all.tables.changed_since(&before.tables);
        if before.tables.dropped().any(|(_, it)| all.tables.named(&it.name).is_none()) {
            self.sweep_is_wanted.store(true, Ordering::SeqCst);
        }
        if placement.revision != before.placement.revision {
            changed.extend(all.tables.iter().map(|record| record.id));
        }
        for id in changed {
            running.resharding.remove(&id);
            let Some(record) = all.tables.get(id) else {
                running.tables.remove(&id);
                self.sweep_is_wanted.store(true, Ordering::SeqCst);
                continue;
            };
            let start = || start_table(self.node.clone(), &self.registries, record);
            let started = running.tables.entry(id).or_insert_with(start);
            started.0.storage.set_name(draft_owner(&record.name).map_or(&record.name, |_| "(new)"));
            started.0.is_keyed.store(record.schema.is_keyed(), Ordering::SeqCst);
            started.0.set_sharding(record.sharding);
            let mut shards: BTreeSet<_> =
                record.sharding.placed().flat_map(ShardSet::ids).collect();
            if self.node.cluster.is_some() {
                shards = &shards & &placement.shards_on(self.node.name(), record.id);
            }
            started.0.applier.assign(shards);
            if !record.sharding.is_settled() {
                running.resharding.insert(record.id);
                self.resharding_is_due.notify_one();
            }
        }
        let names = running.names_in((&before, &running.names), &all);
        let table_of = |id| names.tables[&all.tables.get(id).expect("it is fed").name].clone();

        let node_of = |id| match self.node.cluster {
            None => Some(self.node.name().to_owned()),
            Some(_) => placement.sources.get(&id).cloned(),
        };
        let mut before = std::mem::take(&mut running.sources);
        for record in all.sources.iter().cloned() {
            let (id, table) = (record.id, table_of(record.table));
            let node = node_of(id).filter(|_| record.state == SourceState::Running);
            let kept =
                before.remove(&id).filter(|(source, _)| source.is_as(&record, &table, &node));
            running.sources.insert(id, kept.unwrap_or_else(|| Source::start(record, table, node)));
        }
        let mut before = std::mem::take(&mut running.replications);
        for record in all.replications.iter().cloned() {
            let (id, table) = (record.id, table_of(record.table));
            let node = node_of(id).filter(|_| record.state == ReplicationState::Running);
            let kept = before.remove(&id).filter(|(it, _)| it.is_as(&record, &table, &node));
            let started = kept.unwrap_or_else(|| Replication::start(record, table, node));
            running.replications.insert(id, started);
        }
        let mut before = std::mem::take(&mut running.mirrors);
        for record in &all.mirrors {
            let node = node_of(record.id).filter(|_| record.state == MirrorState::Running);
            let kept = before.remove(&record.id).filter(|(it, _)| it.is_as(record, &node));
            let started =
                kept.unwrap_or_else(|| Mirror::start(self.node.clone(), record.clone(), node));
            started.0.set_tables(all.revision, names.tables.clone());
            running.mirrors.insert(record.id, started);
        }
        let mut before = std::mem::take(&mut running.sinks);
        for (name, record) in all.objects.sinks() {
            let node = node_of(record.id).filter(|_| record.state == SinkState::Running);
            let kept = before.remove(&record.id).filter(|(it, _)| it.is_as(record, &node));
            let started = kept.unwrap_or_else(|| {
                Sink::start(self.node.clone(), name.clone(), record.clone(), node)
            });
            let table = all.tables.get(record.table).and_then(|it| names.tables.get(&it.name));
            started.0.set_table(all.revision, table.cloned());
            running.sinks.insert(record.id, started);
        }
        if let Some(cluster) = &self.node.cluster {
            cluster.set_placement(all.revision, placement.clone());
        }
        (running.users, running.revision) = (Arc::new(all.users.clone()), Some(all.revision));
        (running.names, running.definitions) = (Arc::new(names), Arc::new(all));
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
        let (mut drafts, mut dropped, mut was_failing) =
            (AbandonedDrafts::default(), DroppedSizes::default(), false);
        loop {
            let ids: Vec<_> = self.tables().iter().map(|table| table.id).collect();
            self.registries.leases.expire(&ids, self.node.settings.export_lease_ttl);
            self.registries.pasts.expire(&self.node, &ids);
            let definitions = self.running.lock().definitions.clone();
            let mut result = collector.trim_logs(&self.tables(), &definitions).await;
            result = result.and(drafts.drop_due(&self).await).and(dropped.purge_due(&self).await);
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
