//! Answers the requests that have waited for the applier to reach their positions.

use keelstore_core::{Error, Keys, Position, Result, ShardId};

use super::Applier;
use super::commands::{ReplicaRequest, TableSnapshot};

impl Applier {
    pub(super) fn answer_requests(&mut self) {
        let position = self.applied.position;
        while self.backlogs.pop_front_if(|(head, _)| *head <= position).is_some() {}
        while let Some((at, request)) = self.pins.pop_front_if(|(at, _)| *at <= position) {
            self.answer(request, at);
        }
        while self.at_commit_end
            && let Some((_, request)) = self.requests.pop_front_if(|(head, _)| *head <= position)
        {
            self.answer(request, position);
        }
    }

    fn answer(&mut self, request: ReplicaRequest, position: Position) {
        match request {
            ReplicaRequest::Checkpoint { shard, waiter } => match self.replica(shard) {
                Ok(index) => self.replicas[index].wanted.push(waiter),
                Err(error) => drop(waiter.reply.send(Err(error))),
            },
            ReplicaRequest::Read { shards, keys, check_index, reply } => {
                let _ = reply.send(self.read(position, &shards, keys.as_ref(), check_index));
            }
        }
    }

    fn read(
        &mut self,
        position: Position,
        wanted: &[ShardId],
        keys: Option<&Keys>,
        check_index: bool,
    ) -> Result<TableSnapshot> {
        let (mut shards, mut found) = (Vec::new(), Vec::new());
        for &shard in wanted {
            let index = self.replica(shard)?;
            let replica = &mut self.replicas[index];
            if replica.end.position != position {
                return Err(Error::unavailable(format!(
                    "shard {shard} is past position {position}"
                )));
            }
            // A scan checks the files again as it reads them.
            let checked = keys
                .map_or_else(|| replica.check_files(), |keys| replica.shard.check_files_of(keys));
            checked.inspect_err(|cause| self.table.storage.report_damage(cause))?;
            if let Some(keys) = keys {
                found.extend(replica.shard.look_up(keys)?);
            }
            shards.push(replica.read(check_index));
        }
        let schema = shards.first().map_or(&self.schema, |shard| &shard.snapshot.schema).clone();
        Ok(TableSnapshot { position, schema, shards, found, overlay_memory: None })
    }
}
