//! Moving, stopping and altering a source, and changing its table under it.

use std::ops::Range;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rdkafka::producer::Producer;
use serde_json::json;

use crate::support::broker::{Broker, WAIT, reserve_address, send};
use crate::support::server::{Server, eventually};
use crate::support::sources::{
    TOTALS, create_source, events, failure, run_page, setup, wait_until_caught_up,
};

const OFFSETS: &str = "SELECT array_agg(next_offset ORDER BY partition) FROM system.sources";
const STATES: &str = "SELECT DISTINCT state, lag FROM system.sources";

fn produce_at(broker: &Broker, to: (&str, i32), second: i64, keys: Range<i64>) {
    broker.produce_at(to, second * 1000, events(keys).map(|event| (String::new(), Some(event))));
}

#[test]
fn a_source_is_reset_to_each_target_and_goes_back_only_by_force() {
    let (broker, mut server) = setup("reset", 2);
    for (partition, second, keys) in [(0, 10, 0..4), (0, 20, 4..10), (1, 10, 10..13)] {
        produce_at(&broker, ("reset", partition), second, keys);
    }
    create_source(&server, &broker, "reset", ", paused = true");
    for (target, goes_back, offsets) in [
        ("EARLIEST", false, [0, 0]),
        (r#"OFFSETS '{"0": 2}'"#, false, [2, 0]),
        ("TIMESTAMP '1970-01-01 00:00:15'", false, [4, 3]),
        ("LATEST", false, [10, 3]),
        ("TIMESTAMP '1970-01-01 01:00:20+01'", true, [4, 3]),
        (r#"OFFSETS '{"0": 10, "1": 2}'"#, true, [10, 2]),
        ("EARLIEST", true, [0, 0]),
        (r#"OFFSETS '{"0": 8, "1": 1}' FORCE"#, false, [8, 1]),
    ] {
        let mut reset = format!("ALTER SOURCE reset RESET TO {target}");
        if goes_back {
            let before = server.sql(OFFSETS);
            server.try_sql(&reset, json!([])).fails(400, &["twice", "FORCE"]);
            assert_eq!(server.sql(OFFSETS), before);
            reset += " FORCE";
        }
        server.sql(&reset);
        assert_eq!(server.sql(OFFSETS), json!([[offsets]]), "{reset}");
    }
    for (target, cause) in [
        (r#"OFFSETS '{"2": 0}'"#, "no partition 2"),
        (r#"OFFSETS '{"0": 11}'"#, "from offset 0 to 10"),
        (r#"OFFSETS '{"0": -1}'"#, "from offset 0 to 10"),
        ("OFFSETS '[1]'", r#"like '{"0": 123}'"#),
        ("TIMESTAMP 'noon'", "noon"),
        ("START", "EARLIEST, LATEST, TIMESTAMP or OFFSETS"),
    ] {
        let reset = format!("ALTER SOURCE reset RESET TO {target} FORCE");
        server.try_sql(&reset, json!([])).fails(400, &[cause]);
    }
    server.crash_and_restart();
    assert_eq!(server.sql("SELECT DISTINCT state FROM system.sources"), json!([["paused"]]));
    server.sql("ALTER SOURCE reset RESUME");
    wait_until_caught_up(&server);
    assert_eq!(
        server.sql("SELECT k, n FROM t ORDER BY k"),
        json!([[8, 1], [9, 1], [11, 1], [12, 1]])
    );
}

#[test]
fn only_a_table_that_would_count_twice_needs_force() {
    let (broker, server) = (Broker::shared(), Server::start());
    broker.create_topic("again", 1);
    broker.produce("again", 0, events(0..3));
    for (columns, counts_twice) in [
        ("k INT PRIMARY KEY, n INT", false),
        ("k INT PRIMARY KEY, n INT MERGE MAX, l INT[] MERGE UNION", false),
        ("k INT PRIMARY KEY, n INT, l INT[] MERGE APPEND", true),
        ("k INT, n INT", true),
    ] {
        server.sql(&format!("CREATE TABLE t ({columns})"));
        create_source(&server, &broker, "again", "");
        wait_until_caught_up(&server);
        server.sql("TRUNCATE t");
        let answer = server.try_sql("ALTER SOURCE again RESET TO EARLIEST", json!([]));
        if counts_twice {
            answer.fails(400, &["FORCE"]);
        } else {
            answer.ok();
            server.wait_for(TOTALS, json!([[3, 3]]));
        }
        server.sql("DROP TABLE t CASCADE");
    }
}

#[test]
fn a_source_stops_at_the_ends_that_the_topic_had_and_can_be_sent_on() {
    let (broker, mut server) = setup("bounded", 2);
    broker.produce("bounded", 0, events(0..5));
    create_source(&server, &broker, "bounded", ", stop = 'latest', paused = true");
    broker.produce("bounded", 0, events(5..7));
    broker.produce("bounded", 1, events(7..10));
    broker.set_partitions("bounded", 3);
    broker.produce("bounded", 2, events(10..11));
    server.sql("ALTER SOURCE bounded RESUME");
    server.wait_for(STATES, json!([["finished", 0]]));
    server.crash_and_restart();
    server.wait_for(STATES, json!([["finished", 0]]));
    assert_eq!(server.sql(TOTALS), json!([[5, 5]]));

    server.sql("ALTER SOURCE bounded SET (stop = 'latest')");
    server.sql("ALTER SOURCE bounded RESUME");
    server.wait_for(STATES, json!([["finished", 0]]));
    assert_eq!(server.sql(TOTALS), json!([[11, 11]]));

    broker.produce("bounded", 1, events(11..12));
    server.sql("ALTER SOURCE bounded RESET TO EARLIEST FORCE");
    server.wait_for(STATES, json!([["finished", 0]]));
    assert_eq!(server.sql(TOTALS), json!([[12, 23]]));

    server.sql("ALTER SOURCE bounded SET (stop = 'never')");
    server.sql("ALTER SOURCE bounded RESUME");
    broker.produce("bounded", 1, events(12..13));
    server.wait_for(TOTALS, json!([[13, 24]]));
}

#[test]
fn a_source_stops_before_each_partitions_first_record_of_a_time() {
    let (broker, server) = setup("window", 3);
    for (partition, second, keys) in
        [(0, 10, 0..2), (0, 20, 2..4), (0, 30, 4..6), (0, 25, 6..7), (1, 29, 7..8), (2, 40, 8..9)]
    {
        produce_at(&broker, ("window", partition), second, keys);
    }
    let window = ", start = '1970-01-01 00:00:20', stop = '1970-01-01 00:00:30'";
    create_source(&server, &broker, "window", window);
    server.wait_for(STATES, json!([["finished", 0]]));
    assert_eq!(server.sql("SELECT k FROM t ORDER BY k"), json!([[2], [3], [7]]));
}

#[test]
fn a_stop_in_the_future_ends_a_quiet_partition_too() {
    let (broker, server) = setup("until", 2);
    let stop = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64 + 3;
    produce_at(&broker, ("until", 0), stop - 1, 0..3);
    produce_at(&broker, ("until", 0), stop, 3..6);
    produce_at(&broker, ("until", 1), stop - 1, 6..7);
    let time = server.sql(&format!("SELECT to_timestamp({stop})"))[0][0].take();
    create_source(&server, &broker, "until", &format!(", stop = '{}'", time.as_str().unwrap()));
    server.wait_for(STATES, json!([["finished", 0]]));
    assert_eq!(server.sql(TOTALS), json!([[4, 4]]));
}

#[test]
fn records_that_are_ahead_of_the_clock_reach_a_stop() {
    let (broker, server) = setup("ahead", 1);
    let stop = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64 + 1800;
    produce_at(&broker, ("ahead", 0), stop - 1, 0..3);
    produce_at(&broker, ("ahead", 0), stop, 3..6);
    create_source(
        &server,
        &broker,
        "ahead",
        &format!(
            ", stop = '{}'",
            server.sql(&format!("SELECT to_timestamp({stop})"))[0][0].as_str().unwrap()
        ),
    );
    server.wait_for(STATES, json!([["finished", 0]]));
    assert_eq!(server.sql(TOTALS), json!([[3, 3]]));
}

#[test]
fn options_columns_and_the_select_are_altered_one_by_one() {
    let (broker, server) = setup("altered", 1);
    let (_socket, closed) = reserve_address();
    server.sql(&format!(
        "CREATE SOURCE altered INTO t FROM KAFKA WITH (brokers = '{closed}', topic = 'altered')"
    ));
    let steps = [
        (format!("SET (brokers = '{}')", broker.address), 1),
        ("AS SELECT k, ts, n * 10 AS n".to_owned(), 10),
        ("(k INT, ts INT, n INT, m INT) AS SELECT k, ts, n + m AS n".to_owned(), 3),
        ("(k INT, ts INT, n DECIMAL(2,1), m INT)".to_owned(), 3),
        ("AS SELECT k, ts, m AS n".to_owned(), 2),
        ("SET (unknown_fields = 'error', on_error = 'skip')".to_owned(), 0),
    ];
    let mut sum = 0;
    for (alteration, added) in steps {
        server.sql(&format!("ALTER SOURCE altered {alteration}"));
        broker.produce("altered", 0, [r#"{"k": 1, "ts": 1, "n": 1, "m": 2, "other": 0}"#]);
        wait_until_caught_up(&server);
        sum += added;
        assert_eq!(server.sql(TOTALS), json!([[1, sum]]), "{alteration}");
    }
    for (alteration, cause) in [
        ("SET (topic = 'other')", "topic cannot be altered"),
        ("SET (start = 'latest')", "RESET TO"),
        ("SET (on_error = 'stop', colour = 'red')", "key_format"),
        ("SET (stop = 'soon')", "'never', 'latest' or a timestamp"),
        ("SET (format = 'avro')", "schema_registry"),
        ("(k INT)", "ts"),
    ] {
        server
            .try_sql(&format!("ALTER SOURCE altered {alteration}"), json!([]))
            .fails(400, &[cause]);
    }
    broker.produce("altered", 0, ["bad"]);
    server.wait_for("SELECT count(*) FROM system.rejects", json!([[2]]));
}

#[test]
fn sums_stay_exact_while_the_table_and_its_sources_change() {
    let (broker, mut server) = setup("flowing", 2);
    create_source(&server, &broker, "flowing", ", unknown_fields = 'ignore'");
    server.sql(&format!(
        "CREATE SOURCE doubled INTO t FROM KAFKA (k BIGINT, n BIGINT)
         WITH (brokers = '{}', topic = 'flowing') AS SELECT k + 100 AS k, 1 AS ts, n * 2 AS n",
        broker.address
    ));
    let changes = || {
        for statement in [
            "ALTER TABLE t ADD COLUMN c INT DEFAULT 7",
            "ALTER TABLE t DROP COLUMN a",
            "ALTER TABLE t RENAME COLUMN b TO a",
            "FLUSH TABLE t",
            "ALTER TABLE t RENAME TO u",
            "ALTER SOURCE doubled AS SELECT k + 100 AS k, 1 AS ts, n + n AS n",
            "CREATE TABLE t (LIKE u)",
            "ALTER TABLE t SWAP WITH u",
            "ALTER SOURCE flowing SET (on_error = 'skip')",
            "ALTER TABLE t DROP COLUMN c",
            "ALTER TABLE t ADD COLUMN late BIGINT",
        ] {
            server.sql(statement);
            let read = || {
                server
                    .sql("SELECT sum(next_offset) FROM system.sources GROUP BY name ORDER BY name")
            };
            let before = read();
            eventually("both sources move on", || {
                let now = read();
                (0..2).all(|nth| now[nth][0].as_i64() > before[nth][0].as_i64()).then_some(())
            });
        }
    };
    let (producer, mut sent) = (broker.producer(), 0);
    std::thread::scope(|scope| {
        let changing = scope.spawn(changes);
        while !changing.is_finished() {
            for k in 0..10 {
                let event = json!({"k": k, "ts": 1, "n": 1, "late": k}).to_string();
                send(&producer, "flowing", k % 2, None, Some(&event));
            }
            sent += 1;
            std::thread::sleep(Duration::from_millis(2));
        }
    });
    producer.flush(WAIT).unwrap();
    server.crash_and_restart();
    wait_until_caught_up(&server);
    assert_eq!(
        server.sql("SELECT n, count(*) FROM t GROUP BY n ORDER BY n"),
        json!([[sent, 10], [sent * 2, 10]])
    );
    assert_eq!(server.sql("SELECT bool_and(late = k) FROM t"), json!([[true]]));
    assert_eq!(server.sql("SELECT count(*) FROM u"), json!([[0]]));
    assert_eq!(server.sql("SELECT DISTINCT table_name FROM system.sources"), json!([["t"]]));
    server.expect_sound("t");
}

#[test]
fn a_renamed_column_fails_a_transform_and_is_followed_by_a_plain_source() {
    let (broker, server) = setup("renamed", 1);
    broker.create_topic("plain", 1);
    create_source(&server, &broker, "plain", "");
    create_source(&server, &broker, "renamed", "");
    server.sql("ALTER SOURCE renamed (k BIGINT, ts BIGINT, n BIGINT) AS SELECT k, ts, n");
    broker.produce("renamed", 0, events(0..5));
    server.wait_for(TOTALS, json!([[5, 5]]));
    server.sql("ALTER TABLE t RENAME COLUMN n TO total");
    broker.produce("renamed", 0, events(0..5));
    let error = failure(&server);
    assert!(error.contains("no column \"n\"") && error.contains("AS SELECT"), "{error}");
    server.sql("ALTER SOURCE renamed AS SELECT k, ts, n AS total");
    server.sql("ALTER SOURCE renamed RESUME");
    broker.produce("plain", 0, [r#"{"k": 0, "ts": 1, "n": 100}"#]);
    server.wait_for("SELECT count(*), sum(total) FROM t", json!([[5, 110]]));
}

#[test]
fn the_repair_guide_holds() {
    run_page("guides/repair.md", &Server::start(), &Broker::shared(), str::to_owned);
}
