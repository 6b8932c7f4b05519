//! Every action that a user can request, and the role that each needs. All protocols and routes are
//! authorized against this list.

use keelstore_catalog::Role;

macro_rules! actions {
    ($($role:ident: $($action:ident $name:literal),+;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Action {
            $($($action,)+)+
        }

        impl Action {
            pub const ALL: &[Self] = &[$($(Self::$action,)+)+];

            /// The action's name. For a statement, this is also its command tag in PostgreSQL's
            /// protocol.
            pub fn name(self) -> &'static str {
                match self {
                    $($(Self::$action => $name,)+)+
                }
            }

            /// The lowest role that may perform the action.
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
        ShowCreate "SHOW",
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
        DiscardAll "DISCARD ALL",
        Discard "DISCARD", Declare "DECLARE CURSOR", Fetch "FETCH", Move "MOVE",
        Close "CLOSE CURSOR", Prepare "PREPARE", Execute "EXECUTE", Unlisten "UNLISTEN",
        Lock "LOCK TABLE", Analyze "ANALYZE",
        CancelQuery "CANCEL QUERY",
        ChangePassword "ALTER USER", CreateToken "CREATE TOKEN", DropToken "DROP TOKEN",
        Replicate "replicating a table";
    Writer:
        Insert "INSERT",
        Update "UPDATE",
        Delete "DELETE",
        Purge "PURGE", Merge "MERGE",
        CopyIn "COPY",
        WriteRows "writing rows";
    Admin:
        CopyToFile "COPY",
        CreateTable "CREATE TABLE",
        AlterTable "ALTER TABLE",
        DropTable "DROP TABLE",
        CreateIndex "CREATE INDEX",
        DropIndex "DROP INDEX",
        Truncate "TRUNCATE TABLE",
        Flush "FLUSH TABLE",
        Compact "COMPACT TABLE",
        Check "CHECK TABLE",
        Vacuum "VACUUM",
        CreateMaterializedView "CREATE MATERIALIZED VIEW", Refresh "REFRESH MATERIALIZED VIEW",
        AlterMaterializedView "ALTER MATERIALIZED VIEW", DropMaterializedView "DROP MATERIALIZED VIEW",
        CreateView "CREATE VIEW",
        DropView "DROP VIEW",
        AlterView "ALTER VIEW", CreateTableAs "CREATE TABLE AS", Comment "COMMENT",
        CreateSchema "CREATE SCHEMA", AlterSchema "ALTER SCHEMA", DropSchema "DROP SCHEMA",
        CreateType "CREATE TYPE", AlterType "ALTER TYPE", DropType "DROP TYPE",
        CreateSequence "CREATE SEQUENCE", AlterSequence "ALTER SEQUENCE",
        DropSequence "DROP SEQUENCE", ShowConnection "SHOW CREATE",
        CreateSource "CREATE SOURCE",
        AlterSource "ALTER SOURCE",
        PreviewSource "PREVIEW SOURCE",
        DropSource "DROP SOURCE",
        CreateMirror "CREATE MIRROR", AlterMirror "ALTER MIRROR", DropMirror "DROP MIRROR",
        CreateSink "CREATE SINK", AlterSink "ALTER SINK", FlushSink "FLUSH SINK", DropSink "DROP SINK",
        CreateReplication "CREATE REPLICATION",
        AlterReplication "ALTER REPLICATION",
        DropReplication "DROP REPLICATION",
        BackUp "BACKUP",
        Restore "RESTORE",
        RestorePast "RESTORE", Undrop "UNDROP TABLE", ShowBackups "SHOW BACKUPS",
        CheckBackup "CHECK BACKUP", DropBackupSchedule "DROP BACKUP SCHEDULE",
        Rebalance "REBALANCE",
        AlterNode "ALTER NODE",
        AlterCluster "ALTER CLUSTER",
        CreateUser "CREATE USER",
        AlterUser "ALTER USER",
        DropUser "DROP USER",
        ReadRejects "reading system.rejects",
        ManageOthersLogins "changing another user's password or tokens",
        ReadUsers "reading system.users",
        SeeOthersQueries "seeing another user's query";
}

impl Action {
    /// Whether the action only reads tables and returns rows.
    pub fn is_query(self) -> bool {
        matches!(self, Self::Query | Self::Explain)
    }

    /// Whether the action may return rows, and not just a row count.
    pub(crate) fn may_return_rows(self) -> bool {
        use Action::*;
        matches!(
            self,
            Query
                | Explain
                | ShowCreate
                | ShowConnection
                | Fetch
                | Execute
                | Show
                | Check
                | PreviewSource
                | CreateToken
        ) || matches!(self, AlterReplication | BackUp | ShowBackups | CheckBackup | Rebalance)
    }

    /// Whether the action may change anything that is stored.
    pub(crate) fn writes(self) -> bool {
        self.role() > Role::Reader
            || matches!(self, Self::ChangePassword | Self::CreateToken | Self::DropToken)
    }

    /// Whether the action gives a way to log in, which could outlive a token.
    pub(crate) fn makes_a_login(self) -> bool {
        matches!(
            self,
            Self::ChangePassword | Self::CreateToken | Self::CreateUser | Self::AlterUser
        )
    }

    pub fn changes_rows(self) -> bool {
        self.role() == Role::Writer
    }

    pub(crate) fn may_contain_a_password(self) -> bool {
        use Action::*;
        matches!(
            self,
            CreateSource
                | AlterSource
                | CreateMirror
                | AlterMirror
                | CreateSink
                | AlterSink
                | CreateReplication
                | AlterReplication
                | CreateUser
                | AlterUser
                | ChangePassword
        )
    }

    /// Whether the action can be cancelled once it has begun. An admin's statement can be only if
    /// it may run for long and leaves the tables unchanged when it is cancelled.
    pub(crate) fn can_be_stopped(self) -> bool {
        use Action::*;
        self.role() < Role::Admin
            || matches!(
                self,
                CopyToFile
                    | CreateTableAs
                    | CreateMaterializedView
                    | Refresh
                    | AlterTable
                    | Flush
                    | FlushSink
                    | Compact
                    | Check
                    | Vacuum
                    | PreviewSource
                    | BackUp
                    | RestorePast
                    | ShowBackups
                    | CheckBackup
            )
    }
}
