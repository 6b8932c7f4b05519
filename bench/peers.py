"""ClickHouse and DuckDB, with their best fair settings and a sync before each acknowledgement."""

import json
import re
from pathlib import Path

import chdb.session
import duckdb
import pyarrow as pa
from engine import COLUMNS, CREATE_PLAIN_ORDERS, Rows
from workload import Kind


class ClickHouse:
    """In this process. It merges when it reads, with FINAL."""

    name = "ClickHouse"
    table = "orders FINAL"

    def __init__(self, folder: Path, kind: Kind) -> None:
        self.session = chdb.session.Session(str(folder))
        types = {
            "id": "Int64",
            "ts": "DateTime64(6, 'UTC')",
            "customer": "Int64",
            "product": "Int32",
            "region": "LowCardinality(String)",
            "status": "LowCardinality(String)",
            "quantity": "Int32",
            "price": "Float64",
            "paid": "Int64",
            "note": "String",
        }
        engine = "ReplacingMergeTree(ts)"
        if kind == "partial":
            engine = "AggregatingMergeTree"
            for name, type_ in list(types.items())[1:]:
                nullable = re.sub(r"String|Int\d+|Float64", r"Nullable(\g<0>)", type_)
                rule = {"ts": f"max, {type_}", "paid": f"sum, {type_}"}
                types[name] = f"SimpleAggregateFunction({rule.get(name, f'anyLast, {nullable}')})"
        columns = ", ".join(f"{name} {type_}" for name, type_ in types.items())
        self.session.query("SET output_format_json_quote_64bit_integers = 0")
        self.session.query(
            f"CREATE TABLE orders ({columns}) ENGINE = {engine} ORDER BY id"
            " SETTINGS fsync_after_insert = 1, fsync_part_directory = 1"
        )

    def write(self, batch: pa.RecordBatch) -> None:
        # Python() finds the variable by its name.
        events = pa.Table.from_batches([batch])  # noqa: F841
        self.session.query("INSERT INTO orders SELECT * FROM Python(events)")

    def write_ndjson(self, file: Path) -> None:
        """It reads a file faster than the same text inside a statement."""
        self.session.query(f"INSERT INTO orders SELECT * FROM file('{file}', JSONEachRow)")

    def query(self, sql: str) -> Rows:
        lines = self.session.query(sql, "JSONCompactEachRow").bytes().splitlines()
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        self.session.close()


class DuckDB:
    """In this process. ON CONFLICT takes a key once, so each batch is first reduced by key."""

    name = "DuckDB"
    table = "orders"

    def __init__(self, folder: Path, kind: Kind) -> None:
        self.connection = duckdb.connect(str(folder / "orders.duckdb"))
        self.connection.execute("SET enable_progress_bar = false")
        self.connection.execute(CREATE_PLAIN_ORDERS)
        names = list(COLUMNS)[1:]
        reduced = {name: f"arg_max({name}, ts)" for name in names}
        merged = {name: f"excluded.{name}" for name in names}
        if kind == "partial":
            reduced["paid"] = "sum(paid)"
            merged = {name: f"coalesce(excluded.{name}, {name})" for name in names}
            merged["paid"] = "paid + coalesce(excluded.paid, 0)"
        self.upsert = (
            f"INSERT INTO orders SELECT id, {', '.join(reduced.values())} FROM events GROUP BY id"
            f" ON CONFLICT DO UPDATE SET {', '.join(f'{c} = {e}' for c, e in merged.items())}"
            " WHERE excluded.ts >= ts"
        )

    def write(self, batch: pa.RecordBatch) -> None:
        self.connection.register("events", pa.Table.from_batches([batch]))
        self.connection.execute(self.upsert)

    def query(self, sql: str) -> Rows:
        return [list(row) for row in self.connection.execute(sql).fetchall()]

    def close(self) -> None:
        self.connection.close()
