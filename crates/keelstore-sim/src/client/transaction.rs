//! A simulated user's transaction, which reads its tables at one cut and then writes to them.

use std::sync::Arc;

use keelstore_core::{Error, ErrorKind, Result, SqlState};
use keelstore_engine::{ReadView, Table};

use super::{Client, Request, rows_of};
use crate::oracle::expect_rows;
use crate::run::{note, reach, reach_if};
use crate::{Rare, to_events};

/// Whether an event could not be merged with its row, which refuses the write that has it.
fn is_unmergeable(error: &Error) -> bool {
    error.kind == ErrorKind::Invalid
        && matches!(error.state(), SqlState::NumericValueOutOfRange | SqlState::DataException)
}

impl Client {
    /// Reads each request's table, and then writes the requests as if they rested on what it read.
    /// After a savepoint it writes them again, and undoes that.
    pub async fn transact(&self, requests: Vec<Request>, is_repeatable: bool) -> Result<()> {
        let (mut work, sim) = (self.engine.transaction(), &self.process.sim);
        work.set_repeatable(is_repeatable);
        let tables = requests.iter().map(|it| work.table(&it.table)).collect::<Result<Vec<_>>>()?;
        let promised: Vec<_> = tables.iter().map(|it| self.history(it.id()).promised()).collect();
        let (view, mut cut) = (work.read_view(), Vec::new());
        self.told("a cut", self.engine.pin(&view, &tables).await)?;
        for (table, promised) in tables.iter().zip(promised) {
            let (pinned, _) = self.told("a read at a cut", view.table(table, None).await)?;
            let (snapshot, processes) = self.gather(&pinned).await?;
            self.history(table.id()).judge(&snapshot, promised, &[], &processes);
            cut.push((table.id(), snapshot.position));
        }
        sim.oracle.lock().judge_cut(&cut);

        let mut sent = Vec::new();
        for ((table, request), (_, read_at)) in tables.iter().zip(requests).zip(cut) {
            let request = Arc::new(request.onto(table.schema()));
            let tag = sim.oracle.lock().write_sent(table, request.clone(), Some(read_at));
            note(|| format!("p{} holds write {tag}: {request:?}", self.process.id));
            let events = to_events(table.schema(), &request.events, tag);
            self.told("a held write", work.open(table).await)?;
            self.told(
                "a held write",
                work.push(table, vec![events.clone()], Some(&view), true).await,
            )?;
            let savepoint = work.savepoint();
            self.told("a held write", work.push(table, vec![events], Some(&view), true).await)?;
            work.roll_back_to(&savepoint);
            sent.push((tag, request));
        }
        for (table, (tag, request)) in tables.iter().zip(&sent) {
            self.read_own_writes(&work.read_view(), table, request, *tag).await?;
        }

        sent.iter().for_each(|(tag, _)| sim.oracle.lock().write_queued(self.process.id, *tag));
        let answer = work.commit().await;
        sim.oracle.lock().transaction_answered(sent.iter().map(|it| it.0), &answer);
        match answer {
            Err(error) if is_unmergeable(&error) => Err(error),
            answer => self.told("COMMIT", answer),
        }
    }

    async fn read_own_writes(
        &self,
        view: &ReadView,
        table: &Table,
        request: &Request,
        now: keelstore_core::Micros,
    ) -> Result<()> {
        let (pinned, _) = match view.table(table, None).await {
            Err(error) if is_unmergeable(&error) || error.message.contains("UPGRADE") => {
                return Ok(());
            }
            read => self.told("a read of its own writes", read)?,
        };
        let (snapshot, _) = self.gather(&pinned).await?;
        let mut model = self.history(table.id()).model_at(pinned.position).clone();
        request.events.iter().for_each(|event| model.apply(event, now, now));
        expect_rows(
            "a read of its own writes",
            &rows_of(table.schema(), snapshot.parts()),
            &model.rows(),
        );
        reach(Rare::OwnWritesRead);
        reach_if(pinned.nodes.len() > 1, Rare::OwnWritesReadAcrossNodes);
        Ok(())
    }
}
