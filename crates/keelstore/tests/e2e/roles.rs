//! Every statement and route against every role, on each port.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Int32Array, RecordBatch};
use arrow_flight::sql::{CommandGetTables, CommandStatementIngest};
use keelstore_sql::{Action, Params, check_syntax};
use serde_json::json;

use crate::support::ports::{Flight, Pg, RUNTIME};
use crate::support::server::{NDJSON, Server};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Who {
    Anyone,
    Reader,
    Writer,
    Admin,
}
use Who::{Admin, Anyone, Reader, Writer};

const USERS: [(Who, &str); 3] = [(Reader, "reader"), (Writer, "writer"), (Admin, "admin")];

/// Each statement, with the lowest role that may run it. Rights are checked first, so a
/// statement need not succeed.
const STATEMENTS: &[(Who, &str)] = &[
    (Reader, "SELECT * FROM t"),
    (Reader, "SELECT * FROM t WHERE k = 1"),
    (Reader, "SELECT * FROM changes('t', 0)"),
    (Reader, "SELECT * FROM system.tables"),
    (Reader, "SELECT * FROM pg_class"),
    (Reader, "EXPLAIN ANALYZE SELECT 1"),
    (Reader, "COPY missing TO STDOUT"),
    (Reader, "SHOW CREATE TABLE t"),
    (Reader, "SHOW ALL"),
    (Reader, "SET statement_timeout = 0"),
    (Reader, "RESET ALL"),
    (Reader, "BEGIN"),
    (Reader, "COMMIT"),
    (Reader, "ROLLBACK"),
    (Reader, "SAVEPOINT s"),
    (Reader, "RELEASE s"),
    (Reader, "ROLLBACK TO s"),
    (Reader, "DEALLOCATE ALL"),
    (Reader, "DISCARD ALL"),
    (Reader, "DISCARD TEMP"),
    (Reader, "DECLARE c CURSOR FOR SELECT 1"),
    (Reader, "FETCH missing"),
    (Reader, "MOVE missing"),
    (Reader, "CLOSE ALL"),
    (Reader, "PREPARE p AS SELECT 1"),
    (Reader, "EXECUTE missing"),
    (Reader, "UNLISTEN *"),
    (Reader, "LOCK TABLE t IN ACCESS SHARE MODE"),
    (Reader, "ANALYZE t"),
    (Reader, "CANCEL QUERY 'none'"),
    (Writer, "MERGE INTO t USING t AS s ON false WHEN MATCHED THEN DELETE"),
    (Writer, "SELECT nextval('counted_n_seq')"),
    (Writer, "SELECT setval('counted_n_seq', 1)"),
    (Writer, "INSERT INTO t VALUES (1)"),
    (Writer, "UPDATE t SET a = 'x'"),
    (Writer, "DELETE FROM t WHERE k = 2"),
    (Writer, "PURGE FROM t WHERE k = 2"),
    (Writer, "COPY t (missing) FROM STDIN"),
    (Admin, "SELECT * FROM system.rejects"),
    (Admin, "SELECT * FROM of_rejects"),
    (Admin, "INSERT INTO t SELECT 1, record FROM system.rejects"),
    (Admin, "SELECT * FROM system.users"),
    (Admin, "COPY t TO 'file.csv'"),
    (Admin, "CREATE TABLE t (k INT)"),
    (Admin, "ALTER TABLE t RENAME TO counted"),
    (Admin, "DROP TABLE t, missing"),
    (Admin, "CREATE INDEX ON t (missing)"),
    (Admin, "DROP INDEX by_a"),
    (Admin, "TRUNCATE t"),
    (Admin, "FLUSH TABLE t"),
    (Admin, "COMPACT TABLE t"),
    (Admin, "CHECK TABLE t"),
    (Admin, "VACUUM t"),
    (Admin, "CREATE MATERIALIZED VIEW t AS SELECT 1"),
    (Admin, "REFRESH MATERIALIZED VIEW m"),
    (Admin, "ALTER MATERIALIZED VIEW m RENAME TO t"),
    (Admin, "DROP MATERIALIZED VIEW m"),
    (Admin, "CREATE VIEW t AS SELECT 1"),
    (Admin, "DROP VIEW of_rejects, missing"),
    (Admin, "ALTER VIEW of_rejects RENAME TO t"),
    (Admin, "CREATE TABLE t AS SELECT 1"),
    (Admin, "COMMENT ON TABLE t IS ''"),
    (Admin, "CREATE SCHEMA public"),
    (Admin, "ALTER SCHEMA s OWNER TO admin"),
    (Admin, "DROP SCHEMA s"),
    (Admin, "CREATE TYPE e AS ENUM ('a')"),
    (Admin, "ALTER TYPE e ADD VALUE 'a'"),
    (Admin, "DROP TYPE e"),
    (Admin, "CREATE SEQUENCE n"),
    (Admin, "ALTER SEQUENCE n RESTART"),
    (Admin, "DROP SEQUENCE n"),
    (Admin, "SHOW CREATE SOURCE missing"),
    (Admin, "CREATE SOURCE s INTO missing FROM FILES WITH (url = 'folder/')"),
    (Admin, "ALTER SOURCE missing PAUSE"),
    (Admin, "PREVIEW SOURCE missing"),
    (Admin, "DROP SOURCE missing"),
    (Admin, "CREATE MIRROR m FROM POSTGRES WITH (url = 'no URL')"),
    (Admin, "CREATE MIRROR m FROM POSTGRES WITH (url = 'no URL') DRY RUN"),
    (Admin, "ALTER MIRROR missing RESYNC"),
    (Admin, "DROP MIRROR missing"),
    (Admin, "CREATE SINK s FROM missing INTO KAFKA WITH (topic = 't')"),
    (Admin, "ALTER SINK missing PAUSE"),
    (Admin, "FLUSH SINK missing"),
    (Admin, "DROP SINK missing"),
    (Admin, "SHOW CREATE SINK missing"),
    (Admin, "CREATE REPLICATION r INTO c FROM 'no URL'"),
    (Admin, "ALTER REPLICATION missing PROMOTE"),
    (Admin, "DROP REPLICATION missing"),
    (Admin, "BACKUP TABLE t TO 'folder'"),
    (Admin, "RESTORE TABLE c FROM 'folder'"),
    (Admin, "RESTORE TABLE counted FROM t AS OF now()"),
    (Admin, "UNDROP TABLE gone"),
    (Admin, "SHOW BACKUPS IN 'folder'"),
    (Admin, "CHECK BACKUP 'folder'"),
    (Admin, "DROP BACKUP SCHEDULE 'folder'"),
    (Admin, "REBALANCE"),
    (Admin, "ALTER CLUSTER UPGRADE"),
    (Admin, "ALTER NODE missing DRAIN"),
    (Admin, "CREATE USER reader PASSWORD 'x'"),
    (Admin, "CREATE ROLE reader"),
    (Admin, "ALTER ROLE missing NOLOGIN"),
    (Admin, "DROP ROLE missing"),
    (Admin, "GRANT SELECT ON t TO admin"),
    (Admin, "REVOKE SELECT ON t FROM admin"),
    (Admin, "GRANT team TO admin"),
    (Admin, "REVOKE team FROM admin"),
    (Admin, "ALTER DEFAULT PRIVILEGES FOR ROLE team REVOKE SELECT ON TABLES FROM admin"),
    (Admin, "REASSIGN OWNED BY team TO admin"),
    (Admin, "DROP OWNED BY team"),
    (Admin, "CREATE POLICY p ON t USING (true)"),
    (Admin, "ALTER POLICY missing ON t USING (true)"),
    (Admin, "DROP POLICY missing ON t"),
    (Admin, "SELECT * FROM system.audit_log"),
    (Reader, "SELECT * FROM system.query_log"),
    (Admin, "ALTER USER missing ROLE admin"),
    (Admin, "DROP USER missing"),
    (Admin, "ALTER USER missing PASSWORD 'x'"),
    (Reader, "CREATE TOKEN late VALID UNTIL '2001-01-01'"),
    (Admin, "CREATE TOKEN mine FOR USER missing"),
    (Reader, "DROP TOKEN missing"),
    (Admin, "DROP TOKEN mine FOR USER missing"),
    (Reader, "SELECT * FROM system.tokens"),
];

