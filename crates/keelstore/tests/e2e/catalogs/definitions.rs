//! The contracts on tables, views, sources, the placement and nodes.

use std::sync::Arc;

use keelstore_catalog::{
    Append, AppendOutcome, Catalog, CatalogChange, CursorReset, FileProgress, NodeRecord, Origin,
    Placement, Role, Secret, SourceCursor, SourceDefinition, SourceState, User, WriterCursor,
};
use keelstore_core::ErrorKind::{AlreadyExists, Conflict, Invalid, NotFound, Outdated};
use keelstore_core::{Position, TableId};

use super::log::{append, commit};
use super::{all, create, schema};

/// A string with special characters, which both SQL and JSON must preserve.
const ODD: &str = "b'\"\\ é $1";

pub async fn names_are_unique_and_ids_never_return(catalog: &dyn Catalog) {
    let refusal = async |change| catalog.change(change).await.unwrap_err().kind;
    let view = |name: &str, query: &str, or_replace| CatalogChange::CreateView {
        name: name.into(),
        view: keelstore_catalog::View { query: query.into(), ..Default::default() },
        or_replace,
    };
    let (a, b) = (create(catalog, "a").await, create(catalog, ODD).await);
    let revision = all(catalog).await.revision;
    assert_eq!(
        refusal(CatalogChange::CreateTable { name: "a".into(), schema: schema(0) }).await,
        AlreadyExists
    );
    assert_eq!(refusal(view("a", "", true)).await, AlreadyExists);
    assert_eq!(
        refusal(CatalogChange::RenameTables(vec![(a, "a".into(), ODD.into())])).await,
        AlreadyExists
    );
    assert!(catalog.definitions(Some(revision)).await.unwrap().is_none());

    let swap =
        CatalogChange::RenameTables(vec![(a, "a".into(), ODD.into()), (b, ODD.into(), "a".into())]);
    catalog.change(swap.clone()).await.unwrap();
    assert_eq!(refusal(swap).await, Outdated);
    let swapped = catalog.definitions(Some(revision)).await.unwrap().unwrap();
    assert_eq!(
        Vec::from_iter(swapped.tables.iter().map(|t| (t.id, &*t.name))),
        [(a, ODD), (b, "a")]
    );
    assert_eq!(catalog.heads().await.unwrap().revision, swapped.revision);

    catalog.change(view("v", "one", false)).await.unwrap();
    assert_eq!(refusal(view("v", "two", false)).await, AlreadyExists);
    catalog.change(view("v", "three", true)).await.unwrap();
    assert_eq!(all(catalog).await.views["v"].query, "three");
    catalog.change(CatalogChange::DropView { name: "v".into() }).await.unwrap();
    assert_eq!(refusal(CatalogChange::DropView { name: "v".into() }).await, NotFound);

    assert_eq!(
        refusal(CatalogChange::DropTable { id: b, name: ODD.into(), cascade: false }).await,
        Outdated
    );
    catalog
        .change(CatalogChange::DropTable { id: b, name: "a".into(), cascade: false })
        .await
        .unwrap();
    assert_eq!(catalog.head(b).await.unwrap_err().kind, NotFound);
    assert_eq!(catalog.raise_epoch(b, 0).await.unwrap_err().kind, NotFound);
    assert_eq!(catalog.commit(commit(b, 1, vec![append(&[1])])).await.unwrap_err().kind, NotFound);
    assert!(create(catalog, "a").await > b);
}

pub async fn a_placement_follows_its_predecessor(catalog: &dyn Catalog) {
    let placement = |revision, node: &str| Placement {
        revision,
        draining: [node.to_owned()].into(),
        ..Placement::default()
    };
    let place = |revision, node| catalog.change(CatalogChange::Place(placement(revision, node)));
    assert_eq!(place(2, "a").await.unwrap_err().kind, Conflict);
    let (a, b) = tokio::join!(place(1, "a"), place(1, "b"));
    assert_eq!(*all(catalog).await.placement, placement(1, if a.is_ok() { "a" } else { "b" }));
    assert_eq!(a.and(b).unwrap_err().kind, Conflict);
}

