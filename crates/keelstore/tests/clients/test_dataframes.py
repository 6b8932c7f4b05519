"""pandas, polars and ADBC's PostgreSQL driver."""

import os
from datetime import UTC, date, datetime, timedelta
from urllib.parse import quote

import adbc_driver_postgresql.dbapi as adbc
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa

LOGIN = f"{os.environ['PGUSER']}:{quote(os.environ.get('PGPASSWORD', ''))}"
URL = "postgresql://{}@{PGHOST}:{PGPORT}/{PGDATABASE}".format(LOGIN, **os.environ)
DATA = {
    "id": [1, 2],
    "name": ["é", None],
    "price": [1.5, None],
    "is_new": [True, False],
    "day": [date(2024, 1, 1), date(2024, 1, 2)],
    "at": [datetime(2024, 1, 1, 12, tzinfo=UTC), datetime(2024, 1, 2, 12, 0, 0, 5, tzinfo=UTC)],
}
QUERY = "SELECT * FROM frame ORDER BY id"


def test_pandas(db):
    engine, frame = sa.create_engine("postgresql+psycopg://"), pd.DataFrame(DATA)
    assert frame.to_sql("frame", engine, index=False)
    frame.head(1).to_sql("frame", engine, index=False, if_exists="replace")
    frame.tail(1).to_sql("frame", engine, index=False, if_exists="append")
    pd.testing.assert_frame_equal(pd.read_sql(QUERY, engine), frame)
    assert sorted(pd.read_sql_table("frame", engine)["id"]) == [1, 2]
    engine.dispose()


@pytest.mark.parametrize("writer", [None, "adbc"])
@pytest.mark.parametrize("reader", [None, "adbc"])
def test_polars(db, writer, reader):
    frame = pl.DataFrame(DATA)
    frame.write_database("frame", URL, engine=writer)
    # connectorx, the default reader, takes its settings from the URL alone.
    tls = "?sslmode=require" if "PGSSLROOTCERT" in os.environ and not reader else ""
    assert pl.read_database_uri(QUERY, URL + tls, engine=reader).rows() == frame.rows()


def test_adbc(db):
    more = {"tags": [["a"], []], "took": [timedelta(1), None], "bytes": [b"\x00", None]}
    table = pa.table(DATA | more)
    with adbc.connect(URL) as connection, connection.cursor() as cursor:
        assert cursor.adbc_ingest("frame", table) == 2
        assert cursor.adbc_ingest("brief", table, temporary=True) == 2
        connection.commit()
        cursor.execute(QUERY)
        assert cursor.fetch_arrow_table().drop(["took"]) == table.drop(["took"])
        cursor.execute("SELECT took::TEXT FROM brief WHERE id = $1", (1,))
        assert cursor.fetchall() == [("24:00:00",)]
        assert connection.adbc_get_table_schema("frame").names == table.column_names
        objects = connection.adbc_get_objects(db_schema_filter="public").read_all().to_pylist()
        (own,) = (it for it in objects if it["catalog_name"] == os.environ["PGDATABASE"])
        (listed,) = own["catalog_db_schemas"][0]["db_schema_tables"]
        assert [it["column_name"] for it in listed["table_columns"]] == table.column_names
        assert pd.read_sql("SELECT id FROM frame ORDER BY id", connection)["id"].tolist() == [1, 2]