const ROUTES: [(Who, &str); 9] = [
    (Reader, "/v1/sql"),
    (Writer, "/v1/tables/{table}/rows"),
    (Reader, "/v1/replication"),
    (Anyone, "/health"),
    (Anyone, "/ready"),
    (Reader, "/metrics"),
    (Reader, "/openapi.json"),
    (Anyone, "/"),
    (Anyone, "/console/{file}"),
];

fn server() -> Server {
    let server = Server::guarded(&[]);
    server.sql("CREATE TABLE t (k INT PRIMARY KEY, a TEXT)");
    server.sql("CREATE TABLE counted (n SERIAL)");
    let objects = "CREATE ROLE team; CREATE INDEX by_a ON t (a); CREATE MATERIALIZED VIEW m AS SELECT 1; CREATE SCHEMA s;
        CREATE TYPE e AS ENUM ('a'); CREATE SEQUENCE n; CREATE TABLE gone (k INT); DROP TABLE gone";
    objects.split(';').for_each(|sql| drop(server.sql(sql)));
    server.sql("CREATE VIEW of_rejects AS SELECT * FROM system.rejects");
    for (_, name) in &USERS[..2] {
        server.sql(&format!("CREATE USER {name} PASSWORD 'pw' ROLE {name}"));
    }
    server.sql("ALTER USER admin PASSWORD 'pw'");
    server
}

