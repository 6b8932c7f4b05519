//! Creates views, and renames and drops tables and views.
//!
//! A view finds its tables by name, so it never keeps one from being dropped or renamed. CASCADE
//! drops the views that name what is dropped.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_catalog::{PUBLIC, View, temporary_owner};
use keelstore_core::{Error, LiveView, Result, TextPosition};
use keelstore_engine::{LiveViewOf, Names, Transaction};

use crate::client::SearchPath;
use crate::common::presentation::Presentation;
use crate::parser::{Name, Named, qualify, references};
use crate::planner::query::Planner;

/// The stored names of the tables and views that a view reads, and of the enums that it names.
fn named_by(defined: &Arc<Names>, query: &str) -> Vec<(Named, String)> {
    let path = SearchPath::of_views(defined.clone());
    references(query)
        .unwrap_or_default()
        .iter()
        .filter_map(|it| Some((it.kind, path.referred_to(it)?)))
        .collect()
}

fn id_of(defined: &Names, name: &str) -> Option<u64> {
    defined.find_table(name).map(|table| table.id().0).or_else(|| Some(defined.views.get(name)?.id))
}

/// Checks the query of a new view, and returns it in a form that means the same whatever the search path of its reader.
pub(super) fn checked_query(
    planner: &Planner,
    name: &str,
    (query, start): (&str, Option<TextPosition>),
) -> Result<String> {
    let (path, defined) = (planner.path(), &planner.path().defined);
    let qualified = qualify(query, |reference| {
        let Some(target) = path.referred_to(reference) else { return Ok(None) };
        if temporary_owner(&target).is_some() {
            return Err(Error::unsupported("a view of a temporary table is not supported"));
        }
        let (schema, own) = defined.objects.split(&target);
        Ok((schema != PUBLIC && reference.name == Name::bare(own)).then(|| schema.to_owned()))
    })?;
    planner.binder().view_columns(name, &qualified, Presentation::Text).map_err(|mut error| {
        error.position = error
            .position
            .zip(start.filter(|_| qualified == query))
            .map(|(own, start)| own.counted_from(start));
        error
    })?;
    Ok(qualified)
}

pub(crate) fn create_view(
    planner: &Planner,
    work: &mut Transaction,
    name: &Name,
    query: (&str, Option<TextPosition>),
    or_replace: bool,
) -> Result<()> {
    let (defined, stored) = (&planner.path().defined, planner.path().lasting_place(name)?);
    if !or_replace || defined.live_views.contains_key(&stored) {
        make_room(work, &stored)?;
    }
    let qualified = checked_query(planner, &stored, query)?;
    let read = named_by(defined, &qualified).into_iter().filter(|it| it.0 != Named::Type);
    let first_read = read
        .filter_map(|(_, name)| id_of(defined, &name))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    let replaced = defined.views.get(&stored).filter(|_| or_replace).cloned();
    let view = View { query: qualified, first_read, ..replaced.unwrap_or_default() };
    work.create_view(&stored, view, or_replace)
}

/// Whether a table or a view that this view was created on has been dropped since, even if another
/// has its name now. PostgreSQL would have dropped this view with it.
fn has_outlived_its_tables(defined: &Names, view: &View) -> bool {
    let views: BTreeMap<_, _> = defined.views.values().map(|view| (view.id, view)).collect();
    let (mut open, mut seen) = (view.first_read.clone(), BTreeSet::new());
    while let Some(id) = open.pop() {
        match views.get(&id) {
            Some(view) if seen.insert(id) => open.extend(&view.first_read),
            None if defined.tables.values().all(|table| table.id().0 != id) => return true,
            _ => {}
        }
    }
    false
}

/// Frees a name that only such a view has. dbt takes the view for dropped, and gives its name to the
/// model's next version. It fails for the name of a live view, which the catalog would take for free.
pub(crate) fn make_room(work: &mut Transaction, name: &str) -> Result<()> {
    let defined = work.names()?;
    match defined.views.get(name) {
        _ if defined.live_views.contains_key(name) => Err(Error::already_exists("view", name)),
        Some(view) if has_outlived_its_tables(&defined, view) => work.drop_view(name),
        _ => Ok(()),
    }
}

/// Both names are stored ones.
pub(crate) async fn rename(work: &mut Transaction, from: &str, to: &str) -> Result<()> {
    check_alike(from, to)?;
    let defined = work.names()?;
    if from != to {
        make_room(work, to)?;
    }
    if let Some(view) = defined.live_views.get(from) {
        work.claim_live_view(to)?;
        return replace_live(
            work,
            view,
            Some(LiveView { name: to.to_owned(), ..view.definition().clone() }),
        )
        .await;
    }
    let Some(view) = defined.views.get(from) else { return work.rename_table(from, to) };
    work.create_view(to, view.clone(), false)?;
    work.drop_view(from)
}

/// Replaces a live view. With `None`, drops it.
pub(super) async fn replace_live(
    work: &mut Transaction,
    view: &LiveViewOf,
    next: Option<LiveView>,
) -> Result<()> {
    // The statement may have altered the owner already.
    let table = work.table(view.table.name())?;
    let mut definition = table.schema().definition().clone();
    let nth = definition
        .views
        .iter()
        .position(|it| it.name == view.definition().name)
        .ok_or_else(Error::outdated)?;
    definition.views.splice(nth..=nth, next);
    work.alter_table(&table, definition).await
}

pub(crate) fn check_alike(a: &str, b: &str) -> Result<()> {
    match temporary_owner(a) == temporary_owner(b) {
        true => Ok(()),
        false => Err(Error::unsupported("a table cannot move into or out of the temporary schema")),
    }
}

/// Returns the views that name one of these relations or enums, directly or through other views.
pub(super) fn dependent_views(
    defined: &Arc<Names>,
    relations: &BTreeSet<String>,
    enums: &BTreeSet<String>,
) -> BTreeSet<String> {
    let mut readers = BTreeMap::<_, Vec<_>>::new();
    let refreshed = defined.refreshed_views().map(|(table, view)| (table.name(), &view.query));
    for (name, query) in
        defined.views.iter().map(|(name, view)| (&**name, &view.query)).chain(refreshed)
    {
        for (kind, named) in named_by(defined, query) {
            readers.entry((kind == Named::Type, named)).or_default().push(name);
        }
    }
    let mut open: Vec<_> = relations
        .iter()
        .map(|it| (false, it.clone()))
        .chain(enums.iter().map(|it| (true, it.clone())))
        .collect();
    let mut found = BTreeSet::new();
    while let Some(next) = open.pop() {
        for view in readers.remove(&next).unwrap_or_default() {
            open.push((false, view.to_owned()));
            found.insert(view.to_owned());
        }
    }
    found
}
