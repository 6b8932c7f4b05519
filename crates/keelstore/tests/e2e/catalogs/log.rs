//! The contracts on commits, checkpoints and epochs.

use std::sync::Arc;

use futures::future::join_all;
use keelstore_catalog::AppendOutcome::{
    Applied, KeyReused, Outdated, Repeated, StaleEpoch, Unproven,
};
use keelstore_catalog::{
    Append, Catalog, CatalogChange, CatalogTransaction, Checkpoint, CheckpointCommit, Commit,
    Entry, ExpiryLimits, FileKind, FileName, LogAction, Payload, Receipt, RejectRecord, Reshard,
    ShardSet, Sharding, ShardingStage, TableHead, TransactionOutcome, WriterCursor,
};
use keelstore_core::ErrorKind::Conflict;
use keelstore_core::{Micros, Position, ShardId, TableId};

use super::{all, create, schema};

pub fn entry(id: u64, file: Option<FileName>) -> Entry {
    let inline = if file.is_some() { Vec::new() } else { id.to_le_bytes().into() };
    let action = LogAction::Events(Payload {
        source: None,
        events: 2,
        now: Micros(1),
        utc_offset_seconds: 0,
        bytes: 0,
        rejected: 0,
        file,
        ranges: Vec::new(),
    });
    Entry { id, action, inline: inline.into() }
}

/// Returns an append that has one entry of two events for each id.
pub fn append(ids: &[u64]) -> Append {
    let entries = ids.iter().map(|&id| entry(id, None)).collect();
    Append { entries, ..Append::default() }
}

/// Returns a commit whose writer's clock runs backwards: a higher sequence has an earlier time.
pub fn commit(table: TableId, sequence: u64, appends: Vec<Append>) -> Arc<Commit> {
    Arc::new(Commit {
        table,
        writer: u64::MAX,
        sequence,
        now: Micros(1000 - sequence as i64),
        appends,
    })
}

fn receipt(position: u64, rows: u64) -> Receipt {
    Receipt { position: Position(position), rows, rejected: 0, is_repeat: false }
}

fn keyed(key: &str, request: u128, append: Append) -> Append {
    Append { cursor: WriterCursor::Key { key: key.to_owned(), request }, ..append }
}

pub fn file(table: TableId, epoch: u64) -> FileName {
    FileName { table, epoch, unique: 5, kind: FileKind::Payload }
}

fn reject(at: i64) -> RejectRecord {
    RejectRecord {
        origin: "o".into(),
        at: Micros(at),
        error: "e".into(),
        record: "\0\u{ff}'".into(),
    }
}

fn checkpoint(shard: u32, sequence: u64, position: u64) -> CheckpointCommit {
    let mut checkpoint = Checkpoint::empty(ShardId(shard), schema(0));
    checkpoint.sequence = sequence;
    (checkpoint.end.position, checkpoint.state.position) = (Position(position), Position(position));
    CheckpointCommit { checkpoint, new_files: Vec::new(), rejects: Vec::new() }
}

pub async fn entries_come_back_as_they_were_committed(catalog: &dyn Catalog) {
    let (table, mut expected) = (create(catalog, "t").await, Vec::new());
    for sent in [
        commit(table, 1, vec![append(&[u64::MAX, 7]), append(&[]), append(&[8])]),
        commit(table, 2, vec![append(&[])]),
        commit(table, 3, vec![append(&[9])]),
    ] {
        expected.extend(sent.entries(&catalog.commit(sent.clone()).await.unwrap()));
    }
    let log = catalog.read_log(table, Position(0)).await.unwrap();
    assert_eq!(format!("{log:?}"), format!("{expected:?}"));
    let facts = log.iter().map(|it| (it.position.0, it.ends_commit, it.committed_at.0));
    assert_eq!(
        Vec::from_iter(facts),
        [(1, false, 999), (2, false, 999), (3, true, 999), (4, true, 999)]
    );
    assert_eq!(catalog.read_log(table, Position(3)).await.unwrap().len(), 1);
    assert_eq!(catalog.table_state(table).await.unwrap().head.position, log[3].position);
}

