import os
import threading
import time
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import psycopg
import pytest
from psycopg import errors
from psycopg.types.json import Json

ENDLESS = "SELECT max(value % 7) FROM generate_series(1, 1000000000000)"
SAMPLES = {
    "BOOLEAN": [True, False],
    "SMALLINT": [-32768, 32767],
    "INT": [-(2**31), 7],
    "BIGINT": [-(2**63), 2**63 - 1],
    "REAL": [1.5, -65536.0, 2.0**100, float("inf")],
    "DOUBLE PRECISION": [0.1, 1e15, 1e-5, 123456789012345.0, float("-inf"), -0.0],
    "DECIMAL(20,4)": [Decimal("0.0000"), Decimal("-0.0001"), Decimal("1000000000000000.1230")],
    "TEXT": ["", "NULL", "a 'b' \"c\" \\d {e,f}\t\n é😀", "\\."],
    "BYTEA": [b"", b"\0\xff\\x"],
    "UUID": [UUID("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11")],
    "DATE": [date(1, 1, 1), date(1999, 12, 31), date(9999, 12, 31)],
    "TIMESTAMP": [datetime(1969, 12, 31, 23, 59, 59, 999999), datetime(2026, 3, 4, 10, 20)],
    "TIMESTAMPTZ": [datetime(2026, 3, 4, 5, 6, 7, 120000, UTC)],
    "JSON": [Json({"a": [1, None, "é"]})],
}


@pytest.fixture
def peer():
    with psycopg.connect(os.environ["REAL_POSTGRESQL"], options="-c TimeZone=UTC") as connection:
        yield connection
        connection.rollback()


def raw(connection, sql, binary):
    result = connection.cursor(binary=binary).execute(sql).pgresult
    columns = range(result.nfields)
    rows = [[result.get_value(row, column) for column in columns] for row in range(result.ntuples)]
    return [result.ftype(column) for column in columns], rows


def copied(connection, sql):
    with connection.cursor().copy(sql) as copy:
        return b"".join(copy)


def keys(db, table="t"):
    return [k for (k,) in db.execute(f"SELECT k FROM {table} ORDER BY k")]


def wait_for(db, sql, expected):
    deadline = time.monotonic() + 60
    while db.execute(sql).fetchall() != expected:
        assert time.monotonic() < deadline, sql
        time.sleep(0.02)


@pytest.mark.parametrize("type_", SAMPLES)
def test_every_type_goes_in_and_comes_out_byte_for_byte_as_in_postgresql(db, peer, type_):
    values = [*SAMPLES[type_], None]
    rows = [(mark, value, array) for mark in "tb" for value in values for array in (values, [])]
    for connection in (db, peer):
        connection.execute(f"CREATE TABLE t (k INT PRIMARY KEY, v {type_}, a {type_}[])")
        for k, (mark, value, array) in enumerate(rows):
            connection.execute(f"INSERT INTO t VALUES (%s, %{mark}, %{mark})", (k, value, array))
    for sql in ["SELECT * FROM t ORDER BY k", "SELECT v, a FROM t WHERE k = 0"]:
        for binary in (False, True):
            assert raw(db, sql, binary) == raw(peer, sql, binary)
    for options in ["", "(FORMAT csv, HEADER)", "(FORMAT binary)", "CSV DELIMITER ';' NULL 'x'"]:
        out = f"COPY (SELECT * FROM t ORDER BY k) TO STDOUT {options}"
        theirs = copied(peer, out)
        db.execute("TRUNCATE t")
        with db.cursor().copy(f"COPY t FROM STDIN {options}") as copy:
            copy.write(theirs)
        assert copied(db, out) == theirs


def test_intervals_and_times_of_day_are_sent_as_postgresql_sends_them(db, peer):
    sql = "SELECT INTERVAL '14 months 1 day 90 minutes', INTERVAL '-1 day', TIME '01:02:03.5'"
    for binary in (False, True):
        assert raw(db, sql, binary) == raw(peer, sql, binary)
    start, step = datetime(2026, 1, 1), timedelta(days=1, seconds=1)
    assert db.execute("SELECT %s + %s", (start, step)).fetchall() == [(start + step,)]


