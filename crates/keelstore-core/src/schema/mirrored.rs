//! The mark on a table that a mirror fills. It is part of the schema, so it changes in the same commit as
//! the rows that it describes.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirrored {
    /// The mirror's name.
    pub mirror: String,
    pub state: MirroredState,
    /// False until the first copy has finished. No query may read the table before that.
    pub is_complete: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MirroredState {
    /// All of a mirror's tables that have this state show the source at one moment.
    Following,
    Copying,
    Stopped,
}
