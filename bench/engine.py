"""What the benchmark asks of any engine."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import pyarrow as pa
from workload import Workload

Rows = list[list[Any]]
Batch = TypeVar("Batch")

QUERY_RUNS = 5
COLUMNS = {
    "id": "BIGINT",
    "ts": "TIMESTAMP",
    "customer": "BIGINT",
    "product": "INT",
    "region": "TEXT",
    "status": "TEXT",
    "quantity": "INT",
    "price": "DOUBLE PRECISION",
    "paid": "BIGINT",
    "note": "TEXT",
}
# For DuckDB and PostgreSQL.
CREATE_PLAIN_ORDERS = (
    f"CREATE TABLE orders ({', '.join(map(' '.join, COLUMNS.items()))}, PRIMARY KEY (id))"
)


class Engine(Protocol):
    name: str
    # What a query names to read the merged table.
    table: str

    def write(self, batch: pa.RecordBatch) -> None: ...
    def query(self, sql: str) -> Rows: ...
    def close(self) -> None: ...


def ingest(
    engine: Engine, workload: Workload, write: Callable[[Batch], None], batches: Iterable[Batch]
) -> float:
    """Gives the events a second. The clock stops when a query has seen the last write."""
    started = time.perf_counter()
    for batch in batches:
        write(batch)
    engine.query(workload.queries(engine.table)["point"])
    return workload.events / (time.perf_counter() - started)


def time_query(engine: Engine, sql: str) -> float:
    """In milliseconds."""
    started = time.perf_counter()
    engine.query(sql)
    return (time.perf_counter() - started) * 1000


def time_queries(engine: Engine, workload: Workload) -> dict[str, float]:
    return {
        name: statistics.median(time_query(engine, sql) for _ in range(QUERY_RUNS))
        for name, sql in workload.queries(engine.table).items()
    }


def answers(engine: Engine, workload: Workload) -> list[Rows]:
    queries = [*workload.queries(engine.table).values(), workload.audit(engine.table)]
    return [engine.query(sql) for sql in queries]


def expect_equal(what: str, found: object, expected: object) -> None:
    if not found or found != expected:
        raise SystemExit(f"{what}: the answer is {found}, and should be {expected}")
