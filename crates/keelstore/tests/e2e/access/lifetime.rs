//! Rights stay with their tables through restarts, backups, restores and dumps.

use serde_json::json;

use crate::support::ports::Pg;
use crate::support::postgresql::{PostgreSQL, program};
use crate::support::server::Server;

const USERS: &str = "CREATE ROLE team; CREATE USER ana PASSWORD 'pw' IN ROLE team";

fn server() -> Server {
    let server = Server::guarded(&["--files", "/"]);
    let admin = Pg::connect(&server).unwrap();
    admin.run(USERS).unwrap();
    admin
        .run(
            "CREATE SCHEMA s; CREATE TABLE s.t (k INT PRIMARY KEY, who TEXT, pay INT);
            INSERT INTO s.t VALUES (1, 'ana', 1), (2, 'bo', 2);
            GRANT USAGE ON SCHEMA s TO team; GRANT SELECT (k, who) ON s.t TO team",
        )
        .unwrap();
    admin.run("ALTER TABLE s.t ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON s.t TO team USING (who = current_user)").unwrap();
    server
}

#[track_caller]
fn expect_rights(port: u16) {
    let ana = Pg::as_user(port, "ana").unwrap();
    assert_eq!(ana.run("SELECT k FROM s.t").unwrap(), ["1"]);
    assert!(ana.run("SELECT pay FROM s.t").unwrap_err().starts_with("42501"));
}

#[test]
fn through_a_crash_a_rewrite_and_the_past() {
    let mut server = server();
    server.crash_and_restart();
    expect_rights(server.pg_port());
    for script in [
        "ALTER TABLE s.t SET (shards = 3)",
        "ALTER TABLE s.t ALTER COLUMN pay TYPE TEXT",
        "VACUUM s.t",
        "DROP TABLE s.t; UNDROP TABLE s.t",
        "ALTER TABLE s.t RENAME TO u; ALTER TABLE s.u RENAME TO t",
    ] {
        script.split(';').for_each(|sql| drop(server.sql(sql)));
        expect_rights(server.pg_port());
    }
    // A new table of the same name has none of the grants.
    server.sql("DROP TABLE s.t");
    server.sql("CREATE TABLE s.t (k INT)");
    server.log_in("ana", "pw");
    server.try_sql("SELECT k FROM s.t", json!([])).fails(403, &["SELECT"]);
}

#[test]
fn going_back_in_time_keeps_the_present_policies() {
    let server = server();
    server.sql("RESTORE TABLE s.t AS OF POSITION 1");
    expect_rights(server.pg_port());
    server.sql("RESTORE TABLE before FROM s.t AS OF POSITION 1");
    server.sql("CREATE USER old PASSWORD 'pw' ROLE reader");
    let old = Pg::as_user(server.pg_port(), "old").unwrap();
    assert_eq!(old.run("SELECT count(*) FROM before").unwrap(), ["0"]);
}

#[test]
fn through_a_backup() {
    let (server, other, folder) =
        (server(), Server::guarded(&["--files", "/"]), tempfile::tempdir().unwrap());
    let url = format!("file://{}", folder.path().display());
    server.sql(&format!("BACKUP DATABASE TO '{url}'"));
    other.sql(&format!("RESTORE DATABASE FROM '{url}'"));
    expect_rights(other.pg_port());
}

#[test]
fn through_pg_dump_into_postgresql_and_back_here() {
    let (server, other, database) = (server(), Server::guarded(&[]), PostgreSQL::start());
    let client = |server: &Server, name: &str, port: u16, arguments: &[&str]| {
        let mut command = server.command(program(name).to_str().unwrap());
        command
            .args(["-h", "127.0.0.1", "-p", &port.to_string(), "-d", "postgres"])
            .args(arguments);
        let output = command.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    };
    let listed = client(
        &server,
        "psql",
        server.pg_port(),
        &["-Xc", "\\dp s.t", "-c", "\\du", "-c", "\\d s.t"],
    );
    assert!(listed.contains("team=r/admin") && listed.contains("POLICY \"own\""), "{listed}");
    client(&server, "pg_dump", server.pg_port(), &["-f", "dump.sql"]);
    database.sql(&format!("CREATE USER admin SUPERUSER; {USERS}"));
    Pg::connect(&other).unwrap().run(USERS).unwrap();
    for port in [database.port, other.pg_port()] {
        client(&server, "psql", port, &["-Xv", "ON_ERROR_STOP=1", "-f", "dump.sql"]);
        expect_rights(port);
    }
}
