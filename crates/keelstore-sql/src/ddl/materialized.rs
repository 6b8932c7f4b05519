//! The definitions of materialized views. A live view is a part of its owner's, and a refreshed view is a table.

use std::time::Duration;

use keelstore_core::{Error, Materialization, Result, SqlState, TableDefinition};
use keelstore_engine::{Table, Transaction};

use super::define::{duration, set_option, unknown_option};
use super::relations::{checked_query, make_room};
use crate::parser::{CreateMaterialized, Edit, Options, show_duration};
use crate::planner::live_views::decide;
use crate::planner::query::Planner;

/// The definition is in every checkpoint.
const QUERY_BYTES_MAX: usize = 64 << 10;
const OPTIONS: [&str; 4] = ["refresh", "shards", "replicas", "sort_by"];
const MANUAL: &str = "manual";

pub(crate) enum Created {
    /// With the name of its owner.
    Live(String),
    /// A live view that has no groups to keep.
    Unstored,
    /// Its table has yet to be made.
    Refreshed(Materialization),
}

impl Created {
    /// Tells the client which kind of view it has made, and why.
    pub fn notice(&self, name: &str) -> String {
        match self {
            Self::Live(table) => {
                format!("materialized view {name:?} is live: it follows every write to {table:?}")
            }
            Self::Unstored => format!(
                "materialized view {name:?} is live, and stores nothing because it has no aggregate; to store its rows, add WITH (refresh = '{MANUAL}')"
            ),
            Self::Refreshed(Materialization { reason, interval, .. }) => {
                let when = interval.map_or("only by REFRESH MATERIALIZED VIEW".to_owned(), |it| {
                    format!("every {}", show_duration(it))
                });
                format!(
                    "materialized view {name:?} is stored, and refreshed {when}, because {reason}"
                )
            }
        }
    }
}

fn interval(value: &str) -> Result<Option<Duration>> {
    match Some(value).filter(|it| *it != MANUAL).map(|it| duration("refresh", it)).transpose()? {
        Some(short) if short < Duration::from_secs(1) => {
            Err(Error::invalid(format!("refresh takes a second or more, or '{MANUAL}'")))
        }
        interval => Ok(interval),
    }
}

/// Sets the options of a refreshed view.
pub(crate) fn set_options(table: &mut TableDefinition, options: &Options) -> Result<()> {
    for (name, value) in options {
        match (&**name, &mut table.materializes) {
            ("refresh", Some(view)) => view.interval = interval(value)?,
            _ if OPTIONS.contains(&&**name) => set_option(table, name, value)?,
            _ => return Err(unknown_option(name, &OPTIONS)),
        }
    }
    Ok(())
}

/// Creates a view under its stored name if it can be live, and otherwise only checks it.
pub(crate) async fn create(
    planner: &Planner,
    work: &mut Transaction,
    name: &str,
    create: &CreateMaterialized,
) -> Result<Created> {
    if create.query.len() > QUERY_BYTES_MAX {
        return Err(Error::past_limit("a materialized view's query is past the limit of 64 KiB"));
    }
    make_room(&planner.names.access, work, name)?;
    work.claim_live_view(name)?;
    let query = checked_query(planner, name, (&create.query, create.start))?;
    let refresh =
        create.options.iter().find(|it| it.0 == "refresh").map(|it| interval(&it.1)).transpose()?;
    let reason = match (decide(planner, name, &query)?, create.options.first()) {
        (Err(reason), _) => reason,
        _ if refresh.is_some() => "it has the option refresh".to_owned(),
        (_, Some((option, _))) if OPTIONS.contains(&&**option) => {
            return Err(Error::invalid(format!(
                "a live view takes no {option}; add refresh = '{MANUAL}' to store the view instead"
            )));
        }
        (_, Some((option, _))) => return Err(unknown_option(option, &OPTIONS)),
        (Ok((table, view)), None) => {
            let mut definition = table.schema().definition().clone();
            let created = match view.has_rollup {
                true => Created::Live(table.name().to_owned()),
                false => Created::Unstored,
            };
            definition.views.push(view);
            return work.alter_table(&table, definition).await.map(|()| created);
        }
    };
    let (zone, refreshed_at) = (
        planner.context.zone.name().to_owned(),
        (!create.is_without_rows).then(|| planner.now().instant),
    );
    Ok(Created::Refreshed(Materialization {
        query,
        zone,
        reason,
        interval: refresh.flatten(),
        refreshed_at,
        read_from: Vec::new(),
        error: None,
        refreshes: 0,
    }))
}

/// Applies the edits of ALTER MATERIALIZED VIEW. `table` is `None` for a live view.
pub(crate) async fn alter(
    work: &mut Transaction,
    name: &str,
    table: Option<&std::sync::Arc<Table>>,
    edits: &[Edit],
) -> Result<()> {
    let refusal = |cause: &str| {
        Err(SqlState::WrongObjectType
            .error(format!("{name:?} is {cause}; drop it, and create it again")))
    };
    let Some(table) = table else {
        return refusal("a live materialized view, which takes only RENAME TO and SET SCHEMA");
    };
    let mut definition = table.schema().definition().clone();
    for edit in edits {
        match edit {
            Edit::Set(options) if options.iter().all(|it| it.0 != "shards") => {
                set_options(&mut definition, options)?
            }
            Edit::Set(_) => {
                return Err(Error::invalid("shards must be set in an ALTER TABLE of its own"));
            }
            _ => return refusal("a materialized view, whose columns cannot be altered"),
        }
    }
    work.alter_table(table, definition).await
}
