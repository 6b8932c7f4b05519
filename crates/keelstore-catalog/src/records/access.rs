//! The stored forms of users, roles, privileges and policies.

use std::collections::BTreeMap;
use std::time::Duration;

use keelstore_core::{ColumnId, Command, Condition, Micros, Policy, Result, RowSecurity};
use serde::{Deserialize, Serialize};

use super::record::{Record, is_default};
use crate::model::{
    Grant, GrantedColumn, Limits, Privilege, Privileges, Role, Secret, Token, User,
};
use crate::version::FormatVersion;
use crate::{record_enums, record_structs};

record_structs! {
    User {
        id: u64 = "id",
        role: Option<Role> = "role",
        verifier: Secret = "verifier",
        #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
        tokens: BTreeMap<String, Token> = "tokens" since V2 as "a token",
        #[serde(default, skip_serializing_if = "is_default")]
        cannot_log_in: bool = "no_login" since V2 as "NOLOGIN",
        #[serde(default, skip_serializing_if = "is_default")]
        inherits_nothing: bool = "no_inherit" since V2 as "NOINHERIT",
        #[serde(default, skip_serializing_if = "is_default")]
        bypasses_policies: bool = "bypass_rls" since V2 as "BYPASSRLS",
        #[serde(default, skip_serializing_if = "is_default")]
        member_of: BTreeMap<String, bool> = "member_of" since V2 as "membership in a role",
        #[serde(default, skip_serializing_if = "Option::is_none")]
        limits: Limits = "limits" since V2 as "a role's limit",
        #[serde(default, skip_serializing_if = "is_default")]
        settings: BTreeMap<String, String> = "settings" since V2 as "a role's setting",
    }
    Token {
        hash: Secret = "hash",
        created_at: Micros = "created_at",
        expires_at: Option<Micros> = "expires_at",
    }
    Privileges {
        owner: Option<String> = "owner",
        grants: Vec<Grant> = "grants",
    }
    Grant {
        grantee: String = "grantee",
        grantor: Option<String> = "grantor",
        privilege: Privilege = "privilege",
        column: Option<GrantedColumn> = "column",
        is_grantable: bool = "is_grantable",
    }
    Policy {
        name: String = "name",
        command: Option<Command> = "command",
        is_restrictive: bool = "is_restrictive",
        roles: Vec<String> = "roles",
        using: Option<Condition> = "using",
        check: Option<Condition> = "check",
    }
    Condition {
        text: String = "text",
        zone: String = "zone",
        table_name: String = "table_name",
        inputs: Vec<(String, ColumnId)> = "inputs",
    }
}

record_enums! {
    Role {
        Reader = "reader",
        Writer = "writer",
        Admin = "admin",
    }
    Privilege {
        Insert = "insert",
        Select = "select",
        Update = "update",
        Delete = "delete",
        Truncate = "truncate",
        References = "references",
        Trigger = "trigger",
        Usage = "usage",
        Create = "create",
        Temporary = "temporary",
        Connect = "connect",
    }
    GrantedColumn {
        Id(id: ColumnId) = "id",
        Name(name: String) = "name",
    }
    Command {
        Select = "select",
        Insert = "insert",
        Update = "update",
        Delete = "delete",
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredLimits {
    statements: Option<u32>,
    memory_bytes: Option<u64>,
    timeout: Option<Duration>,
    connections: Option<u32>,
}

/// It is left out while there is none, as in format 1.
impl Record for Limits {
    type Stored = Option<StoredLimits>;

    fn to_stored(&self, _: FormatVersion) -> Result<Self::Stored> {
        let Self { statements, memory_bytes, timeout, connections } = *self;
        let stored = StoredLimits { statements, memory_bytes, timeout, connections };
        Ok((!is_default(self)).then_some(stored))
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        let Some(StoredLimits { statements, memory_bytes, timeout, connections }) = stored else {
            return Ok(Self::default());
        };
        Ok(Self { statements, memory_bytes, timeout, connections })
    }
}

#[derive(Serialize, Deserialize)]
pub struct StoredRowSecurity {
    is_enabled: bool,
    is_forced: bool,
    policies: Vec<<Policy as Record>::Stored>,
}

/// Likewise.
impl Record for RowSecurity {
    type Stored = Option<StoredRowSecurity>;

    fn to_stored(&self, version: FormatVersion) -> Result<Self::Stored> {
        let Self { is_enabled, is_forced, ref policies } = *self;
        let policies = policies.to_stored(version)?;
        Ok((!is_default(self)).then_some(StoredRowSecurity { is_enabled, is_forced, policies }))
    }

    fn from_stored(stored: Self::Stored) -> Result<Self> {
        let Some(StoredRowSecurity { is_enabled, is_forced, policies }) = stored else {
            return Ok(Self::default());
        };
        Ok(Self { is_enabled, is_forced, policies: Record::from_stored(policies)? })
    }
}
