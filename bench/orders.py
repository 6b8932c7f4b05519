"""The `orders` workload over HTTP, beside ClickHouse and DuckDB."""

import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from context import Run, started
from engine import Engine, answers, expect_equal, ingest, time_queries, time_query
from peers import ClickHouse, DuckDB
from report import Target
from server import Connection, Keelstore, create_orders
from workload import Kind, Workload, as_ndjson, generate

SMALL_BATCH_ROWS = 1000


def megabytes(folder: Path, pattern: str = "*") -> float:
    total = 0
    for path in folder.rglob(pattern):
        # Background work goes on.
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512 if path.is_file() else 0
    return total / 1e6


def measure(engine: Engine, folder: Path, workload: Workload) -> dict[str, float]:
    figures = {"Events a second": ingest(engine, workload, engine.write, workload.batches)}
    figures |= {f"{name}, ms": ms for name, ms in time_queries(engine, workload).items()}
    figures["Disk, MB"] = megabytes(folder)
    return figures


def medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def report_room(run: Run, label: str, server: Keelstore) -> None:
    files = {"Segments": "*.parquet", "Cache": "*.cache", "Log": "*.log", "Catalog": "catalog.*"}
    sizes = {f"{name}, MB": megabytes(server.folder, pattern) for name, pattern in files.items()}
    [[flushed]] = server.query("SELECT coalesce(sum(rows)::BIGINT, 0) FROM system.segments")
    figures = {"Peak memory, MB": server.peak_bytes / 1e6, "Rows in segments": flushed, **sizes}
    run.report.add_row("Space", label, figures)


def restart(server: Keelstore, workload: Workload) -> float:
    """The seconds from `kill -9` to the first answer."""
    started_at = time.perf_counter()
    server.close()
    server.start()
    server.query(workload.queries(server.table)["total"])
    return time.perf_counter() - started_at


def during_ingest(run: Run, server: Keelstore, workload: Workload, rate: float) -> dict[str, float]:
    """Each query's median while further updates arrive at this rate."""
    more = range(run.events, run.events + max(run.batch, int(rate * run.seconds)))
    batches = generate(workload.kind, more, run.keys, run.batch).batches

    def write() -> float:
        with closing(Connection(server.address)) as writer:
            started_at = time.perf_counter()
            for nth, batch in enumerate(batches, 1):
                writer.write(batch)
                time.sleep(max(0, started_at + nth * run.batch / rate - time.perf_counter()))
            return len(more) / (time.perf_counter() - started_at)

    times: dict[str, list[float]] = defaultdict(list)
    queries = workload.queries(server.table)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not (times and writing.done()):
            for name, sql in queries.items():
                times[name].append(time_query(server, sql))
    both = replace(workload, batches=workload.batches + batches)
    expect_equal("after queries during ingest", server.query(queries["total"]), both.total())
    middle = {name: statistics.median(each) for name, each in times.items()}
    figures = {"Events a second": writing.result()} | {f"{q}, ms": ms for q, ms in middle.items()}
    run.report.add_row(workload.kind, "Keelstore, during ingest", {**figures, "Disk, MB": None})
    return middle


def with_nothing_put_off(run: Run, workload: Workload) -> tuple[float, float, float]:
    """The same ingest, until its last row is flushed and its half-dead segments are compacted.

    Gives its rate, the seconds that a restart then takes, and the megabytes on the disk
    without the history, since DuckDB keeps none.
    """
    with run.keelstore(create_orders(workload.kind)) as server:
        started_at = time.perf_counter()
        ingest(server, workload, server.write, workload.batches)
        server.query("FLUSH TABLE orders")
        took = time.perf_counter() - started_at
        times = {f"{query}, ms": ms for query, ms in time_queries(server, workload).items()}
        # The files that it has replaced go within a second.
        time.sleep(1.5)
        with_history = megabytes(server.folder)
        seconds = restart(server, workload)
        run.check(workload, "flushed", answers(server, workload))
        server.query("ALTER TABLE orders SET (history = '0s')")
        time.sleep(run.seconds)
        disk = megabytes(server.folder)
    figures = {"Events a second": workload.events / took, **times, "Disk, MB": with_history}
    run.report.add_row(workload.kind, "Keelstore, to the end of a flush", {**figures})
    return workload.events / took, seconds, disk


