//! Lists and cancels statements, on whichever node they run.

use futures::future::join_all;
use keelstore_core::{Error, Result};
use tokio::time::timeout;

use super::Engine;
use crate::read::{About, NodeQuestion};
use crate::{Answer, Ask, RunningStatement, StatementStatus};

impl Engine {
    /// `sql` is what others are shown of it.
    pub fn start_statement(&self, user: Option<String>, sql: String) -> RunningStatement {
        let (node, id) = (&self.inner.node, self.world().random.next());
        let (name, started_at) = (node.name().to_owned(), self.now());
        node.statements.start(StatementStatus { id, node: name, user, sql, started_at })
    }

    /// The oldest first. Those of a node that does not answer are missing: this is what an operator
    /// looks at when something is wrong.
    pub async fn statements(&self) -> Vec<StatementStatus> {
        let ask = async |node: String| self.ask_node(&node, NodeQuestion::Statements).await;
        let mut all = Vec::new();
        for answer in join_all(self.live_nodes().into_iter().map(ask)).await {
            if let Ok(Answer::Statements(statements)) = answer {
                all.extend(statements);
            }
        }
        all.sort_by_key(|statement| statement.started_at);
        all
    }

    pub async fn cancel_statement(&self, statement: &StatementStatus) -> Result<()> {
        self.ask_node(&statement.node, NodeQuestion::Cancel(statement.id)).await.map(drop)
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

    async fn ask_node(&self, name: &str, question: NodeQuestion) -> Result<Answer> {
        let node = &self.inner.node;
        let Some(cluster) = node.cluster.as_ref().filter(|_| name != node.name()) else {
            return Ok(self.answer_for_node(question));
        };
        let silent = || Error::unavailable(format!("node {name:?} does not answer"));
        let address = cluster.view().live(name).ok_or_else(silent)?.address.clone();
        let ask = Ask { node: name.to_owned(), about: About::Node(question) };
        let asked = timeout(node.settings.lease(), cluster.member.peers.ask(&address, ask));
        asked.await.map_err(|_| silent())?
    }

    pub(super) fn answer_for_node(&self, question: NodeQuestion) -> Answer {
        let statements = &self.inner.node.statements;
        match question {
            NodeQuestion::Statements => Answer::Statements(statements.list()),
            NodeQuestion::Cancel(id) => {
                statements.cancel(id);
                Answer::Done
            }
        }
    }
}
