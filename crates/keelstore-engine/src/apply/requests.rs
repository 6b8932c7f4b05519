//! Answers the requests that have waited for the applier to reach their positions.

use std::collections::BTreeSet;

use keelstore_core::{Error, HashRange, Keys, Position, Result, ShardId};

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
        let shard_of = |hash| HashRange::shard_of(hash, self.table.shards);
        let of_keys = keys.map(|keys| BTreeSet::from_iter(keys.hashes().into_iter().map(shard_of)));
        for &shard in wanted {
            let index = self.replica(shard)?;
            let replica = &mut self.replicas[index];
            if replica.end.position != position {
                return Err(Error::unavailable(format!(
                    "shard {shard} is past position {position}"
                )));
            }
            // A look-up reads only its keys' shards. A scan checks the files again as it reads them.
            if of_keys.as_ref().is_none_or(|of_keys| of_keys.contains(&shard)) {
                replica
                    .check_files()
                    .inspect_err(|cause| self.table.storage.report_damage(cause))?;
            }
            if let Some(keys) = keys {
                found.extend(replica.shard.look_up(keys)?);
            }
            shards.push(replica.read(check_index));
        }
        let schema = shards.first().map_or(&self.schema, |shard| &shard.snapshot.schema).clone();
        Ok(TableSnapshot { position, schema, shards, found, overlay_memory: None })
    }
}
