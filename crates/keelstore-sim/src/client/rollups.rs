//! Live views without SQL: each counts the rows by the values of its only input. The check compares a rollup that has come
//! through checkpoints, crashes and tails with one that is made from the rows at once.

use std::sync::Arc;

use arrow::array::ArrayRef;
use keelstore_core::{
    Difference, Error, Merge, Progress, Reader, Result, Run, Schema, Summarizers, Summing, Tally,
    Value,
};
use keelstore_engine::{NotReady, PinnedRead, TableSnapshot};
use tokio::time::timeout;

use super::Client;
use crate::run::{reach, reach_if};
use crate::{Process, Rare};

impl Summarizers for Process {
    fn summarize(
        &self,
        table: &Schema,
        view: usize,
        inputs: Vec<ArrayRef>,
        rows: usize,
        sign: i128,
        tally: &mut Tally,
    ) -> Result<()> {
        for value in (0..rows).map(|row| Value::at(&inputs[0], row)) {
            if value == Value::Null && table.views[view].query == crate::workload::FAILS_FOR_NULL {
                return Err(Error::invalid("a view has met a NULL"));
            }
            let entry = tally.family(0).entry(format!("{value:?}").as_bytes());
            tally.family(0).add(entry, 0, sign);
        }
        Ok(())
    }
}

impl Client {
    /// `snapshot` is what `pinned` has, with all its chunks loaded.
    pub(super) async fn check_rollups(
        &self,
        pinned: &PinnedRead,
        snapshot: &TableSnapshot,
    ) -> Result<()> {
        let digest = |runs: &[Arc<Run>]| Merge::new(runs, Reader::FOREGROUND).digest();
        for (view, fingerprint) in snapshot.schema.rollups() {
            let (ready, mut fails) =
                (self.told("a view", pinned.catch_up(fingerprint, Vec::new()).await)?, false);
            for shard in &snapshot.shards {
                let rows = Difference { gone: Vec::new(), new: shard.snapshot.parts.to_vec() };
                let mut summing =
                    Summing::new(snapshot.schema.clone(), view, self.process.clone(), rows);
                let mut progress = Progress::More;
                while let Progress::More = progress {
                    progress = summing.step().await?;
                }
                fails |= matches!(progress, Progress::Failed(_));
                if ready.is_ok() {
                    let runs = shard.rollup(fingerprint)?;
                    // A process that has died never answers.
                    let found = timeout(self.engine.settings().read_wait_max, digest(&runs)).await;
                    let found = self.told(
                        "a view",
                        found.unwrap_or_else(|_| Err(Error::unavailable("a view has timed out"))),
                    )?;
                    assert!(
                        !fails && found == digest(&[summing.take_run()]).await?,
                        "a rollup differs from its rows"
                    );
                    reach_if(runs.iter().any(|run| !run.is_in_memory()), Rare::StoredRollupRead);
                }
            }
            if let Err(NotReady::Failed(_)) = ready {
                assert!(fails, "a view fails for a row that is gone");
                reach(Rare::ViewFailedForARow);
            }
        }
        Ok(())
    }
}
