//! All that a user can ask for, and the role that each needs. Every protocol and route comes here.

use keelstore_engine::Role;

macro_rules! actions {
    ($($role:ident: $($action:ident $name:literal),+;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Action {
            $($($action,)+)+
        }

        impl Action {
            pub const ALL: &[Self] = &[$($(Self::$action,)+)+];

            /// A statement's is also its tag in PostgreSQL's protocol.
            pub fn name(self) -> &'static str {
                match self {
                    $($(Self::$action => $name,)+)+
                }
            }

            /// The least that may do it.
            pub fn role(self) -> Role {
                match self {
                    $($(Self::$action => Role::$role,)+)+
                }
            }
        }
    };
}

actions! {
    Reader:
        Query "SELECT",
        Explain "EXPLAIN",
        CopyOut "COPY",
        ShowCreateTable "SHOW",
        Show "SHOW",
        Set "SET",
        Reset "RESET",
        Begin "BEGIN",
        Commit "COMMIT",
        Rollback "ROLLBACK",
        Savepoint "SAVEPOINT",
        Release "RELEASE",
        RollbackTo "ROLLBACK",
        Deallocate "DEALLOCATE",
        Discard "DISCARD ALL",
        CancelQuery "CANCEL QUERY",
        Replicate "replicating a table";
    Writer:
        Insert "INSERT",
        Update "UPDATE",
        Delete "DELETE",
        Purge "PURGE",
        CopyIn "COPY",
        WriteRows "writing rows";
    Admin:
        CopyToFile "COPY",
        CreateTable "CREATE TABLE",
        AlterTable "ALTER TABLE",
        DropTable "DROP TABLE",
        Truncate "TRUNCATE TABLE",
        Flush "FLUSH TABLE",
        Compact "COMPACT TABLE",
        Check "CHECK TABLE",
        Vacuum "VACUUM",
        CreateView "CREATE VIEW",
        DropView "DROP VIEW",
        CreateSource "CREATE SOURCE",
        AlterSource "ALTER SOURCE",
        PreviewSource "PREVIEW SOURCE",
        DropSource "DROP SOURCE",
        CreateReplication "CREATE REPLICATION",
        AlterReplication "ALTER REPLICATION",
        DropReplication "DROP REPLICATION",
        BackUp "BACKUP",
        Restore "RESTORE",
        Rebalance "REBALANCE",
        AlterNode "ALTER NODE",
        CreateUser "CREATE USER",
        AlterUser "ALTER USER",
        DropUser "DROP USER",
        ReadRejects "reading system.rejects",
        ReadUsers "reading system.users",
        SeeOthersQueries "seeing another user's query";
}

impl Action {
    /// Whether it only reads tables, and gives rows.
    pub fn is_query(self) -> bool {
        matches!(self, Self::Query | Self::Explain)
    }

    /// Whether it may give rows, besides their number.
    pub fn may_give_rows(self) -> bool {
        use Action::*;
        matches!(self, Query | Explain | ShowCreateTable | Show | Check | PreviewSource)
            || matches!(self, AlterReplication | BackUp | Rebalance)
    }

    pub fn changes_rows(self) -> bool {
        self.role() == Role::Writer
    }

    pub(crate) fn may_hold_a_password(self) -> bool {
        use Action::*;
        matches!(
            self,
            CreateSource
                | AlterSource
                | CreateReplication
                | AlterReplication
                | CreateUser
                | AlterUser
        )
    }

    /// Of an admin's statements, those that can take long and leave the tables as they are if they
    /// are stopped. The others are not stopped once they have begun.
    pub(crate) fn can_be_stopped(self) -> bool {
        use Action::*;
        self.role() < Role::Admin
            || matches!(
                self,
                CopyToFile | Flush | Compact | Check | Vacuum | PreviewSource | BackUp
            )
    }
}
