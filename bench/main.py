"""Measures Keelstore against each of its targets, and prints the tables of the docs.

It fails if any two answers differ.
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import beyond
import cluster
import copies
import growth
import history
import mirror
import orders
import ports
import serving
import single_rows
import sinks
import stream
import tenants
import tpch
import views
from context import Run
from workload import KINDS, Kind

FOR_EACH_KIND: dict[str, Callable[[Run, Kind], None]] = {
    "orders": orders.main,
    "indexes": serving.cost_of_indexes,
    "rollups": views.cost_of_views,
    "history": history.main,
    "iceberg": sinks.cost_to_ingest,
    "small": orders.small_batches,
    "ndjson": orders.ndjson,
    "flight": ports.flight,
    "kafka": stream.main,
    "tenfold": growth.tenfold,
    "node": cluster.one_node,
    "copy": copies.main,
}
ONCE: dict[str, Callable[[Run], None]] = {
    "rows": single_rows.main,
    "look-ups": ports.look_ups,
    "serving": serving.main,
    "tenants": tenants.main,
    "views": views.main,
    "tpch": tpch.main,
    "shapes": growth.shapes,
    "cluster": cluster.main,
    "rounds": copies.rounds,
    "mirror": mirror.main,
    "iceberg-rounds": sinks.rounds,
    "kafka-sink": sinks.to_kafka,
    "budget": beyond.budget,
    "backlog": beyond.backlog,
    "cancels": beyond.cancels,
    "tables": beyond.tables,
    "keys": beyond.cold_keys,
    "cold": beyond.cold_queries,
    "shards": beyond.shards,
}


def main() -> None:
    parts = [*FOR_EACH_KIND, *ONCE]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="Cargo's output folder")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--keys", type=int, default=2_000_000)
    parser.add_argument("--batch", type=int, default=50_000, help="events in one write")
    parser.add_argument("--seconds", type=float, default=6, help="of writes at a steady rate")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    given = parser.parse_args()

    run = Run(given.programs.resolve(), given.events, given.keys, given.batch, given.seconds)
    try:
        for part in given.parts:
            if part in ONCE:
                print(part, file=sys.stderr)
                ONCE[part](run)
                continue
            for kind in given.kinds:
                print(f"{part}, {kind}", file=sys.stderr)
                FOR_EACH_KIND[part](run, kind)
    finally:
        run.report.print()
    if given.chart:
        run.report.draw(given.chart)


if __name__ == "__main__":
    main()
