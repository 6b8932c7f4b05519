"""The engines, each with its best fair settings and a sync before every acknowledgement."""

import http.client
import json
import re
import subprocess
import time
from pathlib import Path
from typing import Any, Protocol

import chdb.session
import duckdb
import pyarrow as pa
from workload import Kind

Rows = list[list[Any]]

COLUMNS = {
    "id": "BIGINT",
    "ts": "TIMESTAMP",
    "customer": "BIGINT",
    "product": "INT",
    "region": "TEXT",
    "status": "TEXT",
    "quantity": "INT",
    "price": "DOUBLE PRECISION",
    "paid": "BIGINT",
    "note": "TEXT",
}


class Engine(Protocol):
    name: str
    # What a query names to read the merged table.
    table: str

    def write(self, batch: pa.RecordBatch) -> None: ...
    def query(self, sql: str) -> Rows: ...
    def close(self) -> None: ...


class Keelstore:
    """A server with default settings, over HTTP."""

    name = "Keelstore"
    table = "orders"

    def __init__(self, folder: Path, kind: Kind, binary: Path) -> None:
        log = folder / "log"
        command = [str(binary), "serve", "--data", str(folder / "data"), "--http", "127.0.0.1:0"]
        with log.open("w") as stderr:
            self.server = subprocess.Popen(command, stderr=stderr)
        deadline = time.monotonic() + 30
        while not (found := re.search(r"listening on http://([\d.:]+),", log.read_text())):
            if self.server.poll() is not None or time.monotonic() > deadline:
                self.server.kill()
                raise RuntimeError(f"the server did not start: {log.read_text()}")
            time.sleep(0.01)
        self.http = http.client.HTTPConnection(found[1], timeout=600)
        types = COLUMNS | ({"paid": "BIGINT MERGE SUM"} if kind == "partial" else {})
        columns = ", ".join(f"{name} {type_}" for name, type_ in types.items())
        self.query(f"CREATE TABLE orders ({columns}, PRIMARY KEY (id)) WITH (version = 'ts')")

    def post(self, path: str, content_type: str, body: bytes | memoryview) -> Any:
        self.http.request("POST", path, body, {"Content-Type": content_type})
        response = self.http.getresponse()
        answer = json.load(response)
        if response.status != 200:
            raise RuntimeError(answer["error"]["message"])
        return answer

    def write(self, batch: pa.RecordBatch) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        body = memoryview(sink.getvalue())
        self.post("/v1/tables/orders/rows", "application/vnd.apache.arrow.stream", body)

    def query(self, sql: str) -> Rows:
        body = json.dumps({"sql": sql}).encode()
        rows: Rows = self.post("/v1/sql", "application/json", body)["rows"]
        return rows

    def close(self) -> None:
        self.http.close()
        self.server.terminate()
        self.server.wait()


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
        columns = ", ".join(f"{name} {type_}" for name, type_ in COLUMNS.items())
        self.connection.execute(f"CREATE TABLE orders ({columns}, PRIMARY KEY (id))")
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
