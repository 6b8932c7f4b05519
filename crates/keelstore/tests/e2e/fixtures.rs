//! Data stored by earlier releases must open intact. Each folder of `tests/fixtures` was made by
//! the release that introduced its format, and is never changed; see `docs/format.md`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use keelstore_catalog::FormatVersion;
use serde_json::json;

use crate::secrets::is_in_any_file;
use crate::support::broker::Broker;
use crate::support::mirror::create_mirror;
use crate::support::nodes::{Cluster, settle};
use crate::support::postgresql::{PostgreSQL, program};
use crate::support::programs::{expect_success, stdout};
use crate::support::s3::Store;
use crate::support::server::{NDJSON, Server, eventually};
use crate::support::slt::{self, Between};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
/// The password whose verifier is stored in the fixtures.
const PASSWORD: &str = "fixture";
/// The host in the fixtures' stored addresses. They are dialled when a fixture is opened, and no
/// other test listens on this host.
const NOWHERE: &str = "127.0.0.77";

fn tar(folder: &Path, arguments: &[&str]) {
    let mut tar = Command::new("tar");
    expect_success(
        tar.args(["--owner=0", "--group=0", "--numeric-owner", "-C"]).arg(folder).args(arguments),
    );
}

fn pack(folder: &Path, part: &str, archive: PathBuf) {
    tar(folder, &["--exclude=cache", "--exclude=spill", "-czf", archive.to_str().unwrap(), part]);
}

/// A server's `--data` and `--files`, in a folder that outlives it.
struct Place(tempfile::TempDir);

impl Place {
    /// Creates the folders. `file` is the name of the one file that the file source will find.
    fn new(file: &str) -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        fs::create_dir_all(place.path("files/in")).unwrap();
        fs::write(place.path(&format!("files/in/{file}")), "id,cents\n1,250\n").unwrap();
        place
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn unpack(&self, archive: PathBuf, into: &str) {
        tar(&self.path(into), &["-xzf", archive.to_str().unwrap()]);
    }

    fn variables(&self, is_new: bool) -> Vec<String> {
        let files = format!("KEELSTORE_FILES={}", self.path("files").display());
        let password = is_new.then(|| format!("KEELSTORE_ADMIN_PASSWORD={PASSWORD}"));
        let logs = ["QUERY", "AUDIT"].map(|log| format!("KEELSTORE_{log}_LOG_KEEP=100years"));
        [files].into_iter().chain(logs).chain(password).collect()
    }

    fn machine(&self, is_new: bool) -> Server {
        let (variables, data) = (self.variables(is_new), self.path("data"));
        let launcher =
            Vec::from_iter(["env"].into_iter().chain(variables.iter().map(String::as_str)));
        let mut server = Server::under(&launcher, &["serve", "--data", data.to_str().unwrap()]);
        server.log_in("admin", PASSWORD);
        server
    }

    fn node(&self, cluster: &Cluster, is_new: bool) -> Server {
        let (variables, peer) = (self.variables(is_new), "127.0.0.77:0");
        let [mut node] = Cluster { variables, peer, ..cluster.clone() }.nodes(["a"]);
        node.log_in("admin", PASSWORD);
        node
    }
}

fn run(file: PathBuf, server: Server, label: &str) -> Server {
    slt::run(&file, vec![server], Between::Nothing, label).remove(0)
}

fn prefix(cluster: &Cluster) -> &str {
    cluster.store.strip_prefix("s3://lake/").unwrap()
}

