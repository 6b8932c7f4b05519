//! Lists and cancels statements, on whichever node they run.

use futures::future::join_all;
use keelstore_core::Result;

use super::Engine;
use crate::read::{NodeRequest, PeerResponse};
use crate::runtime::{RunningStatement, StatementStatus};

impl Engine {
    /// Registers a running statement. `sql` is the text that listings show for it.
    pub fn start_statement(&self, user: Option<String>, sql: String) -> RunningStatement {
        let (node, id) = (&self.inner.node, self.world().random.next());
        let (name, started_at) = (node.name().to_owned(), self.now());
        self.inner.statements.start(StatementStatus { id, node: name, user, sql, started_at })
    }

    /// Lists the statements of all nodes, oldest first. A node that does not answer is skipped,
    /// because operators need this list when something is wrong.
    pub async fn statements(&self) -> Vec<StatementStatus> {
        let ask = async |node: String| self.ask_node(&node, NodeRequest::Statements).await;
        let mut all = Vec::new();
        for answer in join_all(self.live_nodes().into_iter().map(ask)).await {
            if let Ok(PeerResponse::Statements(statements)) = answer {
                all.extend(statements);
            }
        }
        all.sort_by_key(|statement| statement.started_at);
        all
    }

    pub async fn cancel_statement(&self, statement: &StatementStatus) -> Result<()> {
        self.ask_node(&statement.node, NodeRequest::Cancel(statement.id)).await.map(drop)
    }

    fn live_nodes(&self) -> Vec<String> {
        let node = &self.inner.node;
        let mut names = vec![node.name().to_owned()];
        if let Some(view) = node.view() {
            let live = view.live_nodes().map(|other| other.name.clone());
            names.extend(live.filter(|name| name != node.name()));
        }
        names
    }

    pub(super) async fn ask_node(&self, name: &str, request: NodeRequest) -> Result<PeerResponse> {
        let node = &self.inner.node;
        if name == node.name() {
            return Ok(self.answer_for_node(request));
        }
        request.send(node, name).await
    }

    pub(super) fn answer_for_node(&self, request: NodeRequest) -> PeerResponse {
        let statements = &self.inner.statements;
        match request {
            NodeRequest::Statements => PeerResponse::Statements(statements.list()),
            NodeRequest::Cancel(id) => {
                statements.cancel(id);
                PeerResponse::Done
            }
            NodeRequest::Sink { id, generation, ticket } => {
                let sink = self.inner.running.lock().sinks.get(&id).map(|it| it.0.clone());
                let is_here =
                    |node: &Option<String>| node.as_deref() == Some(self.inner.node.name());
                let sink =
                    sink.filter(|it| it.record.generation == generation && is_here(&it.runs_on));
                sink.map_or(PeerResponse::Done, |it| PeerResponse::Sink(it.report(ticket)))
            }
            NodeRequest::OpenAmong(mut segments) => {
                segments.retain(|&segment| self.inner.node.storage.open.is_in_use(segment));
                PeerResponse::Open(segments)
            }
        }
    }
}
