//! Creates and migrates the catalog's tables, and installs this program's functions.
//!
//! The tables belong to the cluster, and change only when its write version is raised. The
//! functions belong to a program: their names end in a tag made from their text. So nodes of two
//! releases each call their own, side by side.

use std::sync::LazyLock;

use keelstore_core::{Error, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::connections::{Access, Connections};
use crate::version::FormatVersion;

const FUNCTIONS: &str = include_str!("functions.sql");

static TAG: LazyLock<String> = LazyLock::new(|| {
    format!("_v{}_{:08x}(", FormatVersion::NEWEST, xxh3_64(FUNCTIONS.as_bytes()) as u32)
});

/// Replaces each `name_TAG(…)` in `sql` with the name of this program's version of that function.
pub(super) fn tagged(sql: &str) -> String {
    sql.replace("_TAG(", &TAG)
}

/// The statements that lead to a version from the one before it. A released script is never
/// changed.
fn script(version: FormatVersion) -> &'static str {
    match version {
        FormatVersion::V1 => include_str!("migrations/1.sql"),
        FormatVersion::V2 => include_str!("migrations/2.sql"),
    }
}

/// Runs a script in one transaction, unless `is_done` returns a row. Several nodes may try at once.
/// One of them succeeds, and the others then find the work done.
async fn run_once(connections: &Connections, is_done: &str, script: &str) -> Result<()> {
    let is_done =
        async || Ok::<_, Error>(!connections.run(Access::Read, is_done, &[]).await?.is_empty());
    if !is_done().await?
        && let Err(error) = connections.script(script).await
        && !is_done().await?
    {
        return Err(error);
    }
    Ok(())
}

/// Creates the catalog, unless the database has one.
pub(super) async fn create(
    connections: &Connections,
    identity: u64,
    version: FormatVersion,
) -> Result<()> {
    let exists = "SELECT FROM pg_tables WHERE schemaname = 'keelstore' AND tablename = 'root'";
    let mut tables: String =
        FormatVersion::ALL.into_iter().filter(|&it| it <= version).map(script).collect();
    // Even `IF NOT EXISTS` needs the right to create schemas, which the owner of a ready-made one may lack.
    let has_schema = "SELECT FROM pg_namespace WHERE nspname = 'keelstore'";
    if !connections.run(Access::Read, has_schema, &[]).await?.is_empty() {
        tables = tables.replace("CREATE SCHEMA IF NOT EXISTS keelstore;", "");
    }
    let root = format!("INSERT INTO keelstore.root VALUES ({}, {version})", identity as i64);
    run_once(connections, exists, &(tables + &root)).await
}

pub(super) async fn install_functions(connections: &Connections) -> Result<()> {
    let exists = "SELECT WHERE to_regprocedure('keelstore.known_key_TAG(BIGINT, TEXT, TEXT, TEXT)') IS NOT NULL";
    run_once(connections, &tagged(exists), &tagged(FUNCTIONS)).await
}

/// Raises the write version by one step.
///
/// It also drops the functions of the programs that do not know the new version, and refuses their
/// heartbeats. So an old node that was considered dead cannot commit or rejoin if it comes back.
pub(super) async fn upgrade(connections: &Connections, to: FormatVersion) -> Result<()> {
    let is_done = format!("SELECT FROM keelstore.root WHERE format_version >= {to}");
    let migration = script(to);
    let upgrade = format!(
        r#"LOCK TABLE keelstore.root;
        DO $$
        DECLARE
            outdated REGPROCEDURE;
        BEGIN
            IF EXISTS ({is_done}) THEN
                RAISE 'another node has upgraded it';
            END IF;
            FOR outdated IN SELECT oid FROM pg_proc
                WHERE pronamespace = 'keelstore'::REGNAMESPACE
                    AND coalesce(substring(proname FROM '_v(\d+)_')::INT, 1) < {to}
            LOOP
                EXECUTE 'DROP FUNCTION ' || outdated;
            END LOOP;
        END $$;
        ALTER TABLE keelstore.nodes ADD CONSTRAINT node_knows_format_{to} CHECK (coalesce(
            substring(encode(record, 'escape') FROM '"newest_format":(\d+)')::INT, 1
        ) >= {to}) NOT VALID;
        {migration}
        UPDATE keelstore.root SET format_version = {to}, revision = revision + 1"#
    );
    run_once(connections, &is_done, &upgrade).await
}
