//! Writes that can be told apart afterwards, for the tests in which some get no answer.
//!
//! Write number `w` adds 1 to the keys from 0 up to its size, and to the key `-w`. So the negative
//! keys show which writes were committed, and the other keys show whether each is complete.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::server::Server;

/// The sizes of the writes. The largest has its payload in a file, and the others in the catalog.
const SIZES: [i64; 4] = [1, 5, 40, 1500];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Acknowledged,
    Refused,
    Unknown,
}

#[derive(Default)]
pub struct Ledger(Mutex<Vec<Fate>>);

fn size(number: i64) -> i64 {
    SIZES[number as usize % SIZES.len()]
}

/// A third of the writes have an idempotency key, and can be sent again.
fn has_key(number: i64) -> bool {
    number % 3 == 0
}

impl Ledger {
    pub fn create(server: &Server) -> Self {
        server.sql(
            "CREATE TABLE l (k BIGINT PRIMARY KEY, n BIGINT MERGE SUM, pad TEXT) WITH (shards = 3)",
        );
        Self::default()
    }

    pub fn write(&self, server: &Server) -> Fate {
        let mut fates = self.0.lock();
        fates.push(Fate::Unknown);
        let number = fates.len();
        drop(fates);
        let fate = send(server, number as i64);
        self.0.lock()[number - 1] = fate;
        fate
    }

    /// Sends each write that has a key again, unless it was acknowledged.
    pub fn retry(&self, server: &Server) {
        for (number, fate) in (1..).zip(self.0.lock().iter_mut()) {
            if has_key(number) && *fate != Fate::Acknowledged {
                *fate = send(server, number);
                assert_eq!(*fate, Fate::Acknowledged);
            }
        }
    }

    /// Checks the table against the outcomes of the writes. No write may be in progress.
    pub fn check(&self, server: &Server) {
        let found: Vec<(i64, i64)> =
            serde_json::from_value(server.sql("SELECT k, n FROM l")).unwrap();
        let (rows, found) = (found.len(), BTreeMap::from_iter(found));
        assert_eq!(rows, found.len(), "a key has two rows");
        let mut expected = BTreeMap::new();
        for (number, &fate) in (1..).zip(self.0.lock().iter()) {
            if fate == Fate::Acknowledged || fate == Fate::Unknown && found.contains_key(&-number) {
                (0..size(number))
                    .chain([-number])
                    .for_each(|k| *expected.entry(k).or_default() += 1);
            }
        }
        let wrong = found.keys().chain(expected.keys()).find(|k| found.get(k) != expected.get(k));
        assert_eq!(wrong.map(|k| (k, found.get(k), expected.get(k))), None);
        server.expect_sound("l");
    }
}

fn send(server: &Server, number: i64) -> Fate {
    let pad = "x".repeat(200);
    let rows: String =
        (0..size(number)).chain([-number]).map(|k| format!("{k},1,{pad}\n")).collect();
    let key = number.to_string();
    let headers = [("Content-Type", "text/csv"), ("Idempotency-Key", &key)];
    let headers = &headers[..1 + usize::from(has_key(number))];
    match server.try_post("/v1/tables/l/rows", headers, format!("k,n,pad\n{rows}").as_bytes()) {
        Ok(answer) if answer.status == 200 => Fate::Acknowledged,
        Ok(answer) if answer.json()["error"]["code"] != "outcome_unknown" => {
            assert_eq!(answer.status, 503, "{}", answer.text());
            Fate::Refused
        }
        _ => Fate::Unknown,
    }
}
