"""The engines that read an Iceberg table. Each gives its rows as Python's own values."""

import os
import pickle
import subprocess
from collections.abc import Callable
from typing import Any

import chdb
import pyarrow as pa
from pyiceberg.table import StaticTable

Rows = list[dict[str, Any]]

S3 = {
    "s3.endpoint": os.environ["AWS_ENDPOINT"],
    "s3.access-key-id": os.environ["AWS_ACCESS_KEY_ID"],
    "s3.secret-access-key": os.environ["AWS_SECRET_ACCESS_KEY"],
    "s3.region": "us-east-1",
}

# It runs in a Python of its own, since the extensions fit another version of DuckDB.
DUCKDB = """
import datetime, duckdb, pathlib, pickle, sys
db = duckdb.connect(config={"autoinstall_known_extensions": False})
for name in ("avro", "iceberg"):
    db.load_extension(str(next(pathlib.Path(sys.prefix).rglob(f"{name}.duckdb_extension"))))
rows = db.sql(f"FROM iceberg_scan('{sys.argv[1]}') WHERE {sys.argv[2]}")
plain = lambda value: value.astimezone(datetime.UTC) if getattr(value, "tzinfo", None) else value
rows = [dict(zip(rows.columns, map(plain, row))) for row in rows.fetchall()]
pickle.dump(rows, sys.stdout.buffer)
"""


def table_at(metadata: str) -> StaticTable:
    return StaticTable.from_metadata(metadata, S3)


def folder_of(metadata: str) -> str:
    return metadata.removeprefix("file://").rpartition("/metadata/")[0]


def by_pyiceberg(metadata: str, where: str = "true") -> Rows:
    rows: Rows = table_at(metadata).scan(where).to_arrow().to_pylist()
    return rows


def by_duckdb(metadata: str, where: str = "true") -> Rows:
    command = [os.environ["DUCKDB_PYTHON"], "-c", DUCKDB, folder_of(metadata), where]
    rows: Rows = pickle.loads(subprocess.check_output(command))
    return rows


def by_clickhouse(metadata: str, where: str = "true") -> Rows:
    table = f"icebergLocal('{folder_of(metadata)}')"
    # It answers this from the snapshot's totals.
    count = int(chdb.query(f"SELECT count() FROM {table} WHERE {where}", "CSV").bytes())
    stream = chdb.query(f"SELECT * FROM {table} WHERE {where}", "ArrowStream").bytes()
    rows: Rows = pa.ipc.open_stream(stream).read_all().to_pylist() if stream else []
    assert len(rows) == count
    return rows


READERS: list[Callable[..., Rows]] = [by_pyiceberg, by_duckdb, by_clickhouse]
