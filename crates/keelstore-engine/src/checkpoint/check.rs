//! CHECK TABLE for one shard.

use keelstore_core::{Digest, Error, ErrorKind, Part, Position, Result, ShardId};

use super::Checkpoint;
use super::live::Bitmaps;
use crate::{ShardReading, Table, segment};

#[derive(Clone, Debug)]
pub struct ShardCheck {
    pub shard: ShardId,
    pub position: Position,
    pub rows: u64,
    /// Computed from the rows that the replica serves.
    pub digest: Digest,
    /// The first thing found wrong.
    pub problem: Option<String>,
}

async fn digest(table: &Table, parts: Vec<Part>) -> Result<Digest> {
    let schema = table.schema().clone();
    let digest =
        move || Ok(parts.iter().map(|part| Digest::of(&schema, &part.chunk, &part.live)).sum());
    table.node.world.pool.run(digest).await
}

pub(crate) async fn check(table: &Table, reading: ShardReading) -> Result<ShardCheck> {
    let ShardReading { snapshot, checkpoint, .. } = &reading;
    let digest = digest(table, snapshot.parts.to_vec()).await?;
    let recorded: Digest = checkpoint.segments.iter().map(|segment| segment.digest).sum();
    let problem = match check_files(table, checkpoint).await {
        Err(error) if error.kind == ErrorKind::Corrupt => Some(error.message),
        Err(error) => return Err(error),
        Ok(()) if reading.index_is_unsound => {
            Some("the key index does not match the rows".to_owned())
        }
        Ok(()) if checkpoint.state.position == snapshot.state.position && digest != recorded => {
            Some(format!("its checkpoint has the digest {recorded}"))
        }
        Ok(()) => None,
    };
    let (position, rows) = (snapshot.state.position, snapshot.visible_rows() as u64);
    Ok(ShardCheck { shard: checkpoint.shard, position, rows, digest, problem })
}

/// Reads the checkpoint from the store, as a machine without a cache would.
async fn check_files(table: &Table, checkpoint: &Checkpoint) -> Result<()> {
    let mut bitmaps = Bitmaps::read(table, checkpoint).await?;
    for record in &checkpoint.segments {
        let parts = bitmaps.apply(record, segment::read(table, record).await?)?;
        if digest(table, parts).await? != record.digest {
            return Err(Error::corrupt(format!("{}: its rows have another digest", record.file)));
        }
    }
    Ok(())
}
