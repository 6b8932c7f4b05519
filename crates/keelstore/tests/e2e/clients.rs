//! Real clients, each over TLS and with a password. Their programs are in `tests/clients`.

use std::process::Command;

use crate::support::certificate::Certificate;
use crate::support::docs;
use crate::support::postgresql::{PostgreSQL, program};
use crate::support::programs::{PYTEST, expect_success, stdout};
use crate::support::server::{Server, tool};

const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

struct Target {
    server: Server,
    trusted: Certificate,
    _own: Certificate,
}

impl Target {
    fn start() -> Self {
        let trusted = Certificate::new(None);
        let own = Certificate::new(Some(&trusted));
        Self { server: own.serve(), trusted, _own: own }
    }

    fn command(&self, program: &str) -> Command {
        let mut command = self.server.command(program);
        command.envs([
            ("PGHOST", "127.0.0.1"),
            ("PGDATABASE", "keelstore"),
            ("PGSSLMODE", "verify-full"),
        ]);
        command
            .env("PGPORT", self.server.pg_port().to_string())
            .env("PGSSLROOTCERT", self.trusted.file());
        command.env("FLIGHT_URL", format!("grpc+tls://127.0.0.1:{}", self.server.flight_port()));
        command
    }

    fn pytest(&self, file: &str) -> Command {
        let mut command = self.command(tool("python/bin/python").to_str().unwrap());
        command.args(PYTEST).arg(format!("{PROGRAMS}/{file}"));
        command
    }
}

#[test]
fn psql() {
    let target = Target::start();
    let psql = |commands: &[&str]| {
        let mut psql = target.command(program("psql").to_str().unwrap());
        psql.args(["-XAq", "-P", "footer=off", "-v", "ON_ERROR_STOP=1"]);
        stdout(psql.args(commands.iter().flat_map(|command| ["-c", command])).output().unwrap())
    };
    let file = "id,note\n1,\"a, b\"\n2,\n";
    std::fs::write(target.server.folder.path().join("in.csv"), file).unwrap();
    psql(&[
        "CREATE TABLE t (id INT PRIMARY KEY, note TEXT, paid DECIMAL(9,2) DEFAULT 1, tags TEXT[])",
        "CREATE VIEW v AS SELECT id FROM t",
        r"\copy t (id, note) FROM 'in.csv' CSV HEADER",
        r"\copy (SELECT id, note FROM t ORDER BY id) TO 'out.csv' CSV HEADER",
    ]);
    assert_eq!(target.server.read("out.csv"), file);
    for (command, line) in [
        (r"\dt", "public|t|table|admin"),
        (r"\d", "public|v|view|admin"),
        (r"\d t", "id|integer||not null|"),
        (r"\d t", "paid|numeric(9,2)|||1.00"),
        (r"\d+ t", "tags|text[]||||plain|||"),
        (r"\d+ v", "id|integer||||plain|"),
        (r"\di", "public|t_pkey|index|admin|t"),
        (r"\dn", "system|admin"),
        (r"\du", "admin|Superuser, Create role|{}"),
        ("SELECT paid FROM t WHERE id = 2", "1.00"),
    ] {
        let shown = psql(&[command]);
        assert!(shown.lines().any(|own| own == line), "{command} gives {shown}");
    }
    assert!(
        psql(&[r"\pset format aligned", r"\d t"]).contains("\"t_pkey\" PRIMARY KEY, hash (id)")
    );
    assert!(psql(&[r"\l"]).contains("keelstore|admin|UTF8"));
}

#[test]
fn psycopg() {
    let real = PostgreSQL::start();
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", real.port);
    expect_success(Target::start().pytest("test_psycopg.py").env("REAL_POSTGRESQL", url));
}

#[test]
fn sqlalchemy_and_pandas() {
    expect_success(&mut Target::start().pytest("test_sqlalchemy.py"));
}

/// Runs a client's tests on PostgreSQL, which proves their expected answers, and then on Keelstore.
fn on_both(make: impl Fn(&Target) -> Command) {
    let (real, target) = (PostgreSQL::start(), Target::start());
    let mut on_real = make(&target);
    on_real.env("PGPORT", real.port.to_string()).env_remove("PGSSLROOTCERT");
    expect_success(on_real.envs([
        ("PGUSER", "postgres"),
        ("PGDATABASE", "postgres"),
        ("PGSSLMODE", "disable"),
    ]));
    expect_success(&mut make(&target));
}

#[test]
fn dbt() {
    on_both(|target| {
        let mut command = target.pytest("test_dbt.py");
        command.env("DBT", tool("dbt/bin/dbt"));
        command
    });
}

#[test]
fn asyncpg() {
    on_both(|target| target.pytest("test_asyncpg.py"));
}

#[test]
fn pgx() {
    on_both(|target| {
        let mut command = target.command("go");
        command.args(["-C", &format!("{PROGRAMS}/pgx"), "run", "."]);
        command
    });
}

#[test]
fn django() {
    on_both(|target| target.pytest("test_django.py"));
}

#[test]
fn sqlalchemys_orm() {
    on_both(|target| target.pytest("test_orm.py"));
}

#[test]
fn data_frames() {
    on_both(|target| target.pytest("test_dataframes.py"));
}

#[test]
fn what_dashboards_send() {
    on_both(|target| target.pytest("test_dashboards.py"));
}

#[test]
fn pg_dump() {
    let real = PostgreSQL::start();
    let url = format!("postgres://postgres@127.0.0.1:{}/postgres?sslmode=disable", real.port);
    expect_success(
        Target::start()
            .pytest("test_pg_dump.py")
            .env("REAL_POSTGRESQL", url)
            .env("PG_DUMP", program("pg_dump"))
            .env("PSQL", program("psql")),
    );
}

#[test]
fn adbc() {
    expect_success(&mut Target::start().pytest("test_adbc.py"));
}

#[test]
fn jdbc() {
    let (driver, source) =
        (format!("{}/*", tool("jdbc/lib").display()), format!("{PROGRAMS}/Jdbc.java"));
    expect_success(Target::start().command("java").args([
        "-Dfile.encoding=UTF-8",
        "-cp",
        &driver,
        &source,
    ]));
}

#[test]
fn node_postgres() {
    let (modules, source) = (tool("node/node_modules"), format!("{PROGRAMS}/node.js"));
    expect_success(Target::start().command("node").arg(source).env("NODE_PATH", modules));
}

#[test]
fn the_docs_examples_connect() {
    let server = Server::guarded(&[]);
    let (pg, flight) = (server.pg_port().to_string(), server.flight_port().to_string());
    let edit = |block: &str| {
        let psql = format!("{} -v ON_ERROR_STOP=1 ", program("psql").display());
        block
            .replace("7481", "FLIGHT")
            .replace("7432", &pg)
            .replace("FLIGHT", &flight)
            .replace("psql ", &psql)
    };
    docs::run_with("clients.md", &server, edit, |kind, body| {
        let (program, flag) = match kind {
            "python" => (tool("python/bin/python"), "-c"),
            "js" => ("node".into(), "-e"),
            _ => return,
        };
        let mut command = server.command(program.to_str().unwrap());
        expect_success(command.args([flag, body]).env("NODE_PATH", tool("node/node_modules")));
    });
    assert_eq!(server.sql("SELECT * FROM popular"), serde_json::json!([["/", 4]]));
    docs::run("security.md", &server, str::to_owned);
}
