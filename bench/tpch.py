"""TPC-H's 22 queries, beside DuckDB. It is derived from TPC-H, and is no audited result."""

import json
import math
import os
import statistics
import subprocess
import tempfile
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
from context import Run
from engine import Rows, expect_equal, time_query
from report import Target
from server import Keelstore

KEYS = {
    "region": "r_regionkey",
    "nation": "n_nationkey",
    "supplier": "s_suppkey",
    "customer": "c_custkey",
    "part": "p_partkey",
    "partsupp": "ps_partkey, ps_suppkey",
    "orders": "o_orderkey",
    "lineitem": "l_orderkey, l_linenumber",
}
WRITTEN_TWICE = {"orders": "o_orderkey % 5 = 0", "lineitem": "l_orderkey % 5 = 0"}
# Below this scale, the generator repeats keys of `partsupp`.
SMALLEST_SCALE = 0.01


def generate(scale: float, folder: Path) -> list[str]:
    """Gives the queries."""
    python = Path(os.environ["KEELSTORE_TOOLS"], "tpch", "bin", "python")
    script = Path(__file__).parent / "tpch_data" / "generate.py"
    subprocess.run([python, script, str(scale), folder], check=True)
    queries: list[str] = json.loads((folder / "queries.json").read_text())
    return queries


def load(server: Keelstore, peer: duckdb.DuckDBPyConnection, folder: Path) -> None:
    for table, key in KEYS.items():
        rows = f"SELECT * FROM '{folder / table}.parquet'"
        described = peer.sql(rows)
        columns = ", ".join(map("{} {}".format, described.columns, described.types))
        create = f"CREATE TABLE {table} ({columns}, PRIMARY KEY ({key}))"
        server.query(create)
        peer.execute(create)
        again = [f"{rows} WHERE {WRITTEN_TWICE[table]}"] if table in WRITTEN_TWICE else []
        for verb, sql in zip(["INSERT", "INSERT OR REPLACE"], [rows, *again], strict=False):
            peer.execute(f"{verb} INTO {table} {sql}")
            for batch in peer.sql(sql).to_arrow_table().to_batches(100_000):
                server.write(batch, table)
        server.query(f"FLUSH TABLE {table}")
    peer.execute("CHECKPOINT")


def is_same(ours: Any, theirs: Any) -> bool:
    """DuckDB divides and averages decimals as floats."""
    if isinstance(theirs, float):
        return math.isclose(float(ours), theirs, rel_tol=1e-9)
    return Decimal(ours) == theirs if isinstance(theirs, Decimal) else str(ours) == str(theirs)


def expect_same(number: int, ours: Rows, theirs: list[tuple[Any, ...]]) -> None:
    for own, other in zip(ours, theirs, strict=True):
        if not all(is_same(*cells) for cells in zip(own, other, strict=True)):
            raise SystemExit(f"query {number}: a row is {own}, and should be {other}")


def star(run: Run, server: Keelstore) -> None:
    """A fact table joined to five small ones, with FROM in six orders."""
    columns = ["l_linenumber", "l_suppkey", "l_partkey", "l_quantity", "l_orderkey"]
    for nth, size in enumerate([7, 1000, 20_000, 50, 50_000]):
        server.query(f"CREATE TABLE d{nth} (k BIGINT PRIMARY KEY, n BIGINT)")
        server.query(f"INSERT INTO d{nth} SELECT value + 1, value % 10 FROM range({size})")
    terms = " AND ".join(f"{own} = d{nth}.k AND d{nth}.n < 8" for nth, own in enumerate(columns))
    tables, times, counts = ["lineitem", *(f"d{nth}" for nth in range(5))], [], []
    for nth in range(len(tables)):
        listed = ", ".join(tables[nth:] + tables[:nth])
        sql = f"SELECT count(*) FROM {listed} WHERE {terms}"
        counts.append(server.query(sql))
        times.append(statistics.median(time_query(server, sql) for _ in range(run.rounds**2)))
    expect_equal("a star join", counts, counts[:1] * len(tables))
    target = Target("A star join, in its worst order", " ms", max(times), "best", min(times), 1.5)
    run.report.targets.append(target)


def main(run: Run) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        run.server([], {}) as server,
        duckdb.connect(f"{folder}/tpch.duckdb") as peer,
    ):
        peer.execute("SET enable_progress_bar = false")
        queries, times = generate(max(SMALLEST_SCALE, run.events / 10_000_000), Path(folder)), []
        load(server, peer, Path(folder))
        for number, sql in enumerate(queries, 1):
            rounds = []
            for _ in range(run.rounds):
                started = time.perf_counter()
                rows, between = server.query(sql), time.perf_counter()
                expected, ended = peer.execute(sql).fetchall(), time.perf_counter()
                expect_same(number, rows, expected)
                rounds.append(((between - started) * 1e3, (ended - between) * 1e3))
            own, theirs = map(statistics.median, zip(*rounds, strict=True))
            times.append((own, theirs, number))
            figures = {"Keelstore, ms": own, "DuckDB, ms": theirs, "Ratio": own / theirs}
            run.report.add_row("TPC-H", str(number), {**figures})
        star(run, server)
    own, theirs, _ = map(statistics.geometric_mean, zip(*times, strict=True))
    run.report.targets.append(Target("TPC-H, geometric mean", " ms", own, "DuckDB", theirs, 1))
    own, theirs, number = max(times, key=lambda each: each[0] / each[1])
    worst = Target(f"TPC-H, its worst query ({number})", " ms", own, "DuckDB", theirs, 3)
    run.report.targets.append(worst)
