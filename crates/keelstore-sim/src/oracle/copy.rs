//! Checks a replica table against its source table. Whatever a delta's entries contain, the replica
//! table must then equal the source's model at the delta's position. It must also carry the offsets
//! that the source table's sources had at that position.

use std::collections::BTreeMap;

use keelstore_catalog::{Catalog, Offsets, ReplicationRecord, ReplicationState, Upstream};
use keelstore_core::{Position, Schema, SourceId, TableDefinition, TableId};

use super::feed::{offsets_of, topic_of};
use super::history::expect_rows;
use crate::run::{reach, reach_if};
use crate::world::at_once;
use crate::{Model, Rare, Sim};

pub(crate) struct Copy {
    pub replication: SourceId,
    table: TableId,
    source: TableId,
    pub position: Option<Position>,
    staged: u64,
    /// The source offsets that the replica table carries, by topic.
    pub(super) offsets: BTreeMap<String, Offsets>,
}

impl Copy {
    pub(super) fn new(record: &ReplicationRecord) -> Self {
        let (source, offsets) = (record.definition.identity.table, BTreeMap::new());
        Self {
            replication: record.id,
            table: record.table,
            source,
            position: None,
            staged: 0,
            offsets,
        }
    }

    /// Checks the replica table after a commit, which left it with this schema. Returns the model
    /// that it must now equal, or `None` if it has not reached a new position.
    pub(super) fn follow(&mut self, sim: &Sim, schema: &Schema) -> Option<Model> {
        let cursor = at_once(sim.catalog.replication_cursor(self.replication));
        let (cursor, staged) = cursor.expect("the replication exists");
        let was_staged = std::mem::replace(&mut self.staged, staged) > 1;
        let shown = cursor.applied?;
        let mut upstream = sim.upstream.as_ref().expect("it is a follower").oracle.lock();
        let source = upstream.table(self.source);
        self.offsets.clear();
        for exported in &shown.sources {
            let topic = topic_of(&exported.definition);
            let files = sim.catalog.exported_files(self.table, &exported.list, 0, u32::MAX.into());
            let files = at_once(files).expect("memory does not fail");
            let offsets = offsets_of(sim, &topic, exported.cursor.clone(), &files);
            source.expect_offsets(shown.position, &topic, &offsets);
            self.offsets.insert(topic, offsets);
        }
        let before = self.position.replace(shown.position);
        assert!(before <= self.position, "a copy goes back");
        if before == self.position {
            return None;
        }
        reach_if(was_staged, Rare::StagedDeltaShown);
        assert!(source.ends_a_commit(shown.position), "a copy is from within a commit");
        let model = source.model_at(shown.position).clone();
        let shared = |schema: &Schema| {
            let (shards, replicas, revision, read_only) = (1, 1, 0, true);
            format!(
                "{:?}",
                TableDefinition {
                    shards,
                    replicas,
                    revision,
                    read_only,
                    // A follower in format 1 cannot have one.
                    history: std::time::Duration::ZERO,
                    ..schema.definition().clone()
                }
            )
        };
        assert_eq!(shared(schema), shared(&model.schema), "a copy has another schema");
        Some(model)
    }

    /// Checks that a delta which appended no entries had nothing to change.
    pub(super) fn expect_same(own: &Model, source: &Model) {
        expect_rows("a replica table that a delta left alone", &own.rows(), &source.rows());
    }

    /// Checks that a replication failed only because its source table is gone, a name is taken,
    /// or the follower has not been upgraded for what the source did.
    /// An injected fault is never a reason to give up.
    pub(super) fn expect_good_cause(&self, sim: &Sim, record: &ReplicationRecord) {
        let ReplicationState::Failed(cause) = &record.state else { return };
        let mut upstream = sim.upstream.as_ref().expect("it is a follower").oracle.lock();
        let source = upstream.table(self.source);
        let is_gone = cause.contains("dropped") && (source.is_dropped || source.was_renamed);
        let is_a_restore = matches!(record.definition.upstream, Upstream::Backup { .. });
        let is_too_old = (is_a_restore || !source.schema.is_keyed())
            && cause.contains("needs format version 2")
            || cause.contains("an index needs format version 2")
            || cause.contains("a materialized view needs format version 2");
        assert!(
            is_gone || is_too_old || cause.contains("already exists"),
            "a replication fails: {cause}"
        );
        reach(Rare::ReplicationLostItsSource);
    }
}
