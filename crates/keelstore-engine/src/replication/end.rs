//! The changes by which a copy gets its name, and becomes a table like any other.

use std::collections::BTreeSet;

use keelstore_core::limits::NAME_BYTES_MAX;
use keelstore_core::{Error, Result};

use super::{ReplicationState, Takeover};
use crate::catalog::{Catalog, Change, Definitions, ReplicationRecord};

async fn definitions(catalog: &dyn Catalog) -> Result<Definitions> {
    catalog.definitions(None).await?.ok_or_else(|| Error::bug("no revision was known"))
}

/// A table that has been given another name meanwhile is not dropped.
pub(super) async fn takeover(catalog: &dyn Catalog, record: &ReplicationRecord) -> Result<Change> {
    let (mut replication, tables) = (record.clone(), definitions(catalog).await?.tables);
    let Takeover { name, replaces } = replication.definition.takeover.take().expect("one is due");
    let replaces = replaces.filter(|&id| tables.iter().any(|it| it.id == id && it.name == name));
    Ok(Change::TakeOver { replication, name, replaces })
}

/// It fails as a conflict if another round comes first.
pub(crate) async fn ending(
    catalog: &dyn Catalog,
    record: &ReplicationRecord,
    is_dropped: bool,
) -> Result<Change> {
    let all = definitions(catalog).await?;
    let table = all.tables.iter().find(|table| table.id == record.table);
    let table = &table.ok_or_else(Error::outdated)?.name;
    let (mut next, _) = catalog.replication_cursor(record.id).await?;
    (next.sequence, next.staging) = (next.sequence + 1, None);
    let mut sources =
        next.shown.as_mut().map(|it| std::mem::take(&mut it.sources)).unwrap_or_default();
    let mut taken = all.sources.into_iter().map(|source| source.name).collect();
    for source in &mut sources {
        source.name = free_name(&source.name, table, &taken);
        taken.insert(source.name.clone());
    }
    let replication = ReplicationRecord { state: ReplicationState::Promoted, ..record.clone() };
    Ok(Change::EndReplication { replication, next: Box::new(next), sources, is_dropped })
}

/// A table can be restored beside the one that was backed up, whose sources keep their names.
fn free_name(name: &str, table: &str, taken: &BTreeSet<String>) -> String {
    let long = format!("{name}_{table}");
    let stem = &long[..long.floor_char_boundary(NAME_BYTES_MAX - 8)];
    let numbered = (2..).map(|number| format!("{stem}_{number}"));
    let mut names = [name.to_owned(), stem.to_owned()].into_iter().chain(numbered);
    names.find(|name| !taken.contains(name)).expect("there is no end to them")
}