def main(run: Run, kind: Kind) -> None:
    workload, targets = run.workload(kind), run.report.targets
    rounds: dict[str, list[dict[str, float]]] = defaultdict(list)
    peers: list[Callable[..., Engine]] = [ClickHouse, DuckDB]
    restarts = []
    for nth in range(run.rounds):
        with run.keelstore(create_orders(kind)) as server:
            rounds[server.name].append(measure(server, server.folder, workload))
            if is_last := nth == run.rounds - 1:
                ours = medians(rounds[server.name])
                run.report.add_row(kind, server.name, {**ours})
                rate = run.top_rates[kind] = ours["Events a second"]
                report_room(run, kind, server)
                [[index_bytes]] = server.query("SELECT index_bytes FROM system.tables")
            restarts.append(restart(server, workload))
            run.check(workload, "after a restart", answers(server, workload))
            if is_last:
                busy = during_ingest(run, server, workload, rate / 4)
        # DuckDB's ingest takes minutes, and no target depends on it.
        for peer in peers if is_last else peers[:1]:
            with started(partial(peer, kind=kind)) as (engine, folder):
                rounds[engine.name].append(measure(engine, folder, workload))
                run.check(workload, engine.name, answers(engine, workload))
    flushed_rate, flushed_restart_seconds, disk = with_nothing_put_off(run, workload)
    theirs = {name: medians(rounds[name]) for name in (ClickHouse.name, DuckDB.name)}
    for name, figures in theirs.items():
        run.report.add_row(kind, name, {**figures})

    peer_rate = theirs["ClickHouse"]["Events a second"]
    targets.append(Target(f"Ingest, {kind}", "/s", rate, "ClickHouse", peer_rate, 3))
    label = f"Ingest and a last flush, {kind}"
    targets.append(Target(label, "/s", flushed_rate, "ClickHouse", peer_rate, 3))
    for query, goal in {"group": 1, "top": 1, "total": 1, "point": 2}.items():
        idle, duckdb = ours[f"{query}, ms"], theirs["DuckDB"][f"{query}, ms"]
        targets.append(Target(f"{query}, {kind}", " ms", idle, "DuckDB", duckdb, goal))
    for query, ms in busy.items():
        idle = ours[f"{query}, ms"]
        targets.append(Target(f"{query} during ingest, {kind}", " ms", ms, "idle", idle, 2))
    their_disk = theirs["DuckDB"]["Disk, MB"]
    label = f"Disk after a flush, without the history, {kind}"
    targets.append(Target(label, " MB", disk, "DuckDB's file", their_disk, 2))
    took = workload.events / rate
    targets.append(
        Target(f"Restart, {kind}", " s", statistics.median(restarts), "ingest", took, 0.1)
    )
    label = f"Restart after a flush, {kind}"
    targets.append(Target(label, " s", flushed_restart_seconds, "ingest", took, 0.1))
    targets.append(Target(f"Index a key, {kind}", " B", index_bytes / run.keys, "limit", 16, 1))


def compare_ingest(
    run: Run, workload: Workload, label: str, goal: float, files: list[Path]
) -> None:
    kind, rates = workload.kind, []

    def add(engine: Keelstore | ClickHouse) -> None:
        if files:
            rates.append(ingest(engine, workload, engine.write_ndjson, files))
        else:
            rates.append(ingest(engine, workload, engine.write, workload.batches))
        run.check(workload, f"{label}, {engine.name}", answers(engine, workload))

    with run.keelstore(create_orders(kind)) as server:
        add(server)
    with started(lambda folder: ClickHouse(folder, kind)) as (peer, _):
        add(peer)
    ours, theirs = rates
    run.report.targets.append(Target(f"{label}, {kind}", "/s", ours, "ClickHouse", theirs, goal))


def small_batches(run: Run, kind: Kind) -> None:
    workload = run.workload(kind).in_batches_of(SMALL_BATCH_ROWS)
    compare_ingest(run, workload, f"Batches of {SMALL_BATCH_ROWS:,}", 3, [])


def ndjson(run: Run, kind: Kind) -> None:
    workload = run.workload(kind)
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{nth}.json") for nth in range(len(workload.batches))]
        for file, batch in zip(files, workload.batches, strict=True):
            file.write_bytes(as_ndjson(batch))
        os.sync()
        compare_ingest(run, workload, "NDJSON", 2, files)
