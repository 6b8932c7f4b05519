//! A table's definition, and the checked form of it that the rest of the code works with.

mod alter;
mod check;
mod index;
mod mirrored;
mod row_security;
mod view;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;
use std::sync::Mutex;
use std::time::Duration;

use arrow::array::ArrayRef;

use crate::{
    ColumnId, ColumnType, MICROS_PER_DAY, Micros, Modifier, PartitionBy, Result, Value, encoding,
};
pub use index::{IndexDefinition, IndexExpression, IndexExpressions, IndexPart, IndexSource};
pub use mirrored::{Mirrored, MirroredState};
pub use row_security::{Command, Condition, Policy, RowSecurity};
pub use view::{JoinedTable, LiveView, Materialization};

/// The name of the column that has row ids, in stored chunks and in `changes`.
pub const ROW_ID: &str = "_row_id";

/// The names of the columns that inputs, transforms, previews and `changes` add to a table's own.
pub const RESERVED_NAMES: [&str; 9] = [
    "_op",
    "_key",
    "_timestamp",
    "_partition",
    "_offset",
    "_position",
    "_origin",
    "_error",
    ROW_ID,
];

/// What a later event does to the row that its key already has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Upsert {
    /// There is no key: every event is another row.
    None,
    Full,
    Partial,
    First,
}

/// What a partial table does with an event whose version is below the row's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Late {
    Merge,
    Drop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MergeRule {
    LastNonNull,
    Last,
    First,
    Sum,
    Min,
    Max,
    Union,
    Append,
    Hll,
}

impl MergeRule {
    pub const ALL: [Self; 9] = [
        Self::LastNonNull,
        Self::Last,
        Self::First,
        Self::Sum,
        Self::Min,
        Self::Max,
        Self::Union,
        Self::Append,
        Self::Hll,
    ];

    pub fn counts_repeats(self) -> bool {
        matches!(self, Self::Sum | Self::Append)
    }
}

impl fmt::Display for MergeRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::LastNonNull => "LAST_NON_NULL",
            Self::Last => "LAST",
            Self::First => "FIRST",
            Self::Sum => "SUM",
            Self::Min => "MIN",
            Self::Max => "MAX",
            Self::Union => "UNION",
            Self::Append => "APPEND",
            Self::Hll => "HLL",
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ColumnDefault {
    Constant(Value<'static>),
    /// The time of the write.
    Now,
    /// The next value of the column's own sequence.
    Serial(Sequence),
    /// The text of any other SQL expression, such as `gen_random_uuid()`.
    Expression(String),
}

/// How a serial column counts. The catalog has the counter itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequence {
    pub start: i64,
    pub increment: i64,
    /// `None` for a column that was declared as SERIAL.
    pub identity: Option<Identity>,
}

impl Default for Sequence {
    fn default() -> Self {
        Self { start: 1, increment: 1, identity: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    Always,
    ByDefault,
}

/// A constraint that was declared NOT ENFORCED. It is only a note for the table's readers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Constraint {
    pub name: String,
    /// As it was written, such as `UNIQUE (email)`.
    pub text: String,
}

/// The value of `DEFAULT now()` for one write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WriteTime {
    pub instant: Micros,
    /// The writer's time zone, in seconds east of Greenwich. A TIMESTAMP or DATE column gets the
    /// local time.
    pub utc_offset_seconds: i32,
}

impl WriteTime {
    pub fn utc(instant: Micros) -> Self {
        Self { instant, utc_offset_seconds: 0 }
    }

    fn local(self) -> i64 {
        self.instant.0 + i64::from(self.utc_offset_seconds) * 1_000_000
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub id: ColumnId,
    pub name: String,
    pub ty: ColumnType,
    pub not_null: bool,
    pub default: Option<ColumnDefault>,
    /// The merge rule as declared. [`Schema::rule`] returns the effective rule.
    pub merge: Option<MergeRule>,
    /// If the column was added later, the value that it has in the rows that already existed.
    pub earlier: Option<Value<'static>>,
    /// Whether a source added the column and chose its type. Sources may widen such a column.
    pub is_inferred: bool,
    pub modifier: Option<Modifier>,
    pub comment: Option<String>,
}

impl Column {
    pub fn new(id: ColumnId, name: impl Into<String>, ty: ColumnType) -> Self {
        Self {
            id,
            name: name.into(),
            ty,
            not_null: false,
            default: None,
            merge: None,
            earlier: None,
            is_inferred: false,
            modifier: None,
            comment: None,
        }
    }

    pub fn sequence(&self) -> Option<Sequence> {
        if let Some(ColumnDefault::Serial(sequence)) = self.default { Some(sequence) } else { None }
    }

    /// Whether the writer must compute the default. The applier cannot, since a table is a pure
    /// function of its log.
    pub fn is_generated(&self) -> bool {
        matches!(self.default, Some(ColumnDefault::Serial(_) | ColumnDefault::Expression(_)))
    }