/// Runs `make.slt`, creates the objects that need a network address, and kills the server.
fn fill(mut server: Server, broker: &Broker, source: &PostgreSQL) {
    // Only an orderly stop is sure to store the logs.
    server.sql("CREATE ROLE logged");
    server.sql("DROP ROLE logged");
    assert!(server.terminate().success());
    server.restart().unwrap();
    let mut server = run(Path::new(FIXTURES).join("make.slt"), server, "");
    let (brokers, url) = (&broker.address, &server.url);
    server.sql(&format!(
        "CREATE SOURCE from_kafka INTO fed FROM KAFKA WITH (brokers = '{brokers}', topic = 'fed')"
    ));
    server.wait_for("SELECT sum(paid) FROM fed", json!([["12.50"]]));
    server.sql(&format!(
        "CREATE SOURCE in_avro INTO types FROM KAFKA WITH (brokers = '{brokers}', topic = 'quiet', \
         format = 'avro', envelope = 'debezium', deletes = 'ignore', infinity = 'clamp', \
         schema_registry = 'http://{NOWHERE}:8081', schema_registry_user = 'keelstore', \
         schema_registry_password = '{PASSWORD}')"
    ));
    server.wait_for("SELECT next_offset FROM system.sources WHERE name = 'in_avro'", json!([[0]]));
    for source in ["from_kafka", "in_avro"] {
        server.sql(&format!("ALTER SOURCE {source} PAUSE"));
        server.sql(&format!("ALTER SOURCE {source} SET (brokers = '{NOWHERE}:9092')"));
    }
    // Idempotency keys and rejects expire, so no later check can expect them. They are stored only
    // to show that they do not stop the fixture from opening.
    let headers = [("Content-Type", NDJSON), ("Idempotency-Key", "once")];
    server
        .post(
            "/v1/tables/types/rows?on_error=skip",
            &headers,
            b"{\"id\":3,\"wide\":\"NaN\"}\n{\"id\":\"x\"}",
        )
        .ok();
    server.sql(&format!(
        "CREATE REPLICATION copying INTO copied FROM '{url}' \
         WITH (table = 'rules', user = 'admin', password = '{PASSWORD}', shards = 3)"
    ));
    server.wait_for("SELECT count(*) > 0 FROM copied", json!([[true]]));
    server.sql("ALTER REPLICATION copying PAUSE");
    server.sql(&format!("ALTER REPLICATION copying SET (url = 'http://{NOWHERE}:7480')"));
    server.sql("CREATE SINK to_iceberg FROM many INTO ICEBERG WITH (url = 'lake')");
    server.sql(&format!(
        "CREATE SINK to_kafka FROM many INTO KAFKA WITH (brokers = '{brokers}', topic = 'sunk')"
    ));
    for sink in ["to_iceberg", "to_kafka"] {
        server.sql(&format!("FLUSH SINK {sink}"));
        server.sql(&format!("ALTER SINK {sink} PAUSE"));
    }
    server.sql(&format!("ALTER SINK to_kafka SET (brokers = '{NOWHERE}:9092')"));
    server.sql(&create_mirror(source, "postgres", "").replace("127.0.0.1", NOWHERE));
    server.wait_for("SELECT state FROM system.mirrors", json!([["running"]]));
    server.sql("ALTER MIRROR m PAUSE");
    server.sql("BACKUP DATABASE TO 'database' WITH (schedule = '100 years')");
    for table in ["types", "rules", "keys", "events", "fed", "later"] {
        server.sql(&format!("BACKUP TABLE {table} TO 'backups/{table}'"));
        let debt = server.metric(&format!("keelstore_flush_debt_bytes{{table=\"{table}\"}}"));
        assert!(debt > Some(0.0), "the log of {table} is flushed");
    }
    server.crash();
}

