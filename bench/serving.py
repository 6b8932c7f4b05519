"""A dashboard for each of many sellers, beside PostgreSQL with B-trees, and what indexes cost."""

import os
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow as pa
from context import Run
from engine import answers, expect_equal, ingest
from report import Target
from server import Connection, create_orders
from services import PostgreSQL, postgresql
from workload import Kind

ORDERS_A_SELLER = 100
CREATE = (
    "CREATE TABLE orders"
    " (id BIGINT PRIMARY KEY, seller INT, placed TIMESTAMP, status TEXT, paid BIGINT)"
)
INDEXES = ["CREATE INDEX ON orders (seller, placed)", "CREATE INDEX ON orders (placed)"]
# Each with its target, as a share of PostgreSQL's rate.
QUERIES = {
    "A seller's totals by day": (
        "SELECT date_trunc('day', placed), count(*), sum(paid) FROM orders"
        " WHERE seller = :seller GROUP BY 1 ORDER BY 1",
        1,
    ),
    "A seller's newest 20 rows": (
        "SELECT * FROM orders WHERE seller = :seller ORDER BY placed DESC LIMIT 20",
        1,
    ),
    "The table's newest 20 rows": ("SELECT * FROM orders ORDER BY placed DESC LIMIT 20", 0.25),
    "One row by its key": ("SELECT * FROM orders WHERE id = :id", 1),
}


def sellers(run: Run) -> int:
    return max(1, run.events // ORDERS_A_SELLER)


def fill(run: Run) -> list[str]:
    step = 30 * 86_400_000_000 // run.events
    return [
        f"INSERT INTO orders SELECT n, n * 2654435761 % 4294967291 % {sellers(run)},"
        f" TIMESTAMP '2026-01-01' + n * {step} * INTERVAL '1 microsecond', 'placed', n % 9973"
        f" FROM generate_series(1::BIGINT, {run.events}) AS series (n)",
        "UPDATE orders SET status = 'shipped', paid = paid + 1 WHERE id % 5 = 0",
    ]


def rate(run: Run, server: PostgreSQL, sql: str) -> float:
    variables = [f"\\set seller random(0, {sellers(run) - 1})", f"\\set id random(1, {run.events})"]
    return server.rate([*variables, sql], "prepared", run.seconds / 2)


def update(run: Run, address: str, limit: float, stop: threading.Event) -> float:
    """Updates random orders, at most this many a second, until it is stopped. Gives its rate."""
    random, count, started = np.random.default_rng(0), 0, time.perf_counter()
    with closing(Connection(address)) as server:
        while not (count and stop.wait(max(0, started + count / limit - time.perf_counter()))):
            ids = random.integers(1, run.events + 1, size=run.batch)
            server.write(pa.record_batch({"id": ids, "paid": ids % 9973}))
            count += run.batch
        server.query("SELECT paid FROM orders WHERE id = 1")
    return count / (time.perf_counter() - started)


def main(run: Run) -> None:
    with run.keelstore(f"{CREATE} WITH (upsert = 'partial')") as server, postgresql() as peer:
        ours = PostgreSQL(Path(os.environ["POSTGRESQL_BIN"]), server.pg_port)
        for sql in [*INDEXES, *fill(run)]:
            ours.query(sql)
        for sql in [CREATE, *fill(run), *INDEXES, "VACUUM ANALYZE", "CHECKPOINT"]:
            peer.query(sql)
        idle = {}
        for label, (sql, goal) in QUERIES.items():
            # The first is planned, and the others take the cached plan.
            for number in range(1, 4):
                one = sql.replace(":seller", str(number)).replace(":id", str(5 * number))
                expect_equal(label, ours.query(one), peer.query(one))
            rounds = [[rate(run, each, sql) for each in (ours, peer)] for _ in range(run.rounds)]
            idle[label], theirs = map(statistics.median, zip(*rounds, strict=True))
            run.report.targets.append(Target(label, "/s", idle[label], "PostgreSQL", theirs, goal))

        with ThreadPoolExecutor(1) as pool:
            stop = threading.Event()
            threading.Timer(run.seconds / 2, stop.set).start()
            top_rate = update(run, server.address, float("inf"), stop)
            server.query("FLUSH TABLE orders")
            stop.clear()
            updating = pool.submit(update, run, server.address, top_rate / 4, stop)
            try:
                busy = {label: rate(run, ours, sql) for label, (sql, _) in QUERIES.items()}
            finally:
                stop.set()
        for label, own in busy.items():
            target = Target(f"{label}, during updates", "/s", own, "idle", idle[label], 0.5)
            run.report.targets.append(target)
        figures: dict[str, float | None] = {"Alone": top_rate, "While serving": updating.result()}
        run.report.add_row("Updates a second", "Two indexes", figures)


def cost_of_indexes(run: Run, kind: Kind) -> None:
    """An index is written by a flush, so the second figure includes a last one."""
    workload = run.workload(kind)

    def rates(indexes: list[str]) -> tuple[float, float]:
        with run.keelstore(create_orders(kind)) as server:
            for columns in indexes:
                server.query(f"CREATE INDEX ON orders ({columns})")
            started = time.perf_counter()
            own = ingest(server, workload, server.write, workload.batches)
            server.query("FLUSH TABLE orders")
            flushed = workload.events / (time.perf_counter() - started)
            run.check(workload, f"{len(indexes)} indexes", answers(server, workload))
        return own, flushed

    rounds = [(*rates(["customer, ts", "ts"]), *rates([])) for _ in range(run.rounds)]
    medians = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for nth, label in enumerate(["Ingest", "Ingest and a last flush"]):
        measure, (own, plain) = f"{label} with two indexes, {kind}", medians[nth::2]
        run.report.targets.append(Target(measure, "/s", own, "none", plain, 0.85))
