//! What a power cut would lose, read from a trace of the server's system calls. `kill -9` cannot
//! show that: it leaves the page cache as it is.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::support::server::{Server, eventually};

const CALLS: &str = "trace=open,openat,mkdir,mkdirat,unlink,unlinkat,rename,renameat,renameat2,\
    write,writev,pwrite64,pwritev,ftruncate,sendto,sendmsg,fsync,fdatasync";

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Create(PathBuf),
    Write(PathBuf),
    Sync(PathBuf),
    Delete(PathBuf),
    Acknowledge,
}

/// Parses a trace into steps. A sync counts from when it ends, and every other call from when it
/// starts.
fn parse(trace: &str, folder: &Path) -> Vec<Step> {
    let (mut steps, mut unfinished) = (Vec::new(), BTreeMap::new());
    for line in trace.lines() {
        let (thread, mut call) = line.split_once(' ').unwrap();
        call = call.trim_start();
        let is_sync = |call: &str| call.starts_with("fsync") || call.starts_with("fdatasync");
        if is_sync(call) && call.ends_with("<unfinished ...>") {
            unfinished.insert(thread, call);
            continue;
        }
        let call = unfinished.remove(thread).unwrap_or(call);
        let between = |open, close| Some(call.split_once(open)?.1.split_once(close)?.0);
        let described = || PathBuf::from(between('<', '>').unwrap());
        let named = || folder.join(between('"', '"').unwrap());
        steps.push(match call.split('(').next().unwrap() {
            _ if line.contains(" = -1 ") => continue,
            _ if call.contains("HTTP/1.1 200") => Step::Acknowledge,
            "open" | "openat" if call.contains("O_CREAT") => Step::Create(named()),
            "mkdir" | "mkdirat" => Step::Create(named()),
            "unlink" | "unlinkat" => Step::Delete(named()),
            "write" | "writev" | "pwrite64" | "pwritev" | "ftruncate" => Step::Write(described()),
            "fsync" | "fdatasync" => Step::Sync(described()),
            // The key is synced under another name, and its folder is synced before the server listens.
            _ if call.contains("encryption.key") => continue,
            name if name.starts_with("rename") => panic!("this test knows no renames: {line}"),
            _ => continue,
        });
    }
    steps
}

/// Checks the durability rules. Returns the number of acknowledgements, or the first broken rule.
fn check(steps: &[Step], data: &Path) -> Result<usize, String> {
    let (store, log) = (data.join("store"), data.join("catalog.sqlite-wal"));
    let witness = data.join("catalog.witness");
    let is_disposable = |path: &Path| {
        let disposable = ["cache", "spill", "lock", "store/logs"]
            .iter()
            .any(|name| path.starts_with(data.join(name)));
        disposable || path == witness || !path.starts_with(data)
    };
    // The files whose contents are not durable yet, and those whose directory entries are not.
    let (mut bytes, mut entries) = (BTreeSet::<&Path>::new(), BTreeSet::<&Path>::new());
    let (mut acknowledgements, mut has_committed) = (0, false);
    for step in steps {
        let mut unsynced = bytes.iter().chain(&entries);
        let at_risk = match step {
            Step::Acknowledge if !has_committed => return Err("nothing was committed".to_owned()),
            Step::Acknowledge => unsynced.next(),
            // The catalog must never refer to a file that a power cut could lose.
            Step::Write(path) if *path == log => unsynced.find(|path| path.starts_with(&store)),
            Step::Write(path) if *path == witness => unsynced.find(|path| **path == log),
            _ => None,
        };
        if let Some(path) = at_risk {
            return Err(format!("{step:?} comes before {} is durable", path.display()));
        }
        match step {
            Step::Acknowledge => (acknowledgements, has_committed) = (acknowledgements + 1, false),
            Step::Create(path) | Step::Write(path) if is_disposable(path) => {}
            Step::Create(path) => _ = entries.insert(path),
            Step::Write(path) => {
                bytes.insert(path);
                has_committed |= *path == log;
            }
            Step::Sync(path) => {
                bytes.remove(path.as_path());
                entries.retain(|entry| entry.parent() != Some(path));
            }
            Step::Delete(path) => {
                _ = (bytes.remove(path.as_path()), entries.remove(path.as_path()))
            }
        }
    }
    Ok(acknowledgements)
}

#[test]
fn data_and_folder_entries_are_synced_before_an_acknowledgement() {
    let strace = ["strace", "-D", "-f", "-y", "-o", "trace", "-e", CALLS];
    let mut server = Server::under(&strace, &["serve", "--data", "data"]);
    let statements = [
        "CREATE TABLE t (k BIGINT PRIMARY KEY, a TEXT) WITH (shards = 1)",
        "INSERT INTO t VALUES (0, 'its payload lies in the catalog')",
        "INSERT INTO t SELECT value, repeat('x', 1000) || value FROM generate_series(1, 1000)",
        "FLUSH TABLE t",
        "DELETE FROM t WHERE k = 1",
        "FLUSH TABLE t",
        "COMPACT TABLE t",
    ];
    statements.iter().for_each(|statement| drop(server.sql(statement)));
    server.write("t", "text/csv", "k\n5").ok();
    server.crash();
    let main_thread = format!("{} ", server.pid().as_raw_nonzero());
    let is_end = |line: &str| line.starts_with(&main_thread) && line.contains("+++ killed");
    let trace = eventually("the trace ends", || {
        Some(server.read("trace")).filter(|trace| trace.lines().any(is_end))
    });
    let folder = server.folder.path().canonicalize().unwrap();
    let (steps, data) = (parse(&trace, &folder), folder.join("data"));
    assert_eq!(check(&steps, &data), Ok(8));

    // Test the check itself: it must fail when any one kind of sync is removed.
    let above = folder.to_str().unwrap();
    for end in [".log", ".parquet", ".live", "-wal", "/tables", "/store", "/data", above] {
        let is_lost =
            |step: &Step| matches!(step, Step::Sync(path) if path.to_str().unwrap().ends_with(end));
        let without: Vec<_> = steps.iter().filter(|step| !is_lost(step)).cloned().collect();
        assert!(check(&without, &data).is_err(), "no sync of {end} is needed");
    }
}
