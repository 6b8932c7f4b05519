//! Raises the format version that the deployment writes.

use keelstore_catalog::FormatVersion;
use keelstore_core::{Error, Result, SqlState};

use super::nodes::{NodeState, NodeStatus};
use super::{Engine, passwords};
use crate::runtime::{Settings, World};

/// Runs as an engine opens. One machine migrates at once. A cluster's node writes the version that
/// its cluster writes, until [`Engine::upgrade_cluster`] raises that.
pub(super) async fn migrate_at_start(world: &World, settings: &Settings) -> Result<()> {
    let (stored, newest) = (world.catalog.write_version(), settings.newest_format);
    if stored > newest {
        let cause =
            format!("it has format version {stored}, and this program knows up to {newest}");
        return Err(Error::corrupt(cause).at(world.catalog.name()));
    }
    if world.member.is_none() && stored < newest {
        world.catalog.upgrade(newest).await?;
        tracing::info!(from = stored.number(), to = newest.number(), "the format was upgraded");
    }
    Ok(())
}

impl Engine {
    pub fn write_version(&self) -> FormatVersion {
        self.inner.node.write_version()
    }

    /// Makes all nodes write this program's newest format. After that, no older program can join.
    pub async fn upgrade_cluster(&self) -> Result<()> {
        let newest = self.settings().newest_format;
        let mut nodes = self.nodes().await?;
        nodes.retain(|node| node.state != NodeState::Dead && node.newest_format < newest);
        if let Some(NodeStatus { name, version, newest_format, .. }) = nodes.first() {
            return Err(SqlState::ObjectNotInPrerequisiteState.error(format!(
                "node {name:?} runs keelstore {version}, which knows only format version \
                 {newest_format}; upgrade or stop it first"
            )));
        }
        self.inner.follow(self.world().catalog.upgrade(newest).await).await?;
        self.inner.follow(passwords::protect(&self.inner.node).await?).await
    }
}
