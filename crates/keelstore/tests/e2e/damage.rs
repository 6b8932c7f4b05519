//! Each kind of stored file, cut short, with a bit flipped, or missing.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;

use crate::support::server::{Answer, Server, eventually};

#[derive(Clone, Copy, Debug)]
enum Damage {
    Missing,
    /// The file is truncated to this fraction of its length.
    Cut(f64),
    /// A bit is flipped at this fraction of the file's length.
    Flipped(f64),
}

use Damage::{Cut, Flipped, Missing};

const DAMAGES: [Damage; 7] =
    [Missing, Cut(0.0), Cut(0.5), Cut(1.0), Flipped(0.0), Flipped(0.5), Flipped(1.0)];

impl Damage {
    fn apply(self, file: &Path) {
        let mut bytes = fs::read(file).unwrap();
        let last = bytes.len().saturating_sub(1);
        let at = |share: f64| (last as f64 * share) as usize;
        match self {
            Missing => return fs::remove_file(file).unwrap(),
            Cut(share) => bytes.truncate(at(share)),
            Flipped(share) => bytes.iter_mut().skip(at(share)).take(1).for_each(|b| *b ^= 2),
        }
        fs::write(file, bytes).unwrap();
    }
}

const QUERY: &str = "SELECT count(*), sum(n) FROM t";

/// A stopped server whose table `t` has every kind of file, and a copy of its data folder.
struct Stored(Server);

impl Stored {
    fn new() -> Self {
        let mut server = Server::start();
        server.sql("CREATE TABLE t (k BIGINT PRIMARY KEY, n BIGINT MERGE SUM) WITH (shards = 1)");
        server.sql("CREATE TABLE other (k BIGINT PRIMARY KEY)");
        server.sql("INSERT INTO t SELECT value, 1 FROM generate_series(1, 1000)");
        server.sql("FLUSH TABLE t");
        server.sql("DELETE FROM t WHERE k = 1");
        server.sql("FLUSH TABLE t");
        // A clean stop moves the catalog's write-ahead log into the database file. After the writes
        // below, both files hold data.
        assert!(server.terminate().success());
        server.restart().unwrap();
        let csv: String = (0..30_000).map(|_| "2,1\n").collect();
        server.write("t", "text/csv", format!("k,n\n{csv}")).ok();
        server.sql("INSERT INTO other VALUES (1)");
        server.sql("INSERT INTO t VALUES (3, 1)");
        server.crash();
        copy(&server, "data", "whole");
        Self(server)
    }

    /// Returns the largest file whose name ends in `end`, in a subfolder of the data folder.
    fn file(&self, folder: &str, end: &str) -> PathBuf {
        let files = fs::read_dir(self.0.folder.path().join("data").join(folder)).unwrap();
        let files = files.map(|file| file.unwrap().path());
        let alike = files.filter(|path| path.to_str().unwrap().ends_with(end));
        alike.max_by_key(|path| path.metadata().unwrap().len()).unwrap()
    }

    /// Runs `test` for each kind of damage to `file`, starting from an intact data folder each
    /// time.
    fn with_each_damage(&mut self, file: &Path, mut test: impl FnMut(&mut Server, &str)) {
        for damage in DAMAGES {
            eprintln!("{}: {damage:?}", file.display());
            damage.apply(file);
            test(&mut self.0, file.file_name().unwrap().to_str().unwrap());
            self.0.crash();
            copy(&self.0, "whole", "data");
        }
    }
}

fn copy(server: &Server, from: &str, to: &str) {
    let _ = fs::remove_dir_all(server.folder.path().join(to));
    let copied =
        Command::new("cp").args(["-r", from, to]).current_dir(server.folder.path()).status();
    assert!(copied.unwrap().success());
}

fn ask(server: &Server, sql: &str) -> Answer {
    server.try_sql(sql, json!([]))
}

#[track_caller]
fn expect_right_answers(server: &Server) {
    assert_eq!(server.sql(QUERY), json!([[999, 31_000]]));
    assert_eq!(server.sql("SELECT k FROM other"), json!([[1]]));
}

