//! The catalog changes that give a replica table its final name, and make it an ordinary table.

use std::collections::BTreeSet;

use keelstore_catalog::{
    Catalog, CatalogChange, Definitions, Privileges, ReplicationRecord, ReplicationState,
    Securable, Takeover,
};
use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Error, Result};

async fn definitions(catalog: &dyn Catalog) -> Result<Definitions> {
    catalog.definitions(None).await?.ok_or_else(|| Error::bug("no revision was known"))
}

/// Returns the change that gives a replica table its final name. The table to be replaced is not
/// dropped if it has been renamed meanwhile. Otherwise the replica table gets its privileges first.
pub(super) async fn takeover(
    catalog: &dyn Catalog,
    record: &ReplicationRecord,
) -> Result<CatalogChange> {
    let (mut replication, all) = (record.clone(), definitions(catalog).await?);
    let Takeover { name, replaces } = replication.definition.takeover.take().expect("one is due");
    let replaces = replaces.filter(|&id| all.tables.get(id).is_some_and(|it| it.name == name));
    let privileges =
        replaces.map(|id| Privileges::clone(all.objects.privileges(&Securable::Table(id))));
    let own = Securable::Table(record.table);
    if let Some(change) = privileges.and_then(|it| all.privileges_change(&own, it)) {
        catalog.change(change).await?;
    }
    Ok(CatalogChange::TakeOver { replication, name, replaces })
}

/// Returns the change that ends a replication. The change fails with a conflict if another delta
/// commits first.
pub(crate) async fn ending(
    catalog: &dyn Catalog,
    record: &ReplicationRecord,
    is_dropped: bool,
) -> Result<CatalogChange> {
    let all = definitions(catalog).await?;
    let table = &all.tables.get(record.table).ok_or_else(Error::outdated)?.name;
    let (mut next, _) = catalog.replication_cursor(record.id).await?;
    (next.sequence, next.staging) = (next.sequence + 1, None);
    let mut sources =
        next.applied.as_mut().map(|it| std::mem::take(&mut it.sources)).unwrap_or_default();
    let mut taken = all.sources.into_iter().map(|source| source.name).collect();
    for source in &mut sources {
        source.name = free_name(&source.name, table, &taken);
        taken.insert(source.name.clone());
        // Here the files may be copies, with times of their own.
        source.cursor.newest_file = None;
    }
    let replication = ReplicationRecord { state: ReplicationState::Promoted, ..record.clone() };
    Ok(CatalogChange::EndReplication { replication, next: Box::new(next), sources, is_dropped })
}

/// Finds an unused name for a source. A table can be restored beside the one that was backed up,
/// whose sources keep their names.
fn free_name(name: &str, table: &str, taken: &BTreeSet<String>) -> String {
    let long = format!("{name}_{table}");
    let stem = &long[..long.floor_char_boundary(NAME_BYTES_MAX - 8)];
    let numbered = (2..).map(|number| format!("{stem}_{number}"));
    let mut names = [name.to_owned(), stem.to_owned()].into_iter().chain(numbered);
    names.find(|name| !taken.contains(name)).expect("there is no end to them")
}
