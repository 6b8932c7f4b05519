//! `kill -9` in the middle of everything.

use std::fs;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use serde_json::json;

use crate::support::ledger::{Fate, Ledger};
use crate::support::server::Server;

/// Whether a checkpoint had begun a segment that it never published.
fn has_unfinished_segment(server: &Server, seen: &mut Vec<String>) -> bool {
    let published = server.sql("SELECT * FROM system.segments").to_string();
    let cached = fs::read_dir(server.folder.path().join("data/cache/tables")).into_iter().flatten();
    let names = cached.map(|file| file.unwrap().file_name().into_string().unwrap());
    let store = server.folder.path().join("data/store/tables");
    let is_unfinished = |name: &String| {
        let segment = name.trim_end_matches(".cache");
        !published.contains(segment) && !store.join(segment).exists() && !seen.contains(name)
    };
    let unfinished: Vec<_> = names.filter(is_unfinished).collect();
    seen.extend_from_slice(&unfinished);
    !unfinished.is_empty()
}

#[test]
fn kills_during_writes_flushes_and_compactions_lose_and_repeat_nothing() {
    let mut server = Server::start();
    let (ledger, mut random) = (Ledger::create(&server), fastrand::Rng::with_seed(1));
    let (mut kills, mut within_a_checkpoint, mut seen) = (0, 0, Vec::new());
    while kills < 12 || within_a_checkpoint < 3 {
        assert!(kills < 100, "no kill falls within a checkpoint");
        std::thread::scope(|scope| {
            let (server, ledger) = (&server, &ledger);
            for _ in 0..4 {
                scope.spawn(move || while ledger.write(server) == Fate::Acknowledged {});
            }
            for verb in ["FLUSH", "COMPACT"] {
                let body = json!({"sql": format!("{verb} TABLE l")}).to_string();
                let json = [("Content-Type", "application/json")];
                scope.spawn(move || {
                    while let Ok(answer) = server.try_post("/v1/sql", &json, body.as_bytes()) {
                        answer.ok();
                    }
                });
            }
            let acknowledged = ledger.write(server);
            std::thread::sleep(Duration::from_millis(random.u64(..300)));
            kill_process(server.pid(), Signal::KILL).unwrap();
            assert_eq!(acknowledged, Fate::Acknowledged);
        });
        server.crash_and_restart();
        kills += 1;
        within_a_checkpoint += u32::from(has_unfinished_segment(&server, &mut seen));
        ledger.check(&server);
        ledger.retry(&server);
    }
    ledger.check(&server);
}
