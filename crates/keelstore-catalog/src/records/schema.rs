//! The stored forms of schemas, types and values.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use keelstore_core::{
    Column, ColumnDefault, ColumnId, ColumnType, Constraint, EnumType, Grain, Identity,
    IndexDefinition, IndexExpression, IndexPart, IndexSource, JoinedTable, Late, LiveView,
    Materialization, MergeRule, Micros, Mirrored, MirroredState, Modifier, PartitionBy, Result,
    RowSecurity, Schema, Sequence, TableDefinition, Upsert, Value,
};

use super::record::{Record, is_default};
use crate::version::FormatVersion;
use crate::{record_enums, record_structs};

record_structs! {
    TableDefinition {
        columns: Vec<Column> = "columns",
        key: Vec<ColumnId> = "key",
        version: Option<ColumnId> = "version",
        upsert: Upsert = "upsert",
        late: Late = "late",
        shards: u32 = "shards",
        replicas: u32 = "replicas",
        tombstone_ttl: Duration = "tombstone_ttl",
        nulls_not_distinct: bool = "nulls_not_distinct",
        partition_by: Option<PartitionBy> = "partition_by",
        sort_by: Vec<ColumnId> = "sort_by",
        retention: Option<Duration> = "retention",
        #[serde(default, skip_serializing_if = "is_default")]
        history: Duration = "history" since V2 as "history",
        read_only: bool = "read_only",
        revision: u64 = "revision",
        dropped_id_max: ColumnId = "dropped_id_max",
        // A node of format 1 drops these two, which is safe: the names then count as unknown.
        #[serde(default, skip_serializing_if = "is_default")]
        former_names: BTreeMap<String, ColumnId> = "former_names",
        #[serde(default, skip_serializing_if = "is_default")]
        knows_former_names: bool = "knows_former_names",
        #[serde(default, skip_serializing_if = "is_default")]
        comment: Option<String> = "comment" since V2 as "a comment",
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        constraints: Vec<Constraint> = "constraints" since V2 as "a constraint that is NOT ENFORCED",
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        indexes: Vec<IndexDefinition> = "indexes" since V2 as "an index",
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        views: Vec<LiveView> = "views" since V2 as "a materialized view",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        materializes: Option<Materialization> = "materializes" since V2 as "a materialized view",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        mirrored: Option<Mirrored> = "mirrored" since V2 as "a mirror",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        row_security: RowSecurity = "row_security" since V2 as "row-level security",
    }
    Mirrored {
        mirror: String = "mirror",
        state: MirroredState = "state",
        is_complete: bool = "is_complete",
    }
    LiveView {
        name: String = "name",
        query: String = "query",
        zone: String = "zone",
        place: u32 = "place",
        table_name: String = "table_name",
        table_span: Range<u64> = "table_span",
        implied_alias: Option<String> = "implied_alias",
        inputs: Vec<(String, ColumnId)> = "inputs",
        joined: Vec<JoinedTable> = "joined",
        has_rollup: bool = "has_rollup",
        comments: BTreeMap<String, String> = "comments",
    }
    JoinedTable {
        columns: Vec<Column> = "columns",
        key: Vec<ColumnId> = "key",
    }
    Materialization {
        query: String = "query",
        zone: String = "zone",
        reason: String = "reason",
        interval: Option<Duration> = "interval",
        refreshed_at: Option<Micros> = "refreshed_at",
        read_from: Vec<Option<String>> = "read_from",
        error: Option<String> = "error",
        refreshes: u64 = "refreshes",
    }
    IndexDefinition {
        name: String = "name",
        parts: Vec<IndexPart> = "parts",
        is_of_elements: bool = "is_of_elements",
    }
    IndexPart {
        source: IndexSource = "source",
        is_descending: bool = "is_descending",
        has_nulls_first: bool = "has_nulls_first",
    }
    IndexExpression {
        text: String = "text",
        inputs: Vec<(String, ColumnId)> = "inputs",
    }

    Column {
        id: ColumnId = "id",
        name: String = "name",
        ty: ColumnType = "type",
        not_null: bool = "not_null",
        default: Option<ColumnDefault> = "default",
        merge: Option<MergeRule> = "merge",
        earlier: Option<Value<'static>> = "earlier",
        #[serde(default, skip_serializing_if = "is_default")]
        is_inferred: bool = "is_inferred",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        modifier: Option<Modifier> = "modifier" since V2 as "an enum, or a type with a length or a precision",
        #[serde(default, skip_serializing_if = "is_default")]
        comment: Option<String> = "comment" since V2 as "a comment",
    }
    Constraint {
        name: String = "name",
        text: String = "text",
    }
    EnumType {
        name: String = "name",
        labels: Vec<String> = "labels",
    }
    Sequence {
        start: i64 = "start",
        increment: i64 = "increment",
        identity: Option<Identity> = "identity",
    }

    PartitionBy {
        grain: Grain = "grain",
        column: ColumnId = "column",
    }
}

