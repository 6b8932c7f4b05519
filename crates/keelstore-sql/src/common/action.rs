//! Every action that a user can request, and what each needs. All protocols and routes are authorized against this list.

use keelstore_catalog::Role;

/// Each group says which built-in role allows its actions, and whether rights on single objects can allow them too.
macro_rules! actions {
    ($($role:expr, $can_be_granted:literal => $($action:ident $name:literal),+;)+) => {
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

            /// The lowest built-in role that may perform the action on every object. `None` if any user may.
            pub fn role(self) -> Option<Role> {
                match self {
                    $($(Self::$action => $role,)+)+
                }
            }

            /// Whether a privilege, or ownership, can stand in for that role.
            pub fn can_be_granted(self) -> bool {
                match self {
                    $($(Self::$action => $can_be_granted,)+)+
                }
            }
        }
    };
}

actions! {
    None, false =>
        Show "SHOW", Set "SET", Reset "RESET",
        Begin "BEGIN", Commit "COMMIT", Rollback "ROLLBACK",
        Savepoint "SAVEPOINT", Release "RELEASE", RollbackTo "ROLLBACK",
        Deallocate "DEALLOCATE", DiscardAll "DISCARD ALL", Discard "DISCARD",
        Close "CLOSE CURSOR", Prepare "PREPARE", Execute "EXECUTE", Unlisten "UNLISTEN",
        CancelQuery "CANCEL QUERY",
        ChangePassword "ALTER USER", CreateToken "CREATE TOKEN", DropToken "DROP TOKEN";
    Some(Role::Reader), true =>
        Query "SELECT", Explain "EXPLAIN", CopyOut "COPY", ShowCreate "SHOW",
        Declare "DECLARE CURSOR", Fetch "FETCH", Move "MOVE",
        Lock "LOCK TABLE", Analyze "ANALYZE",
        Replicate "replicating a table";
    Some(Role::Reader), false =>
        ReadMetrics "reading the metrics";
    Some(Role::Writer), true =>
        Insert "INSERT", Update "UPDATE", Delete "DELETE", Purge "PURGE", Merge "MERGE",
        CopyIn "COPY", WriteRows "writing rows";
    Some(Role::Admin), true =>
        CreateTable "CREATE TABLE", CreateTableAs "CREATE TABLE AS",
        AlterTable "ALTER TABLE", DropTable "DROP TABLE",
        CreateIndex "CREATE INDEX", DropIndex "DROP INDEX",
        Truncate "TRUNCATE TABLE", Flush "FLUSH TABLE", Compact "COMPACT TABLE",
        Check "CHECK TABLE", Vacuum "VACUUM",
        RestorePast "RESTORE", Undrop "UNDROP TABLE",
        CreateMaterializedView "CREATE MATERIALIZED VIEW", Refresh "REFRESH MATERIALIZED VIEW",
        AlterMaterializedView "ALTER MATERIALIZED VIEW", DropMaterializedView "DROP MATERIALIZED VIEW",
        CreateView "CREATE VIEW", AlterView "ALTER VIEW", DropView "DROP VIEW", Comment "COMMENT",
        CreateSchema "CREATE SCHEMA", AlterSchema "ALTER SCHEMA", DropSchema "DROP SCHEMA",
        CreateType "CREATE TYPE", AlterType "ALTER TYPE", DropType "DROP TYPE",
        CreateSequence "CREATE SEQUENCE", AlterSequence "ALTER SEQUENCE", DropSequence "DROP SEQUENCE",
        Grant "GRANT", Revoke "REVOKE", GrantRole "GRANT ROLE", RevokeRole "REVOKE ROLE",
        AlterDefaults "ALTER DEFAULT PRIVILEGES", ReassignOwned "REASSIGN OWNED", DropOwned "DROP OWNED",
        CreatePolicy "CREATE POLICY", AlterPolicy "ALTER POLICY", DropPolicy "DROP POLICY";
    Some(Role::Admin), false =>
        CopyToFile "COPY", ShowConnection "SHOW CREATE",
        CreateSource "CREATE SOURCE", AlterSource "ALTER SOURCE",
        PreviewSource "PREVIEW SOURCE", DropSource "DROP SOURCE",
        CreateMirror "CREATE MIRROR", PreviewMirror "CREATE MIRROR",
        AlterMirror "ALTER MIRROR", DropMirror "DROP MIRROR",
        CreateSink "CREATE SINK", AlterSink "ALTER SINK", FlushSink "FLUSH SINK", DropSink "DROP SINK",
        CreateReplication "CREATE REPLICATION", AlterReplication "ALTER REPLICATION",
        DropReplication "DROP REPLICATION",
        BackUp "BACKUP", Restore "RESTORE", ShowBackups "SHOW BACKUPS",
        CheckBackup "CHECK BACKUP", DropBackupSchedule "DROP BACKUP SCHEDULE",
        Rebalance "REBALANCE", AlterNode "ALTER NODE", AlterCluster "ALTER CLUSTER",
        CreateUser "CREATE USER", AlterUser "ALTER USER", DropUser "DROP USER",
        CreateRole "CREATE ROLE", AlterRole "ALTER ROLE", DropRole "DROP ROLE",
        ReadRejects "reading system.rejects", ReadUsers "reading system.users",
        ReadAuditLog "reading system.audit_log",
        ManageOthersLogins "changing another user's password or tokens",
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
                | PreviewMirror
                | CreateToken
        ) || matches!(self, AlterReplication | BackUp | ShowBackups | CheckBackup | Rebalance)
    }

    /// Whether the action may change anything that is stored.
    pub(crate) fn writes(self) -> bool {
        self.role() > Some(Role::Reader)
            || matches!(self, Self::ChangePassword | Self::CreateToken | Self::DropToken)
    }

    /// Whether the action gives a way to log in, which could outlive a token.
    pub(crate) fn makes_a_login(self) -> bool {
        use Action::*;
        matches!(
            self,
            ChangePassword | CreateToken | CreateUser | AlterUser | CreateRole | AlterRole
        )
    }

    pub(crate) fn changes_rights(self) -> bool {
        use Action::*;
        self.makes_a_login()
            || matches!(
                self,
                DropToken | DropUser | DropRole | Grant | Revoke | GrantRole | RevokeRole
            )
            || matches!(self, AlterDefaults | ReassignOwned | DropOwned)
            || matches!(self, CreatePolicy | AlterPolicy | DropPolicy)
    }

    /// Whether the audit log has the action even if it is allowed.
    pub(crate) fn is_audited(self) -> bool {
        use Action::*;
        let changes_nothing = matches!(
            self,
            ShowConnection | PreviewSource | PreviewMirror | ShowBackups | CheckBackup | Check
        );
        self.writes() && !self.changes_rows() && !changes_nothing
    }

    /// Whether a session needs the action to leave a role that it has lost.
    pub(crate) fn can_reset_the_role(self) -> bool {
        matches!(
            self,
            Self::Set | Self::Reset | Self::DiscardAll | Self::Rollback | Self::RollbackTo
        )
    }

    /// Whether the action waits while its role runs as many statements as it may. Those that end a jam do not.
    pub(crate) fn takes_a_turn(self) -> bool {
        !matches!(self, Self::CancelQuery | Self::AlterUser | Self::AlterRole)
    }

    pub fn changes_rows(self) -> bool {
        self.role() == Some(Role::Writer)
    }

    pub(crate) fn may_contain_a_password(self) -> bool {
        use Action::*;
        matches!(
            self,
            CreateSource
                | AlterSource
                | CreateMirror
                | PreviewMirror
                | AlterMirror
                | CreateSink
                | AlterSink
                | CreateReplication
                | AlterReplication
                | CreateUser
                | AlterUser
                | CreateRole
                | AlterRole
                | ChangePassword
        )
    }

    /// Whether the action can be cancelled once it has begun. An admin's statement can be only if
    /// it may run for long and leaves the tables unchanged when it is cancelled.
    pub(crate) fn can_be_stopped(self) -> bool {
        use Action::*;
        self.role() < Some(Role::Admin)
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
