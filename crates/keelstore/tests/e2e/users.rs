//! Users: logging in, losing rights, and keeping passwords.

use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::support::ports::{Flight, Pg, RUNTIME};
use crate::support::programs::stdout;
use crate::support::server::{ADMIN_PASSWORD, Server};

#[test]
fn open_connections_follow_their_user() {
    let mut server = Server::guarded(&[]);
    let admin = Pg::connect(&server).unwrap();
    admin
        .run("CREATE TABLE t (k INT PRIMARY KEY); CREATE USER w PASSWORD 'pw' ROLE writer")
        .unwrap();
    server.login = None;
    let mut flight = Flight::connect(&server);
    RUNTIME.block_on(flight.0.handshake("w", "pw")).unwrap();
    server.log_in("w", "pw");
    let pg = Pg::connect(&server).unwrap();

    pg.run("BEGIN; INSERT INTO t VALUES (1)").unwrap();
    admin.run("ALTER USER w ROLE reader").unwrap();
    assert!(pg.run("COMMIT").unwrap_err().starts_with("42501"));
    assert_eq!(pg.run("SELECT count(*) FROM t").unwrap(), ["0"]);
    flight.run("SELECT 1").unwrap();
    server.sql("SELECT 1");

    // A user that is recreated with the same name and password is a different user.
    admin.run("DROP USER w; CREATE USER w PASSWORD 'pw' ROLE admin").unwrap();
    for sql in ["SELECT * FROM t WHERE k = 1", "SELECT 1", "SHOW ALL"] {
        assert!(pg.run(sql).unwrap_err().contains("has been dropped"), "{sql}");
    }
    assert!(flight.run("SELECT 1").unwrap_err().contains("Unauthenticated"));
    server.sql("ALTER USER w PASSWORD 'another'");
    server.try_sql("SELECT 1", json!([])).fails(401, &["password is wrong"]);
}

#[test]
fn authentication_is_turned_on_by_the_variable_and_stays_on() {
    let open = Server::start();
    open.try_sql("CREATE USER a PASSWORD 'pw'", json!([]))
        .fails(400, &["KEELSTORE_ADMIN_PASSWORD"]);
    let refusal = open.cli(&["serve", "--data", "other", "--pg", "0.0.0.0:0"]).stderr;
    assert!(String::from_utf8(refusal).unwrap().contains("set KEELSTORE_ADMIN_PASSWORD"));

    let mut server = Server::guarded(&[]);
    for sql in ["DROP USER admin", "ALTER USER admin ROLE writer"] {
        server.try_sql(sql, json!([])).fails(400, &["no admin"]);
    }
    server.try_sql("CREATE USER a PASSWORD ''", json!([])).fails(400, &["1 to 1024 bytes"]);
    // Send a verifier, as a client does that keeps the password to itself.
    let verifier = postgres_protocol::password::scram_sha_256(b"pw");
    server.try_sql("CREATE USER a PASSWORD $1", json!([verifier])).ok();
    server.sql("ALTER USER admin PASSWORD 'forgotten'");
    server.crash_and_restart();
    assert_eq!(
        server.sql("SELECT name, role FROM system.users"),
        json!([["a", null], ["admin", "admin"]])
    );

    server.unset("KEELSTORE_ADMIN_PASSWORD");
    server.crash_and_restart();
    server.login = None;
    let refusal = server.try_sql("SELECT 1", json!([]));
    assert!(refusal.headers["www-authenticate"].to_str().unwrap().starts_with("Basic"));
    server.log_in("a", "pw");
    assert_eq!(Pg::connect(&server).unwrap().run("SELECT current_user").unwrap(), ["a"]);
    let named = [("Content-Type", "application/json"), ("Host", "db.example")];
    server.post("/v1/sql", &named, br#"{"sql": "SELECT 1"}"#).ok();
}

#[test]
fn failures_in_a_row_are_slowed_on_all_ports_and_for_that_name_only() {
    let mut server = Server::guarded(&[]);
    server.log_in("nobody", "a guess");
    let started = Instant::now();
    for _ in 0..2 {
        server.try_sql("SELECT 1", json!([])).fails(401, &["the user or the password is wrong"]);
        assert_eq!(Pg::connect(&server).err().unwrap(), "28P01 the user or the password is wrong");
        assert!(Flight::connect(&server).run("SELECT 1").unwrap_err().contains("is wrong"));
    }
    assert!(started.elapsed() >= Duration::from_millis(250 + 500 + 1000));
    assert!(server.read("log").contains("logins are failing"));
    server.log_in("admin", ADMIN_PASSWORD);
    server.sql("SELECT 1");
}

#[test]
fn no_password_is_shown_logged_or_stored() {
    let mut server = Server::guarded(&[]);
    server.sql("CREATE TABLE t (k INT)");
    let mut said = String::new();
    for sql in [
        "CREATE USER a PASSWORD 'hunter2'",
        "CREATE USER a PASSWORD 'hunter2'",
        "CREATE USER b PASSWORD hunter2",
        "CREATE USER b 'hunter2'",
        "CREATE USER b PASSWORD 'x' hunter2",
        "CREATE USER b PASSWORD 'hunter2",
        "CREATE ROLE b PASSWORD 'hunter2'",
        "ALTER USER a PASSWORD 'hunter2' ROLE boss",
        "ALTER USER a PASSWORD 'SCRAM-SHA-256$hunter2'",
        "DROP USER a PASSWORD 'hunter2'",
        "CREATE REPLICATION r INTO c FROM 'no URL' password 'hunter2'",
        "SELECT * FROM system.users",
        "SELECT * FROM pg_roles",
    ] {
        said += &server.try_sql(sql, json!([])).text();
        said += &format!("{:?}", Pg::connect(&server).unwrap().run(sql));
    }
    let json = [("Content-Type", "application/json")];
    said += &server.post("/v1/sql", &json, br#""CREATE USER b PASSWORD 'hunter2'""#).text();
    server.log_in("hunter2", "hunter2");
    (0..4).for_each(|_| said += &server.try_sql("SELECT 1", json!([])).text());
    assert!(!said.to_lowercase().contains("hunter2") && !said.contains("SCRAM"), "{said}");

    server.crash();
    let files_with = |text: &str| {
        let mut grep = Command::new("sh");
        grep.args(["-c", "grep -rlF \"$0\" . || true", text]).current_dir(server.folder.path());
        stdout(grep.output().unwrap())
    };
    assert_eq!(files_with("hunter2") + &files_with(ADMIN_PASSWORD), "");
    assert!(files_with("SCRAM-SHA-256$4096").contains("catalog"));
}