def test_parameters_stay_values_and_take_their_types_from_where_they_stand(db):
    db.execute("CREATE TABLE t (k BIGINT PRIMARY KEY, a TEXT, at TIMESTAMPTZ, d DECIMAL(5,2))")
    odd = "'); DROP TABLE t; -- $1"
    db.cursor().executemany(
        "INSERT INTO t VALUES (%s, %s, %s, %s)", [(k, odd, "2026-03-04", "1.25") for k in range(5)]
    )
    for sql, params, expected in [
        ("SELECT a FROM t WHERE k = %s", ["3"], [(odd,)]),
        ("SELECT k FROM t WHERE k = %s", [Decimal("3.5")], []),
        ("SELECT k FROM t WHERE k = ANY(%s) ORDER BY k", [[1, 3, 9]], [(1,), (3,)]),
        ("SELECT k FROM t WHERE k = ANY(%s)", [[]], []),
        ("SELECT k + %s FROM t ORDER BY k LIMIT %s OFFSET %s", ["10", "1", 2], [(12,)]),
        ("SELECT k FROM t ORDER BY k FETCH FIRST %s ROWS ONLY", ["1"], [(0,)]),
        ("SELECT count(*) FROM t WHERE at > %s AND d > %s", ["2026-01-01", "1.249"], [(5,)]),
        ("SELECT -%s / 2", [-5], [(2,)]),
        ("SELECT %s * %s, %s", [300, 300, None], [(90000, None)]),
        ("SELECT count(*) FROM changes(%s, %s)", ["t", 0], [(5,)]),
    ]:
        for prepare in (False, True):
            assert db.execute(sql, params, prepare=prepare).fetchall() == expected, sql
    assert db.execute("UPDATE t SET d = d + %s WHERE k < %s", ["0.5", "2"]).rowcount == 2
    assert db.execute("SELECT sum(d) FROM t").fetchall() == [(Decimal("7.25"),)]


@pytest.mark.parametrize(
    "sql, state",
    [
        ("SELEC 1", "42601"),
        ("SELECT * FROM missing", "42P01"),
        ("SELECT missing FROM t", "42703"),
        ("SELECT missing(1)", "42883"),
        ("SELECT k, count(*) FROM t", "42803"),
        ("SELECT 1 / 0", "22012"),
        ("SELECT 9223372036854775807 + 1", "22003"),
        ("INSERT INTO t VALUES (40000)", "22003"),
        ("INSERT INTO t VALUES ('x')", "22P02"),
        ("""INSERT INTO t VALUES ('" syntax error')""", "22P02"),
        ("CREATE TABLE u (overflow INT); INSERT INTO u VALUES ('x')", "22P02"),
        ("INSERT INTO t VALUES (NULL)", "23502"),
        ("CREATE TABLE t (k INT)", "42P07"),
        ("CREATE TABLE u (k missing)", "42704"),
        ("DEALLOCATE missing", "26000"),
    ],
)
def test_an_error_has_the_state_that_postgresql_gives(db, peer, sql, state):
    for connection in (db, peer):
        connection.execute("CREATE TABLE t (k SMALLINT PRIMARY KEY)")
        with pytest.raises(psycopg.Error) as caught:
            connection.execute(sql)
        assert caught.value.sqlstate == state, caught.value


@pytest.fixture
def tx(db):
    for table in "tu":
        db.execute(f"CREATE TABLE {table} (k INT PRIMARY KEY, n INT MERGE SUM)")
    with psycopg.connect() as connection:
        yield connection


def test_held_writes_commit_together_or_not_at_all(db, tx):
    def write(connection, k):
        for table in "tut":
            connection.execute(f"INSERT INTO {table} VALUES (%s, 1)", [k])

    write(tx, 1)
    assert keys(db) == keys(db, "u") == []
    tx.commit()
    write(tx, 2)
    tx.rollback()
    write(lost := psycopg.connect(), 3)
    lost.close()
    write(tx, 4)
    db.execute("ALTER TABLE u ADD COLUMN later TEXT")
    with pytest.raises(errors.SerializationFailure):
        tx.commit()
    write(tx, 5)
    with pytest.raises(errors.NotNullViolation):
        tx.execute("INSERT INTO t VALUES (NULL, 1)")
    with pytest.raises(errors.InFailedSqlTransaction):
        tx.execute("SELECT n FROM t WHERE k = 1")
    assert tx.execute("COMMIT").statusmessage == "ROLLBACK"
    assert db.execute("SELECT * FROM t UNION ALL SELECT k, n FROM u ORDER BY n").fetchall() == [
        (1, 1),
        (1, 2),
    ]


def test_a_transaction_changes_keys_one_by_one_and_reads_its_own_tables(db, tx):
    db.execute("INSERT INTO t SELECT value, 1 FROM generate_series(1, 4)")
    tx.cursor().executemany("UPDATE t SET n = n + %s WHERE k = %s", [(10, 1), (20, 2)])
    tx.execute("DELETE FROM t WHERE k = 3")
    tx.execute("CREATE TABLE w (k INT)")
    tx.execute("INSERT INTO w SELECT k FROM t WHERE n > %s", [1])
    assert keys(tx, "w") == [1, 2]
    tx.commit()
    assert db.execute("SELECT * FROM t ORDER BY k").fetchall() == [(1, 11), (2, 21), (4, 1)]

    tx.execute("INSERT INTO t VALUES (8, 1); TRUNCATE t; INSERT INTO t VALUES (9, 1); COMMIT")
    assert keys(db) == [9]