pub async fn a_commit_sent_again_appends_nothing(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    let send = |sequence| catalog.commit(commit(table, sequence, vec![append(&[sequence])]));
    for answer in join_all([send(2), send(2), send(2)]).await {
        let answer = answer.unwrap();
        assert_eq!(
            (answer.outcomes, answer.before.position),
            (vec![Applied(receipt(1, 2))], Position(0))
        );
    }
    assert_eq!(send(1).await.unwrap_err().kind, Conflict);
    assert_eq!(catalog.head(table).await.unwrap(), Position(1));
}

pub async fn a_checked_write_rests_on_those_before_it(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    let checked_at = |position, id| {
        let mut write = append(&[id]);
        write.checks.checked_at = Some(Position(position));
        write
    };
    let send = async |sequence, appends| {
        catalog.commit(commit(table, sequence, appends)).await.unwrap().outcomes
    };
    // This takes the place of the first checked write, so the log ends where the second expects it to.
    send(1, vec![append(&[1])]).await;
    assert_eq!(send(2, vec![checked_at(0, 2), checked_at(1, 3)]).await, [Unproven, Unproven]);
    assert_eq!(
        send(3, vec![checked_at(1, 2), checked_at(2, 3)]).await,
        [Applied(receipt(2, 2)), Applied(receipt(3, 2))]
    );
}

pub async fn concurrent_commits_leave_no_gap(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    let write = async |writer: u64| {
        let mut placed = Vec::new();
        for sequence in 1..=10 {
            let appends = vec![append(&[writer << 8 | sequence, !(writer << 8 | sequence)])];
            let sent =
                Arc::new(Commit { table, writer, sequence, now: Micros(writer as i64), appends });
            placed.extend(sent.entries(&catalog.commit(sent.clone()).await.unwrap()));
        }
        placed
    };
    let mut expected = join_all((0..8).map(write)).await.concat();
    expected.sort_by_key(|placed| placed.position);
    let log = catalog.read_log(table, Position(0)).await.unwrap();
    assert!(log.iter().map(|placed| placed.position.0).eq(1..=160));
    assert!(log.is_sorted_by_key(|placed| placed.committed_at));
    assert_eq!(format!("{log:?}"), format!("{expected:?}"));
}

pub async fn each_write_passes_or_fails_by_itself(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    let revision = all(catalog).await.revision;
    let alter = Entry { id: 9, action: LogAction::Alter(schema(1)), inline: Default::default() };
    let appends = vec![
        keyed("k'", u128::MAX, Append { name: Some("t".into()), ..append(&[1]) }),
        keyed("k'", 1, append(&[2])),
        Append { name: Some("u".into()), ..append(&[3]) },
        Append { entries: vec![alter], ..append(&[]) },
        keyed("late", 1, append(&[4])),
        keyed("k'", u128::MAX, append(&[5])),
        Append { revision: 1, ..append(&[6]) },
    ];
    let first = receipt(1, 2);
    let expected = [
        Applied(first),
        KeyReused,
        Outdated,
        Applied(receipt(2, 0)),
        Outdated,
        Repeated(first),
        Applied(receipt(3, 2)),
    ];
    assert_eq!(catalog.commit(commit(table, 1, appends)).await.unwrap().outcomes, expected);
    let known = async |key: &str| {
        catalog.idempotent_outcome(table, key.into(), Some(u128::MAX)).await.unwrap()
    };
    assert_eq!([known("k'").await, known("late").await], [Some(Repeated(first)), None]);
    assert_eq!(
        catalog
            .definitions(Some(revision))
            .await
            .unwrap()
            .unwrap()
            .tables
            .get(table)
            .unwrap()
            .schema,
        schema(1)
    );
    assert_eq!(catalog.table_state(table).await.unwrap().first_schema, schema(0));
}

