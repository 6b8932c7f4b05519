//! Each limit, just below and far above, on a server whose memory and time are capped.

mod malformed;
mod requests;
mod statements;

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, Signal, kill_process, prlimit};
use serde_json::json;

use crate::support::server::{Server, TABLE_T};

const MIB: usize = 1 << 20;
/// The cap on CPU time. Unlike elapsed time, it does not grow on a busy machine.
const SECONDS_MAX: u64 = 150;
const RESIDENT_BYTES_MAX: usize = 1536 * MIB;

fn peak_resident_bytes(server: &Server) -> Option<usize> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid().as_raw_pid()));
    let kib = status.ok()?.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<usize>();
    Some(kib.ok()? << 10)
}

/// Runs a test on a server that is killed if it exceeds the CPU or memory cap. The server must
/// still work afterwards.
fn under_caps(test: impl FnOnce(&Server)) {
    let server = Server::with(&["serve", "--data", "data", "--memory", "512MiB"]);
    let seconds = Rlimit { current: Some(SECONDS_MAX), maximum: Some(SECONDS_MAX) };
    prlimit(Some(server.pid()), Resource::Cpu, seconds).unwrap();
    server.sql(TABLE_T);
    std::thread::scope(|scope| {
        let (_running, ended) = channel::<()>();
        let server = &server;
        scope.spawn(move || {
            while ended.recv_timeout(Duration::from_millis(10)) == Err(RecvTimeoutError::Timeout) {
                if let Some(bytes) = peak_resident_bytes(server).filter(|&b| b > RESIDENT_BYTES_MAX)
                {
                    kill_process(server.pid(), Signal::KILL).unwrap();
                    panic!("the server took {} MiB", bytes / MIB);
                }
            }
        });
        test(server);
    });
    server.sql("INSERT INTO t (k, ts, n) VALUES (-1, 1, 7)");
    assert_eq!(server.sql("SELECT n FROM t WHERE k = -1"), json!([[7]]));
}

/// Joins `count` copies of `item`, with `#` replaced by each copy's number.
fn list(count: usize, item: &str, joint: &str) -> String {
    (0..count).map(|n| item.replace('#', &n.to_string())).collect::<Vec<_>>().join(joint)
}

/// Nests `inner` inside `levels` copies of `outer`, where `@` marks the place of the next level.
fn nest(levels: usize, outer: &str, inner: &str) -> String {
    let (before, after) = outer.split_once('@').unwrap();
    format!("{}{inner}{}", before.repeat(levels), after.repeat(levels))
}