def test_pipelined_updates_of_one_row_all_count(db, tx):
    def add(autocommit):
        with psycopg.connect(autocommit=autocommit) as own:
            for _ in range(10):
                own.cursor().executemany("UPDATE t SET n = n + 1 WHERE k = %s", [(1,), (1,)])
                own.commit()

    db.execute("INSERT INTO t VALUES (1, 0)")
    threads = [threading.Thread(target=add, args=[nth % 2 == 0]) for nth in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert db.execute("SELECT n FROM t").fetchall() == [(80,)]


def test_many_small_writes_keep_their_order(db, tx):
    db.execute("CREATE TABLE lists (k INT PRIMARY KEY, seen INT[] MERGE APPEND)")
    tx.cursor().executemany("INSERT INTO lists VALUES (1, %s)", [[[n]] for n in range(600)])
    with tx.cursor().copy("COPY lists FROM STDIN") as copy:
        copy.write_row((1, [600]))
    tx.execute("INSERT INTO t SELECT value, 1 FROM generate_series(1, 100000)")
    tx.commit()
    assert db.execute("SELECT seen FROM lists").fetchall() == [(list(range(601)),)]
    assert db.execute("SELECT sum(n) FROM t").fetchall() == [(100000,)]


def test_statements_sent_together_commit_together(db, tx):
    with pytest.raises(errors.DivisionByZero):
        db.execute("INSERT INTO t VALUES (1, 1); SELECT 1 / 0")
    both = db.execute("INSERT INTO t VALUES (2, 1); SELECT k FROM t")
    assert both.nextset() and both.fetchall() == [(2,)]


def test_set_local_ends_with_the_statements_that_failed(db):
    with pytest.raises(errors.DivisionByZero):
        db.execute("SET LOCAL statement_timeout = '1h'; SELECT 1 / 0")
    assert db.execute("SHOW statement_timeout").fetchall() == [("0",)]


def test_savepoints_and_modes_promise_only_what_holds(db, tx):
    tx.execute("INSERT INTO t VALUES (1, 1)")
    with pytest.raises(errors.DivisionByZero), tx.transaction():
        tx.execute("SELECT 1 / 0")
    tx.commit()
    assert keys(db) == [1]
    for sql, error in [
        ("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", errors.FeatureNotSupported),
        ("SET TRANSACTION READ ONLY; DELETE FROM t", errors.ReadOnlySqlTransaction),
        ("SET DateStyle = 'German'", errors.FeatureNotSupported),
    ]:
        with pytest.raises(error):
            tx.execute(sql)
        tx.rollback()
    assert keys(db) == [1]


def test_a_year_before_christ_is_refused_in_text_and_in_binary(db):
    days = (-746117).to_bytes(4, signed=True)
    for value, is_binary in [(b"0044-03-15 BC", 0), (days, 1)]:
        result = db.pgconn.exec_params(b"SELECT $1::DATE", [value], [1082], [is_binary])
        assert result.ntuples == 0 and result.error_message


def test_a_copy_that_fails_or_is_given_up_writes_nothing(db, tx):
    good = "".join(f"{k}\t1\n" for k in range(300000))
    with (
        pytest.raises(errors.InvalidTextRepresentation, match='record 300001: column "n"'),
        db.cursor().copy("COPY t FROM STDIN") as copy,
    ):
        copy.write(good + "1\tx\n")
    with pytest.raises(KeyError), db.cursor().copy("COPY t (k) FROM STDIN") as copy:
        copy.write_row([1])
        raise KeyError
    assert keys(db) == []


def test_a_result_is_streamed_and_a_statement_can_be_stopped(db):
    running = f"SELECT count(*) FROM system.queries WHERE sql = '{ENDLESS}'"
    with psycopg.connect(autocommit=True) as other:
        rows = other.cursor().stream("SELECT * FROM generate_series(1, 1000000000000)")
        assert next(rows) == (1,)
        rows.close()

        def cancel():
            wait_for(db, running, [(1,)])
            other.cancel_safe()

        (thread := threading.Thread(target=cancel)).start()
        with pytest.raises(errors.QueryCanceled, match="by its client"):
            other.execute(ENDLESS)
        thread.join()
        other.execute("SET statement_timeout = '50ms'")
        with pytest.raises(errors.QueryCanceled, match="by statement_timeout"):
            other.execute(ENDLESS)
        other.execute("RESET ALL")
        assert other.execute("SHOW statement_timeout").fetchall() == [("0",)]
    assert db.execute(running).fetchall() == [(0,)]


def test_the_catalog_knows_types_and_joins_with_tables(db, tx):
    found = psycopg.types.TypeInfo.fetch(db, "uuid")
    assert (found.oid, found.array_oid) == (2950, 2951)
    assert psycopg.types.TypeInfo.fetch(db, "hstore") is None
    joined = "SELECT name, relnatts FROM system.tables JOIN pg_catalog.pg_class ON relname = name"
    assert sorted(db.execute(joined)) == [("t", 2), ("u", 2)]
    keyed = """SELECT table_name, column_name FROM information_schema.table_constraints
        JOIN information_schema.key_column_usage USING (table_name) ORDER BY 1"""
    assert db.execute(keyed).fetchall() == [("t", "k"), ("u", "k")]
    for sql in [
        "SELECT load_extension('x') FROM pg_class",
        "SELECT 1 FROM pg_class, sqlite_schema",
    ]:
        with pytest.raises(psycopg.Error, match="not supported|does not exist"):
            db.execute(sql)