pub async fn checkpoints_follow_each_other_and_release_the_log(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    let entries = vec![entry(1, Some(file(table, 0))), entry(2, None), entry(3, None)];
    catalog.commit(commit(table, 1, vec![Append { entries, ..append(&[]) }])).await.unwrap();
    let publish =
        async |publish| catalog.publish(table, Arc::new(publish)).await.map_err(|error| error.kind);
    let trim = async |through| catalog.trim_log(table, Position(through)).await.unwrap();
    let with_a_reject = || CheckpointCommit { rejects: vec![reject(1)], ..checkpoint(1, 1, 3) };
    assert_eq!(publish(with_a_reject()).await, Ok(Position(0)));
    assert_eq!(publish(with_a_reject()).await, Ok(Position(0)));
    assert_eq!(catalog.rejects(0).await.unwrap().len(), 1);
    assert_eq!(publish(checkpoint(1, 1, 2)).await, Err(Conflict));
    assert_eq!(publish(checkpoint(0, 2, 2)).await, Err(Conflict));
    assert_eq!(trim(3).await, []);

    assert_eq!(publish(checkpoint(0, 1, 2)).await, Ok(Position(2)));
    assert_eq!(trim(0).await, []);
    assert_eq!(trim(u64::MAX >> 1).await, [file(table, 0)]);
    assert_eq!(catalog.read_log(table, Position(0)).await.unwrap()[0].position, Position(3));
    let stored = catalog.table_state(table).await.unwrap().checkpoints;
    assert_eq!(stored, [checkpoint(0, 1, 2).checkpoint, with_a_reject().checkpoint]);
    let heads = TableHead { head: Position(3), epoch: 0, checkpoints: 2, flushed: Position(2) };
    assert_eq!(catalog.heads().await.unwrap().tables[&table], heads);
}

pub async fn new_shards_replace_the_old_in_steps(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    catalog.commit(commit(table, 1, vec![append(&[1, 2, 3])])).await.unwrap();
    let publish = async |shard, sequence, position| {
        catalog
            .publish(table, Arc::new(checkpoint(shard, sequence, position)))
            .await
            .map_err(|error| error.kind)
    };
    let step = async |was, next, unchanged: &[(u32, u64)], new: ShardSet| {
        let unchanged =
            unchanged.iter().map(|&(shard, sequence)| (ShardId(shard), sequence)).collect();
        let checkpoints = new.ids().map(|shard| checkpoint(shard.0, 1, 2).checkpoint).collect();
        let step = Reshard { table, was, next, unchanged, checkpoints, new_files: Vec::new() };
        catalog.change(CatalogChange::Reshard(Arc::new(step))).await.map_err(|error| error.kind)
    };
    let [none, copies, heirs] =
        [(0, 0), (2, 2), (4, 3)].map(|(first, count)| ShardSet { first, count });
    let wanted = Sharding { wanted: 3, ..Sharding::new(2) };
    let frozen = Sharding { stage: ShardingStage::Frozen(copies), next_id: 4, ..wanted };
    let loading = Sharding { stage: ShardingStage::Loading(heirs), next_id: 7, ..wanted };
    let done = Sharding { serving: heirs, stage: ShardingStage::Steady, ..loading };

    assert_eq!(
        [publish(0, 1, 2).await, publish(1, 1, 2).await],
        [Ok(Position(0)), Ok(Position(2))]
    );
    assert_eq!(step(Sharding::new(2), wanted, &[], none).await, Ok(()));
    assert_eq!(step(wanted, frozen, &[(0, 1), (1, 0)], copies).await, Err(Conflict));
    assert_eq!(step(wanted, frozen, &[(0, 1), (1, 1)], copies).await, Ok(()));
    // The frozen copies keep the log that the heirs will need.
    assert_eq!([publish(0, 2, 3).await, publish(1, 2, 3).await], [Ok(Position(2)); 2]);
    assert_eq!(step(wanted, loading, &[], heirs).await, Err(Conflict));
    assert_eq!(step(frozen, loading, &[(2, 1), (3, 1)], heirs).await, Ok(()));
    assert_eq!(step(loading, done, &[], none).await, Ok(()));

    assert_eq!([publish(0, 3, 3).await, publish(0, 1, 3).await], [Err(Conflict); 2]);
    let state = catalog.table_state(table).await.unwrap();
    assert!(state.checkpoints.iter().map(|it| it.shard).eq(heirs.ids()));
    assert_eq!([state.sharding, all(catalog).await.tables.get(table).unwrap().sharding], [done; 2]);
}

