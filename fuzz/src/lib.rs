//! Shared code for the decoders' fuzz targets: a table with every type, and the properties that
//! must hold for any input.

use std::sync::{Arc, LazyLock};

use futures::executor::block_on;
use keelstore_core::{
    Column, ColumnId, ColumnType, CommittedBatch, Digest, Error, ErrorKind, Events, HashRange,
    MergeRule, Micros, Position, Result, Schema, Shard, Snapshot, TableDefinition, Upsert,
    WriteTime,
};
use keelstore_formats::{
    Decoder, Epoch, InputOptions, OnError, Report, UnknownFields, event_as_json,
};

static SCHEMA: LazyLock<Arc<Schema>> = LazyLock::new(|| {
    use ColumnType::*;
    let array = |element| Array(Box::new(element));
    let columns = [
        ("k", BigInt, None),
        ("b", Boolean, None),
        ("s", SmallInt, Some(MergeRule::Sum)),
        ("i", Int, Some(MergeRule::Max)),
        ("r", Real, None),
        ("f", Double, Some(MergeRule::Min)),
        ("n", Decimal { precision: 38, scale: 6 }, Some(MergeRule::Sum)),
        ("t", Text, Some(MergeRule::Last)),
        ("y", Bytea, None),
        ("u", Uuid, None),
        ("d", Date, None),
        ("ts", Timestamp, None),
        ("tz", TimestampTz, None),
        ("j", Json, None),
        ("at", array(Text), Some(MergeRule::Union)),
        ("ai", array(BigInt), Some(MergeRule::Append)),
        ("h", Bytea, Some(MergeRule::Hll)),
    ];
    let column = |(id, (name, ty, merge)): (u32, (&str, _, _))| Column {
        merge,
        ..Column::new(ColumnId(id), name, ty)
    };
    let definition = TableDefinition {
        key: vec![ColumnId(1)],
        upsert: Upsert::Partial,
        shards: 1,
        ..TableDefinition::new((1..).zip(columns).map(column).collect())
    };
    Arc::new(Schema::new(definition).expect("it is valid"))
});

pub fn column_names() -> Vec<String> {
    SCHEMA.columns.iter().map(|column| column.name.clone()).collect()
}

/// The input options that the low five bits of a byte choose.
pub fn options(bits: u8) -> InputOptions {
    let bit = |nth: u8| usize::from(bits >> nth & 1);
    InputOptions {
        on_error: [OnError::Skip, OnError::Stop][bit(0)],
        unknown_fields: [UnknownFields::Ignore, UnknownFields::Error][bit(1)],
        epoch: [None, Some(Epoch::Seconds), Some(Epoch::Micros), Some(Epoch::Nanos)]
            [bit(2) + 2 * bit(3)],
        null: (bit(4) == 1).then(|| "NA".to_owned()),
        ..InputOptions::default()
    }
}

/// Asserts that an error blames the input. No input may cause any other kind of error.
pub fn expect_senders_error(error: &Error) {
    assert!(matches!(error.kind, ErrorKind::Invalid | ErrorKind::TooLarge), "{error:?}");
}

/// Decodes the input, then applies and formats every event, neither of which may fail. Returns the
/// numbers of events and rejects, or `None` if the whole input is refused.
pub fn decode_and_apply(
    options: &InputOptions,
    decode: impl FnOnce(Decoder) -> Result<Report>,
) -> Option<(u64, usize)> {
    let (schema, hashes) = (SCHEMA.clone(), HashRange::nth(0, 1));
    let empty = Snapshot { schema, hashes, state: Default::default(), parts: Default::default() };
    let (mut shard, mut events) = (Shard::load(empty), 0);
    let mut sink = |batch: Events| {
        event_as_json(&SCHEMA, &batch).expect("an event can be shown");
        events += batch.len() as u64;
        for (_, ordinals) in batch.route(&SCHEMA, 1, 0) {
            let numbered = batch.shard_events(&SCHEMA, ordinals).expect("events can be split");
            numbered.to_batch(&SCHEMA).expect("events can be logged");
            let stamped =
                CommittedBatch { position: Position(events), committed_at: Micros(0), numbered };
            block_on(shard.apply(vec![stamped])).expect("no checked event makes the shard fail");
        }
        Ok(())
    };
    let report = decode(Decoder::new(&SCHEMA, options, WriteTime::default(), &mut sink));
    for part in shard.snapshot().parts.iter() {
        Digest::of(&SCHEMA, part.chunk.in_memory().expect("nothing is flushed"), &part.live);
    }
    let report = report.inspect_err(expect_senders_error).ok()?;
    assert_eq!(report.events, events);
    Some((events, report.rejects.len()))
}
