import os
import time
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import adbc_driver_manager as adbc
import pyarrow as pa
import pytest
from adbc_driver_flightsql import DatabaseOptions, dbapi


def connect(password=os.environ["PGPASSWORD"]):
    options = {
        "username": os.environ["PGUSER"],
        "password": password,
        DatabaseOptions.TLS_ROOT_CERTS.value: Path(os.environ["PGSSLROOTCERT"]).read_text(),
    }
    return dbapi.connect(os.environ["FLIGHT_URL"], db_kwargs=options, autocommit=True)


@pytest.fixture
def cursor(db):
    with connect() as connection, connection.cursor() as cursor:
        cursor.execute("CREATE TABLE t (k BIGINT PRIMARY KEY, a TEXT, n DECIMAL(9,2) MERGE SUM)")
        yield cursor


def rows(cursor, sql, *params):
    cursor.execute(sql, params or None)
    return cursor.fetchall()


def test_statements_take_parameters_and_run_once(cursor):
    insert = "INSERT INTO t VALUES ($1, $2, $3)"
    cursor.executemany(insert, [(1, "a'", Decimal("1.5")), (2, None, Decimal(2))])
    assert cursor.rowcount == 2
    assert rows(cursor, insert, 1, None, 1) == [(1,)]
    assert rows(cursor, "SELECT * FROM t WHERE k = $1", 1) == [(1, "a'", Decimal("2.5"))]
    assert rows(cursor, "SELECT count(*) FROM t WHERE k = ANY($1)", [2, 3]) == [(1,)]
    assert rows(cursor, "SELECT * FROM t WHERE k > 5") == []
    assert cursor.adbc_prepare("SELECT a FROM t WHERE k > $1").types == [pa.int64()]
    assert cursor.adbc_execute_schema("SELECT a FROM t").types == [pa.string()]
    with pytest.raises(adbc.Error, match="the key is missing"):
        cursor.executemany(insert, [(3, "", 1), (None, "", 1)])
    with pytest.raises(adbc.Error, match='table "missing" does not exist'):
        cursor.execute("SELECT * FROM missing")
    assert rows(cursor, "SELECT count(*) FROM t") == [(2,)]


def test_a_large_result_comes_in_batches_and_one_that_fails_does_not_end_well(cursor):
    cursor.execute("SELECT value, repeat('x', 100) FROM generate_series(1, 300000)")
    assert cursor.fetch_arrow_table().num_rows == 300000
    with pytest.raises(Exception, match="division by zero"):
        cursor.execute("SELECT 1 / (value - 200000) FROM generate_series(1, 300000)")
        cursor.fetch_arrow_table()


def test_ingest_merges_and_is_written_whole_or_not_at_all(cursor):
    def batches(last):
        one = pa.record_batch({"k": range(1000), "n": [1] * 1000})
        yield from [one, one]
        yield last(one)

    def ingest(last):
        schema = pa.schema({"k": pa.int64(), "n": pa.int64()})
        return cursor.adbc_ingest(
            "t", pa.RecordBatchReader.from_batches(schema, batches(last)), "append"
        )

    assert ingest(lambda one: one) == 3000
    with pytest.raises(adbc.Error, match='record 2001: column "n"'):
        ingest(lambda _: pa.record_batch({"k": [1], "n": [10**9]}))
    with pytest.raises(adbc.Error):
        # The driver then cancels the call, by when the server has the first batches.
        ingest(lambda _: time.sleep(1) or 1 / 0)
    time.sleep(1)
    assert rows(cursor, "SELECT count(*), sum(n) FROM t") == [(1000, 3000)]


def test_ingest_creates_a_table_and_replaces_none(cursor):
    table = pa.table(
        {
            "A b": pa.array(["x", None]).dictionary_encode(),
            "at": [datetime(2026, 3, 4, tzinfo=UTC)] * 2,
            "list": [[1.5], []],
        }
    )
    cursor.adbc_ingest("made", table, "create")
    for mode, cause in [("create", "already exists"), ("replace", "SWAP")]:
        with pytest.raises(adbc.Error, match=cause):
            cursor.adbc_ingest("made", table, mode)
    cursor.execute('SELECT * FROM made ORDER BY "A b"')
    assert cursor.fetch_arrow_table().to_pylist() == table.to_pylist()


def test_metadata_lists_tables_and_their_columns(cursor):
    connection = cursor.connection
    assert connection.adbc_get_info()["vendor_name"] == "Keelstore"
    assert "VIEW" in connection.adbc_get_table_types()
    assert connection.adbc_get_table_schema("t").names == ["k", "a", "n"]
    [catalog] = connection.adbc_get_objects(db_schema_filter="public").read_all().to_pylist()
    [table] = catalog["catalog_db_schemas"][0]["db_schema_tables"]
    assert (table["table_name"], len(table["table_columns"])) == ("t", 3)


def test_a_wrong_password_is_refused():
    with pytest.raises(adbc.Error, match="password is wrong"):
        connect("a guess")


def test_a_header_gives_the_time_zone_and_a_quotient_is_a_decimal(cursor):
    header = {"adbc.flight.sql.rpc.call_header.timezone": "Asia/Tokyo"}
    cursor.connection.adbc_connection.set_options(**header)
    query = "SELECT TIMESTAMPTZ '2024-01-01 20:00Z'::DATE::TEXT, 1 / 8.0"
    with cursor.connection.cursor() as zoned:
        assert rows(zoned, query) == [("2024-01-02", Decimal("0.125"))]