    /// Returns the column's value when a write at `now` omits it.
    pub fn default_value(&self, now: WriteTime) -> Value<'static> {
        let rounded = |micros| {
            let rounded =
                self.modifier.as_ref().and_then(|it| it.apply(Value::Integer(micros)).ok());
            rounded.unwrap_or(Value::Integer(micros))
        };
        match (&self.default, &self.ty) {
            (None | Some(ColumnDefault::Serial(_) | ColumnDefault::Expression(_)), _) => {
                Value::Null
            }
            (Some(ColumnDefault::Constant(value)), _) => value.clone(),
            (Some(ColumnDefault::Now), ColumnType::Date) => {
                Value::Integer(now.local().div_euclid(MICROS_PER_DAY))
            }
            (Some(ColumnDefault::Now), ColumnType::Timestamp) => rounded(now.local()),
            (Some(ColumnDefault::Now), _) => rounded(now.instant.0),
        }
    }

    /// Applies the column's modifier, if it has one.
    pub(crate) fn modified(&self, values: &ArrayRef) -> (ArrayRef, Vec<crate::Violation>) {
        let apply = |modifier: &crate::Modifier| modifier.applied_to(&self.name, &self.ty, values);
        self.modifier.as_ref().map_or_else(|| (values.clone(), Vec::new()), apply)
    }

    /// The column's name in stored data. Renaming the column does not change it.
    pub(crate) fn stored_name(&self) -> String {
        format!("c{}", self.id)
    }
}

/// A table as it was declared. This is what the catalog stores.
#[derive(Clone, Debug, PartialEq)]
pub struct TableDefinition {
    pub columns: Vec<Column>,
    pub key: Vec<ColumnId>,
    pub version: Option<ColumnId>,
    pub upsert: Upsert,
    pub late: Late,
    /// The number of shards that the table was created with.
    pub shards: u32,
    /// The number of replicas of each shard, each on a different node.
    pub replicas: u32,
    pub tombstone_ttl: Duration,
    /// The key's columns may be NULL, and one NULL equals another.
    pub nulls_not_distinct: bool,
    pub partition_by: Option<PartitionBy>,
    pub sort_by: Vec<ColumnId>,
    pub retention: Option<Duration>,
    /// How far back the table can be read.
    pub history: Duration,
    /// The table accepts no writes, and nothing in it expires.
    pub read_only: bool,
    /// The number of times that the table has been altered.
    pub revision: u64,
    /// An upper bound on the ids of dropped columns, so that those ids are not reused.
    pub dropped_id_max: ColumnId,
    /// The names that columns had before they were dropped or renamed. No source adds one again.
    pub former_names: BTreeMap<String, ColumnId>,
    /// Whether `former_names` goes back to the table's creation. Format 1 did not record them.
    pub knows_former_names: bool,
    pub comment: Option<String>,
    pub constraints: Vec<Constraint>,
    pub indexes: Vec<IndexDefinition>,
    pub views: Vec<LiveView>,
    pub materializes: Option<Materialization>,
    pub mirrored: Option<Mirrored>,
    pub row_security: RowSecurity,
}

impl TableDefinition {
    /// The history of a table that a user creates.
    pub const DEFAULT_HISTORY: Duration = Duration::from_hours(24);

    /// Returns a definition with no key and no history, and with every other option at its default.
    pub fn new(columns: Vec<Column>) -> Self {
        Self {
            columns,
            key: Vec::new(),
            version: None,
            upsert: Upsert::None,
            late: Late::Merge,
            shards: 4,
            replicas: 1,
            tombstone_ttl: Duration::from_hours(7 * 24),
            nulls_not_distinct: false,
            partition_by: None,
            sort_by: Vec::new(),
            retention: None,
            history: Duration::ZERO,
            read_only: false,
            revision: 0,
            dropped_id_max: ColumnId(0),
            former_names: BTreeMap::new(),
            knows_former_names: true,
            comment: None,
            constraints: Vec::new(),
            indexes: Vec::new(),
            views: Vec::new(),
            materializes: None,
            mirrored: None,
            row_security: RowSecurity::default(),
        }
    }
}

/// A definition that has passed every check. Columns are addressed by their index.
pub struct Schema {
    definition: TableDefinition,
    key_columns: Vec<usize>,
    version_column: Option<usize>,
    time_column: Option<usize>,
    sort_columns: Vec<usize>,
    /// For each added column, the longest array of its `earlier` value built so far. Chunks share
    /// slices of it.
    earlier: Mutex<BTreeMap<usize, ArrayRef>>,
    /// The columns whose merge rule is `LAST`, `LAST_NON_NULL` or `FIRST`.
    columns_by_age: Vec<usize>,
    fixed_row_bytes: u64,
    index_fingerprints: Vec<u64>,
    view_fingerprints: Vec<u64>,
}

