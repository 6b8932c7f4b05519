//! What the catalog keeps of a source.

use std::collections::BTreeMap;

use keelstore_core::{Error, Micros, Result, SourceId, TableId};
use keelstore_formats::Conventions;

use super::source_definition::TopicAddress;
use super::source_definition::{Offsets, SourceDefinition};

#[derive(Clone, Debug)]
pub struct SourceRecord {
    pub id: SourceId,
    pub name: String,
    pub table: TableId,
    pub definition: SourceDefinition,
    pub state: SourceState,
    /// Raised by every change, which fences what was decoded before it.
    pub generation: u64,
}

/// How far a source has read.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceCursor {
    /// Counts the cursor's commits; each is conditional on the one before.
    pub sequence: u64,
    pub topic_id: Option<String>,
    pub offsets: Offsets,
    /// How many files the source has read to their ends. `file` is the one that it is reading.
    pub files: u64,
    pub file: Option<FileProgress>,
    /// How often each field that matches no column was ignored.
    pub unknown_fields: BTreeMap<String, u64>,
    /// The last record that was read from each partition.
    pub last_records: BTreeMap<i32, RecordMark>,
    /// The source has read every record that its topic had at this time.
    pub caught_up_at: Option<Micros>,
    pub conventions: Conventions,
    /// The latest modification time that any finished file had when it was read.
    pub newest_file: Option<Micros>,
    /// How often the source was made to forget its files.
    pub file_resets: u64,
    /// Where the source's last write of events left it, if it has moved since without one.
    pub written: Option<Box<SourceProgress>>,
}

/// The part of a cursor that a restore of the table's past brings back.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceProgress {
    pub topic_id: Option<String>,
    pub offsets: Offsets,
    pub files: u64,
    pub file: Option<FileProgress>,
    pub file_resets: u64,
    /// A restore reads the cursor before it commits, so its record is right only up to this position.
    pub known_through: Option<keelstore_core::Position>,
}

/// What tells a record from another one that a broker later stores at the same offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordMark {
    pub offset: i64,
    pub leader_epoch: Option<i32>,
    pub timestamp: Option<Micros>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileProgress {
    pub path: String,
    pub version: String,
    pub records: u64,
}

/// A request to move a source's cursor. The catalog validates it, since the source may be reading
/// meanwhile.
#[derive(Clone, Debug, Default)]
pub struct CursorReset {
    pub topic_id: Option<String>,
    /// The new offsets. Other partitions keep theirs, unless the topic has been recreated.
    pub offsets: Offsets,
    /// Whether to forget which files have been read. If false, a partly read file counts as read.
    pub forgets_files: bool,
    pub may_go_back: bool,
}

impl SourceRecord {
    /// The part that the catalog keeps as one record.
    pub(crate) fn stored_part(&self) -> (SourceDefinition, SourceState) {
        (self.definition.clone(), self.state.clone())
    }
}

/// Under a pattern, commas part the ids of its topics. That of a deleted topic is empty.
fn ids(id: &Option<String>) -> impl Iterator<Item = &str> {
    id.iter().flat_map(|all| all.split(','))
}

impl SourceCursor {
    /// How far the source had read when it last wrote events.
    pub fn last_written(&self) -> SourceProgress {
        let Self { topic_id, offsets, files, file, file_resets, written, .. } = self.clone();
        written.map_or(
            SourceProgress { topic_id, offsets, files, file, file_resets, known_through: None },
            |it| *it,
        )
    }

    pub fn rewound(
        self,
        SourceProgress { topic_id, offsets, files, file, file_resets, .. }: SourceProgress,
    ) -> Self {
        let (sequence, unknown_fields) = (self.sequence + 1, self.unknown_fields);
        Self {
            sequence,
            topic_id,
            offsets,
            files,
            file,
            file_resets,
            unknown_fields,
            ..Self::default()
        }
    }
    /// Returns the places, among the source's topics, of those that were deleted and created again.
    pub fn replaced_topics(&self, id: &Option<String>) -> Vec<usize> {
        let both = ids(&self.topic_id).zip(ids(id)).enumerate();
        both.filter(|(_, (own, other))| !own.is_empty() && !other.is_empty() && own != other)
            .map(|it| it.0)
            .collect()
    }

    /// Takes up the ids that are known now, and keeps those of the topics that are gone.
    pub fn learn_topic_id(&mut self, id: &Option<String>) {
        let mut own = ids(&self.topic_id);
        let merged = ids(id).map(|new| own.next().filter(|_| new.is_empty()).unwrap_or(new));
        let merged = Vec::from_iter(merged).join(",");
        drop(own);
        if id.is_some() {
            self.topic_id = Some(merged);
        }
    }

    /// Applies a reset. Returns the path of a partly read file that counts as read from now on.
    pub(crate) fn reset(&mut self, to: CursorReset) -> Result<Option<String>> {
        let (replaced, has_one_topic) =
            (self.replaced_topics(&to.topic_id), ids(&self.topic_id).count() == 1);
        let is_replaced = |partition: &i32| {
            replaced.contains(&if has_one_topic {
                0
            } else {
                (partition / TopicAddress::PARTITIONS_MAX) as usize
            })
        };
        let goes_back = !replaced.is_empty()
            || to.offsets.iter().any(|(partition, to)| self.offsets.get(partition) > Some(to))
            || to.forgets_files && (self.files > 0 || self.file.is_some());
        if goes_back && !to.may_go_back {
            return Err(Error::invalid(
                "that may read records again, which a table with SUM, APPEND or no key would \
                 count twice; add FORCE if it should",
            ));
        }
        self.written = Some(Box::new(self.last_written()));
        self.file_resets += u64::from(to.forgets_files);
        self.offsets.retain(|partition, _| !is_replaced(partition));
        let skipped = self.file.take().filter(|_| !to.forgets_files).map(|file| file.path);
        self.files = if to.forgets_files { 0 } else { self.files + u64::from(skipped.is_some()) };
        // Whoever moves a source decides what it continues from.
        let stays =
            |partition: &i32| !is_replaced(partition) && !to.offsets.contains_key(partition);
        self.last_records.retain(|partition, _| stays(partition));
        self.conventions.supplied.retain(|partition, _| stays(partition));
        self.caught_up_at = None;
        self.offsets.extend(to.offsets);
        self.learn_topic_id(&to.topic_id);
        self.sequence += 1;
        Ok(skipped)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SourceState {
    Running,
    Paused,
    /// The source has failed. The text has the cause, and the statement that resumes it.
    Failed(String),
    /// The source has reached its `stop`.
    Finished,
}

/// Returns the name of a source's list of files. Each change to a source starts a new list, since a
/// reset may have emptied it. The SQL of `exported_files` builds the same name.
pub(crate) fn file_list(catalog: u64, source: u64, generation: u64) -> String {
    format!("{catalog}-{source}-{generation}")
}
