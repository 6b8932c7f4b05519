//! What the stored text of a view or a policy refers to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelstore_catalog::{PUBLIC, temporary_owner};
use keelstore_core::{Error, Result};
use keelstore_engine::Names;

use crate::client::SearchPath;
use crate::parser::{Name, Named, qualify, references};

/// Returns a query in a form that means the same whatever the search path of its reader.
pub(super) fn qualified(path: &SearchPath, query: &str) -> Result<String> {
    qualify(query, |reference| {
        let Some(target) = path.referred_to(reference) else { return Ok(None) };
        if temporary_owner(&target).is_some() {
            return Err(Error::unsupported(
                "a view of a temporary table is not supported, nor is a policy that reads one",
            ));
        }
        let (schema, own) = path.defined.objects.split(&target);
        Ok((schema != PUBLIC && reference.name == Name::bare(own)).then(|| schema.to_owned()))
    })
}

/// The stored names of the tables and views that a view reads, and of the enums that it names.
pub(super) fn named_by(defined: &Arc<Names>, query: &str) -> Vec<(Named, String)> {
    let path = SearchPath::of_views(defined.clone());
    references(query)
        .unwrap_or_default()
        .iter()
        .filter_map(|it| Some((it.kind, path.referred_to(it)?)))
        .collect()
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
