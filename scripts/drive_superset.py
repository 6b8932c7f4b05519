"""Drives Superset through its API, on Keelstore and on PostgreSQL. `superset-test` starts it."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import closing
from pathlib import Path
from typing import Any

import psycopg
from server import Keelstore
from services import free_ports, postgresql, running

ROWS = """CREATE SCHEMA shop;
CREATE TABLE shop.sales (
    id INT PRIMARY KEY, at TIMESTAMP, at_tz TIMESTAMPTZ, day DATE, region VARCHAR(9),
    paid DECIMAL(9,2));
INSERT INTO shop.sales SELECT n, at, at, at::DATE, 'region ' || n % 3, n / 4.0
FROM generate_series(1, 500) n,
    LATERAL (SELECT TIMESTAMP '2023-11-20' + n * n * INTERVAL '97 s' AS at) t"""
CONFIG = """SECRET_KEY = "only for this test, and long enough to be accepted"
WTF_CSRF_ENABLED = RATELIMIT_ENABLED = TALISMAN_ENABLED = False
"""


class Superset:
    def __init__(self, port: int) -> None:
        self.url, self.headers = f"http://127.0.0.1:{port}", {"Content-Type": "application/json"}
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 120
        while True:
            try:
                login = {"username": "admin", "password": "admin", "provider": "db"}
                token = self.call("security/login", login)["access_token"]
                break
            except urllib.error.URLError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)
        self.headers["Authorization"] = f"Bearer {token}"

    def call(self, path: str, body: object = None, method: str | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"{self.url}/api/v1/{path}", data, self.headers, method=method
        )
        try:
            with self.opener.open(request) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{path} {body}: {error.read().decode()}") from None

    def look_at(self, name: str, url: str) -> dict[str, Any]:
        """Returns everything that a user would see of one database, by what it is."""
        url = url.replace("postgres://", "postgresql://")
        database = self.call("database/", {"database_name": name, "sqlalchemy_uri": url})["id"]
        own = f"database/{database}"
        table = self.call(f"{own}/table_metadata/?name=sales&schema=shop")
        sql = "SELECT region, sum(paid) paid, max(at) at FROM sales GROUP BY 1 ORDER BY 1"
        lab = {"database_id": database, "schema": "shop", "sql": sql, "runAsync": False}
        seen = {
            "the schema": "shop" in self.call(f"{own}/schemas/")["result"],
            "the tables": self.call(f"{own}/tables/?q=(schema_name:shop)")["result"],
            "the columns": [(it["name"], it["longType"]) for it in table["columns"]],
            "SQL Lab": self.call("sqllab/execute/", lab)["data"],
        }
        place = {"database": database, "schema": "shop", "table_name": "sales"}
        dataset = self.call("dataset/", place)["id"]
        grains = self.call(f"dataset/{dataset}")["result"]["time_grain_sqla"]
        for grain, _ in grains:
            # PostgreSQL cannot cut a date into parts of a minute or of an hour.
            for column in ("at", "at_tz", "day")[: 2 if str(grain).startswith("PT") else 3]:
                seen[f"a chart by {column} at the grain {grain}"] = self.chart(
                    dataset, column, grain
                )
        # With SQLite as its own database, Superset refuses a second dataset of the same name.
        self.call(f"dataset/{dataset}", method="DELETE")
        return seen

    def chart(self, dataset: int, column: str, grain: str) -> Any:
        axis = {"columnType": "BASE_AXIS", "sqlExpression": column, "label": column}
        paid = {"expressionType": "SIMPLE", "aggregate": "SUM", "column": {"column_name": "paid"}}
        query = {
            "columns": [axis | {"timeGrain": grain, "expressionType": "SQL"}, "region"],
            "metrics": [paid | {"label": "paid"}],
            "filters": [{"col": column, "op": "TEMPORAL_RANGE", "val": "2023-11-21 : 2024-07-01"}],
            "series_columns": ["region"],
            "series_limit": 2,
        }
        body = {"datasource": {"id": dataset, "type": "table"}, "queries": [query]}
        rows = self.call("chart/data", body)["result"][0]["data"]
        return sorted(rows, key=lambda row: (row[column], row["region"]))


def main(binary: Path, venv: Path, folder: Path) -> None:
    (folder / "config.py").write_text(CONFIG)
    env = os.environ | {"SUPERSET_HOME": str(folder), "SUPERSET_CONFIG_PATH": f"{folder}/config.py"}
    env.pop("PYTHONPATH", None)
    superset, [port] = str(venv / "bin/superset"), free_ports(1)
    admin = "--username admin --password admin --firstname a --lastname b --email a@example.com"
    for command in ("db upgrade", f"fab create-admin {admin}", "init"):
        subprocess.run([superset, *command.split()], env=env, check=True, capture_output=True)
    (folder / "ours").mkdir()
    serve = [superset, "run", "--host", "127.0.0.1", "--port", str(port)]
    with (
        postgresql() as real,
        closing(Keelstore(folder / "ours", binary, [], {})) as ours,
        running(serve, str(folder), signal.SIGKILL, env=env),
    ):
        urls = {"real": real.url, "ours": f"postgres://admin@127.0.0.1:{ours.pg_port}/keelstore"}
        for url in urls.values():
            with psycopg.connect(url) as connection:
                connection.execute(ROWS.encode())
        client = Superset(port)
        wanted, found = (client.look_at(name, url) for name, url in urls.items())
    for what, answer in wanted.items():
        if not answer or found[what] != answer:
            raise SystemExit(f"{what}: PostgreSQL gave {answer}, and Keelstore {found[what]}")
    print(f"Superset shows the same on both servers in all {len(wanted)} cases")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(temporary))
