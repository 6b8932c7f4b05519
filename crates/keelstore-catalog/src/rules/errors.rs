//! The errors that both catalogs return, so that their answers are the same word for word.

use keelstore_core::{Error, ErrorKind};

pub(crate) fn dropped() -> Error {
    Error::new(ErrorKind::NotFound, "the table was dropped")
}

pub(crate) fn source_dropped() -> Error {
    Error::conflict("the source was dropped")
}

pub(crate) fn replication_dropped() -> Error {
    Error::conflict("the replication was dropped")
}

pub(crate) fn cursor_moved() -> Error {
    Error::conflict("the replication has moved on meanwhile")
}

pub(crate) fn overtaken() -> Error {
    Error::conflict("a later commit of this writer has landed")
}

pub(crate) fn published_first() -> Error {
    Error::conflict("another checkpoint was published first")
}

pub(crate) fn stalled_checkpoint() -> Error {
    Error::conflict("the checkpoint took so long that its files may be gone")
}

pub(crate) fn resharded_first() -> Error {
    Error::conflict("the table's shards or their checkpoints have changed meanwhile")
}

pub(crate) fn mirror_changed() -> Error {
    Error::conflict("the mirror changed meanwhile")
}

pub(crate) fn history_changed() -> Error {
    Error::conflict("the history changed meanwhile")
}
