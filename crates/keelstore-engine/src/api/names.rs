//! What exists under which name, at one moment. Each name is a [stored one](keelstore_catalog::stored_name).

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
use keelstore_catalog::{
    Definitions, Objects, SinkRecord, TableRecord, View, draft_owner, stored_name, temporary_owner,
};
use keelstore_core::{EnumType, Error, LiveView, Modifier, Result, Schema, SqlState, TableId};

use crate::read::TableHandle;
use crate::table::Table;

#[derive(Clone, Default)]
pub struct Names {
    pub tables: OrdMap<String, Arc<Table>>,
    /// The temporary tables of all connections.
    pub temporary: OrdMap<String, Arc<Table>>,
    /// The schemas of those `tables` that have a column of an enum.
    with_enums: OrdMap<String, Arc<Schema>>,
    /// Those `tables` that are refreshed views, or that have live ones.
    with_views: OrdMap<TableId, Arc<Table>>,
    /// The plain views and the live ones.
    pub views: BTreeMap<String, View>,
    pub live_views: BTreeMap<String, LiveViewOf>,
    pub objects: Objects,
    /// The enums that were created here, and those that came with a restored or a replicated table.
    pub enums: BTreeMap<String, Arc<EnumType>>,
    is_stopping: bool,
}

/// A live view, by its owner and its place among that table's views.
#[derive(Clone)]
pub struct LiveViewOf {
    pub table: Arc<Table>,
    pub nth: usize,
}

impl LiveViewOf {
    pub fn definition(&self) -> &LiveView {
        &self.table.schema.views[self.nth]
    }
}

fn enums_of(schema: &Schema) -> impl Iterator<Item = Arc<EnumType>> {
    schema.columns.iter().filter_map(|column| match &column.modifier {
        Some(Modifier::Enum(own)) => Some(own.clone()),
        _ => None,
    })
}

impl Names {
    /// Given that these are the names of `before`, returns those of `all`. Drafts have none.
    pub(super) fn changed(
        &self,
        before: &Definitions,
        all: &Definitions,
        handle: impl Fn(TableId) -> Arc<TableHandle>,
    ) -> Self {
        let (mut names, mut changed) = (self.clone(), all.tables.changed_since(&before.tables));
        changed.extend(
            before.replications.iter().chain(&all.replications).flat_map(|it| it.claimed()),
        );
        for TableRecord { id, name, .. } in changed.iter().filter_map(|&id| before.tables.get(id)) {
            names.tables.remove(name);
            names.temporary.remove(name);
            names.with_enums.remove(name);
            names.with_views.remove(id);
        }
        let records = changed.iter().filter_map(|&id| all.tables.get(id));
        for record in records.filter(|record| draft_owner(&record.name).is_none()) {
            let TableRecord { id, name, schema, .. } = record.clone();
            let replicated_by =
                all.replications.iter().find(|it| it.claims(id)).map(|it| it.name.clone());
            let table = Arc::new(Table {
                handle: handle(id),
                name,
                schema,
                replicated_by,
                is_being_refreshed: false,
                past: None,
            });
            if temporary_owner(&table.name).is_some() {
                names.temporary.insert(table.name.clone(), table);
                continue;
            }
            if enums_of(&table.schema).next().is_some() {
                names.with_enums.insert(table.name.clone(), table.schema.clone());
            }
            if !table.schema.views.is_empty() || table.schema.materializes.is_some() {
                names.with_views.insert(id, table.clone());
            }
            names.tables.insert(table.name.clone(), table);
        }
        let of_columns = names.with_enums.values().flat_map(|schema| enums_of(schema));
        names.enums =
            of_columns.chain(all.objects.enums()).map(|own| (own.name.clone(), own)).collect();
        (names.views, names.objects) = (all.views.clone(), all.objects.clone());
        names.name_live_views();
        names
    }

    /// A restored or a replicated table may bring a view whose name is taken. That view gets the table's name before its own.
    fn name_live_views(&mut self) {
        self.live_views.clear();
        for table in self.with_views.clone().values() {
            let (schema, own) = self.objects.split(&table.name);
            for (nth, view) in table.schema.views.iter().enumerate() {
                let mut name = view.name.clone();
                while self.has_relation(&name) {
                    name = stored_name(schema, &format!("{own}_{}", self.objects.split(&name).1));
                }
                let query = view.query_on(&table.schema, (schema, own), &table.name);
                self.views.insert(
                    name.clone(),
                    View { query, comments: view.comments.clone(), ..View::default() },
                );
                self.live_views.insert(name, LiveViewOf { table: table.clone(), nth });
            }
        }
    }

    /// Returns these names with other states of some of their tables.
    pub(super) fn with_tables(&self, tables: Vec<Table>) -> Self {
        let mut names = self.clone();
        names.views.retain(|name, _| !self.live_views.contains_key(name));
        for table in tables.into_iter().map(Arc::new) {
            names.with_views.insert(table.id(), table.clone());
            names.tables.insert(table.name.clone(), table);
        }
        names.name_live_views();
        names
    }

    /// The name of a sink's table or view, unless that is gone.
    pub fn source_of(&self, sink: &SinkRecord) -> Option<&String> {
        match sink.view {
            None => self.tables.iter().find(|it| it.1.id() == sink.table).map(|it| it.0),
            Some(_) => self
                .live_views
                .iter()
                .find(|it| it.1.table.id() == sink.table && sink.reads(it.1.definition()))
                .map(|it| it.0),
        }
    }

    pub fn refreshed_views(
        &self,
    ) -> impl Iterator<Item = (&Arc<Table>, &keelstore_core::Materialization)> {
        self.with_views
            .values()
            .filter_map(|table| Some((table, table.schema.materializes.as_ref()?)))
    }

    pub fn is_materialized(&self, name: &str) -> bool {
        self.live_views.contains_key(name)
            || self.tables.get(name).is_some_and(|it| it.schema.materializes.is_some())
    }

    pub(super) fn of_a_stopped_engine() -> Self {
        Self { is_stopping: true, ..Self::default() }
    }

    pub fn find_table(&self, name: &str) -> Option<&Arc<Table>> {
        self.tables.get(name).or_else(|| self.temporary.get(name))
    }

    /// Gives the columns of an old definition the labels that their enums have gained since.
    pub fn with_present_enums(
        &self,
        mut definition: keelstore_core::TableDefinition,
    ) -> keelstore_core::TableDefinition {
        for column in &mut definition.columns {
            if let Some(Modifier::Enum(own)) = &mut column.modifier
                && let Some(present) = self.enums.get(&own.name).filter(|it| own.leads_to(it))
            {
                *own = present.clone();
            }
        }
        definition
    }

    pub fn has_relation(&self, name: &str) -> bool {
        self.find_table(name).is_some() || self.views.contains_key(name)
    }

    pub fn table(&self, name: &str) -> Result<Arc<Table>> {
        match self.find_table(name) {
            Some(table) => Ok(table.clone()),
            None if self.is_stopping => Err(Error::unavailable("the server is stopping")),
            None if self.views.contains_key(name) => {
                Err(SqlState::WrongObjectType.error(format!("{name:?} is a view, not a table")))
            }
            None => Err(Error::not_found("table", name)),
        }
    }

    pub fn view(&self, name: &str) -> Result<&View> {
        match self.views.get(name) {
            Some(view) => Ok(view),
            None if self.has_relation(name) => {
                Err(SqlState::WrongObjectType.error(format!("{name:?} is a table, not a view")))
            }
            None => Err(Error::not_found("view", name)),
        }
    }
}
