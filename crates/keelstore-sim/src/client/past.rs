//! Reads of a table's past, which the oracle checks against its model.

use keelstore_core::{Micros, Position, Result};
use keelstore_engine::{Moment, ReadView};

use super::Client;
use crate::Rare;
use crate::run::reach;

impl Client {
    /// Reads a table as it was this many positions ago, or else this many tenths of a second.
    pub async fn read_past(&self, table: &str, back: u64, by_time: bool) -> Result<()> {
        let table = self.engine.table(table)?;
        let head = self
            .told("the heads", self.engine.log_ends().await)?
            .get(&table.id())
            .copied()
            .unwrap_or_default();
        let moment = match by_time {
            true => Moment::Time(Micros(self.engine.now().0 - 100_000 * back as i64)),
            false => Moment::Position(Position(head.0.saturating_sub(back))),
        };
        let past = self.told("AS OF", table.as_of(moment, head).await)?;
        assert_eq!(
            past.past_position(),
            Some(self.history(table.id()).position_at(moment, head)),
            "{moment:?}"
        );
        let (pinned, _) =
            self.told("a read of the past", ReadView::default().table(&past, None).await)?;
        let (snapshot, processes) = self.gather(&pinned).await?;
        assert_eq!(snapshot.schema.revision, past.schema().revision, "the past has another schema");
        self.history(table.id()).judge(&snapshot, Position(0), &[], &processes);
        reach(Rare::PastRead);
        Ok(())
    }
}
