"""Iceberg sinks, as other engines read them. `e2e/iceberg_sinks.rs` starts the servers."""

import datetime as dt
import os
import time
import uuid
from decimal import Decimal
from pathlib import Path

import boto3
import psycopg
import pyarrow.parquet as pq
import pytest
from psycopg.rows import dict_row
from pyiceberg.catalog.rest import RestCatalog
from readers import READERS, S3, by_pyiceberg, folder_of, table_at

VALUES = {
    "BOOLEAN": True,
    "SMALLINT": -32768,
    "INT": 2**31 - 1,
    "BIGINT": -(2**63),
    "REAL": 1.5,
    "DOUBLE PRECISION": -1e300,
    "DECIMAL(4,2)": Decimal("-1.28"),
    "DECIMAL(18,3)": Decimal("128.000"),
    "DECIMAL(38,10)": Decimal("-1234567890123456789012345678.0123456789"),
    "TEXT": "é" * 100,
    "BYTEA": b"\x00\x7f",
    "UUID": uuid.UUID("f0e1d2c3-0000-4000-8000-000000000001"),
    "DATE": dt.date(1969, 12, 31),
    "TIMESTAMP": dt.datetime(2026, 3, 4, 9, 0, 0, 1),
    "TIMESTAMPTZ": dt.datetime(2026, 3, 4, 9, tzinfo=dt.UTC),
    "JSON": '{"a":  1}',
    "JSONB": '{"a": 1}',
    "NUMERIC": "1.500",
    "TIME": "24:00:00",
    "INTERVAL": "1 mon 2 days",
    "SMALLINT[]": [1, None],
    "TEXT[]": ["a", ""],
}


class Lake:
    def __init__(self, name):
        self.name = name
        self.db = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True, row_factory=dict_row)

    def sql(self, *statements):
        for statement in statements:
            cursor = self.db.execute(statement.replace("$t", self.name))
        return cursor.fetchall() if cursor.description else None

    def fill(self, options, key="PRIMARY KEY"):
        self.sql(
            f"CREATE TABLE $t (id INT {key}, n INT, note TEXT)",
            "INSERT INTO $t SELECT i, i, 'note ' || i FROM generate_series(1, 1000) i",
            f"CREATE SINK $t FROM $t INTO ICEBERG WITH ({options})",
        )

    def flush(self):
        self.sql("FLUSH SINK $t")
        [status] = self.sql("SELECT * FROM system.sinks WHERE name = '$t'")
        assert (status["state"], status["lag"]) == ("running", 0)
        self.metadata = status["metadata_location"]
        summary = table_at(self.metadata).current_snapshot().summary
        assert int(summary["keelstore.position"]) == status["position"]
        return summary

    def expect_equal(self, readers=READERS, where="true"):
        summary = self.flush()
        expected = self.sql(f"SELECT * FROM $t WHERE {where} ORDER BY id")
        for read in readers:
            assert sorted(read(self.metadata, where), key=lambda row: row["id"]) == expected, read
        return summary

    def files(self):
        return [it for it in Path(folder_of(self.metadata)).rglob("*") if it.is_file()]


@pytest.fixture
def lake():
    lake = Lake(f"t{uuid.uuid4().hex}")
    with lake.db:
        yield lake
        lake.sql("DROP TABLE $t CASCADE")


def plain(value, like):
    """Takes out how an engine's client presents a type."""
    if isinstance(like, uuid.UUID) and isinstance(value, bytes):
        return uuid.UUID(bytes=value)
    if isinstance(like, bytes) and isinstance(value, str):
        return value.encode()
    if isinstance(value, dt.datetime) and not like.tzinfo:
        return value.replace(tzinfo=None)
    return value


@pytest.mark.parametrize("version", [2, 3])
def test_every_type_and_its_bounds(lake, version):
    values = {f"c{nth}": value for nth, value in enumerate(VALUES.values())}
    columns = ", ".join(f"{name} {ty}" for name, ty in zip(values, VALUES, strict=True))
    lake.sql(f"CREATE TABLE $t (id INT PRIMARY KEY, {columns}) WITH (shards = 1)")
    marks = ", ".join(f"%s::{ty}" for ty in VALUES)
    lake.db.execute(f"INSERT INTO {lake.name} VALUES (1, {marks})", list(values.values()))
    lake.sql(
        "INSERT INTO $t (id) VALUES (2)",
        f"CREATE SINK $t FROM $t INTO ICEBERG WITH (url = '$t', format_version = {version})",
    )
    lake.flush()
    # A wrong bound would make a reader skip the file.
    where = (
        "c1 < 0 AND c3 < 0 AND c6 <= -1.28 AND c7 >= 128.000 AND c9 > 'é' AND c12 < '1970-01-01'"
    )
    for read in READERS:
        full, empty = sorted(read(lake.metadata), key=lambda row: row["id"])
        assert {name: plain(full[name], like) for name, like in values.items()} == values, read
        # ClickHouse has no NULL array.
        assert all(empty[name] in (None, []) for name in values), read
        assert len(read(lake.metadata, where)) == 1, read
    [task] = table_at(lake.metadata).scan().plan_files()
    assert len(task.file.lower_bounds) == len(values) - 2
    assert list(table_at(lake.metadata).scan("id > 2").plan_files()) == []