pub async fn files_of_a_past_epoch_are_refused(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    assert_eq!(catalog.raise_epoch(table, 2).await.unwrap().epoch, 2);
    let of_epoch =
        |epoch| Append { entries: vec![entry(epoch, Some(file(table, epoch)))], ..append(&[]) };
    let committed = catalog.commit(commit(table, 1, vec![of_epoch(0), of_epoch(1)])).await.unwrap();
    assert_eq!(
        (committed.outcomes, committed.epoch),
        (vec![StaleEpoch, Applied(receipt(1, 2))], 2)
    );
    let publish = |epoch| {
        catalog.publish(
            table,
            Arc::new(CheckpointCommit {
                new_files: vec![file(table, epoch)],
                ..checkpoint(0, 1, 1)
            }),
        )
    };
    assert_eq!(publish(0).await.unwrap_err().kind, Conflict);
    publish(1).await.unwrap();
    let named = catalog.raise_epoch(table, 1).await.unwrap();
    assert_eq!((named.epoch, named.files), (2, [file(table, 1)].into()));
}

pub async fn keys_and_rejects_are_forgotten(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    for nth in 1..=3 {
        let write = Append {
            rejects: vec![reject(nth as i64)],
            ..keyed(&nth.to_string(), 0, append(&[nth]))
        };
        catalog.commit(commit(table, nth, vec![write])).await.unwrap();
    }
    let left = async |rejects_before, keys_before, keys_writes| {
        let (rejects_before, keys_before) = (Micros(rejects_before), Micros(keys_before));
        catalog.expire(ExpiryLimits { rejects_before, keys_before, keys_writes }).await.unwrap();
        let known = join_all(
            (1..=3).map(|nth| catalog.idempotent_outcome(table, nth.to_string(), Some(0))),
        )
        .await;
        let known: Vec<_> = known.into_iter().map(|known| known.unwrap().is_some()).collect();
        (known, catalog.rejects(0).await.unwrap())
    };
    let (keys, rejects) = left(2, 0, 2).await;
    assert_eq!(keys, [false, true, true]);
    assert_eq!(
        Vec::from_iter(rejects.iter().map(|(_, of, it)| (*of, it))),
        [(table, &reject(2)), (table, &reject(3))]
    );
    assert_eq!(catalog.rejects(rejects[0].0).await.unwrap(), rejects[1..]);
    assert_eq!(left(2, 998, 9).await.0, [false, true, false]);
}

pub async fn many_rejects_keep_their_order(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    let rejects: Vec<_> = (0..50_000).map(reject).collect();
    let write = Append { rejects: rejects.clone(), ..append(&[1]) };
    catalog.commit(commit(table, 1, vec![write])).await.unwrap();
    let mut listed = catalog.rejects(0).await.unwrap();
    while let page = catalog.rejects(listed.last().unwrap().0).await.unwrap()
        && !page.is_empty()
    {
        listed.extend(page);
    }
    assert!(listed.into_iter().map(|(.., reject)| reject).eq(rejects));
}

pub async fn commits_to_several_tables_land_together_and_once(catalog: &dyn Catalog) {
    let (a, b) = (create(catalog, "a").await, create(catalog, "b").await);
    let together = async |sequence, second: TableId, revision| {
        let one = |table, append| Arc::into_inner(commit(table, sequence, vec![append])).unwrap();
        let both = [one(a, append(&[1])), one(second, Append { revision, ..append(&[2, 3]) })];
        let transaction =
            CatalogTransaction { commits: both.into(), changes: Vec::new(), mirror: None };
        let answer = match catalog.transact(Arc::new(transaction)).await {
            Ok(TransactionOutcome::Committed(all)) => Some(all[1].outcomes[0]),
            _ => None,
        };
        let heads = [catalog.head(a).await.unwrap().0, catalog.head(b).await.unwrap().0];
        (answer, heads)
    };
    let refused = None;
    assert_eq!(together(1, b, 7).await, (refused, [0, 0]));
    assert_eq!(together(2, TableId(99), 0).await, (refused, [0, 0]));
    for _ in 0..2 {
        assert_eq!(together(4, b, 0).await, (Some(Applied(receipt(2, 4))), [1, 2]));
    }
    assert_eq!(together(3, b, 0).await, (refused, [1, 2]));
    assert_eq!(
        catalog.read_log(b, Position(0)).await.unwrap()[1].entry.inline,
        entry(3, None).inline
    );
}
