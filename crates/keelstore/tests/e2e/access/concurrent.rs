//! A restricted role's writes, while others write to the same keys.

use std::time::Duration;

use super::owners::{fails, start};

#[test]
fn an_open_write_does_not_make_the_row_of_another_visible() {
    let (_server, admin, al) = start();
    admin.run("CREATE TABLE p (k INT PRIMARY KEY, who TEXT, card TEXT, n INT MERGE SUM); GRANT ALL ON p TO al").unwrap();
    admin.run("ALTER TABLE p ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON p USING (who = current_user)").unwrap();
    for write in ["INSERT INTO p (k, who) VALUES (2, 'al')", "UPDATE p SET who = 'al'"] {
        for read in [
            "SELECT card FROM p",
            "SELECT card FROM p WHERE k = 2",
            "INSERT INTO p (k, who) VALUES (2, 'al') RETURNING card",
            "DELETE FROM p WHERE card = 'secret'",
        ] {
            admin.run("TRUNCATE p; INSERT INTO p (k, who) VALUES (2, 'al')").unwrap();
            al.run(&format!("BEGIN; {write}")).unwrap();
            admin.run("INSERT INTO p VALUES (2, 'bo', 'secret', 1)").unwrap();
            fails(&al, read, "40001");
            al.run("ROLLBACK").unwrap();
        }
    }
}

#[test]
fn an_open_write_is_read_beside_changes_of_other_keys_and_after_a_rollback() {
    let (_server, admin, al) = start();
    al.run("BEGIN; INSERT INTO t VALUES (3, 'al', '3'); SAVEPOINT s; INSERT INTO t VALUES (4, 'al', '4')").unwrap();
    admin.run("INSERT INTO t VALUES (4, 'bo', 'secret'), (5, 'al', '5')").unwrap();
    assert_eq!(al.run("SELECT card FROM t WHERE k = 3").unwrap(), ["3"]);
    fails(&al, "TABLE t", "40001");
    assert_eq!(
        al.run("ROLLBACK TO s; SELECT card FROM t ORDER BY k; COMMIT").unwrap(),
        ["1", "3", "5"]
    );
}

#[test]
fn a_transaction_that_has_only_written_runs_again_when_its_row_changes() {
    let (_server, admin, al) = start();
    al.run("BEGIN; UPDATE t SET card = card || 'a'").unwrap();
    admin.run("UPDATE t SET card = card || 'b' WHERE k = 1").unwrap();
    al.run("UPDATE t SET card = card || 'c'").unwrap();
    assert_eq!(al.run("SELECT card FROM t; COMMIT").unwrap(), ["1bac"]);
}

#[test]
fn a_write_between_the_read_of_a_row_and_its_check_is_not_lost() {
    let (_server, admin, al) = start();
    let slow_one = "(SELECT min(g) FROM generate_series(1, 2000000 + k) g WHERE g % 7 = 1)";
    std::thread::scope(|scope| {
        scope.spawn(|| {
            al.run(&format!("UPDATE t SET card = (card::int + {slow_one})::text")).unwrap()
        });
        std::thread::sleep(Duration::from_millis(200));
        admin.run("UPDATE t SET card = (card::int + 100)::text WHERE k = 1").unwrap();
    });
    assert_eq!(admin.run("SELECT card FROM t WHERE k = 1").unwrap(), ["102"]);
}