#[test]
fn a_damaged_file_of_a_table_is_named_and_other_tables_work() {
    let mut stored = Stored::new();
    for end in [".parquet", ".live", ".log"] {
        stored.with_each_damage(&stored.file("store/tables", end), |server, name| {
            fs::remove_dir_all(server.folder.path().join("data/cache")).unwrap();
            server.restart().unwrap();
            // Only the blocks of a segment that something needs are read, except by a check.
            if end == ".parquet" && ask(server, QUERY).status == 200 {
                expect_right_answers(server);
                return assert!(server.sql("CHECK TABLE t").to_string().contains(name));
            }
            ask(server, QUERY).fails(500, &[name]);
            ask(server, "INSERT INTO t VALUES (1, 1)").fails(500, &[name]);
            assert!(server.sql("SELECT error FROM system.tables").to_string().contains(name));
            server.sql("INSERT INTO other VALUES (2)");
            server.sql("FLUSH TABLE other");
            assert_eq!(server.sql("SELECT count(*) FROM other"), json!([[2]]));
            server.sql("DROP TABLE t");
        });
    }
}

#[test]
fn a_damaged_segment_behind_a_good_cache_is_found_by_a_check() {
    let mut stored = Stored::new();
    let (file, server) = (stored.file("store/tables", ".parquet"), &mut stored.0);
    for damage in DAMAGES {
        server.restart().unwrap();
        expect_right_answers(server);
        damage.apply(&file);
        expect_right_answers(server);
        assert!(
            server
                .sql("CHECK TABLE t")
                .to_string()
                .contains(file.file_name().unwrap().to_str().unwrap())
        );
        // Compaction rewrites the damaged segment's rows from the cache.
        server.sql("COMPACT TABLE t");
        server.expect_sound("t");
        server.crash();
        copy(server, "whole", "data");
    }
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    let (mut stored, mut rebuilds) = (Stored::new(), 0);
    stored.with_each_damage(&stored.file("cache/tables", ".cache"), |server, _| {
        let [first, second] = [(); 2].map(|()| {
            server.crash_and_restart();
            expect_right_answers(server);
            server.expect_sound("t");
            server.metric("keelstore_cache_fetches_total").unwrap()
        });
        assert_eq!(second, 0.0);
        rebuilds += usize::from(first > 0.0);
    });
    assert!(rebuilds >= 3);
}

#[test]
fn damage_to_a_mapped_cache_reaches_no_answer_and_no_file() {
    for statement in ["COMPACT TABLE t", "CHECK TABLE t", QUERY, "UPDATE t SET n = n"] {
        let mut stored = Stored::new();
        stored.0.restart().unwrap();
        expect_right_answers(&stored.0);
        let (path, server) = (stored.file("cache/tables", ".cache"), &stored.0);
        let ones = 1_i64.to_le_bytes().repeat(500);
        let at =
            fs::read(&path).unwrap().windows(ones.len()).position(|bytes| bytes == ones).unwrap();
        fs::File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .write_all_at(&[9], at as u64 + 800)
            .unwrap();

        let answer = ask(server, statement).text();
        assert!(answer.contains(path.file_name().unwrap().to_str().unwrap()), "{answer}");
        eventually("the table is back", || (ask(server, QUERY).status == 200).then_some(()));
        server.sql("COMPACT TABLE t");
        expect_right_answers(server);
    }
}

#[test]
fn a_damaged_catalog_is_named_and_never_passes_for_an_older_one() {
    let mut stored = Stored::new();
    for end in ["catalog.sqlite", "catalog.sqlite-wal"] {
        let mut refusals = 0;
        stored.with_each_damage(&stored.file("", end), |server, name| {
            let log = server.folder.path().join("data/catalog.sqlite-wal");
            let before = fs::read(&log).unwrap_or_default();
            match server.restart() {
                // The damage is inside one of the table's records.
                Ok(()) if ask(server, QUERY).status != 200 => {
                    ask(server, QUERY).fails(500, &[name]);
                    assert_eq!(server.sql("SELECT k FROM other"), json!([[1]]));
                    refusals += 1;
                }
                // The damage is in free space, or in a page that the write-ahead log replaces.
                Ok(()) => expect_right_answers(server),
                Err(said) => {
                    assert!(said.contains(name), "{said}");
                    assert!(fs::read(&log).unwrap_or_default() == before, "the log was changed");
                    refusals += 1;
                }
            }
        });
        assert!(refusals >= 3, "{end} was refused only {refusals} times");
    }
}

#[test]
fn files_that_hold_no_data_are_made_again() {
    let mut stored = Stored::new();
    for (folder, end) in [("", "catalog.witness"), ("", "lock"), ("store/catalog", "")] {
        stored.with_each_damage(&stored.file(folder, end), |server, _| {
            server.restart().unwrap();
            expect_right_answers(server);
        });
    }
}
