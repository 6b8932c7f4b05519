//! Walks every way to a table's rows, with every kind of right.

use std::sync::Arc;

use arrow::array::{Int32Array, RecordBatch, StringArray};
use arrow::util::pretty::pretty_format_batches;
use arrow_flight::sql::CommandStatementIngest;
use serde_json::json;

use crate::support::nodes::{Cluster, settle};
use crate::support::ports::{Flight, Pg, RUNTIME};
use crate::support::postgresql::PostgreSQL;
use crate::support::s3::Store;
use crate::support::server::{ADMIN_PASSWORD, Answer, NDJSON, Server, eventually};

/// Row 1 is that of the seller `own`. Row 2 is hidden from whom the policy restricts. Row 3 is hidden and deleted.
const SETUP: &[&str] = &[
    "CREATE TABLE t (k INT PRIMARY KEY, seller TEXT, note TEXT, n INT) WITH (shards = 3)",
    "INSERT INTO t VALUES (1, 'own', 'mine', 1), (2, 'other', 'secret', 987654), (3, 'other', 'x', 0)",
    "CREATE INDEX ON t (note)",
    "CREATE INDEX ON t (seller)",
    "CREATE MATERIALIZED VIEW by_seller AS SELECT seller, max(note) AS note FROM t GROUP BY 1",
    "CREATE MATERIALIZED VIEW by_note AS SELECT note, count(*) AS n FROM t GROUP BY 1",
    "FLUSH TABLE t",
    "DELETE FROM t WHERE k = 3",
    "CREATE MATERIALIZED VIEW refreshed WITH (refresh = 'manual') AS SELECT note FROM t",
    "CREATE VIEW plain AS SELECT * FROM t",
    "ALTER TABLE t ENABLE ROW LEVEL SECURITY",
    "CREATE POLICY sellers ON t USING (seller = current_setting('app.seller', true))",
    "GRANT TEMPORARY ON DATABASE keelstore TO PUBLIC",
    "CREATE ROLE viewers",
    "GRANT SELECT ON t, by_seller, by_note, refreshed, plain TO viewers",
    "CREATE USER nobody PASSWORD 'pw' BYPASSRLS",
    "CREATE USER columns PASSWORD 'pw' BYPASSRLS",
    "GRANT SELECT (k, seller), INSERT (k, seller), UPDATE (seller) ON t TO columns",
    "CREATE USER viewer PASSWORD 'pw' BYPASSRLS IN ROLE viewers",
    "CREATE USER seller PASSWORD 'pw' IN ROLE viewers",
    "GRANT INSERT, UPDATE, DELETE ON t TO seller",
    "CREATE USER old_writer PASSWORD 'pw' ROLE writer",
    "CREATE USER boss PASSWORD 'pw' IN ROLE viewers",
    "ALTER TABLE t OWNER TO boss",
    "ALTER USER seller SET app.seller = 'own'",
    "ALTER USER old_writer SET app.seller = 'own'",
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Reach {
    Nothing,
    OwnRows,
    AllRows,
}
use Reach::{AllRows, Nothing, OwnRows};

/// Each user, with the notes that it can read, and those that it can write. Those who reach all rows come first, so that
/// their plans are in the caches.
const USERS: [(&str, Reach, Reach); 6] = [
    ("boss", AllRows, AllRows),
    ("viewer", AllRows, Nothing),
    ("seller", OwnRows, OwnRows),
    ("old_writer", OwnRows, OwnRows),
    ("columns", Nothing, Nothing),
    ("nobody", Nothing, Nothing),
];

/// Each gives the notes of the rows that its user may see.
const READS: &[&str] = &[
    "SELECT note FROM t",
    "SELECT note FROM t WHERE k IN (1, 2)",
    "SELECT note FROM t WHERE k = 1 UNION ALL SELECT note FROM t WHERE k = 2",
    "SELECT note FROM t WHERE note IN ('mine', 'secret')",
    "SELECT note FROM t WHERE seller IN ('own', 'other')",
    "SELECT note FROM t ORDER BY n DESC LIMIT 2",
    "SELECT min(note) || max(note) FROM t",
    "SELECT note FROM generate_series(1, 3) s (k) JOIN t USING (k)",
    "SELECT (SELECT note FROM t WHERE t.k = s.k) FROM generate_series(1, 3) s (k)",
    "SELECT note FROM plain",
    "SELECT note FROM by_seller",
    "SELECT note FROM by_note",
    "SELECT max(note) FROM t GROUP BY seller",
    "SELECT note, count(*) FROM t GROUP BY 1",
    "SELECT note FROM changes('t', 0)",
    "SELECT note FROM t FOR SYSTEM_TIME AS OF POSITION 1",
];

/// None may give a value of a hidden row, neither in its rows nor in its error.
const PROBES: &[&str] = &[
    "SELECT note FROM t WHERE k = 2",
    "SELECT k FROM t WHERE k = 2 AND note::int = 1",
    "SELECT k FROM t WHERE CASE WHEN k = 2 THEN note::int END = 1",
    "SELECT k FROM t WHERE n::smallint > 0",
    "SELECT k FROM plain WHERE n::smallint > 0",
    "SELECT a.k FROM t a JOIN t b ON a.n::smallint = b.k",
    "SELECT 1 FROM by_seller WHERE nullif(note, 'mine')::int = 1",
    "SELECT k FROM changes('t', 0) WHERE n::smallint > 0",
    "SELECT k FROM t FOR SYSTEM_TIME AS OF POSITION 1 WHERE n::smallint > 0",
    "UPDATE t SET n = n WHERE n::smallint < 0",
    "DELETE FROM t WHERE n::smallint < 0",
    "INSERT INTO t (k, seller) VALUES (2, 'own') RETURNING note::int",
    "MERGE INTO t USING (VALUES (2)) s (k) ON s.k = t.k WHEN MATCHED AND t.note::int = 1 THEN DELETE",
    "EXPLAIN ANALYZE VERBOSE SELECT min(n), max(n), max(note) FROM t",
    "EXPLAIN ANALYZE VERBOSE SELECT k FROM t ORDER BY n DESC LIMIT 1",
    "EXPLAIN ANALYZE VERBOSE SELECT a.k FROM t a JOIN t b USING (n)",
    "EXPLAIN VERBOSE SELECT max(n) FROM t",
    "SELECT note FROM refreshed",
    "CHECK TABLE t",
];

/// A write's result is its error, if it has one.
type Write = fn(&Server, i32, &str) -> Result<(), String>;

/// Each gives the row with a key a seller, and the note `new`.
const WRITES: [(&str, Write); 7] = [
    ("INSERT", |server, k, seller| {
        run(server, &format!("INSERT INTO t (k, seller, note) VALUES ({k}, '{seller}', 'new')"))
    }),
    ("INSERT SELECT", |server, k, seller| {
        run(server, &format!("BEGIN; INSERT INTO t SELECT {k}, '{seller}', 'new'; COMMIT"))
    }),
    ("ON CONFLICT", |server, k, seller| {
        let update = "DO UPDATE SET seller = excluded.seller, note = excluded.note, n = excluded.n";
        run(
            server,
            &format!("INSERT INTO t VALUES ({k}, '{seller}', 'new') ON CONFLICT (k) {update}"),
        )
    }),
    ("MERGE", |server, k, seller| {
        let insert = format!("WHEN NOT MATCHED THEN INSERT VALUES ({k}, '{seller}', 'new')");
        let update = format!("WHEN MATCHED THEN UPDATE SET seller = '{seller}', note = 'new'");
        run(
            server,
            &format!("MERGE INTO t USING (VALUES ({k})) s (k) ON s.k = t.k {update} {insert}"),
        )
    }),
    ("COPY", |server, k, seller| {
        let pg = Pg::connect(server).unwrap();
        pg.copy("COPY t (k, seller, note) FROM STDIN", format!("{k}\t{seller}\tnew\n")).map(drop)
    }),
    ("the write route", |server, k, seller| {
        let record = json!({"k": k, "seller": seller, "note": "new"}).to_string();
        text(server.write("t", NDJSON, record)).map(drop)
    }),
    ("Flight", |server, k, seller| {
        let batch = RecordBatch::try_from_iter([
            ("k", Arc::new(Int32Array::from(vec![k])) as _),
            ("seller", Arc::new(StringArray::from(vec![seller])) as _),
            ("note", Arc::new(StringArray::from(vec!["new"])) as _),
        ]);
        let ingest = CommandStatementIngest { table: "t".to_owned(), ..Default::default() };
        let (batches, Flight(mut flight)) =
            (futures::stream::iter([Ok(batch.unwrap())]), Flight::connect(server));
        RUNTIME
            .block_on(flight.execute_ingest(ingest, batches))
            .map(drop)
            .map_err(|it| it.to_string())
    }),
];

fn run(server: &Server, sql: &str) -> Result<(), String> {
    Pg::connect(server).unwrap().run(sql).map(drop)
}

fn text(answer: Answer) -> Result<String, String> {
    if answer.status == 200 { Ok(answer.text()) } else { Err(answer.text()) }
}

fn is_refusal(error: &str) -> bool {
    error.contains("permission denied") || error.contains("row-level security")
}

/// What a query gives on each port, and through each statement that can hold it.
fn results(server: &Server, sql: &str) -> Vec<Result<String, String>> {
    let (pg, mut flight) = (Pg::connect(server).unwrap(), Flight::connect(server));
    let on_pg = |sql: &str| pg.run(sql).map(|it| it.concat());
    vec![
        text(server.try_sql(sql, json!([]))),
        on_pg(sql),
        on_pg(&format!("PREPARE p AS {sql}; EXECUTE p")),
        on_pg(&format!("CREATE TEMP TABLE kept AS {sql}; TABLE kept")),
        pg.copy_out(&format!("COPY ({sql}) TO STDOUT")),
        flight.run(sql).map(|it| pretty_format_batches(&it).unwrap().to_string()),
        on_pg(&format!("BEGIN; DECLARE c CURSOR FOR {sql}; FETCH ALL c; COMMIT")),
    ]
}

fn reach(result: &Result<String, String>) -> Reach {
    match result {
        Ok(rows) if rows.contains("secret") => AllRows,
        Ok(rows) if rows.contains("mine") => OwnRows,
        Err(error) if is_refusal(error) => Nothing,
        other => panic!("{other:?}"),
    }
}

fn check_reads(server: &Server, admin: &Pg, user: &str, expected: Reach) {
    for sql in READS {
        for (way, result) in results(server, sql).iter().enumerate() {
            assert_eq!(reach(result), expected, "{user}, way {way}: {sql}: {result:?}");
        }
    }
    let pg = Pg::connect(server).unwrap();
    assert_eq!(reach(&pg.copy_out("COPY t TO STDOUT")), expected, "{user}");
    let whole = if expected == AllRows { AllRows } else { Nothing };
    assert_eq!(reach(&text(server.try_sql("TABLE refreshed", json!([])))), whole, "{user}");
    if expected == AllRows {
        return;
    }
    let tables =
        admin.run("SELECT table_name FROM information_schema.tables WHERE table_schema = 'system'");
    let tables = tables.unwrap().into_iter().map(|name| format!("SELECT * FROM system.{name}"));
    for sql in PROBES.iter().map(|&it| it.to_owned()).chain(tables) {
        let said = server.try_sql(&sql, json!([]));
        // The query log has the user's own statements, which name no hidden value either.
        let leaks = ["secret", "987654"].map(|it| said.text().contains(it));
        assert!(said.status < 500 && leaks == [false; 2], "{user}: {sql}: {}", said.text());
    }
    if expected == OwnRows {
        assert_eq!(pg.run("SELECT k FROM changes('t', 0)").unwrap(), ["1"]);
        assert_eq!(pg.run("SELECT count(*) FROM t").unwrap(), ["1"]);
    }
}

fn check_writes(server: &Server, admin: &Pg, user: &str, reach: Reach) {
    let reset = "INSERT INTO t VALUES (1, 'own', 'mine', 1), (2, 'other', 'secret', 987654); DELETE FROM t WHERE k = 4";
    for (way, write) in WRITES {
        // The own row, a new one, the hidden one, the own one given away, and a new one for another seller.
        for (k, seller, is_own) in [
            (1, "own", true),
            (4, "own", true),
            (2, "own", false),
            (1, "other", false),
            (4, "other", false),
        ] {
            let (result, is_allowed) =
                (write(server, k, seller), reach == AllRows || reach == OwnRows && is_own);
            let case = format!("{user}, {way}, row {k} of {seller}: {result:?}");
            assert!(
                result.map_or_else(|it| !is_allowed && is_refusal(&it), |()| is_allowed),
                "{case}"
            );
            let written = admin.run("SELECT k FROM t WHERE note = 'new'").unwrap();
            assert_eq!(written, Vec::from_iter(is_allowed.then(|| k.to_string())), "{case}");
            if is_allowed {
                admin.run(reset).unwrap();
            }
        }
    }
    for k in [1, 2] {
        let statements = ["DELETE FROM t", "PURGE FROM t", "UPDATE t SET note = 'new'"];
        for way in statements.map(Some).into_iter().chain([None]) {
            let result = match way {
                Some(sql) => run(server, &format!("{sql} WHERE k = {k}")),
                None => {
                    text(server.write("t", NDJSON, json!({"k": k, "_op": "delete"}).to_string()))
                        .map(drop)
                }
            };
            let left = admin.run("SELECT count(*) FROM t WHERE note <> 'new'").unwrap();
            let is_allowed = reach == AllRows || reach == OwnRows && k == 1;
            assert_eq!(
                left,
                [if is_allowed { "1" } else { "2" }],
                "{user}, {way:?}, row {k}: {result:?}"
            );
            admin.run(reset).unwrap();
        }
    }
}

fn check_replication(server: &Server, follower: &Server, user: &str, reach: Reach) {
    let options = format!("table = 't', user = '{user}', password = 'pw'");
    let create =
        format!("CREATE REPLICATION {user} INTO {user} FROM '{}' WITH ({options})", server.url);
    match reach {
        AllRows => {
            follower.sql(&create);
            follower.wait_for(
                &format!("SELECT note FROM {user} ORDER BY k"),
                json!([["mine"], ["secret"]]),
            );
        }
        _ => {
            let refusal = text(follower.try_sql(&create, json!([]))).unwrap_err();
            assert!(is_refusal(&refusal), "{user}: {refusal}");
        }
    }
}

fn walk(mut server: Server, admin: &Pg) {
    let follower = Server::start();
    for (user, reads, _) in USERS {
        server.log_in(user, "pw");
        eventually("the node knows the user", || Pg::connect(&server).ok());
        check_reads(&server, admin, user, reads);
        check_replication(&server, &follower, user, reads);
    }
    for (user, _, writes) in USERS {
        server.log_in(user, "pw");
        check_writes(&server, admin, user, writes);
    }
}

#[test]
fn on_one_machine() {
    let server = Server::guarded(&[]);
    let admin = Pg::connect(&server).unwrap();
    SETUP.iter().for_each(|sql| drop(server.sql(sql)));
    walk(server, &admin);
}

#[test]
fn on_another_node() {
    let database = PostgreSQL::start();
    let mut cluster = Cluster::new(&database, Store::shared());
    cluster.variables.push(format!("KEELSTORE_ADMIN_PASSWORD={ADMIN_PASSWORD}"));
    let [mut a, b] = cluster.nodes(["a", "b"]);
    a.log_in("admin", ADMIN_PASSWORD);
    SETUP.iter().for_each(|sql| drop(a.sql(sql)));
    settle(&a);
    walk(b, &Pg::connect(&a).unwrap());
}

#[test]
fn a_live_view_serves_a_restricted_user_only_if_it_groups_by_what_the_policy_reads() {
    let mut server = Server::guarded(&[]);
    SETUP.iter().for_each(|sql| drop(server.sql(sql)));
    server.log_in("seller", "pw");
    let uses = |view: &str, sql: &str| {
        server.sql(&format!("EXPLAIN {sql}")).to_string().contains(&format!("view={view}"))
    };
    assert!(uses("by_seller", "SELECT max(note) FROM t GROUP BY seller"));
    assert!(uses("by_seller", "SELECT note FROM by_seller"));
    assert!(!uses("by_note", "SELECT * FROM by_note"));
}
