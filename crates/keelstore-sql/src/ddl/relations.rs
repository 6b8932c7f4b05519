//! Creates views, and renames and drops tables and views.
//!
//! A view finds its tables by name, so it never keeps one from being dropped or renamed. CASCADE
//! drops the views that name what is dropped.

use std::collections::{BTreeMap, BTreeSet};

use keelstore_catalog::{Privileges, Securable, View, temporary_owner};
use keelstore_core::{Error, LiveView, Result, TextPosition};
use keelstore_engine::{LiveViewOf, Names, Transaction};

use super::dependencies::{named_by, qualified};
use super::{ownership, policies};
use crate::client::Access;
use crate::common::presentation::Presentation;
use crate::parser::{Name, Named};
use crate::planner::query::Planner;

fn id_of(defined: &Names, name: &str) -> Option<u64> {
    defined.find_table(name).map(|table| table.id().0).or_else(|| Some(defined.views.get(name)?.id))
}

/// Checks the query of a new view, and returns it [`qualified`].
pub(super) fn checked_query(
    planner: &Planner,
    name: &str,
    (query, start): (&str, Option<TextPosition>),
) -> Result<String> {
    let qualified = qualified(planner.path(), query)?;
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
        make_room(&planner.names.access, work, &stored)?;
    }
    let qualified = checked_query(planner, &stored, query)?;
    let read = named_by(defined, &qualified).into_iter().filter(|it| it.0 != Named::Type);
    let first_read = read
        .filter_map(|(_, name)| id_of(defined, &name))
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    let replaced = defined.views.get(&stored).filter(|_| or_replace).cloned();
    let is_new = replaced.is_none();
    let view = View { query: qualified, first_read, ..replaced.unwrap_or_default() };
    work.create_view(&stored, view, or_replace)?;
    if is_new { ownership::adopt(planner, work, &stored) } else { Ok(()) }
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

/// Frees a name that only such a view of the caller has. dbt takes the view for dropped, and gives its name to the
/// model's next version. It fails for the name of a live view, which the catalog would take for free.
pub(crate) fn make_room(access: &Access, work: &mut Transaction, name: &str) -> Result<()> {
    let defined = work.names()?;
    match defined.views.get(name) {
        _ if defined.live_views.contains_key(name) => Err(Error::already_exists("view", name)),
        Some(view) if access.owns(name) && has_outlived_its_tables(&defined, view) => {
            work.forget_privileges(&Securable::View(name.to_owned()))?;
            work.drop_view(name)
        }
        _ => Ok(()),
    }
}

/// Both names are stored ones.
pub(crate) async fn rename(
    access: &Access,
    work: &mut Transaction,
    from: &str,
    to: &str,
) -> Result<()> {
    check_alike(from, to)?;
    let defined = work.names()?;
    if from != to {
        make_room(access, work, to)?;
        policies::release(&defined, work, &[from.to_owned()].into(), false).await?;
    }
    if defined.views.contains_key(from) && !work.names()?.has_relation(to) {
        let [from, to] = [from, to].map(|name| Securable::View(name.to_owned()));
        work.set_privileges(&to, Privileges::clone(defined.objects.privileges(&from)))?;
        work.forget_privileges(&from)?;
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