pub async fn a_source_is_fenced_by_its_generation_and_its_cursor(catalog: &dyn Catalog) {
    let table = create(catalog, "t").await;
    let definition = SourceDefinition::new(Origin::Files { url: ODD.into(), format: None });
    let source = |table| CatalogChange::CreateSource {
        name: "s".into(),
        table,
        definition: definition.clone(),
        state: SourceState::Running,
        cursor: SourceCursor::default(),
    };
    assert_eq!(catalog.change(source(TableId(99))).await.unwrap_err().kind, NotFound);
    catalog.change(source(table)).await.unwrap();
    let mut record = all(catalog).await.sources.remove(0);
    let (id, file) =
        (record.id, Some(FileProgress { path: "half".into(), version: "1".into(), records: 5 }));
    let cursor = |sequence| SourceCursor {
        sequence,
        files: 1,
        file: file.clone(),
        ..SourceCursor::default()
    };
    let advances = async |nth, generation, sequence| {
        let cursor = WriterCursor::Source {
            id,
            generation,
            next: Box::new(cursor(sequence)),
            finished: Some(format!("{ODD}{nth}")),
        };
        let sent = commit(table, nth, vec![Append { cursor, ..append(&[nth]) }]);
        catalog.commit(sent).await.unwrap().outcomes != [AppendOutcome::Fenced]
    };
    assert_eq!(
        [advances(1, 0, 2).await, advances(2, 0, 1).await, advances(3, 0, 1).await],
        [false, true, false]
    );
    assert_eq!(catalog.source_cursor(id).await.unwrap(), cursor(1));

    record.state = SourceState::Paused;
    catalog
        .change(CatalogChange::AlterSource(record.clone(), Some(CursorReset::default())))
        .await
        .unwrap();
    assert_eq!(
        catalog.change(CatalogChange::AlterSource(record, None)).await.unwrap_err().kind,
        Conflict
    );
    assert_eq!(
        [advances(4, 0, 3).await, advances(5, 1, 2).await, advances(6, 1, 3).await],
        [false, false, true]
    );
    assert_eq!(catalog.head(table).await.unwrap(), Position(2));
    let files = [format!("{ODD}2"), format!("{ODD}6"), "half".into()];
    assert_eq!(catalog.source_files(id).await.unwrap(), files.into());

    let record = all(catalog).await.sources.remove(0);
    assert_eq!((&record.state, record.generation), (&SourceState::Paused, 1));
    let expire = |may_go_back| {
        let reset = CursorReset { forgets_files: true, may_go_back, ..CursorReset::default() };
        catalog.change(CatalogChange::AlterSource(record.clone(), Some(reset)))
    };
    assert_eq!(expire(false).await.unwrap_err().kind, Invalid);
    expire(true).await.unwrap();
    assert!(catalog.source_files(id).await.unwrap().is_empty());

    let drop =
        |cascade| catalog.change(CatalogChange::DropTable { id: table, name: "t".into(), cascade });
    assert_eq!(drop(false).await.unwrap_err().kind, Invalid);
    drop(true).await.unwrap();
    assert_eq!(catalog.source_cursor(id).await.unwrap_err().kind, Conflict);
}

pub async fn nodes_see_each_other(catalog: &dyn Catalog) {
    let record = |name: &str, heartbeat| NodeRecord {
        name: name.into(),
        heartbeat,
        process: u64::MAX,
        ..NodeRecord::default()
    };
    let heartbeat =
        async |name, heartbeat| catalog.heartbeat(Arc::new(record(name, heartbeat))).await.unwrap();
    assert_eq!(heartbeat("b", 1).await, [record("b", 1)]);
    assert_eq!(heartbeat("a", 1).await, [record("a", 1), record("b", 1)]);
    assert_eq!(heartbeat("b", 2).await, [record("a", 1), record("b", 2)]);
    catalog.change(CatalogChange::ForgetNode("a".into())).await.unwrap();
    assert_eq!(heartbeat("b", 3).await, [record("b", 3)]);
}

pub async fn a_user_follows_its_predecessor_and_an_admin_remains(catalog: &dyn Catalog) {
    let user = |id, role| {
        Some(User { id, role: Some(role), verifier: Secret(ODD.into()), ..Default::default() })
    };
    let set = async |name: &str, was, next| {
        let change = CatalogChange::SetUser { name: name.into(), was, next };
        catalog.change(change).await.err().map(|error| error.kind)
    };
    assert_eq!(set("a", None, user(1, Role::Admin)).await, None);
    assert_eq!(set("a", None, user(2, Role::Admin)).await, Some(AlreadyExists));
    assert_eq!(set("a", user(1, Role::Admin), None).await, Some(Invalid));
    assert_eq!(set(ODD, None, user(2, Role::Reader)).await, None);
    assert_eq!(set(ODD, user(2, Role::Writer), None).await, Some(Conflict));
    assert_eq!(set(ODD, user(2, Role::Reader), user(2, Role::Admin)).await, None);
    assert_eq!(set("a", user(1, Role::Admin), None).await, None);
    assert_eq!(all(catalog).await.users, [(ODD.into(), user(2, Role::Admin).unwrap())].into());
}
