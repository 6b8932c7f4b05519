//! API tokens, and users who change their own passwords.

use serde_json::json;

use crate::support::ports::{Flight, Pg, RUNTIME};
use crate::support::server::{ADMIN_PASSWORD, Answer, NDJSON, Server, eventually};

fn with_token(server: &mut Server, token: &str, sql: &str) -> Answer {
    let (login, header) = (server.login.take(), format!("Bearer {token}"));
    let headers = [("Content-Type", "application/json"), ("Authorization", &header)];
    let answer = server.post("/v1/sql", &headers, json!({"sql": sql}).to_string().as_bytes());
    server.login = login;
    answer
}

fn create(server: &Server, rest: &str) -> String {
    server.sql(&format!("CREATE TOKEN {rest}"))[0][0].as_str().unwrap().to_owned()
}

#[test]
fn a_token_has_its_users_rights_until_it_expires_or_is_dropped() {
    let mut server = Server::guarded(&[]);
    server.sql("CREATE TABLE t (k INT)");
    server.sql("CREATE USER w PASSWORD 'pw' ROLE writer");
    create(&server, "own");
    let old = create(&server, "old FOR USER w");
    server.log_in("w", "pw");
    let new = Pg::connect(&server).unwrap().run("CREATE TOKEN new").unwrap().remove(0);
    server.try_sql("CREATE TOKEN new", json!([])).fails(409, &["exists"]);
    server.try_sql("CREATE TOKEN late VALID UNTIL '2001-01-01'", json!([])).fails(400, &["future"]);
    server.crash_and_restart();
    assert_eq!(
        server.sql("SELECT user_name, name, expires_at FROM system.tokens"),
        json!([["w", "new", null], ["w", "old", null]])
    );
    assert_eq!(with_token(&mut server, &old, "SELECT current_user").ok()["rows"], json!([["w"]]));
    with_token(&mut server, &old, "DROP TABLE t").fails(403, &["admin"]);
    with_token(&mut server, &format!("{old}x"), "SELECT 1").fails(401, &["token"]);
    for sql in ["CREATE TOKEN more", "ALTER USER w PASSWORD 'mine'"] {
        with_token(&mut server, &old, sql).fails(403, &["not with a token"]);
    }

    let login = server.login.take();
    let mut flight = Flight::connect(&server);
    flight.0.set_header("authorization", format!("Bearer {old}"));
    flight.run("SELECT 1").unwrap();
    let hello = futures::stream::iter([arrow_flight::HandshakeRequest::default()]);
    let mut hello = tonic::Request::new(hello);
    hello.metadata_mut().insert("authorization", format!("Bearer {old}").parse().unwrap());
    let answer = RUNTIME.block_on(flight.0.inner_mut().handshake(hello)).unwrap();
    assert_eq!(answer.metadata().get("authorization").unwrap(), &format!("Bearer {old}"));
    let headers = [("Content-Type", NDJSON), ("Authorization", &format!("Bearer {new}"))];
    server.post("/v1/tables/t/rows", &headers, b"{\"k\": 1}").ok();
    server.login = login;

    with_token(&mut server, &new, "DROP TOKEN old").ok();
    with_token(&mut server, &old, "SELECT 1").fails(401, &["token"]);
    assert!(flight.run("SELECT 1").unwrap_err().contains("Unauthenticated"));
    let brief = create(&server, "brief VALID UNTIL now() + INTERVAL '1 second'");
    let ended = eventually("it expires", || {
        Some(with_token(&mut server, &brief, "SELECT 1")).filter(|it| it.status != 200)
    });
    ended.fails(401, &["expired"]);
    server.log_in("admin", ADMIN_PASSWORD);
    server.sql("DROP USER w");
    server.sql("CREATE USER w PASSWORD 'pw'");
    with_token(&mut server, &new, "SELECT 1").fails(401, &["token"]);
}

#[test]
fn a_user_changes_only_their_own_password() {
    let mut server = Server::guarded(&[]);
    server.sql("CREATE USER r PASSWORD 'pw' ROLE reader");
    server.log_in("r", "pw");
    server.try_sql("ALTER USER admin PASSWORD 'mine'", json!([])).fails(403, &["admin"]);
    server.try_sql("ALTER USER r PASSWORD 'new' ROLE admin", json!([])).fails(403, &["admin"]);
    let pg = Pg::connect(&server).unwrap();
    pg.run("BEGIN; ALTER USER r PASSWORD 'never'; ROLLBACK").unwrap();
    server.sql("ALTER USER r PASSWORD 'second'");
    pg.run("ALTER USER CURRENT_USER PASSWORD 'third'").unwrap();
    server.try_sql("SELECT 1", json!([])).fails(401, &[]);
    server.log_in("r", "third");
    server.sql("SELECT 1");
}
