//! What the catalog keeps of a source.

use std::collections::BTreeMap;

use keelstore_core::{Error, Result, SourceId, TableId};
use serde::{Deserialize, Serialize};

use crate::world::Offsets;
use crate::{SourceDefinition, SourceState};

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
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceCursor {
    /// Counts the cursor's commits; each is conditional on the one before.
    pub sequence: u64,
    pub topic_id: Option<String>,
    pub offsets: Offsets,
    /// How many files it has read to their ends, and the one that it is in.
    pub files: u64,
    pub file: Option<FileProgress>,
    /// How often each field that matches no column was ignored.
    pub unknown_fields: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileProgress {
    pub path: String,
    pub version: String,
    pub records: u64,
}

/// Moves a source's cursor. The catalog judges it, since the source may be reading meanwhile.
#[derive(Clone, Debug, Default)]
pub struct Reset {
    pub topic_id: Option<String>,
    /// The other partitions stay where they are, unless the topic is another.
    pub offsets: Offsets,
    /// Otherwise the file that it is in counts as read.
    pub forgets_files: bool,
    pub may_go_back: bool,
}

impl SourceCursor {
    pub(crate) fn is_of_another_topic(&self, id: &Option<String>) -> bool {
        self.topic_id.is_some() && id.is_some() && self.topic_id != *id
    }

    pub(crate) fn reset(&mut self, to: Reset) -> Result<()> {
        let is_another = self.is_of_another_topic(&to.topic_id);
        let goes_back = is_another
            || to.offsets.iter().any(|(partition, to)| self.offsets.get(partition) > Some(to))
            || to.forgets_files && (self.files > 0 || self.file.is_some());
        if goes_back && !to.may_go_back {
            return Err(Error::invalid(
                "that may read records again, which a table with SUM, APPEND or no key would \
                 count twice; add FORCE if it should",
            ));
        }
        if is_another {
            self.offsets.clear();
        }
        self.files = if to.forgets_files { 0 } else { self.files + u64::from(self.file.is_some()) };
        self.offsets.extend(to.offsets);
        (self.topic_id, self.file) = (to.topic_id.or(self.topic_id.take()), None);
        self.sequence += 1;
        Ok(())
    }
}
