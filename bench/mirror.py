"""A mirror of a real PostgreSQL: its first copy, a backlog beside Debezium, and its delay."""

import random
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
import psycopg
from context import Run
from engine import CREATE_PLAIN_ORDERS, expect_equal
from report import Target
from server import Keelstore
from services import PostgreSQL, debezium, kafka, postgresql

ROWS = """SELECT n, timestamp '2026-01-01' + n * interval '1 ms', hashint8(n) & 65535,
    hashint8(n + 1) & 4095, 'region ' || n % 20, 'status ' || n % 5, n % 10,
    (hashint8(n + 2) & 65535) / 100.0, hashint8(n + 3) & 65535, md5(n::text)"""
TOTALS = "SELECT count(*), sum(paid)::BIGINT FROM {}"
# A transaction of the backlog inserts 50 rows, and updates 45 and deletes 5 of those before.
BACKLOG = f"""DO $$ BEGIN FOR k IN 1..{{}} LOOP
    INSERT INTO orders {ROWS} FROM generate_series(50 * k::BIGINT, 50 * k + 49) n;
    UPDATE orders SET paid = paid + 1, status = 'paid' WHERE id BETWEEN 50 * k - 45 AND 50 * k - 1;
    DELETE FROM orders WHERE id BETWEEN 50 * k - 50 AND 50 * k - 46;
    COMMIT; END LOOP; END $$"""
PROBE_SECONDS = 0.01


def wait_until(condition: Callable[[], object]) -> float:
    deadline = time.monotonic() + 1800
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("a mirror or a source does not catch up")
        time.sleep(0.02)
    return time.monotonic()


def create_mirror(server: Keelstore, source: PostgreSQL, tables: str) -> None:
    server.query(f"CREATE MIRROR m FROM POSTGRES WITH (url = '{source.url}', tables = '{tables}')")
    states = "SELECT DISTINCT state FROM system.mirror_tables"
    wait_until(lambda: server.query(states) == [["following"]])


def check(server: Keelstore, source: PostgreSQL, table: str) -> None:
    expected = [int(cell) for cell in source.query(TOTALS.format("orders")).split("|")]
    expect_equal(table, server.query(TOTALS.format(table)), [expected])


def first_copy(run: Run, source: PostgreSQL) -> None:
    rows, ours, theirs = run.events // 2, [], []
    source.query(f"INSERT INTO orders {ROWS} FROM generate_series(1, {rows}::BIGINT) n")
    source.query("VACUUM ANALYZE orders")
    source.query("CHECKPOINT")
    for _ in range(run.rounds):
        start = time.monotonic()
        source.query("COPY orders TO '/dev/null'")
        theirs.append(rows / (time.monotonic() - start))
        with run.server([], {}) as server:
            start = time.monotonic()
            create_mirror(server, source, "orders")
            ours.append(rows / (time.monotonic() - start))
            check(server, source, "m.orders")
            server.query("DROP MIRROR m")
    beside = "COPY to a null device"
    run.report.targets.append(
        Target("A mirror's first copy", "/s", median(ours), beside, median(theirs), 0.5)
    )
    source.query("TRUNCATE orders")


def backlog(run: Run, source: PostgreSQL) -> None:
    transactions = run.events // 500
    changes = 100 * transactions

    def has_all(server: Keelstore, table: str) -> bool:
        return server.query(f"SELECT id FROM {table} WHERE id = 0") == [[0]]

    with run.server([], {}) as server:
        create_mirror(server, source, "orders")
        server.query("ALTER MIRROR m PAUSE")
        source.query("CREATE PUBLICATION debezium FOR TABLE orders")
        source.query("SELECT pg_create_logical_replication_slot('debezium', 'pgoutput')")
        source.run(
            "psql", "-qc", "SET synchronous_commit = off", "-c", BACKLOG.format(transactions)
        )
        source.query("INSERT INTO orders (id) VALUES (0)")
        source.query("VACUUM orders")
        source.query("CHECKPOINT")
        start = time.monotonic()
        server.query("ALTER MIRROR m RESUME")
        ours = changes / (wait_until(lambda: has_all(server, "m.orders")) - start)
        check(server, source, "m.orders")
        server.query("DROP MIRROR m")
    with (
        kafka() as brokers,
        run.keelstore(f"{CREATE_PLAIN_ORDERS} WITH (upsert = 'partial')") as server,
        debezium(brokers, source),
    ):
        options = f"brokers = '{brokers}', topic = 'shop.public.orders', envelope = 'debezium'"
        server.query(f"CREATE SOURCE s INTO orders FROM KAFKA WITH ({options}, epoch = 'us')")
        # The time that Kafka Connect takes to start does not count.
        start = wait_until(lambda: source.query("SELECT count(*) FROM pg_stat_replication") == "1")
        theirs = changes / (wait_until(lambda: has_all(server, "orders")) - start)
        check(server, source, "orders")
    run.report.targets.append(
        Target("A mirror's backlog", "/s", ours, "Debezium through Kafka", theirs, 3)
    )


def delay(run: Run, source: PostgreSQL) -> None:
    source.run("pgbench", "-i", "-ItGvp", "-s", str(max(1, run.keys // 200_000)))
    source.query("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    source.query("CREATE TABLE probes (n INT PRIMARY KEY)")
    source.query("CHECKPOINT")
    committed: list[float] = []
    seen: list[float] = []
    is_done = threading.Event()

    def probe() -> None:
        with psycopg.connect(source.url, autocommit=True) as connection:
            while not is_done.wait(random.uniform(0, 2 * PROBE_SECONDS)):
                connection.execute("INSERT INTO probes VALUES (%s)", [len(committed)])
                committed.append(time.monotonic())

    with run.server([], {}) as server, ThreadPoolExecutor() as threads:
        create_mirror(server, source, "*")
        load = threads.submit(source.run, "pgbench", "-nc4", f"-T{round(5 * run.seconds)}")
        load.add_done_callback(lambda _: is_done.set())
        probing = threads.submit(probe)
        while not probing.done() or len(seen) < len(committed):
            [[count]] = server.query("SELECT count(*) FROM m.probes")
            seen += [time.monotonic()] * (count - len(seen))
            time.sleep(0.005)
        probing.result()
        [rate] = re.findall(r"tps = (\d+)", load.result())
        server.query("DROP MIRROR m")
    p99 = float(np.percentile(1000 * (np.array(seen) - np.array(committed)), 99))
    measure = f"A mirror's delay under {int(rate):,} pgbench transactions a second, p99"
    run.report.targets.append(Target(measure, " ms", p99, "the target", 250, 1))


def main(run: Run) -> None:
    with postgresql("wal_level=logical") as source:
        source.query(CREATE_PLAIN_ORDERS)
        first_copy(run, source)
        backlog(run, source)
        source.query("DROP TABLE orders")
        delay(run, source)
