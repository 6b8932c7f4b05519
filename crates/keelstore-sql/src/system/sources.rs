//! `system.sources`

use keelstore_catalog::SourceState;
use keelstore_core::Value;
use keelstore_engine::{PartitionStatus, SourceStatus};

use super::Page;
use crate::common::rows::text;

const HIDDEN: &str =
    "the source has stopped; the cause may quote a record, so only an admin sees it";

/// `sees_records` says that the client may read rejected records.
pub(super) fn rows(source: &SourceStatus, sees_records: bool) -> Page {
    let (state, error) = match &source.state {
        SourceState::Running => ("running", source.outage.as_deref()),
        SourceState::Paused => ("paused", None),
        SourceState::Finished => ("finished", None),
        SourceState::Failed(cause) => ("failed", Some(if sees_records { cause } else { HIDDEN })),
    };
    let unknown = Some(&source.unknown_fields).filter(|fields| !fields.is_empty());
    let number = |number: Option<i64>| number.map_or(Value::Null, Value::Integer);
    // A source has no partitions until its broker has answered. It is then shown as one row with a
    // NULL partition.
    let partitions =
        source.partitions.iter().map(Some).chain(source.partitions.is_empty().then_some(None));
    let row = |partition: Option<&PartitionStatus>| {
        vec![
            text(&source.name),
            text(&source.table),
            number(partition.and_then(|status| status.partition).map(i64::from)),
            text(state),
            number(partition.map(|status| status.next_offset)),
            number(partition.and_then(|status| status.lag)),
            unknown.map_or(Value::Null, |fields| text(serde_json::json!(fields))),
            error.map_or(Value::Null, text),
            source.node.as_ref().map_or(Value::Null, text),
            partition.and_then(|status| status.topic.as_ref()).map_or(Value::Null, text),
        ]
    };
    partitions.map(row).collect()
}
