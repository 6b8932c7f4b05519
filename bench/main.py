"""Runs the `orders` workload on each engine in turn, and prints the tables of the docs.

It fails if the engines' answers differ.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from engines import ClickHouse, DuckDB, Engine, Keelstore, Rows
from workload import KINDS, Kind, Workload, generate

QUERY_RUNS = 5


@dataclass(frozen=True)
class Result:
    events_per_second: float
    query_ms: dict[str, float]
    answers: dict[str, Rows]


def measure(engine: Engine, workload: Workload) -> Result:
    queries = workload.queries(engine.table)
    started = time.perf_counter()
    for batch in workload.batches:
        engine.write(batch)
    # The clock stops when a query has seen the last write, so no merging can be put off.
    engine.query(queries["point"])
    rate = workload.events / (time.perf_counter() - started)

    query_ms, answers = {}, {}
    for name, sql in queries.items():
        times = []
        for _ in range(QUERY_RUNS):
            started = time.perf_counter()
            answers[name] = engine.query(sql)
            times.append((time.perf_counter() - started) * 1000)
        query_ms[name] = statistics.median(times)
    answers["audit"] = engine.query(workload.audit(engine.table))
    return Result(rate, query_ms, answers)


def check_answers(kind: Kind, results: dict[str, Result]) -> None:
    ours = results[Keelstore.name].answers
    for engine, result in results.items():
        for query, answer in result.answers.items():
            if not answer or answer != ours[query]:
                sys.exit(f"{kind}, {query}: {engine} gives {answer}, Keelstore {ours[query]}")


def print_table(kind: Kind, results: dict[str, Result]) -> None:
    def row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |")

    ours = results[Keelstore.name]
    print()
    row(kind, "Events a second", *(f"{query}, ms" for query in ours.query_ms))
    row("---", *["---:"] * (1 + len(ours.query_ms)))
    for engine, result in results.items():
        times = (f"{ms:.1f}" for ms in result.query_ms.values())
        row(engine, f"{round(result.events_per_second, -3):,.0f}", *times)
    for engine, result in list(results.items())[1:]:
        ratios = [ours.events_per_second / result.events_per_second]
        ratios += [ms / result.query_ms[query] for query, ms in ours.query_ms.items()]
        row(f"Keelstore ÷ {engine}", *(f"{ratio:.2f}" for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, required=True, help="the keelstore program")
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--keys", type=int, default=2_000_000)
    parser.add_argument("--batch", type=int, default=50_000, help="events in one write")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    peers: dict[str, Callable[[Path, Kind], Engine]] = {"clickhouse": ClickHouse, "duckdb": DuckDB}
    parser.add_argument("--peers", nargs="*", choices=peers, default=list(peers))
    arguments = parser.parse_args()

    starters = [partial(Keelstore, binary=arguments.binary), *map(peers.get, arguments.peers)]
    for kind in arguments.kinds:
        workload = generate(kind, arguments.events, arguments.keys, arguments.batch)
        results = {}
        for start in filter(None, starters):
            with (
                tempfile.TemporaryDirectory() as folder,
                closing(start(Path(folder), kind)) as engine,
            ):
                print(f"{kind}: {engine.name}", file=sys.stderr)
                results[engine.name] = measure(engine, workload)
        check_answers(kind, results)
        print_table(kind, results)


if __name__ == "__main__":
    main()
