//! The stored forms of views, and of the other objects that are not tables.

use std::collections::BTreeMap;

use keelstore_core::{Micros, Result, Sequence, TableId};
use serde::{Deserialize, Serialize};

use super::record::Record;
use crate::model::{BackupRecord, Object, Privileges, SinkRecord, View};
use crate::record_enums;
use crate::record_structs;
use crate::version::FormatVersion;
use std::sync::Arc;
use std::time::Duration;

record_enums! {
    Object {
        Schema { comment: Option<String> = "comment" } = "schema" since V2 as "a schema",
        Enum { labels: Vec<String> = "labels", comment: Option<String> = "comment" } = "enum" since V2 as "an enum",
        Sequence(sequence: Sequence) = "sequence" since V2 as "a sequence",
        Backup(backup: BackupRecord) = "backup" since V2 as "a backup's schedule",
        Sink(sink: Box<SinkRecord>) = "sink" since V2 as "a sink",
        Privileges(privileges: Arc<Privileges>) = "privileges" since V2 as "an owner or a privilege",
    }
}

record_structs! {
    BackupRecord {
        table: Option<TableId> = "table",
        schedule: Option<Duration> = "schedule",
        last_at: Micros = "last_at",
        error: Option<String> = "error",
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum StoredView {
    /// Format 1 has only the query.
    Query(String),
    Whole {
        query: String,
        id: u64,
        first_read: Vec<u64>,
        comments: BTreeMap<String, String>,
    },
}

impl Record for View {
    type Stored = StoredView;

    fn to_stored(&self, version: FormatVersion) -> Result<StoredView> {
        let Self { query, id, first_read, comments } = self.clone();
        if !comments.is_empty() {
            version.require(FormatVersion::V2, "a comment")?;
        }
        Ok(match version {
            FormatVersion::V1 => StoredView::Query(query),
            _ => StoredView::Whole { query, id, first_read, comments },
        })
    }

    fn from_stored(stored: StoredView) -> Result<Self> {
        Ok(match stored {
            StoredView::Query(query) => Self { query, ..Self::default() },
            StoredView::Whole { query, id, first_read, comments } => {
                Self { query, id, first_read, comments }
            }
        })
    }
}
