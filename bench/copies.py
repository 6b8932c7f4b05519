"""Replication between two servers, which share this one machine with their client."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
from context import Run
from engine import answers, expect_equal, ingest, time_query
from report import Target
from server import Connection, Keelstore, create_orders
from workload import Kind, Workload, generate

FLAGS = ["--memory", "4GiB"]
POLL_SECONDS = 0.005
ROUND_CHANGES = 1000
ROUNDS = 21


def mark(source: Connection, number: int) -> None:
    """A copy that has this mark has all that was written before it."""
    source.query(f"INSERT INTO orders (id, ts, quantity) VALUES (-1, now(), {number})")


def wait_for_mark(copy: Connection, number: int, poll_seconds: float = POLL_SECONDS) -> int:
    """Gives the latest that it has."""
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        for [found] in copy.query("SELECT quantity FROM orders WHERE id = -1"):
            if found >= number:
                return int(found)
        time.sleep(poll_seconds)
    raise SystemExit(f"the copy stays at {copy.query('SELECT * FROM system.replications')}")


def first_copy(source: Keelstore, copy: Keelstore) -> float:
    """Gives its seconds."""
    mark(source, 0)
    source.query("FLUSH TABLE orders")
    started = time.perf_counter()
    copy.query(f"CREATE REPLICATION orders INTO orders FROM 'http://{source.address}'")
    wait_for_mark(copy, 0, 4 * POLL_SECONDS)
    return time.perf_counter() - started


def write_at(source: Keelstore, workload: Workload, rate: float) -> list[float]:
    """Gives the time at which each batch was acknowledged."""
    started, sent, times = time.perf_counter(), 0, []
    with closing(Connection(source.address)) as connection:
        for number, batch in enumerate(workload.batches, 1):
            time.sleep(max(0, started + sent / rate - time.perf_counter()))
            connection.write(batch)
            times.append(time.perf_counter())
            mark(connection, number)
            sent += len(batch)
    return times


def lag(run: Run, kind: Kind, source: Keelstore, copy: Keelstore, top_rate: float) -> Target:
    more = range(run.events, run.events + max(1, int(top_rate / 4 * 5 * run.seconds)))
    workload = generate(kind, more, run.keys, run.batch)
    started = time.perf_counter()
    seen: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write_at, source, workload, top_rate / 4)
        while len(seen) < len(workload.batches):
            latest = wait_for_mark(copy, len(seen) + 1, 4 * POLL_SECONDS)
            seen += [time.perf_counter()] * (latest - len(seen))
        written = writing.result()
    share = len(more) / (written[-1] - started) / top_rate
    p99 = float(np.percentile(np.subtract(seen, written), 99))
    return Target(f"Lag, p99 at {share:.0%} of that ingest, {kind}", " s", p99, "limit", 2, 1)


def main(run: Run, kind: Kind) -> None:
    workload = run.workload(kind)
    with run.keelstore(create_orders(kind), *FLAGS) as source, run.server(FLAGS, {}) as copy:
        top_rate = ingest(source, workload, source.write, workload.batches)
        run.check(workload, "the source", answers(source, workload))
        rate = run.keys / first_copy(source, copy)
        run.report.targets += [
            Target(f"First copy, {kind}", "/s", rate, "ingest", top_rate, 0.5),
            lag(run, kind, source, copy, top_rate),
        ]
        expect_equal("the copy", answers(copy, workload), answers(source, workload))


def round_ms(run: Run, keys: int) -> tuple[float, float]:
    """The medians of a round, and of the same changes read with SQL."""
    with run.keelstore(create_orders("full"), *FLAGS) as source, run.server(FLAGS, {}) as copy:
        for batch in generate("full", range(keys), keys, run.batch).batches:
            source.write(batch)
        first_copy(source, copy)
        copy.query("FLUSH TABLE orders")
        updates = generate("full", range(keys, keys + ROUNDS * ROUND_CHANGES), keys, ROUND_CHANGES)
        rounds, feeds = [], []
        for number, batch in enumerate(updates.batches, 1):
            copy.query("ALTER REPLICATION orders PAUSE")
            [[position]] = source.query("SELECT position FROM system.tables")
            source.write(batch)
            mark(source, number)
            started = time.perf_counter()
            copy.query("ALTER REPLICATION orders RESUME")
            wait_for_mark(copy, number, POLL_SECONDS / 10)
            rounds.append((time.perf_counter() - started) * 1000)
            feeds.append(time_query(source, f"SELECT * FROM changes('orders', {position})"))
        total = updates.queries("orders")["total"]
        expect_equal("the copy", copy.query(total), source.query(total))
    return statistics.median(rounds), statistics.median(feeds)


def rounds(run: Run) -> None:
    small, large = round_ms(run, run.keys), round_ms(run, 10 * run.keys)
    for nth, what in enumerate(["A delta of 1,000", "`changes` with 1,000"]):
        label = f"{what}, ten times the rows"
        run.report.targets.append(Target(label, " ms", large[nth], "once", small[nth], 1.5))
