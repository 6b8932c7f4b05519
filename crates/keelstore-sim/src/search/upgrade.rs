//! Upgrades a deployment from the first format to the newest, at a random moment of its run.

use futures::FutureExt;
use keelstore_catalog::{Catalog, FormatVersion};

use super::Search;

impl Search {
    /// Takes one step of a rolling upgrade: installs the new binary, restarts the old processes one
    /// at a time, and keeps trying to upgrade the cluster. A standalone server upgrades when it
    /// restarts.
    pub(super) fn advance_upgrade(&mut self) {
        if self.sim.catalog.write_version() == FormatVersion::NEWEST {
            return;
        }
        if self.random.usize(..self.plan.steps) < 3 {
            self.sim.install(FormatVersion::NEWEST);
        }
        let node = self.random.usize(..self.nodes.len());
        let node = &mut self.nodes[node];
        if node.process.newest_format < self.sim.installed() && self.random.u8(..4) == 0 {
            node.process.crash();
        } else if let Some(client) = node.client().filter(|_| self.random.u8(..4) == 0) {
            node.serve(async move { client.engine.upgrade_cluster().await }.map(drop));
        }
    }
}
