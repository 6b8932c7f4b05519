//! What the engine relies on in a catalog. Each contract runs on SQLite and on a real PostgreSQL.

mod connections;
mod definitions;
mod log;
mod replications;
mod same_answers;

use std::sync::Arc;

use futures::future::LocalBoxFuture;
use keelstore_catalog::{
    Catalog, CatalogChange, Definitions, NewCatalog, PostgresCatalog, SqliteCatalog,
};
use keelstore_core::{Column, ColumnId, ColumnType, Pool, Schema, TableDefinition, TableId};
use tokio::runtime::Runtime;

use crate::support::postgresql::PostgreSQL;

type Contract = for<'a> fn(&'a dyn Catalog) -> LocalBoxFuture<'a, ()>;

macro_rules! contracts {
    ($($contract:path),* $(,)?) => {
        [$((stringify!($contract), (|catalog| Box::pin($contract(catalog))) as Contract)),*]
    };
}

const CONTRACTS: [(&str, Contract); 19] = contracts![
    definitions::names_are_unique_and_ids_never_return,
    definitions::a_placement_follows_its_predecessor,
    definitions::a_source_is_fenced_by_its_generation_and_its_cursor,
    definitions::a_user_follows_its_predecessor_and_an_admin_remains,
    definitions::nodes_see_each_other,
    log::entries_come_back_as_they_were_committed,
    log::a_commit_sent_again_appends_nothing,
    log::commits_to_several_tables_land_together_and_once,
    log::concurrent_commits_leave_no_gap,
    log::each_write_passes_or_fails_by_itself,
    log::a_checked_write_rests_on_those_before_it,
    log::checkpoints_follow_each_other_and_release_the_log,
    log::new_shards_replace_the_old_in_steps,
    log::files_of_a_past_epoch_are_refused,
    log::many_rejects_keep_their_order,
    log::keys_and_rejects_are_forgotten,
    replications::a_split_is_staged_once_and_keeps_its_file,
    replications::an_ending_fences_the_cursor_and_gives_the_table_its_sources,
    replications::a_takeover_replaces_a_table_in_one_step,
];

struct Threads;

impl Pool for Threads {
    fn spawn(&self, job: Box<dyn FnOnce() + Send>) {
        std::thread::spawn(job);
    }

    fn parallelism(&self) -> usize {
        2
    }
}

fn keep_contracts<C: Catalog>(open: impl AsyncFn(&str) -> C) {
    for (name, contract) in CONTRACTS {
        eprintln!("{name}");
        let name = name.rsplit(':').next().unwrap().trim();
        Runtime::new().unwrap().block_on(async { contract(&open(name).await).await });
    }
}

#[test]
fn sqlite_keeps_the_contracts() {
    let folder = tempfile::tempdir().unwrap();
    keep_contracts(async |name| {
        SqliteCatalog::open(Some(&folder.path().join(name)), Arc::new(Threads), NewCatalog::new(7))
            .unwrap()
    });
}

#[test]
fn postgresql_keeps_the_contracts() {
    let server = PostgreSQL::start();
    keep_contracts(async |name| {
        PostgresCatalog::open(&server.database(name), NewCatalog::new(u64::MAX)).await.unwrap()
    });
}

/// Returns a schema with one column and two shards.
fn schema(revision: u64) -> Arc<Schema> {
    let columns = vec![Column::new(ColumnId(1), "c", ColumnType::Int)];
    Arc::new(
        Schema::new(TableDefinition { shards: 2, revision, ..TableDefinition::new(columns) })
            .unwrap(),
    )
}

async fn all(catalog: &dyn Catalog) -> Definitions {
    catalog.definitions(None).await.unwrap().unwrap()
}

async fn create(catalog: &dyn Catalog, name: &str) -> TableId {
    catalog
        .change(CatalogChange::CreateTable { name: name.to_owned(), schema: schema(0) })
        .await
        .unwrap();
    all(catalog).await.tables.named(name).unwrap().id
}
