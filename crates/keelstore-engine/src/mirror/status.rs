//! What a mirror tells its users.

use keelstore_catalog::{Lsn, MirrorRecord, MirrorState, MirroredTable, Stage, UpstreamName};
use keelstore_core::{Micros, Result};
use tokio::time::timeout;

use super::Mirror;
use crate::runtime::SlotStatus;

#[derive(Clone, Debug)]
pub struct MirrorStatus {
    pub record: MirrorRecord,
    /// The node that runs the mirror.
    pub node: Option<String>,
    /// The error that a running mirror is retrying, if any.
    pub outage: Option<String>,
    /// `None` until the mirror has its slot.
    pub position: Option<Lsn>,
    current_at: Option<Micros>,
    /// `None` if the source was not asked, or does not answer.
    pub slot: Option<SlotStatus>,
    pub tables: Vec<MirroredTableStatus>,
}

#[derive(Clone, Debug)]
pub struct MirroredTableStatus {
    pub source: UpstreamName,
    pub table: MirroredTable,
    /// Whether a RESYNC has been run that has not begun yet.
    is_resync_due: bool,
    has_mirror_failed: bool,
}

impl MirroredTableStatus {
    pub fn state(&self) -> &'static str {
        match self.table.stage {
            _ if self.has_mirror_failed => "stopped",
            _ if self.is_resync_due => "copying",
            Stage::Copying { .. } => "copying",
            Stage::CatchingUp { .. } => "catching up",
            Stage::Following => "following",
            Stage::Stopped { .. } => "stopped",
        }
    }

    /// Why the table is stopped.
    pub fn error(&self) -> Option<&str> {
        match &self.table.stage {
            Stage::Stopped { cause, .. } if !self.is_resync_due => Some(cause),
            _ if self.has_mirror_failed => Some("the mirror has failed"),
            _ => None,
        }
    }

    pub fn is_being_copied(&self) -> bool {
        matches!(self.state(), "copying" | "catching up")
    }
}

impl MirrorStatus {
    pub fn state(&self) -> &'static str {
        match self.record.state {
            MirrorState::Running
                if self.position.is_none()
                    || self.tables.iter().any(MirroredTableStatus::is_being_copied) =>
            {
                "copying"
            }
            MirrorState::Running => "running",
            MirrorState::Paused => "paused",
            MirrorState::Failed(_) => "failed",
        }
    }

    pub fn lag_bytes(&self) -> Option<u64> {
        Some(self.slot?.flushed.0.saturating_sub(self.position?.0))
    }

    /// The following tables have every transaction that committed longer ago than this.
    pub fn lag_seconds(&self, now: Micros) -> Option<f64> {
        let is_current = self.lag_bytes() == Some(0) && self.record.state == MirrorState::Running;
        self.current_at.map(|at| if is_current { 0.0 } else { (now.0 - at.0).max(0) as f64 / 1e6 })
    }
}

impl Mirror {
    /// With `asks_source`, it connects to the source. So it shows the retained log of a mirror that does not run.
    pub async fn status(&self, asks_source: bool) -> Result<MirrorStatus> {
        let (node, record) = (&self.node, &self.record);
        let elsewhere = || {
            let other = self.runs_on.as_ref().filter(|other| *other != node.name())?;
            node.view()?.live(other)?.outages.get(&record.id).cloned()
        };
        let mut slot = None;
        if asks_source {
            let asked = async {
                let _turn = self.asking.lock().await;
                node.world.databases.connect(record).await?.slot().await
            };
            slot = timeout(2 * node.settings.tick, asked).await.ok().and_then(Result::ok);
        }
        let progress = node.world.catalog.mirror_progress(record.id).await?;
        let (cursor, tables) = (progress.cursor, progress.tables.into_iter());
        let status = |(source, table)| MirroredTableStatus {
            is_resync_due: self.is_resync_due(&table, cursor.generation),
            has_mirror_failed: matches!(record.state, MirrorState::Failed(_)),
            source,
            table,
        };
        Ok(MirrorStatus {
            record: record.clone(),
            node: self.runs_on.clone(),
            outage: self.outage().or_else(elsewhere),
            position: cursor.position.filter(|_| record.resync <= cursor.generation),
            current_at: cursor.current_at,
            slot,
            tables: tables.map(status).collect(),
        })
    }
}