impl Schema {
    pub fn new(definition: TableDefinition) -> Result<Self> {
        let index = |id: &ColumnId| {
            let found = definition.columns.iter().position(|column| column.id == *id);
            found.ok_or_else(|| crate::Error::invalid(format!("no column has the id {id}")))
        };
        let mut schema = Self {
            key_columns: definition.key.iter().map(index).collect::<Result<_>>()?,
            version_column: definition.version.as_ref().map(index).transpose()?,
            time_column: definition.partition_by.map(|by| index(&by.column)).transpose()?,
            sort_columns: definition.sort_by.iter().map(index).collect::<Result<_>>()?,
            earlier: Mutex::default(),
            columns_by_age: Vec::new(),
            fixed_row_bytes: 0,
            index_fingerprints: definition.fingerprints()?,
            view_fingerprints: definition.view_fingerprints()?,
            definition,
        };
        check::check(&schema)?;
        let by_age = [MergeRule::Last, MergeRule::LastNonNull, MergeRule::First];
        schema.columns_by_age = (0..schema.columns.len())
            .filter(|&c| !schema.identifies(c) && by_age.contains(&schema.rule(c)))
            .collect();
        let widths =
            schema.columns.iter().map(|column| column.ty.arrow().primitive_width().unwrap_or(16));
        // A row also stores its cell versions (8 bytes each), position and ordinal (12 bytes).
        schema.fixed_row_bytes =
            (widths.sum::<usize>() + 8 * schema.versioned_columns().len() + 12) as u64;
        Ok(schema)
    }

    pub fn definition(&self) -> &TableDefinition {
        &self.definition
    }

    pub fn key_columns(&self) -> &[usize] {
        &self.key_columns
    }

    pub fn version_column(&self) -> Option<usize> {
        self.version_column
    }

    /// Returns the index of the `partition_by` column.
    pub fn time_column(&self) -> Option<usize> {
        self.time_column
    }

    pub fn sort_columns(&self) -> &[usize] {
        &self.sort_columns
    }

    /// Returns the retention cut-off as of `now`, or `None` if the table has no retention.
    pub fn cut_off(&self, now: Micros) -> Option<Micros> {
        Some(self.partition_by?.grain.start(now.before(self.retention?)))
    }

    pub fn is_keyed(&self) -> bool {
        !self.key_columns.is_empty()
    }

    /// Whether the column is in the key or is the version. Such columns identify an event and are
    /// never merged.
    pub fn identifies(&self, column: usize) -> bool {
        self.key_columns.contains(&column) || self.version_column == Some(column)
    }

    /// Whether applying an event twice has a different result from applying it once.
    pub fn counts_repeats(&self) -> bool {
        let adds = |column: &Column| column.merge.is_some_and(MergeRule::counts_repeats);
        !self.is_keyed() || self.columns.iter().any(adds)
    }

    /// Whether a stored row can depend on when its event was written.
    pub fn has_default_now(&self) -> bool {
        self.columns.iter().any(|column| column.default == Some(ColumnDefault::Now))
    }

    /// Reduces the bit width of an integer column. Key and version columns must stay plain, so they
    /// are returned unchanged.
    pub(crate) fn reduce_bit_width(&self, column: usize, array: ArrayRef) -> ArrayRef {
        if self.identifies(column) { array } else { encoding::reduce_bit_width(array) }
    }

    /// Returns the column's effective merge rule. Tables that are not `partial` use `LAST`: each
    /// event starts a fresh row there, and `LAST` stores its values unchanged.
    pub fn rule(&self, column: usize) -> MergeRule {
        match self.upsert {
            Upsert::Partial => self.columns[column].merge.unwrap_or(MergeRule::LastNonNull),
            _ => MergeRule::Last,
        }
    }

    /// The memory that a stored row takes besides its long values, if nothing is dictionary-encoded
    /// or shared.
    pub fn fixed_row_bytes(&self) -> u64 {
        self.fixed_row_bytes
    }

    /// For each index, what identifies its entries in a segment.
    pub fn index_fingerprints(&self) -> &[u64] {
        &self.index_fingerprints
    }

    /// The live views that have a rollup: the place of each among the views, and its fingerprint.
    pub fn rollups(&self) -> impl Iterator<Item = (usize, u64)> {
        self.view_fingerprints
            .iter()
            .copied()
            .enumerate()
            .filter(|(nth, _)| self.views[*nth].has_rollup)
    }

    pub fn view_fingerprint(&self, view: usize) -> u64 {
        self.view_fingerprints[view]
    }

    pub fn column_named(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub(crate) fn columns_by_age(&self) -> &[usize] {
        &self.columns_by_age
    }

    /// The columns whose cells remember the version that set them.
    pub(crate) fn versioned_columns(&self) -> &[usize] {
        let merges_late = self.upsert == Upsert::Partial && self.late == Late::Merge;
        if merges_late && self.version.is_some() { &self.columns_by_age } else { &[] }
    }

    /// This column's place among those that have cell versions.
    pub(crate) fn cell_versions_of(&self, column: usize) -> Option<usize> {
        self.versioned_columns().binary_search(&column).ok()
    }
}

impl fmt::Debug for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.definition.fmt(f)
    }
}

/// Compares only the revisions, so both schemas must belong to one history of the same table.
impl PartialEq for Schema {
    fn eq(&self, other: &Self) -> bool {
        self.revision == other.revision
    }
}

impl Deref for Schema {
    type Target = TableDefinition;

    fn deref(&self) -> &TableDefinition {
        &self.definition
    }
}
