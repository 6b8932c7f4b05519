//! Mirrors: tables that follow a PostgreSQL database through one replication slot.
//!
//! - Whole upstream transactions commit together in all their tables, with the log position as the cursor.
//! - The slot is confirmed only up to a position that has committed here, and that every table has reached.
//! - The log does not carry DDL. So the source's catalog is read after each piece of the log arrives, and before
//!   that piece commits. If a table's definition has changed, nothing commits until the log has passed the change.
//! - Whatever cannot be followed for certain is copied again. The table's schema says so meanwhile, and no query
//!   can combine it with the others.
//!
//! A `session` lasts until the first error, and the next one starts from the catalog. It checks the `continuity` of the slot, and
//! then runs `follow` and `copy` side by side. `copy` owns the tables in the stage `Copying`, and `follow` all others.

mod continuity;
mod copy;
mod decode;
mod definition;
mod enroll;
mod follow;
mod followed;
mod layout;
mod session;
mod status;

use std::sync::Arc;

use futures::future::try_join;
use imbl::OrdMap;
use keelstore_catalog::{MirrorRecord, MirrorState};
use keelstore_core::{ErrorKind, Result};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::runtime::NodeContext;
use crate::table::Table;
use crate::wal::TransactionWriter;
use session::Session;
pub use status::{MirrorStatus, MirroredTableStatus};

/// One generation of a mirror.
pub(crate) struct Mirror {
    pub record: MirrorRecord,
    node: Arc<NodeContext>,
    /// The node that runs the mirror. `None` unless it is running and has been placed.
    runs_on: Option<String>,
    /// All tables by name, with the revision of the definitions that they come from.
    tables: Mutex<(u64, OrdMap<String, Arc<Table>>)>,
    writer: TransactionWriter,
    outage: Mutex<Option<String>>,
    /// Held while a status asks the source, so that many readers cannot use up its connections.
    asking: tokio::sync::Mutex<()>,
}

impl Mirror {
    /// Starts the mirror, if it is placed on this node. The task ends when the returned set is dropped.
    pub fn start(
        node: Arc<NodeContext>,
        record: MirrorRecord,
        runs_on: Option<String>,
    ) -> (Arc<Self>, JoinSet<()>) {
        let (tables, writer, outage, asking) = Default::default();
        let (mirror, mut tasks) = (
            Arc::new(Self { record, node, runs_on, tables, writer, outage, asking }),
            JoinSet::new(),
        );
        if mirror.record.state == MirrorState::Running
            && mirror.runs_on.as_deref() == Some(mirror.node.name())
        {
            tasks.spawn(mirror.clone().run());
        }
        (mirror, tasks)
    }

    pub fn is_as(&self, record: &MirrorRecord, node: &Option<String>) -> bool {
        self.record.generation == record.generation && self.runs_on == *node
    }

    pub fn set_tables(&self, revision: u64, tables: OrdMap<String, Arc<Table>>) {
        *self.tables.lock() = (revision, tables);
    }

    /// The error that the mirror is retrying on this node, if any.
    pub fn outage(&self) -> Option<String> {
        self.outage.lock().clone()
    }

    /// Returns one of the mirror's own tables.
    fn table(&self, name: &str) -> Option<Arc<Table>> {
        let table = self.tables.lock().1.get(name).cloned();
        table.filter(|it| {
            it.schema.mirrored.as_ref().is_some_and(|it| it.mirror == self.record.name)
        })
    }

    /// Waits until this node knows the tables as the catalog has them now.
    async fn refresh(&self) -> Result<()> {
        self.node.wait_for_definitions(|| self.tables.lock().0).await
    }

    /// Returns `ALTER MIRROR "name"`, for the advice in messages.
    fn alter(&self) -> String {
        format!("ALTER MIRROR \"{}\"", self.record.name.replace('"', "\"\""))
    }

    /// The size of the pieces in which the source's rows and log are read.
    fn piece_bytes(&self) -> usize {
        self.node.settings.entry_bytes_max() as usize / 4
    }

    async fn run(self: Arc<Self>) {
        loop {
            match self.run_session().await {
                Ok(()) => return,
                // The mirror or a table has changed, or an earlier commit of ours succeeded.
                Err(error) if matches!(error.kind, ErrorKind::Conflict | ErrorKind::Outdated) => {}
                Err(error) => {
                    if self.outage.lock().replace(error.message.clone()).is_none() {
                        tracing::warn!(
                            mirror = self.record.name,
                            error = error.message,
                            "a mirror is retrying"
                        );
                    }
                }
            }
            sleep(self.node.settings.tick).await;
        }
    }

    /// Returns `Ok` only once the mirror has failed.
    async fn run_session(&self) -> Result<()> {
        let session = Session::open(self).await?;
        let run = async {
            continuity::prepare_slot(&session).await?;
            try_join(follow::run(&session), copy::run(&session)).await
        };
        let Err(error) = run.await;
        if !matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge | ErrorKind::Bug) {
            return Err(error);
        }
        session.fail(format!("{error}. To copy all tables again: {} RESYNC", self.alter())).await?;
        tracing::error!(mirror = self.record.name, error = error.message, "a mirror has failed");
        Ok(())
    }
}
