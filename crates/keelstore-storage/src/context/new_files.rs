//! Names the files of one write or checkpoint, and deletes them unless the catalog takes them.

use std::sync::Arc;

use keelstore_catalog::{FileKind, FileName};
use keelstore_core::TableId;

use super::Storage;
use super::epochs::Epochs;

/// The files of one write or checkpoint. They are deleted on drop, unless they were released to the
/// catalog.
pub struct NewFiles {
    storage: Arc<Storage>,
    table: TableId,
    epochs: Arc<Epochs>,
    epoch: u64,
    names: Vec<FileName>,
}

impl NewFiles {
    pub(super) fn new(storage: Arc<Storage>, table: TableId, epochs: Arc<Epochs>) -> Self {
        let epoch = epochs.enter();
        Self { storage, table, epochs, epoch, names: Vec::new() }
    }

    pub fn name(&mut self, kind: FileKind) -> FileName {
        let unique = self.storage.backends.random.next();
        let name = FileName { table: self.table, epoch: self.epoch, unique, kind };
        self.names.push(name);
        name
    }

    /// Gives up ownership of the files. Call this before sending them to the catalog, which may
    /// then refer to them even if this task dies. If the catalog refuses them, the caller must
    /// discard them.
    pub fn release(&mut self) -> Vec<FileName> {
        std::mem::take(&mut self.names)
    }

    /// Takes ownership again of released files that the catalog has refused.
    pub fn take_back(&mut self, names: Vec<FileName>) {
        self.names.extend(names);
    }

    /// Deletes the files that are not among the `needed` ones.
    pub(crate) fn keep_only(&mut self, needed: impl Iterator<Item = FileName>) {
        let needed: std::collections::BTreeSet<_> = needed.collect();
        self.storage.discard(self.names.extract_if(.., |name| !needed.contains(name)));
    }

    /// Deletes some of the files, which are no longer needed.
    pub fn discard(&mut self, names: Vec<FileName>) {
        self.names.retain(|name| !names.contains(name));
        self.storage.discard(names);
    }
}

impl Drop for NewFiles {
    fn drop(&mut self) {
        self.storage.discard(self.names.drain(..));
        self.epochs.leave(self.epoch);
    }
}