#[test]
fn every_action_has_a_row() {
    use Action::{
        ManageOthersLogins, ReadAuditLog, ReadMetrics, ReadRejects, ReadUsers, Replicate,
        SeeOthersQueries, WriteRows,
    };
    let statements = STATEMENTS.iter().map(|(_, sql)| check_syntax(sql, Params::NONE).unwrap());
    // These actions are covered by the routes, the queries above and the tests of `system.queries`.
    let others = [
        Replicate,
        WriteRows,
        ReadRejects,
        ReadUsers,
        ReadAuditLog,
        ReadMetrics,
        SeeOthersQueries,
        ManageOthersLogins,
    ];
    assert_eq!(
        BTreeSet::from_iter(statements.chain(others)),
        Action::ALL.iter().copied().collect()
    );
}

#[test]
fn a_statement_needs_the_same_role_on_every_port() {
    let (mut server, mut wrong) = (server(), Vec::new());
    for (who, name) in USERS {
        server.log_in(name, "pw");
        let (pg, mut flight) = (Pg::connect(&server).unwrap(), Flight::connect(&server));
        for &(least, sql) in STATEMENTS {
            let status = server.try_sql(sql, json!([])).status;
            assert_ne!(status, 401);
            let refusals = [
                status == 403,
                pg.run(sql).is_err_and(|error| error.starts_with("42501")),
                flight.run(sql).is_err_and(|error| error.contains("PermissionDenied")),
            ];
            wrong.extend((refusals != [who < least; 3]).then_some((who, sql, refusals)));
        }
    }
    assert_eq!(wrong, []);
}

#[test]
fn every_route_and_call_needs_its_role() {
    let mut server = server();
    let listed = ROUTES.map(|(_, path)| path).join(", ");
    server.log_in("admin", "pw");
    let message = server.post("/none", &[], b"").json()["error"]["message"].take();
    assert_eq!(message, format!("the routes are {listed}"));

    for (who, name) in [(Anyone, "")].into_iter().chain(USERS) {
        server.login = (who != Anyone).then(|| (name.to_owned(), "pw".to_owned()));
        let expected = |least| (who < least).then_some(if who == Anyone { 401 } else { 403 });
        for (least, path) in ROUTES.into_iter().chain([(Reader, "/none")]) {
            let path = path.replace("{table}", "t").replace("{file}", "main.js");
            let status = server.post(&path, &[("Content-Type", NDJSON)], b"{\"k\": 1}").status;
            assert_eq!(
                [401, 403].contains(&status).then_some(status),
                expected(least),
                "{who:?}: {path}"
            );
        }
        let refusal = |error: String| {
            if error.contains("Unauthenticated") {
                401
            } else if error.contains("PermissionDenied") {
                403
            } else {
                panic!("{error}")
            }
        };
        let Flight(mut flight) = Flight::connect(&server);
        let tables = RUNTIME.block_on(flight.get_tables(CommandGetTables::default()));
        assert_eq!(tables.err().map(|error| refusal(format!("{error:?}"))), expected(Reader));
        let prepared = RUNTIME.block_on(async {
            flight
                .prepare("DELETE FROM t WHERE k = 2".to_owned(), None)
                .await?
                .execute_update()
                .await
        });
        assert_eq!(prepared.err().map(|error| refusal(format!("{error:?}"))), expected(Writer));
        let ingest = CommandStatementIngest { table: "t".to_owned(), ..Default::default() };
        let batch =
            RecordBatch::try_from_iter([("k", Arc::new(Int32Array::from(vec![1])) as _)]).unwrap();
        let ingested =
            RUNTIME.block_on(flight.execute_ingest(ingest, futures::stream::iter([Ok(batch)])));
        assert_eq!(ingested.err().map(|error| refusal(format!("{error:?}"))), expected(Writer));
        assert_eq!(Pg::connect(&server).is_ok(), who != Anyone);
    }
    assert_eq!(server.get("/health").status, 200);
}
