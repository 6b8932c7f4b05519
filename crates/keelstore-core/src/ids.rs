//! Typed ids, log positions and times. No id is ever reused.

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id!(TableId(u64));
id!(SourceId(u64));
id!(ColumnId(u32));
id!(ShardId(u32));
id!(SegmentId(u64));
id!(
    /// A place in a table's log. The first entry is at 1; an empty log is at 0.
    Position(u64)
);
id!(
    /// Microseconds since 1970 in UTC.
    Micros(i64)
);

impl Position {
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

impl Micros {
    /// The time that lies `span` before this one.
    pub fn before(self, span: std::time::Duration) -> Self {
        Self(self.0.saturating_sub(i64::try_from(span.as_micros()).unwrap_or(i64::MAX)))
    }
}
