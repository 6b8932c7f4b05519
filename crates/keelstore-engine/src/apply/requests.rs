//! Answers the requests that have waited for the applier to reach their positions.

use futures::FutureExt;
use keelstore_core::{Error, ErrorKind, Keys, Position, Result, ShardId};

use super::Applier;
use super::commands::{ReplicaRequest, ShardSnapshot, TableSnapshot};
use super::replica::Replica;

impl Applier {
    pub(super) async fn answer_requests(&mut self) -> Result<()> {
        let position = self.applied.position;
        while self.backlogs.pop_front_if(|(head, _)| *head <= position).is_some() {}
        while let Some((at, request)) = self.pins.pop_front_if(|(at, _)| *at <= position) {
            self.answer(request, at).await?;
        }
        while self.at_commit_end
            && let Some((_, request)) = self.requests.pop_front_if(|(head, _)| *head <= position)
        {
            self.answer(request, position).await?;
        }
        Ok(())
    }

    async fn answer(&mut self, request: ReplicaRequest, position: Position) -> Result<()> {
        match request {
            ReplicaRequest::Checkpoint { shard, waiter } => match self.replica(shard) {
                Ok(index) => self.replicas[index].wanted.push(waiter),
                Err(error) => drop(waiter.reply.send(Err(error))),
            },
            ReplicaRequest::Local { keys, reply } => {
                drop(reply.send(Ok(self.local_rows(position, keys.as_ref()))))
            }
            ReplicaRequest::Read { shards, keys, check_index, reply } => {
                let mut read = self.read(position, &shards, keys.as_ref());
                for (nth, &shard) in shards.iter().enumerate().filter(|_| check_index) {
                    let Ok(snapshot) = &mut read else { break };
                    let check = async |mut replica: Replica| {
                        let is_sound = replica.shard.index_is_sound().await;
                        Ok((replica, is_sound))
                    };
                    match self.in_pool(self.replica(shard)?, check).await? {
                        Ok(is_sound) => snapshot.shards[nth].index_is_unsound = !is_sound,
                        // The check of the files names the damage.
                        Err(error) if error.kind == ErrorKind::Corrupt => {}
                        Err(error) => read = Err(error),
                    }
                }
                let _ = reply.send(read);
            }
        }
        Ok(())
    }

    fn read(
        &mut self,
        position: Position,
        wanted: &[ShardId],
        keys: Option<&Keys>,
    ) -> Result<TableSnapshot> {
        let (mut shards, mut found) = (Vec::<ShardSnapshot>::new(), Vec::new());
        for &shard in wanted {
            let index = self.replica(shard)?;
            let replica = &mut self.replicas[index];
            if replica.end.position != position {
                return Err(Error::unavailable(format!(
                    "shard {shard} is past position {position}"
                )));
            }
            // A scan checks the files again as it reads them.
            let rows = match keys {
                Some(keys) => replica.shard.look_up(keys).now_or_never(),
                None => Some(replica.shard.check_segments().map(|()| Vec::new())),
            };
            let rows =
                rows.transpose().inspect_err(|cause| self.table.storage.report_damage(cause))?;
            let snapshot = shards.push_mut(replica.read());
            if let (None, Some(keys)) = (&rows, keys) {
                snapshot.unfinished_look_up =
                    Some(replica.shard.probe_hashes(&keys.hashes()).into());
            }
            found.extend(rows.into_iter().flatten());
        }
        let schema = shards.first().map_or(&self.schema, |shard| &shard.snapshot.schema).clone();
        Ok(TableSnapshot { position, schema, shards, found, overlay_memory: None })
    }
}
