"""What live views gain a query, and what they cost ingest."""

import os
import statistics
import time
from pathlib import Path

import serving
from context import Run
from engine import answers, expect_equal, ingest, time_query
from report import Target
from server import Keelstore, create_orders
from services import PostgreSQL
from workload import Kind, generate

GROUPS = "SELECT region, status, count(*), sum(paid) FROM orders GROUP BY 1, 2"
CUSTOMERS = "SELECT customer, count(*), sum(paid) FROM orders GROUP BY 1"
DAYS = (
    "SELECT seller, date_trunc('day', placed) AS day, count(*), sum(paid) FROM orders GROUP BY 1, 2"
)
QUERY_RUNS = 21


def median_ms(server: Keelstore, sql: str) -> float:
    return statistics.median(time_query(server, sql) for _ in range(QUERY_RUNS))


def group(run: Run, keys: int) -> tuple[float, float]:
    """The milliseconds of `group` as a scan, and from a view. A fifth of the keys are updated."""
    events, step = keys + keys // 5, 20 * run.batch
    with run.keelstore(create_orders("partial")) as server:
        for start in range(0, events, step):
            workload = generate("partial", range(start, min(start + step, events)), keys, run.batch)
            for batch in workload.batches:
                server.write(batch)
        sql = workload.queries(server.table)["group"]
        server.query("FLUSH TABLE orders")
        expected, scan = server.query(sql), median_ms(server, sql)
        started = time.perf_counter()
        server.query(f"CREATE MATERIALIZED VIEW groups AS {GROUPS}")
        built = time.perf_counter() - started
        expect_equal("group from a view", server.query(sql), expected)
        view = median_ms(server, sql)

        server.close()
        server.empty_cache()
        started = time.perf_counter()
        server.start()
        expect_equal("group after a restart", server.query(sql), expected)
        figures: dict[str, float | None] = {
            "Scan, ms": scan,
            "View, ms": view,
            "Building the view, s": built,
            "Restart to the answer, s": time.perf_counter() - started,
            "Fetched for that, KB": server.fetches()[1] / 1e3,
        }
    run.report.add_row("group", f"{keys:,} keys", figures)
    return scan, view


def sellers_days(run: Run) -> None:
    """The same query of the table, through an index and then from a view."""
    sql, rates, found = serving.QUERIES["A seller's totals by day"][0], [], []
    with run.keelstore(f"{serving.CREATE} WITH (upsert = 'partial')") as server:
        ours = PostgreSQL(Path(os.environ["POSTGRESQL_BIN"]), server.pg_port)
        for each in [serving.INDEXES[0], *serving.fill(run), "FLUSH TABLE orders"]:
            ours.query(each)
        view = f"CREATE MATERIALIZED VIEW days AS {DAYS}"
        for changes in [[], ["DROP INDEX orders_seller_placed_idx", view]]:
            for change in changes:
                ours.query(change)
            found.append([ours.query(sql.replace(":seller", str(n))) for n in range(1, 4)])
            rates.append(statistics.median(serving.rate(run, ours, sql) for _ in range(run.rounds)))
        [[groups]] = server.query("SELECT count(*) FROM days")
    expect_equal("a seller's days from a view", found[1], found[0])
    label = f"A seller's days, of {groups:,} groups"
    run.report.targets.append(Target(label, "/s", rates[1], "an index", rates[0], 1))


def main(run: Run) -> None:
    (_, small), (scan, large) = group(run, run.keys), group(run, 10 * run.keys)
    run.report.targets += [
        Target("group from a view, ten times the keys", " ms", large, "a scan", scan, 0.02),
        Target("The same", " ms", large, "once", small, 2),
    ]
    sellers_days(run)


def cost_of_views(run: Run, kind: Kind) -> None:
    """A rollup is written by a flush, so the time includes a last one."""
    workload = run.workload(kind)

    def rate(view: str | None) -> float:
        with run.keelstore(create_orders(kind)) as server:
            if view:
                server.query(f"CREATE MATERIALIZED VIEW v AS {view}")
            started = time.perf_counter()
            ingest(server, workload, server.write, workload.batches)
            server.query("FLUSH TABLE orders")
            took = time.perf_counter() - started
            run.check(workload, f"with the view {view}", answers(server, workload))
        return workload.events / took

    rounds = [[rate(view) for view in (None, GROUPS, CUSTOMERS)] for _ in range(run.rounds)]
    none, few, many = map(statistics.median, zip(*rounds, strict=True))
    run.report.targets += [
        Target(f"Ingest with a view of 120 groups, {kind}", "/s", few, "none", none, 0.8),
        Target(f"Ingest with a view of 200,000 groups, {kind}", "/s", many, "none", none, 0.6),
    ]
