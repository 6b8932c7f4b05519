//! A cluster writes the old format until it is upgraded, and refuses what that format cannot hold.

use std::sync::Arc;

use keelstore_catalog::{Catalog, FormatVersion};
use keelstore_core::{Column, ColumnId, ColumnType, SqlState, TableDefinition};
use keelstore_sim::{Node, eventually, simulate, starts_in_the_first_format};

use crate::harness::quick;

#[test]
fn a_cluster_is_upgraded_only_once_no_old_node_lives() {
    let seed = (0..).find(|&seed| starts_in_the_first_format(seed)).unwrap();
    let documents = || TableDefinition::new(vec![Column::new(ColumnId(1), "d", ColumnType::Jsonb)]);
    let run = simulate(seed, false, async |sim| {
        let old = Node::join(&sim, "old", Arc::default(), quick());
        old.connect().await;
        sim.install(FormatVersion::NEWEST);
        let new = Node::join(&sim, "new", Arc::default(), quick());
        let engine = new.connect().await.engine;

        let refusal = engine.upgrade_cluster().await.unwrap_err();
        assert_eq!(refusal.state(), SqlState::ObjectNotInPrerequisiteState);
        assert!(refusal.message.contains("\"old\""), "{refusal}");
        let refusal = engine.create_table("t", documents()).await.unwrap_err();
        assert_eq!(refusal.state(), SqlState::FeatureNotSupported);
        assert!(refusal.message.contains("JSONB"), "{refusal}");
        assert_eq!(sim.catalog.write_version(), FormatVersion::V1);

        drop(old);
        eventually("the upgrade is allowed", async || engine.upgrade_cluster().await.is_ok()).await;
        assert_eq!(sim.catalog.write_version(), FormatVersion::NEWEST);
        engine.create_table("t", documents()).await.unwrap();
    });
    assert_eq!(run.failure, None);
}
