//! The handle to a running table.

use std::ops::Deref;
use std::sync::Arc;

use keelstore_catalog::TableRecord;
use tokio::task::JoinSet;

use super::leases::ExportLeases;
use super::pins::Pins;
use crate::apply::ApplierHandle;
use crate::runtime::{NodeContext, TableContext};
use crate::wal::{MultiTableWriter, Wal};

/// What the handles of all tables on one node share.
#[derive(Clone, Default)]
pub(crate) struct NodeRegistries {
    pub pins: Arc<Pins>,
    pub leases: Arc<ExportLeases>,
    multi_table: Arc<MultiTableWriter>,
}

/// A running table: its log, its applier and its readers' snapshots. It dereferences to the table's
/// context, and stays valid when the table's name or columns change.
pub(crate) struct TableHandle {
    pub applier: Arc<ApplierHandle>,
    pub pins: Arc<Pins>,
    pub leases: Arc<ExportLeases>,
}

impl TableHandle {
    /// Starts the table's tasks. They end when the returned set is dropped.
    pub fn start(
        node: Arc<NodeContext>,
        registries: &NodeRegistries,
        record: &TableRecord,
    ) -> (Arc<Self>, JoinSet<()>) {
        let (NodeRegistries { pins, leases, multi_table }, mut tasks) =
            (registries.clone(), JoinSet::new());
        let applier = crate::apply::start(node, multi_table, record, &mut tasks);
        (Arc::new(Self { applier, pins, leases }), tasks)
    }

    pub fn wal(&self) -> Arc<Wal> {
        self.applier.wal.clone()
    }
}

impl Deref for TableHandle {
    type Target = TableContext;

    fn deref(&self) -> &TableContext {
        &self.applier.table
    }
}
