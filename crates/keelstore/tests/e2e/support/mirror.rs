//! A real PostgreSQL, and a server whose mirror `m` follows it.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::postgresql::{PostgreSQL, program};
use super::server::{Server, eventually};

pub struct Mirrored {
    pub source: PostgreSQL,
    pub server: Server,
}

pub fn create_mirror(source: &PostgreSQL, user: &str, options: &str) -> String {
    format!(
        "CREATE MIRROR m FROM POSTGRES WITH (url = 'postgres://{user}@127.0.0.1:{}/postgres'{options})",
        source.port
    )
}

/// Runs a query with psql, and returns its rows in sorted order, or its error.
pub fn rows_at(port: u16, sql: &str) -> Result<Vec<String>, String> {
    let mut psql = Command::new(program("psql"));
    psql.arg(format!("postgresql://postgres@127.0.0.1:{port}/postgres")).args([
        "-XAtq0",
        "-Pnull=∅",
        "-c",
        sql,
    ]);
    let output = psql.env("PGCLIENTENCODING", "UTF8").env("PGTZ", "UTC").output().unwrap();
    let mut rows = Vec::from_iter(
        String::from_utf8(output.stdout).unwrap().split_terminator('\0').map(str::to_owned),
    );
    rows.sort();
    if output.status.success() {
        Ok(rows)
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into_owned())
    }
}

/// Waits until the mirror has no table to copy, and each of these tables prints as its source does.
#[track_caller]
pub fn expect_equal(source: &PostgreSQL, server: &Server, tables: &[&str]) {
    let deadline = Instant::now() + Duration::from_secs(90);
    for table in tables {
        let expected = rows_at(source.port, &format!("SELECT * FROM {table}")).unwrap();
        loop {
            let state = rows_at(
                server.pg_port(),
                "SELECT count(*) FROM system.mirror_tables WHERE state NOT IN ('following', 'stopped')",
            );
            let found = rows_at(server.pg_port(), &format!("SELECT * FROM m.{table}"));
            if found.as_ref() == Ok(&expected) && state == Ok(vec!["0".to_owned()]) {
                break;
            } else if Instant::now() > deadline {
                let status = ["mirrors", "mirror_tables"]
                    .map(|it| server.sql(&format!("SELECT * FROM system.{it}")));
                let found = found.unwrap_or_else(|error| vec![error]);
                let first = (0..)
                    .map(|row| (found.get(row), expected.get(row)))
                    .find(|it| it.0 != it.1 || it.0.is_none());
                panic!(
                    "{table} differs from its source: {:.2000}\n{}",
                    format!("{first:?}"),
                    json!(status)
                );
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

impl Mirrored {
    /// Runs `script` in a new source, and then creates the mirror. `options` starts with a comma.
    pub fn start(script: &str, options: &str) -> Self {
        let both = Self { source: PostgreSQL::start(), server: Server::start() };
        both.source.sql(script);
        both.server.sql(&create_mirror(&both.source, "postgres", options));
        both
    }

    #[track_caller]
    pub fn expect_equal(&self, tables: &[&str]) {
        expect_equal(&self.source, &self.server, tables);
    }

    /// Runs a script in the source, and waits until the table equals its source again. Returns whether the table
    /// was copied again for that.
    #[track_caller]
    pub fn is_copied_after(&self, script: &str, table: &str) -> bool {
        let before = self.status(table, "resyncs");
        self.source.sql(script);
        self.wait_for_the_log();
        self.expect_equal(&[table]);
        assert_eq!(self.status(table, "state"), "following", "{}", self.status(table, "error"));
        self.status(table, "resyncs") != before
    }

    /// Waits until the mirror has read all that the source has committed.
    pub fn wait_for_the_log(&self) {
        let end = self.source.sql("SELECT pg_logical_emit_message(true, '', '')");
        eventually("the mirror has read the log", || {
            let at = self.server.sql("SELECT lsn FROM system.mirrors")[0][0].as_str()?.to_owned();
            (self.source.sql(&format!("SELECT '{at}'::pg_lsn >= '{end}'")) == "t").then_some(())
        });
    }

    pub fn status(&self, table: &str, column: &str) -> Value {
        self.server.sql(&format!(
            "SELECT {column} FROM system.mirror_tables WHERE table_name = 'm.{table}'"
        ))[0][0]
            .take()
    }

    #[track_caller]
    pub fn wait_until_stopped(&self, table: &str, cause: &str) -> String {
        let stopped = || {
            self.status(table, "error").as_str().filter(|it| it.contains(cause)).map(str::to_owned)
        };
        eventually(&format!("{table} stops because {cause}"), stopped)
    }

    #[track_caller]
    pub fn wait_until_failed(&self, cause: &str) {
        let failed = || {
            self.server.sql("SELECT error FROM system.mirrors WHERE state = 'failed'")[0][0]
                .as_str()
                .map(str::to_owned)
        };
        let error = eventually("the mirror fails", failed);
        assert!(error.contains(cause) && error.contains("RESYNC"), "{error}");
    }

    #[track_caller]
    pub fn refuses(&self, sql: &str, parts: &[&str]) {
        self.server.try_sql(sql, json!([])).fails(400, parts);
    }
}
