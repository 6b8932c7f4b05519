//! What a user does with a mirror of the simulated database.

use keelstore_catalog::{Catalog, MirrorDefinition, MirrorState, stored_name};
use keelstore_core::{Result, Value};

use super::{Client, rows_of};
use crate::Rare;
use crate::run::reach_if;
use crate::world::at_once;
use crate::world::database::TABLES;

pub const MIRROR: &str = "m";

impl Client {
    pub async fn create_mirror(&self, definition: MirrorDefinition) -> Result<()> {
        self.told(
            "CREATE MIRROR",
            self.engine.create_mirror(MIRROR, definition, MirrorState::Running, false).await,
        )
        .map(drop)
    }

    /// Reads the mirror's tables, by their places in `TABLES`, at one cut. The source must once have had that
    /// state. Returns whether it has it now.
    pub async fn read_mirror(&self, places: &[usize]) -> Result<bool> {
        let mut work = self.engine.transaction();
        let tables = places
            .iter()
            .map(|&it| work.table(&stored_name(MIRROR, TABLES[it])))
            .collect::<Result<Vec<_>>>()?;
        let (view, mut read) = (work.read_view(), Vec::new());
        self.told("a cut of a mirror", self.engine.pin(&view, &tables).await)?;
        for (table, &place) in tables.iter().zip(places) {
            let (pinned, _) = self.told("a read of a mirror", view.table(table, None).await)?;
            let (snapshot, _) = self.gather(&pinned).await?;
            let number = |cell| {
                if let Value::Integer(number) = cell {
                    number
                } else {
                    panic!("a mirrored cell is {cell:?}")
                }
            };
            let rows = rows_of(&snapshot.schema, snapshot.parts()).into_iter();
            read.push((place, rows.map(|row| row.into_iter().map(number).collect()).collect()));
        }
        reach_if(places.len() > 1, Rare::MirroredTablesReadTogether);
        let database = self.process.sim.database.lock();
        let state = database.last_state_with(&read).unwrap_or_else(|| {
            let alone = Vec::from_iter(read.chunks(1).map(|it| database.last_state_with(it)));
            panic!("the source never had {read:?}; each table alone is last as at {alone:?}")
        });
        Ok(state == database.head())
    }

    /// Has all of a failed mirror's tables copied again. It may have failed only because its slot was dropped,
    /// perhaps by a node that was creating it and had stalled.
    pub async fn mend_mirror(&self) -> Result<()> {
        let sim = &self.process.sim;
        let Some(mirror) = sim.definitions().mirrors.pop() else { return Ok(()) };
        let MirrorState::Failed(cause) = mirror.state else { return Ok(()) };
        let needed = at_once(sim.catalog.mirror_progress(mirror.id))?.needs_log_from();
        let is_lost = sim.database.lock().slot.as_ref().is_none_or(|it| it.created_at > needed);
        assert!(is_lost || cause.contains("is lost"), "a mirror fails: {cause}");
        self.told("RESYNC", self.engine.resync_mirror(MIRROR, None).await)
    }
}