@pytest.mark.parametrize(("version", "key"), [(2, "PRIMARY KEY"), (3, "PRIMARY KEY"), (2, "")])
def test_updates_deletes_and_alterations(lake, version, key):
    lake.fill(f"url = '$t', format_version = {version}", key)
    lake.sql("FLUSH TABLE $t")
    lake.flush()
    for rest in (0, 1):
        lake.sql(f"UPDATE $t SET n = -n WHERE id % 100 = {rest}")
        lake.sql(f"DELETE FROM $t WHERE id % 100 = {rest + 2}", "FLUSH TABLE $t")
        summary = lake.flush()
    assert (summary["added-records"], summary["total-position-deletes"]) == ("10", "40")
    assert any(it.suffix == ".puffin" for it in lake.files()) == (version == 3)
    lake.expect_equal()
    lake.sql(
        "ALTER TABLE $t RENAME note TO remark",
        "ALTER TABLE $t ADD note TEXT",
        "INSERT INTO $t VALUES (2000, 1, 'a', 'b')",
    )
    assert lake.expect_equal()["added-records"] == "1"
    # Rows that are still in memory are written again.
    lake.sql("UPDATE $t SET n = 0 WHERE id = 50")
    assert lake.expect_equal()["added-records"] == "2"
    lake.sql(
        "ALTER TABLE $t ADD flag BOOLEAN DEFAULT true",
        "ALTER TABLE $t ALTER n TYPE TEXT, ALTER id TYPE BIGINT",
        "ALTER TABLE $t DROP remark",
    )
    lake.expect_equal(where="id > 900")
    lake.sql("TRUNCATE $t")
    lake.expect_equal()


def test_vacuum_and_expiry_leave_no_deleted_value(lake):
    lake.fill("url = '$t', keep = '2s'")
    lake.sql("UPDATE $t SET note = 'zz secret' WHERE id = 7")
    lake.flush()
    lake.sql("DELETE FROM $t WHERE id = 7")
    lake.flush()

    def has_secret(files):
        data = [it for it in files if it.suffix == ".parquet"]
        return any("zz secret" in str(pq.read_table(it).to_pylist()) for it in data) or any(
            b"zz secret" in it.read_bytes() for it in files
        )

    assert has_secret(lake.files())
    lake.sql("VACUUM $t")
    [status] = lake.sql("SELECT metadata_location FROM system.sinks WHERE name = '$t'")
    table = table_at(status["metadata_location"])
    snapshot, tasks = table.current_snapshot(), list(table.scan().plan_files())
    paths = [snapshot.manifest_list, *(it.manifest_path for it in snapshot.manifests(table.io))]
    paths += [task.file.file_path for task in tasks]
    newest = [Path(it.removeprefix("file://")) for it in paths]
    assert not has_secret(newest) and not any(task.delete_files for task in tasks)
    assert pq.read_schema(newest[-1]).names == ["id", "n", "note"]

    foreign = newest[-1].with_name("theirs.txt")
    foreign.write_text("not the sink's")
    time.sleep(2)
    lake.expect_equal([by_pyiceberg])
    left = {it for it in lake.files() if it.suffix not in (".json", ".text")}
    assert left == {*newest, foreign}


def test_resync_mends_a_table_that_has_lost_its_manifest_list(lake):
    lake.fill("url = '$t'")
    lake.flush()
    Path(table_at(lake.metadata).current_snapshot().manifest_list.removeprefix("file://")).unlink()
    lake.sql("DELETE FROM $t WHERE id < 10")
    with pytest.raises(psycopg.Error, match="RESYNC"):
        lake.flush()
    lake.sql("ALTER SINK $t RESYNC")
    lake.expect_equal()


def test_a_rest_catalog(lake):
    tables = boto3.client("s3tables", endpoint_url=S3["s3.endpoint"], region_name="us-east-1")
    tables.create_table_bucket(name="warehouse")
    url = os.environ["ICEBERG_CATALOG"]
    lake.fill(
        f"catalog = '{url}', catalog_warehouse = 's3://warehouse', catalog_table = 'shop.orders',"
        " catalog_signing_name = 's3', keep = '0s'"
    )
    lake.flush()
    for change in ("DELETE FROM $t WHERE id < 10", "ALTER TABLE $t ADD tags TEXT[]"):
        lake.sql(change)
        lake.expect_equal([by_pyiceberg])
    lake.flush()
    signing = {"rest.sigv4-enabled": "true", "rest.signing-name": "s3"}
    signing["rest.signing-region"] = "us-east-1"
    catalog = RestCatalog("lake", uri=url, warehouse="s3://warehouse", **S3, **signing)
    table = catalog.load_table("shop.orders")
    assert (len(table.snapshots()), table.scan().to_arrow().shape) == (1, (991, 4))

    table.delete("id > 990")
    with pytest.raises(psycopg.Error, match="another writer"):
        lake.flush()
    lake.sql("ALTER SINK $t RESYNC")
    lake.expect_equal([by_pyiceberg])
