//! The schema `system`.

mod backups;
mod logs;
mod mirrors;
mod nodes;
mod queries;
mod replications;
mod sinks;
mod sources;
mod tables;
mod users;
mod views;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::PartitionStream;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use keelstore_core::ColumnType::{BigInt, Boolean, Int, Json, Text, TimestampTz};
use keelstore_core::{Result, TableId, Value};
use keelstore_engine::{Engine, Names};

pub(crate) use nodes::{CHECK_COLUMNS, REBALANCE_COLUMNS, check, rebalance};
pub(crate) use queries::cancel;

use crate::client::{Access, Client};
use crate::common::action::Action;
use crate::common::error::{from_datafusion, to_datafusion};
use crate::common::rows::{self, Columns, text};
use crate::logs::{AuditEntry, Entry, QueryEntry};
use logs::LogTable;

const HIDDEN_ERROR: &str = "it has an error, which only a role that reads all rows can see";

type Page = Vec<Vec<Value<'static>>>;
type Pages = BoxStream<'static, Result<Page>>;

#[derive(Debug)]
struct Definition {
    name: &'static str,
    columns: &'static Columns,
    needs: Action,
    /// The column that names each row's table. A role sees the rows of the tables on which it has some privilege.
    table: Option<&'static str>,
    read: fn(Arc<Client>, Arc<Names>) -> Pages,
}

static DEFINITIONS: [Definition; 17] = [
    Definition {
        name: "tables",
        columns: &[
            ("name", Text),
            ("position", BigInt),
            ("horizon", BigInt),
            ("rows", BigInt),
            ("bytes", BigInt),
            ("index_bytes", BigInt),
            ("events", BigInt),
            ("dropped_events", BigInt),
            ("truncated_at", BigInt),
            ("error", Text),
            ("history_since", TimestampTz),
            ("history_bytes", BigInt),
        ],
        needs: Action::Query,
        table: Some("name"),
        read: |_, names| stream::iter(tables::all(&names)).then(tables::table_row).boxed(),
    },
    Definition {
        name: "dropped_tables",
        columns: &[("name", Text), ("dropped_at", TimestampTz), ("kept_until", TimestampTz)],
        needs: Action::Query,
        table: None,
        read: |client, _| stream::iter([Ok(tables::dropped_rows(&client))]).boxed(),
    },
    Definition {
        name: "backups",
        columns: backups::COLUMNS,
        needs: Action::ShowBackups,
        table: None,
        read: |client, _| stream::iter([Ok(backups::rows(&client.engine))]).boxed(),
    },
    Definition {
        name: "columns",
        columns: &[
            ("table_name", Text),
            ("name", Text),
            ("position", Int),
            ("type", Text),
            ("is_key", Boolean),
            ("is_version", Boolean),
            ("nullable", Boolean),
            ("merge", Text),
            ("default", Text),
        ],
        needs: Action::Query,
        table: Some("table_name"),
        read: |_, names| {
            stream::iter(tables::all(&names))
                .map(move |table| tables::column_rows(&names, table))
                .boxed()
        },
    },
    Definition {
        name: "segments",
        columns: &[
            ("table_name", Text),
            ("shard", Int),
            ("path", Text),
            ("rows", BigInt),
            ("live_rows", BigInt),
            ("bytes", BigInt),
        ],
        needs: Action::Query,
        table: Some("table_name"),
        read: |_, names| stream::iter(tables::all(&names)).then(tables::segment_rows).boxed(),
    },
    Definition {
        name: "materialized_views",
        columns: views::COLUMNS,
        needs: Action::Query,
        table: Some("name"),
        read: |_, names| views::rows(names),
    },
    Definition {
        name: "sources",
        columns: &[
            ("name", Text),
            ("table_name", Text),
            ("partition", Int),
            ("state", Text),
            ("next_offset", BigInt),
            ("lag", BigInt),
            ("unknown_fields", Json),
            ("error", Text),
            ("node", Text),
            ("topic", Text),
        ],
        needs: Action::Query,
        table: Some("table_name"),
        read: |client, _| {
            stream::once(async move {
                let (all, sees_records) =
                    (client.engine.sources().await?, client.may(Action::ReadRejects));
                Ok(all.iter().flat_map(|source| sources::rows(source, sees_records)).collect())
            })
            .boxed()
        },
    },
    Definition {
        name: "rejects",
        columns: &[
            ("table_name", Text),
            ("origin", Text),
            ("at", TimestampTz),
            ("error", Text),
            ("record", Text),
        ],
        needs: Action::ReadRejects,
        table: None,
        read: |client, _| {
            stream::try_unfold(0, move |after| reject_rows(client.engine.clone(), after)).boxed()
        },
    },
    Definition {
        name: "nodes",
        columns: &[
            ("name", Text),
            ("state", Text),
            ("version", Text),
            ("address", Text),
            ("replicas", BigInt),
            ("newest_format", BigInt),
            ("write_format", BigInt),
        ],
        needs: Action::Query,
        table: None,
        read: |client, _| {
            let rows = stream::once(nodes::node_rows(client.engine.clone()));
            rows.take(client.may(Action::ReadMetrics).into()).boxed()
        },
    },
    Definition {
        name: "replicas",
        columns: &[
            ("table_name", Text),
            ("shard", Int),
            ("node", Text),
            ("state", Text),
            ("position", BigInt),
            ("leaving", Boolean),
            ("error", Text),
        ],
        needs: Action::Query,
        table: Some("table_name"),
        read: |client, _| stream::once(nodes::replica_rows(client.engine.clone())).boxed(),
    },
    Definition {
        name: "replications",
        columns: replications::COLUMNS,
        needs: Action::Query,
        table: Some("table_name"),
        read: |client, _| stream::once(replications::rows(client.engine.clone())).boxed(),
    },
    Definition {
        name: "mirrors",
        columns: mirrors::COLUMNS,
        needs: Action::Query,
        table: None,
        read: |client, _| stream::once(mirrors::rows(client)).boxed(),
    },
    Definition {
        name: "mirror_tables",
        columns: mirrors::TABLE_COLUMNS,
        needs: Action::Query,
        table: Some("table_name"),
        read: |client, _| stream::once(mirrors::table_rows(client.engine.clone())).boxed(),
    },
    Definition {
        name: "sinks",
        columns: sinks::COLUMNS,
        needs: Action::Query,
        table: Some("table_name"),
        read: |client, _| stream::once(sinks::rows(client.engine.clone())).boxed(),
    },
    Definition {
        name: "queries",
        columns: queries::COLUMNS,
        needs: Action::Query,
        table: None,
        read: |client, _| stream::once(queries::rows(client)).boxed(),
    },
    Definition {
        name: "tokens",
        columns: users::TOKEN_COLUMNS,
        needs: Action::Query,
        table: None,
        read: |client, _| stream::iter([Ok(users::token_rows(&client))]).boxed(),
    },
    Definition {
        name: "users",
        columns: users::COLUMNS,
        needs: Action::ReadUsers,
        table: None,
        read: |client, _| stream::iter([Ok(users::rows(&client))]).boxed(),
    },
];