fn make(fixture: &Path, database: &PostgreSQL) {
    let (broker, store) = (Broker::shared(), Store::shared());
    broker.create_topic("fed", 2);
    broker.create_topic("quiet", 1);
    broker.produce("fed", 0, [r#"{"id": 1, "paid": 1}"#, r#"{"id": 2, "paid": 4}"#]);
    broker.produce("fed", 1, [r#"{"id": 2, "paid": 5}"#]);

    broker.create_topic("sunk", 1);
    let source = PostgreSQL::prepared(&format!(
        "echo \"listen_addresses = '127.0.0.1,{NOWHERE}'\" >> postgresql.conf"
    ));
    source
        .sql("CREATE TABLE up (id INT PRIMARY KEY, a TEXT); INSERT INTO up VALUES (1, 'mirrored')");

    let place = Place::new("first.csv");
    fill(place.machine(true), &broker, &source);
    pack(&place.path(""), "data", fixture.join("machine.tar.gz"));
    pack(&place.path("files"), "backups", fixture.join("backup.tar.gz"));
    pack(&place.path("files"), "database", fixture.join("database.tar.gz"));

    let (place, cluster) = (Place::new("first.csv"), Cluster::new(database, store));
    fill(place.node(&cluster, true), &broker, &source);
    let dump = Command::new(program("pg_dump")).args(["--no-owner", &cluster.catalog]).output();
    // Remove the commands that only recent versions of psql know.
    let is_portable =
        |line: &&str| !line.starts_with("\\restrict") && !line.starts_with("\\unrestrict");
    let dump: String = stdout(dump.unwrap()).split_inclusive('\n').filter(is_portable).collect();
    fs::write(fixture.join("catalog.sql"), dump).unwrap();
    for key in store.list(prefix(&cluster)) {
        let path = place.path(&key.replacen(prefix(&cluster), "store", 1));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, store.get(&key).unwrap()).unwrap();
    }
    pack(&place.path(""), "store", fixture.join("store.tar.gz"));
    fs::copy(Path::new(FIXTURES).join("check.slt"), fixture.join("check.slt")).unwrap();
}

fn upload(folder: &Path, key: &str) {
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        let key = format!("{key}/{}", entry.file_name().display());
        match entry.path().is_dir() {
            true => upload(&entry.path(), &key),
            false => Store::shared().put(&key, fs::read(entry.path()).unwrap()),
        }
    }
}

fn open(fixture: &Path, version: FormatVersion, database: &PostgreSQL) {
    let check = |server: Server, label| {
        eventually("it is ready", || (server.get("/ready").status == 200).then_some(()));
        settle(&server);
        let server = run(fixture.join("check.slt"), server, label);
        for table in server.sql("SELECT name FROM system.tables").as_array().unwrap() {
            server.expect_sound(table[0].as_str().unwrap());
        }
    };
    let place = Place::new("second.csv");
    place.unpack(fixture.join("machine.tar.gz"), "");
    let plain = format!("\"password\":\"{PASSWORD}\"");
    assert_eq!(is_in_any_file(&place.path("data"), &plain), version == FormatVersion::V1);
    check(place.machine(false), "machine");
    assert!(!is_in_any_file(&place.path("data"), &plain));

    let place = Place::new("second.csv");
    place.unpack(fixture.join("backup.tar.gz"), "files");
    let server = place.machine(true);
    for backup in fs::read_dir(place.path("files/backups")).unwrap() {
        let table = backup.unwrap().file_name().into_string().unwrap();
        server.sql(&format!("RESTORE TABLE {table} FROM 'backups/{table}'"));
    }
    check(server, "backup");

    if version >= FormatVersion::V2 {
        let place = Place::new("second.csv");
        place.unpack(fixture.join("database.tar.gz"), "files");
        let server = place.machine(true);
        server.sql("RESTORE DATABASE FROM 'database'");
        check(server, "database");
    }

    let (place, cluster) = (Place::new("second.csv"), Cluster::new(database, Store::shared()));
    let mut psql = Command::new(program("psql"));
    psql.args(["-Xq", "-v", "ON_ERROR_STOP=1", "-d", &cluster.catalog, "-f"]);
    expect_success(psql.arg(fixture.join("catalog.sql")));
    place.unpack(fixture.join("store.tar.gz"), "");
    upload(&place.path("store"), prefix(&cluster));
    check(place.node(&cluster, false), "cluster");

    // A cluster keeps its format until it is told to upgrade.
    let (node, jsonb) = (place.node(&cluster, false), "CREATE TABLE newer (doc JSONB)");
    let write_format = || node.sql("SELECT DISTINCT write_format FROM system.nodes");
    assert_eq!(write_format(), json!([[version.number()]]));
    if version < FormatVersion::V2 {
        node.try_sql(jsonb, json!([])).fails(400, &["JSONB", "ALTER CLUSTER UPGRADE"]);
    }
    node.sql("ALTER CLUSTER UPGRADE");
    assert_eq!(write_format(), json!([[FormatVersion::NEWEST.number()]]));
    node.sql(jsonb);
    database.sql("CHECKPOINT");
    assert!(!is_in_any_file(&database.file("base"), &plain));
}

/// A format gets its fixture when it is released. Until then `a_fresh_one_opens` covers it.
const RELEASED: &[FormatVersion] = &[FormatVersion::V1, FormatVersion::V2];

#[test]
fn every_released_format_opens() {
    let database = PostgreSQL::start();
    for version in RELEASED {
        open(&Path::new(FIXTURES).join(format!("format-{version}")), *version, &database);
    }
}

/// Makes a fixture with the current code, and opens it. With `KEELSTORE_FIXTURE=NAME` the fixture
/// is kept, in a new folder of that name.
#[test]
fn a_fresh_one_opens() {
    let (database, scratch) = (PostgreSQL::start(), tempfile::tempdir().unwrap());
    let kept = std::env::var_os("KEELSTORE_FIXTURE").map(|name| Path::new(FIXTURES).join(name));
    let fixture = kept.unwrap_or_else(|| scratch.path().join("fresh"));
    fs::create_dir(&fixture).unwrap();
    make(&fixture, &database);
    open(&fixture, FormatVersion::NEWEST, &database);
}
