//! Brings a rollup up to a reader's snapshot, by summing the rows that have changed.

use std::sync::Arc;

use keelstore_core::{
    Difference, Error, ErrorKind, Merge, Pages, Part, Progress, Reader, Result, Run, Snapshot,
    Summing,
};
use keelstore_storage::checkpoint::covered;

use super::commands::ShardSnapshot;
use super::rollups::{Known, NotReady, Readiness, Rollup, SnapshotRollups, Tail};
use crate::runtime::{MemoryUse, NodeContext};

/// A reader sums at most this many rows of segments that no checkpoint has summed yet.
const UNCOVERED_ROWS_MAX: usize = 1 << 17;

impl ShardSnapshot {
    /// Returns a rollup that has been brought up to this snapshot.
    pub fn rollup(&self, fingerprint: u64) -> Result<Rollup> {
        let ready = self.rollups.ready.lock().get(&fingerprint).map(|tail| tail.runs.clone());
        ready.ok_or_else(|| {
            Error::unavailable("the query's snapshot has lost its rollup; run it again")
        })
    }

    /// Brings a rollup up to this snapshot.
    pub(crate) async fn catch_up(
        &self,
        node: &NodeContext,
        fingerprint: u64,
    ) -> Result<Readiness<Rollup>> {
        let (SnapshotRollups { replica, is_private, ready, .. }, position) =
            (&self.rollups, self.snapshot.state.position);
        let is_sound = |tail: &&Arc<Tail>| !tail.runs.iter().any(|run| run.is_damaged());
        if let Some(tail) = ready.lock().get(&fingerprint).filter(is_sound) {
            return Ok(Ok(tail.runs.clone()));
        }
        let _turn = replica.turn.lock().await;
        let last = match replica.known.lock().entry(fingerprint).or_default() {
            Known { refusal: Some((at, why)), .. }
                if *at == position && !is_private || matches!(why, NotReady::TooFarBehind) =>
            {
                return Ok(Err(why.clone()));
            }
            known => known.tail.as_ref().filter(is_sound).cloned(),
        };
        let last_position = last.as_ref().map(|last| last.snapshot.state.position);
        let tail = match last {
            Some(last) if last_position == Some(position) && !is_private => Ok(last),
            last => self.extended(node, fingerprint, last).await?,
        };
        if !is_private && last_position <= Some(position) {
            let mut known = replica.known.lock();
            let known = known.entry(fingerprint).or_default();
            match &tail {
                Ok(tail) => known.tail = Some(tail.clone()),
                Err(why @ NotReady::TooFarBehind) => {
                    (known.tail, known.refusal) = (None, Some((position, why.clone())))
                }
                Err(why) => known.refusal = Some((position, why.clone())),
            }
        }
        ready.lock().extend(tail.iter().map(|tail| (fingerprint, tail.clone())));
        Ok(tail.map(|tail| tail.runs.clone()))
    }

    /// Returns the runs to start from, and the difference between their rows and the snapshot's.
    fn start(
        &self,
        fingerprint: u64,
        last: Option<Arc<Tail>>,
    ) -> Readiness<(Vec<Arc<Run>>, Difference)> {
        let (now, checkpoint) = (&self.snapshot, &*self.checkpoint);
        let is_alike = |then: &Snapshot| {
            then.schema == now.schema && then.state.truncated_at == now.state.truncated_at
        };
        if let Some(last) = last.filter(|last| is_alike(&last.snapshot)) {
            return Ok((
                last.runs.to_vec(),
                Difference::between(&*last.snapshot.parts, &*now.parts),
            ));
        }
        let stored = self.rollups.replica.stored.sound(checkpoint, fingerprint);
        let stored = stored.filter(|_| now.state.truncated_at <= checkpoint.state.position);
        let before = stored.iter().flat_map(|(record, _)| covered(record, &self.published));
        let before: Vec<_> =
            before.map(|part| part.clone().altered(&checkpoint.schema, &now.schema)).collect();
        let rows = Difference::between(&before, &*now.parts);
        let uncovered = rows
            .new
            .iter()
            .filter(|part| part.chunk.stored().is_some())
            .map(|part: &Part| part.live_rows);
        // The row that failed may be gone by now. If not, its error tells more than "being built".
        let has_failed = stored
            .is_some_and(|(record, _)| record.uncovered.iter().any(|it| it.failed_with.is_some()));
        if uncovered.sum::<usize>() > UNCOVERED_ROWS_MAX && !has_failed {
            return Err(NotReady::Building);
        }
        Ok((stored.map(|(_, stored)| stored.runs.clone()).unwrap_or_default(), rows))
    }

    async fn extended(
        &self,
        node: &NodeContext,
        fingerprint: u64,
        last: Option<Arc<Tail>>,
    ) -> Result<Readiness<Arc<Tail>>> {
        let schema = self.snapshot.schema.clone();
        let view = schema.rollups().find(|it| it.1 == fingerprint).ok_or(NotReady::Building);
        let (view, (mut runs, rows)) =
            match view.and_then(|it| Ok((it.0, self.start(fingerprint, last)?))) {
                Ok(start) => start,
                Err(why) => return Ok(Err(why)),
            };
        let (pool, mut memory) = (&node.world.pool, node.memory.reservation(MemoryUse::Rollups));
        if !rows.is_empty() {
            let read: Vec<_> = rows.gone.iter().chain(&rows.new).cloned().collect();
            let mut summing = Summing::new(schema, view, node.world.transforms.clone(), rows);
            loop {
                let progress;
                (progress, summing) =
                    pool.drive(async move { Ok((summing.step().await?, summing)) }).await?;
                memory.resize(summing.bytes());
                match progress {
                    _ if !node.memory.has_room_for_rollups() => {
                        return Ok(Err(NotReady::TooFarBehind));
                    }
                    Progress::More => {}
                    Progress::Done => break,
                    Progress::Failed(error) if error.kind == ErrorKind::Corrupt => {
                        return Err(error);
                    }
                    Progress::Failed(error) => return Ok(Err(NotReady::Failed(error))),
                }
            }
            keelstore_core::check_segments(&read)?;
            let add = async move {
                let mut own: Vec<_> = runs.extract_if(.., |run| run.is_in_memory()).collect();
                let new = own.push_mut(summing.take_run()).clone();
                let mut due = Run::take_due(&mut own, |run| std::ptr::eq(run, &*new));
                if due.len() > 1 {
                    let mut pages = Pages::default();
                    Merge::new(&due, Reader::BACKGROUND).copy_to(&mut pages, u64::MAX).await?;
                    due = vec![pages.into_run()];
                }
                runs.extend(own.into_iter().chain(due).filter(|run| run.bytes() > 0));
                Ok(runs)
            };
            runs = pool.drive(add).await?;
        }
        memory.resize(runs.iter().filter(|run| run.is_in_memory()).map(|run| run.bytes()).sum());
        let (held_bytes, dropped_bytes) = (self.memory_bytes, self.rollups.dropped_bytes);
        let (snapshot, runs) = (self.snapshot.clone(), runs.into());
        Ok(Ok(Arc::new(Tail { snapshot, runs, held_bytes, dropped_bytes, _memory: memory })))
    }
}
