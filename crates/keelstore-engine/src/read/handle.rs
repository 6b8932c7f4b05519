//! The handle to a running table.

use std::ops::Deref;
use std::sync::Arc;

use super::leases::ExportLeases;
use super::pins::Pins;
use crate::apply::ApplierHandle;
use crate::history::{History, PastSnapshots};
use crate::runtime::TableContext;
use crate::wal::Wal;

/// What the handles of all tables on one node share.
#[derive(Clone, Default)]
pub(crate) struct NodeRegistries {
    pub pasts: Arc<PastSnapshots>,
    pub pins: Arc<Pins>,
    pub leases: Arc<ExportLeases>,
}

/// A running table: its log, its applier and its readers' snapshots. It dereferences to the table's
/// context, and stays valid when the table's name or columns change.
pub(crate) struct TableHandle {
    pub applier: Arc<ApplierHandle>,
    pub history: History,
    pub pasts: Arc<PastSnapshots>,
    pub pins: Arc<Pins>,
    pub leases: Arc<ExportLeases>,
}

impl TableHandle {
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
