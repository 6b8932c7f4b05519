"""Work that is larger than the memory budget or the cache, and changing the number of shards."""

import json
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import product

import numpy as np
import psycopg
import pyarrow as pa
from cluster import new_cluster, settle
from confluent_kafka import Producer
from context import Run
from engine import expect_equal
from report import Target
from server import Connection, Keelstore, create_orders
from services import delayed, kafka
from stream import is_caught_up
from workload import Ints, scatter

COUNTERS = "CREATE TABLE orders (id BIGINT PRIMARY KEY, paid BIGINT MERGE SUM)"
STORE_DELAY_SECONDS = 0.03


def budget(run: Run) -> None:
    """Each statement needs several times the budget of 256 MiB, at the default sizes."""
    rows, values = 3 * run.keys, max(1, 3 * run.keys // 1000)
    statements = {
        "INSERT … SELECT": "INSERT INTO t SELECT value, value % 1000, md5(value::TEXT) || 'abcdef'"
        f" FROM range({rows})",
        "Two UPDATEs": "UPDATE t SET g = g + 1",
        "A sort by text": f"SELECT count(s) + {rows - 1} FROM"
        f" (SELECT s FROM t ORDER BY s OFFSET {rows - 1}) x",
        "A grouping": "SELECT count(*) FROM (SELECT s FROM t GROUP BY s) x",
        "A join": "SELECT count(*) FROM t a JOIN t b USING (s)",
        "A window": "SELECT count(s) * min(n) / max(n) FROM"
        " (SELECT s, count(*) OVER (PARTITION BY g) AS n FROM t) x",
        "Large values": "INSERT INTO w SELECT value, repeat(md5(value::TEXT), 3125)"
        f" FROM range({values})",
        "A distinct count of those": "SELECT count(DISTINCT v) FROM w",
    }
    create = "CREATE TABLE t (k BIGINT PRIMARY KEY, g INT, s TEXT)"
    with run.keelstore(create, "--memory", "256MiB") as server:
        server.query("CREATE TABLE w (k INT PRIMARY KEY, v TEXT)")
        for label, sql in statements.items():
            table, count = ("w", values) if re.search(r"\bw\b", sql) else ("t", rows)
            server.peak_bytes, started = 0, time.perf_counter()
            for _ in range(2 if label == "Two UPDATEs" else 1):
                expect_equal(label, server.query(sql), [[count]])
            expect_equal(label, server.query(f"SELECT count(*) FROM {table}"), [[count]])
            seconds, peak = time.perf_counter() - started, server.peak_bytes / 2**20
            run.report.add_row("Under 256 MiB", label, {"Seconds": seconds, "Peak, MiB": peak})
        server.query("UPDATE t SET g = g + 1")
        server.close()
        server.peak_bytes, started = 0, time.perf_counter()
        server.start()
        expect_equal("recovery", server.query("SELECT count(*), min(g) FROM t"), [[rows, 3]])
        seconds, peak = time.perf_counter() - started, server.peak_bytes / 2**20
        run.report.add_row("Under 256 MiB", "Recovery", {"Seconds": seconds, "Peak, MiB": peak})


def backlog(run: Run) -> None:
    """A topic whose records shrink about 300-fold when they are compressed."""
    records, create = run.keys // 10, "CREATE TABLE orders (id BIGINT PRIMARY KEY, note TEXT)"
    with kafka() as brokers, run.keelstore(create, "--memory", "256MiB") as server:
        run.seconds_of_load("create", brokers, "notes")
        settings = {"compression.type": "zstd", "linger.ms": 100, "batch.size": 1_000_000}
        producer = Producer({"bootstrap.servers": brokers, **settings})
        for number in range(records):
            while len(producer) > 10_000:
                producer.poll(0.01)
            producer.produce("notes", json.dumps({"id": number, "note": "abcd" * 2500}))
        expect_equal("produced", [producer.flush(60)], [0])
        started, options = time.perf_counter(), f"brokers = '{brokers}', topic = 'notes'"
        server.query(f"CREATE SOURCE notes INTO orders FROM KAFKA WITH ({options})")
        while not is_caught_up(server, records):
            time.sleep(0.1)
        expect_equal("a backlog", server.query("SELECT count(*) FROM orders"), [[records]])
        seconds, peak = time.perf_counter() - started, server.peak_bytes / 2**20
    run.report.add_row("Under 256 MiB", "A Kafka backlog", {"Seconds": seconds, "Peak, MiB": peak})


def cancels(run: Run) -> None:
    """How long a statement keeps computing after its timeout."""
    timeout, joins = 0.3, " ".join(f"JOIN t t{n} ON t{n}.k = t{n - 1}.k + 1" for n in range(1, 400))
    statements = {
        "A cross join": "SELECT max(a.k + b.k) FROM t a, t b, t c",
        "A sort": "SELECT md5(a.k || ',' || b.k) FROM t a, t b, t c ORDER BY 1 OFFSET 1e15",
        "Planning 400 joins": f"SELECT max(t0.k + x.k + y.k) FROM t x, t y, t t0 {joins}",
    }
    with run.keelstore(f"CREATE TABLE t AS SELECT value AS k FROM range({run.keys})") as server:
        url = f"postgres://bench@127.0.0.1:{server.pg_port}/k"
        for label, sql in statements.items():
            with psycopg.connect(url, autocommit=True) as connection:
                connection.execute(f"SET statement_timeout = {round(timeout * 1e3)}")
                deadline = time.perf_counter() + timeout
                with suppress(psycopg.errors.QueryCanceled):
                    connection.execute(sql)
                    raise SystemExit(f"{label}: it was not cancelled")
            busy_until, used = time.perf_counter(), server.processor_seconds()
            while time.perf_counter() < busy_until + 0.5:
                time.sleep(0.005)
                # Half a second of idleness can add one tick of the clock.
                if (now := server.processor_seconds()) > used + 0.015:
                    busy_until, used = time.perf_counter(), now
            late = (busy_until - deadline) * 1e3
            run.report.targets.append(Target(f"{label}, stopped", " ms", late, "limit", 100, 1))


def tables(run: Run) -> None:
    """The processor time to create tables and write a row to each, and many small segments."""
    few, seconds = max(1, run.keys // 2000), []
    for count in (few, 10 * few):
        with run.server(["--memory", "256MiB"], {}) as server:
            for number in range(count):
                server.query(f"CREATE TABLE t{number} (k INT PRIMARY KEY, v TEXT)")
                server.query(f"INSERT INTO t{number} VALUES (1, 'one')")
            seconds.append(server.processor_seconds())
            figures: dict[str, float | None] = {
                "Processor seconds": seconds[-1],
                "Peak, MiB": server.peak_bytes / 2**20,
            }
        run.report.add_row("Tables under 256 MiB", f"{count:,}", figures)
    run.report.targets.append(
        Target("Ten times the tables", " s", seconds[1], "once", seconds[0], 10)
    )

    names = [f"t{number}" for number in range(max(1, run.keys * 252 // 2_000_000))]
    with run.server(["--memory", "256MiB"], {}) as server:
        for name in names:
            server.query(f"CREATE TABLE {name} (k INT PRIMARY KEY) WITH (shards = 64)")
        for start, name in product(range(0, 4000, 1000), names):
            server.query(f"INSERT INTO {name} SELECT {start} + value FROM range(1000)")
            server.query(f"FLUSH TABLE {name}")
        used = server.processor_seconds()
        server.close()
        server.start()
        for name in names:
            expect_equal(name, server.query(f"SELECT count(*), max(k) FROM {name}"), [[4000, 3999]])
        figures = {"Processor seconds": used, "Peak, MiB": server.peak_bytes / 2**20}
    run.report.add_row("Tables under 256 MiB", f"{len(names)} of 64 shards", figures)


def add_one(server: Connection, numbers: Ints) -> None:
    paid = np.ones(len(numbers), dtype=np.int64)
    server.write(pa.record_batch({"id": scatter(numbers), "paid": paid}))


def fill(run: Run, server: Connection, keys: int) -> float:
    """Gives the keys a second."""
    started = time.perf_counter()
    for start in range(0, keys, run.batch):
        add_one(server, np.arange(start, min(start + run.batch, keys)))
    expect_equal("new keys", server.query("SELECT count(*) FROM orders"), [[keys]])
    return keys / (time.perf_counter() - started)


def update_rate(run: Run, server: Connection, among: range) -> float:
    """Of updates to keys that are picked uniformly among these.

    It starts with nothing to flush, and lasts for several flushes of its own.
    """
    server.query("FLUSH TABLE orders")
    [[before]] = server.query("SELECT sum(paid) FROM orders")
    random, batches = np.random.default_rng(before), 10 * run.keys // run.batch
    started = time.perf_counter()
    for _ in range(batches):
        add_one(server, random.integers(among.start, among.stop, size=run.batch))
    server.query("SELECT paid FROM orders WHERE id = 0")
    seconds, total = time.perf_counter() - started, before + batches * run.batch
    expect_equal("updates", server.query("SELECT sum(paid) FROM orders"), [[total]])
    return batches * run.batch / seconds


def restart_seconds(server: Keelstore, memory_bytes: int) -> float:
    """After a flush, and until the first look-up by key. It is the median of five."""
    server.query("FLUSH TABLE orders")
    server.command[-1], times = str(memory_bytes), []
    for _ in range(5):
        server.close()
        started = time.perf_counter()
        server.start()
        expect_equal("a look-up", server.query("SELECT count(*) FROM orders WHERE id = 0"), [[1]])
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def cold_keys(run: Run) -> None:
    """A hundred times the keys, with about five bytes of budget for each."""
    keys = 100 * run.keys
    memory = max(16 << 20, (1 << 30) * keys // 200_000_000)
    with run.keelstore(COUNTERS, "--memory", str(memory)) as server:
        fill(run, server, run.keys)
        restart_of_few = restart_seconds(server, memory)
    with run.keelstore(COUNTERS, "--memory", str(memory)) as server:
        ranges = {"Updates of recent keys": range(keys - run.keys, keys), "Updates": range(keys)}
        new_keys = fill(run, server, keys)
        cold = {label: update_rate(run, server, among) for label, among in ranges.items()}
        [[index_bytes]] = server.query("SELECT index_bytes FROM system.tables")
        figures: dict[str, float | None] = {
            "New keys a second": new_keys,
            "Index bytes a key": index_bytes / keys,
            "Peak memory, MiB": server.peak_bytes / 2**20,
        }
        run.report.add_row("Cold keys", f"{keys:,} under {memory >> 20:,} MiB", figures)
        restart = restart_seconds(server, memory)

        # Writes bring the keys back into the index, once they fit.
        restart_seconds(server, 8 * memory)
        indexed = -1
        while indexed < (now := server.query("SELECT index_bytes FROM system.tables")[0][0]):
            update_rate(run, server, range(keys))
            indexed = now
        for (label, among), goal in zip(ranges.items(), (0.75, 0.25), strict=True):
            warm = update_rate(run, server, among)
            target = Target(f"{label}, cold", "/s", cold[label], "all indexed", warm, goal)
            run.report.targets.append(target)
    run.report.targets.append(
        Target("Restart, 100 times the keys", " s", restart, "once", restart_of_few, 3)
    )


def cold_queries(run: Run) -> None:
    """A node with a small and empty cache, which reaches the store through a proxy with a delay."""
    workload = run.workload("full")
    with new_cluster(run) as cluster:
        first = cluster.node("a")
        first.query(create_orders("full"))
        settle(first)
        for batch in workload.batches:
            first.write(batch)
        first.query("COMPACT TABLE orders")
        [[stored_bytes]] = first.query("SELECT sum(bytes)::BIGINT FROM system.segments")
        first.close()
        with delayed(first.env["AWS_ENDPOINT"], STORE_DELAY_SECONDS) as endpoint:
            first.env |= {"AWS_ENDPOINT": endpoint, "KEELSTORE_CACHE": str(stored_bytes // 10)}
            first.empty_cache()
            first.start()
            settle(first)
            for name, sql in workload.queries(first.table).items():
                before, started = first.fetches(), time.perf_counter()
                answer = first.query(sql)
                seconds, after = time.perf_counter() - started, first.fetches()
                if name == "total":
                    expect_equal("a cold query", answer, workload.total())
                figures: dict[str, float | None] = {
                    "Time, ms": seconds * 1e3,
                    "Requests": after[0] - before[0],
                    "Fetched, MB": (after[1] - before[1]) / 1e6,
                }
                run.report.add_row("Cold query", f"`{name}`", figures)


def shards(run: Run) -> None:
    """One client writes small batches while the table goes from 4 shards to 16, and then to 3."""
    keys = 5 * run.keys
    with run.keelstore(f"{COUNTERS} WITH (shards = 4)") as server, ThreadPoolExecutor() as threads:
        fill(run, server, keys)
        random, total = np.random.default_rng(0), keys
        for count in (16, 3):
            with closing(Connection(server.address)) as operator:
                started, longest = time.perf_counter(), 0.0
                sql = f"ALTER TABLE orders SET (shards = {count})"
                changed = threads.submit(operator.query, sql)
                while not changed.done():
                    sent = time.perf_counter()
                    add_one(server, random.integers(keys, size=1000))
                    longest, total = max(longest, time.perf_counter() - sent), total + 1000
                changed.result()
            figures: dict[str, float | None] = {
                "Seconds": time.perf_counter() - started,
                "Longest write, ms": longest * 1e3,
            }
            run.report.add_row("Resharding", f"{keys:,} keys to {count} shards", figures)
        expect_equal("resharding", server.query("SELECT sum(paid) FROM orders"), [[total]])