/// Lists the system tables that the client may read, each with its columns.
pub(crate) fn list(client: &Client) -> impl Iterator<Item = (&'static str, SchemaRef)> {
    let logs = [
        (QueryEntry::LOG, QueryEntry::COLUMNS, Action::Query),
        (AuditEntry::LOG, AuditEntry::COLUMNS, Action::ReadAuditLog),
    ];
    let all = DEFINITIONS.iter().map(|it| (it.name, it.columns, it.needs)).chain(logs);
    all.filter(|it| client.may(it.2)).map(|(name, columns, _)| (name, rows::schema(columns)))
}

fn table_names(engine: &Engine) -> BTreeMap<TableId, Value<'static>> {
    tables::all(&engine.names()).iter().map(|table| (table.id(), text(table.name()))).collect()
}

/// Leaves out the rows of other roles' tables. An error may quote a value, so it takes the right to read all rows.
fn visible(definition: &Definition, access: &Access, mut page: Page) -> Page {
    let place = |name| definition.columns.iter().position(|it| it.0 == name);
    let Some(table) = definition.table.and_then(place).filter(|_| !access.rights.is_admin()) else {
        return page;
    };
    page.retain_mut(|row| {
        let Value::Text(name) = row[table].clone() else { return access.rights.role.is_some() };
        for error in ["error", "resync_cause"].into_iter().filter_map(place) {
            if row[error] != Value::Null && !access.sees_all_of(&name) {
                row[error] = text(HIDDEN_ERROR);
            }
        }
        access.can_see(&name)
    });
    page
}

async fn reject_rows(engine: Arc<Engine>, after: u64) -> Result<Option<(Page, u64)>> {
    let rejects = engine.rejects(after).await?;
    let Some(&(last, ..)) = rejects.last() else { return Ok(None) };
    let names = table_names(&engine);
    let rows = rejects.into_iter().filter_map(|(_, table, reject)| {
        let at = Value::Integer(reject.at.0);
        Some(vec![
            names.get(&table)?.clone(),
            text(reject.origin),
            at,
            text(reject.error),
            text(reject.record),
        ])
    });
    Ok(Some((rows.collect(), last)))
}

/// Opens the system table `name`, or returns `None` if there is no such table.
pub(crate) fn table(
    client: &Arc<Client>,
    names: &Arc<Names>,
    name: &str,
) -> Result<Option<Arc<dyn TableProvider>>> {
    let logs = &client.shared.logs;
    if name == QueryEntry::LOG {
        let user = (!client.may(Action::SeeOthersQueries)).then(|| client.user_id().unwrap_or(0));
        return Ok(Some(LogTable::open(&logs.queries, user)));
    } else if name == AuditEntry::LOG {
        return client
            .authorize(Action::ReadAuditLog)
            .map(|()| Some(LogTable::open(&logs.audit, None)));
    }
    let Some(definition) = DEFINITIONS.iter().find(|definition| definition.name == name) else {
        return Ok(None);
    };
    client.authorize(definition.needs)?;
    let schema = rows::schema(definition.columns);
    let reader =
        Reader { client: client.clone(), names: names.clone(), definition, schema: schema.clone() };
    Ok(Some(Arc::new(
        StreamingTable::try_new(schema, vec![Arc::new(reader)]).map_err(from_datafusion)?,
    )))
}

struct Reader {
    client: Arc<Client>,
    names: Arc<Names>,
    definition: &'static Definition,
    schema: SchemaRef,
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.definition.name)
    }
}

impl PartitionStream for Reader {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let (definition, access) = (self.definition, self.client.access(self.names.clone()));
        let pages = (definition.read)(self.client.clone(), self.names.clone());
        let batches = pages
            .map(move |page| rows::batch(definition.columns, &visible(definition, &access, page?)));
        Box::pin(RecordBatchStreamAdapter::new(self.schema.clone(), batches.map_err(to_datafusion)))
    }
}
