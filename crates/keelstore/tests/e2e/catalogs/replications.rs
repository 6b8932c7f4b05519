//! The contracts on replications and their staged splits.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use keelstore_catalog::AppendOutcome::{self, Applied, Fenced, StaleEpoch};
use keelstore_catalog::{
    Append, Catalog, CatalogChange, Entry, ExportedFiles, ExportedSource, FileLists, Origin,
    ReplicationCursor, ReplicationDefinition, ReplicationRecord, ReplicationState, SourceCursor,
    SourceDefinition, SourceState, Staging, TableIdentity, Upstream, WriterCursor,
};
use keelstore_core::ErrorKind::{AlreadyExists, Conflict, Invalid};
use keelstore_core::{Position, TableId};

use super::log::{append, commit, entry, file};
use super::{all, create, schema};

async fn replication(catalog: &dyn Catalog) -> ReplicationRecord {
    let definition = ReplicationDefinition {
        upstream: Upstream::Backup { number: None, url: "'\\\0".into() },
        identity: TableIdentity { catalog: u64::MAX, table: TableId(1) },
        reader: u64::MAX,
        takeover: None,
        stays_read_only: false,
    };
    let create = |table: &str| CatalogChange::CreateReplication {
        name: "r".into(),
        table: table.into(),
        schema: schema(0),
        definition: definition.clone(),
        state: ReplicationState::Running,
    };
    catalog.change(create("copy")).await.unwrap();
    assert_eq!(catalog.change(create("other")).await.unwrap_err().kind, AlreadyExists);
    let record = all(catalog).await.replications.remove(0);
    assert_eq!(record.definition, definition);
    record
}

async fn send(
    catalog: &dyn Catalog,
    of: &ReplicationRecord,
    sequence: u64,
    staging: Staging,
    entries: Vec<Entry>,
) -> AppendOutcome {
    static COMMITS: AtomicU64 = AtomicU64::new(1);
    let cursor =
        WriterCursor::Replication { id: of.id, generation: of.generation, sequence, staging };
    let appends = vec![Append { cursor, entries, ..append(&[]) }];
    let sent = commit(of.table, COMMITS.fetch_add(1, SeqCst), appends);
    catalog.commit(sent).await.unwrap().outcomes.remove(0)
}

async fn stage(
    catalog: &dyn Catalog,
    of: &ReplicationRecord,
    sequence: u64,
    split: u32,
) -> AppendOutcome {
    let entry = entry(split.into(), Some(file(of.table, 0)));
    send(catalog, of, sequence, Staging::Add { split, entry }, Vec::new()).await
}

fn at(sequence: u64) -> Box<ReplicationCursor> {
    Box::new(ReplicationCursor { sequence, ..ReplicationCursor::default() })
}

pub async fn a_split_is_staged_once_and_keeps_its_file(catalog: &dyn Catalog) {
    let record = replication(catalog).await;
    assert_eq!(stage(catalog, &record, 1, 4).await, Fenced);
    assert!(matches!(stage(catalog, &record, 0, 4).await, Applied(_)));
    assert_eq!(stage(catalog, &record, 0, 4).await, Fenced);
    assert_eq!(catalog.head(record.table).await.unwrap(), Position(0));
    assert_eq!(catalog.replication_cursor(record.id).await.unwrap().1, 1);

    let named = catalog.raise_epoch(record.table, 5).await.unwrap();
    assert_eq!(named.files, [file(record.table, 0)].into());
    assert_eq!(stage(catalog, &record, 0, 5).await, StaleEpoch);

    let staged = catalog.staged(record.id).await.unwrap();
    assert_eq!(Vec::from_iter(staged.keys()), [&4]);
    let show = || {
        let staging =
            Staging::Clear { next: at(1), appends_them: true, lists: FileLists::default() };
        send(catalog, &record, 0, staging, staged.values().cloned().collect())
    };
    assert!(matches!([show().await, show().await], [Applied(_), Fenced]));
    assert_eq!(catalog.head(record.table).await.unwrap(), Position(1));
    let (cursor, staged) = catalog.replication_cursor(record.id).await.unwrap();
    assert_eq!((cursor.sequence, staged), (1, 0));
    assert_eq!(catalog.raise_epoch(record.table, 5).await.unwrap().files, named.files);
}