record_enums! {
    ColumnType {
        Boolean = "boolean",
        SmallInt = "small_int",
        Int = "int",
        BigInt = "big_int",
        Real = "real",
        Double = "double",
        Decimal { precision: u8 = "precision", scale: u8 = "scale" } = "decimal",
        Text = "text",
        Bytea = "bytea",
        Uuid = "uuid",
        Date = "date",
        Timestamp = "timestamp",
        TimestampTz = "timestamp_tz",
        Json = "json",
        Jsonb = "jsonb" since V2 as "the type JSONB",
        Numeric = "numeric" since V2 as "NUMERIC without a precision",
        Time = "time" since V2 as "the type TIME",
        Interval = "interval" since V2 as "the type INTERVAL",
        Array(element: Box<ColumnType>) = "array",
    }

    Value<'static> {
        Null = "null",
        Boolean(value: bool) = "boolean",
        Integer(value: i64) = "integer",
        Float(value: f64) = "float",
        Decimal(digits: i128) = "decimal",
        Text(text: Cow<'static, str>) = "text",
        Bytes(bytes: Cow<'static, [u8]>) = "bytes",
        List(items: Vec<Value<'static>>) = "list",
    }

    ColumnDefault {
        Constant(value: Value<'static>) = "constant",
        Now = "now",
        Serial(sequence: Sequence) = "serial" since V2 as "a serial or an identity column",
        Expression(text: String) = "expression" since V2 as "a DEFAULT that is not a constant",
    }
    MirroredState {
        Following = "following",
        Copying = "copying",
        Stopped = "stopped",
    }
    IndexSource {
        Column(id: ColumnId) = "column",
        Expression(expression: IndexExpression) = "expression",
    }
    Identity {
        Always = "always",
        ByDefault = "by_default",
    }
    Modifier {
        Varchar(length: u32) = "varchar",
        Char(length: u32) = "char",
        Precision(places: u8) = "precision",
        Enum(own: Arc<EnumType>) = "enum",
    }

    MergeRule {
        LastNonNull = "last_non_null",
        Last = "last",
        First = "first",
        Sum = "sum",
        Min = "min",
        Max = "max",
        Union = "union",
        Append = "append",
        Hll = "hll",
    }

    Upsert {
        None = "none",
        Full = "full",
        Partial = "partial",
        First = "first",
    }

    Late {
        Merge = "merge",
        Drop = "drop",
    }

    Grain {
        Hour = "hour",
        Day = "day",
        Month = "month",
        Year = "year",
    }
}

/// A schema is stored as its definition, and checked again whenever it is read.
impl Record for Schema {
    type Stored = <TableDefinition as Record>::Stored;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        if self.columns.iter().any(|column| column.name.starts_with('_')) {
            version.require(FormatVersion::V2, "a column name that starts with _")?;
        }
        self.definition().to_stored(version)
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        Self::new(TableDefinition::from_stored(stored)?)
    }
}
