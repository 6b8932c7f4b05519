//! Takes a table's [turn to commit](crate::wal::CommitTurn) on this node, or on all of them.

use std::sync::Arc;
use std::time::Duration;

use keelstore_core::TableId;

use crate::read::{self, TableHandle, TableRequest};

/// Dropping this ends the turn.
pub(crate) struct Turn {
    table: Arc<TableHandle>,
    pin: u64,
    /// The names and addresses of the other nodes that were asked.
    others: Vec<(String, String)>,
}

impl Turn {
    /// Nodes are asked in the order of their names, so that two takers cannot wait for each other.
    pub async fn take(table: &Arc<TableHandle>, is_on_all_nodes: bool, span: Duration) -> Self {
        let (own, pin) = (table.node.name(), table.node.world.random.next());
        let mut turn = Self { table: table.clone(), pin, others: Vec::new() };
        if let Some(view) = table.node.view().filter(|_| is_on_all_nodes) {
            let others = view.live_nodes().filter(|node| node.name != own);
            turn.others = others.map(|node| (node.name.clone(), node.address.clone())).collect();
        }
        let mut nodes: Vec<_> = turn.others.iter().map(|(name, _)| &**name).chain([own]).collect();
        nodes.sort_unstable();
        for node in nodes {
            if node == own {
                table.wal().turn.take(pin, span).await;
            } else {
                // A node that does not answer may go on writing, which only costs another check.
                let _ = read::ask(table, node, pin, TableRequest::TakeTurn { span }).await;
            }
        }
        turn
    }

    pub fn table(&self) -> TableId {
        self.table.id
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        read::release_everywhere(&self.table, self.pin, self.others.drain(..));
    }
}