pub async fn an_ending_fences_the_cursor_and_gives_the_table_its_sources(catalog: &dyn Catalog) {
    let record = replication(catalog).await;
    let grown = |list: &str, length, path: &str| ExportedFiles {
        list: list.into(),
        length,
        paths: [path.into()].into(),
    };
    let first =
        FileLists { grown: vec![grown("l", 1, "'a\"\\"), grown("old", 1, "c")], ended: vec![] };
    let second = FileLists { grown: vec![grown("l", 2, "b")], ended: vec!["old".into()] };
    for (sequence, lists) in (0..).zip([first, second]) {
        let staging = Staging::Clear { next: at(sequence + 1), appends_them: false, lists };
        send(catalog, &record, sequence, staging, Vec::new()).await;
    }
    let files = async |list: &str, from, to| {
        Vec::from_iter(catalog.exported_files(record.table, list, from, to).await.unwrap())
            .join(" ")
    };
    assert_eq!(
        [files("l", 0, 1).await, files("l", 1, 2).await, files("old", 0, 1).await],
        ["'a\"\\", "b", ""]
    );

    stage(catalog, &record, 2, 0).await;
    let source = ExportedSource {
        name: "s".into(),
        definition: SourceDefinition::new(Origin::Files { url: "in".into(), format: None }),
        cursor: SourceCursor { sequence: 9, files: 2, ..SourceCursor::default() },
        list: "l".into(),
    };
    let end = |sequence| {
        catalog.change(CatalogChange::EndReplication {
            replication: ReplicationRecord { state: ReplicationState::Promoted, ..record.clone() },
            next: at(sequence),
            sources: vec![source.clone()],
            is_dropped: false,
        })
    };
    assert_eq!(end(4).await.unwrap_err().kind, Conflict);
    assert!(all(catalog).await.sources.is_empty());
    end(3).await.unwrap();
    assert_eq!(end(4).await.unwrap_err().kind, Conflict);

    assert_eq!(stage(catalog, &record, 3, 1).await, Fenced);
    assert!(catalog.staged(record.id).await.unwrap().is_empty());
    assert!(catalog.raise_epoch(record.table, 0).await.unwrap().files.is_empty());
    assert_eq!(all(catalog).await.sources[0].state, SourceState::Paused);
    let own = catalog.exported_sources(&[record.table]).await.unwrap().remove(0).sources.remove(0);
    assert_eq!([files(&own.list, 1, 2).await, files("l", 0, 2).await], ["b", ""]);
    assert_eq!(ExportedSource { list: "l".into(), ..own }, source);
}

pub async fn a_takeover_replaces_a_table_in_one_step(catalog: &dyn Catalog) {
    let (old, record) = (create(catalog, "t").await, replication(catalog).await);
    let take_over = |replaces| {
        catalog.change(CatalogChange::TakeOver {
            replication: record.clone(),
            name: "t".into(),
            replaces,
        })
    };
    assert_eq!(take_over(None).await.unwrap_err().kind, AlreadyExists);
    take_over(Some(old)).await.unwrap();
    let tables = Vec::from_iter(all(catalog).await.tables.iter().cloned());
    assert_eq!(Vec::from_iter(tables.iter().map(|it| (it.id, &*it.name))), [(record.table, "t")]);
    assert_eq!(stage(catalog, &record, 0, 0).await, Fenced);

    let drop = |cascade| {
        catalog.change(CatalogChange::DropTable { id: record.table, name: "t".into(), cascade })
    };
    assert_eq!(drop(false).await.unwrap_err().kind, Invalid);
    drop(true).await.unwrap();
    assert!(all(catalog).await.replications.is_empty());
    assert_eq!(catalog.replication_cursor(record.id).await.unwrap_err().kind, Conflict);
}
