//! The keys that a transaction has written and not yet committed. A scan refuses to read them.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use keelstore_core::{Keys, TableId};
use parking_lot::Mutex;

/// The hashes of the keys that have buffered writes, or `None` if there are too many to track.
pub(crate) struct BufferedKeys(pub Mutex<Option<HashSet<u64>>>);

impl BufferedKeys {
    pub fn may_have_any(&self, keys: &Keys) -> bool {
        let buffered = self.0.lock();
        buffered
            .as_ref()
            .is_none_or(|buffered| keys.hashes().iter().any(|hash| buffered.contains(hash)))
    }
}

pub(crate) type BufferedTables = BTreeMap<TableId, Arc<BufferedKeys>>;
