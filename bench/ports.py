"""The other two ports: key look-ups through `pgbench`, and ingest through Flight SQL."""

import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from adbc_driver_flightsql import dbapi
from context import Run
from engine import CREATE_PLAIN_ORDERS, answers, expect_equal, ingest
from pyarrow.flight import FlightClient, FlightDescriptor
from report import Target
from server import Keelstore, create_orders
from services import PostgreSQL, postgresql
from workload import Kind


def look_up_rate(server: PostgreSQL, mode: str, keys: int, seconds: float) -> float:
    """`\\gset` fails unless there is one row, and the division unless it is the key's."""
    lines = [f"\\set id random(1, {keys})", "SELECT * FROM orders WHERE id = :id \\gset"]
    lines.append("\\set check 1 / (CASE WHEN :paid = 3 * :id THEN 1 ELSE 0 END)")
    return server.rate(lines, mode, seconds)


def look_ups(run: Run) -> None:
    fill = (
        "INSERT INTO orders SELECT n, TIMESTAMP '2026-01-01', n % 50000, n % 5000, 'region-07',"
        " 'shipped', 3, 12.5, 3 * n, 'order: ' || CAST(n AS TEXT)"
        f" FROM generate_series(1, {run.keys}) AS series (n)"
    )
    with run.keelstore(create_orders("full")) as server, postgresql() as peer:
        ours = PostgreSQL(Path(os.environ["POSTGRESQL_BIN"]), server.pg_port)
        peer.query(CREATE_PLAIN_ORDERS)
        for each, settle in [
            (ours, ["FLUSH TABLE orders"]),
            (peer, ["VACUUM ANALYZE", "CHECKPOINT"]),
        ]:
            for sql in [fill, *settle]:
                each.query(sql)
        total = "SELECT count(*), sum(paid) FROM orders"
        expect_equal("look-ups", ours.query(total), peer.query(total))
        for mode in ["prepared", "simple"]:
            rounds = [
                [look_up_rate(each, mode, run.keys, run.seconds) for each in (ours, peer)]
                for _ in range(run.rounds)
            ]
            own, theirs = map(statistics.median, zip(*rounds, strict=True))
            run.report.targets.append(
                Target(f"Look-ups, {mode}", "/s", own, "PostgreSQL", theirs, 1)
            )


Write = Callable[[pa.RecordBatch], None]


@contextmanager
def by_http(server: Keelstore) -> Iterator[Write]:
    yield server.write


@contextmanager
def by_pyarrow(server: Keelstore) -> Iterator[Write]:
    """It knows Flight and not Flight SQL, whose command is two levels of short strings."""

    def field(number: int, content: bytes) -> bytes:
        return bytes([number << 3 | 2, len(content)]) + content

    kind = b"type.googleapis.com/arrow.flight.protocol.sql.CommandStatementIngest"
    command = FlightDescriptor.for_command(field(1, kind) + field(2, field(2, b"orders")))
    with FlightClient(f"grpc://{server.flight_address}") as client:

        def write(batch: pa.RecordBatch) -> None:
            writer, answers = client.do_put(command, batch.schema)
            with writer:
                writer.write_batch(batch)
                writer.done_writing()
                answers.read()

        yield write


@contextmanager
def by_adbc(server: Keelstore) -> Iterator[Write]:
    url = f"grpc://{server.flight_address}"
    with dbapi.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        yield lambda batch: cursor.adbc_ingest("orders", batch, "append")


def flight(run: Run, kind: Kind) -> None:
    workload = run.workload(kind)
    clients = {"HTTP": by_http, "pyarrow": by_pyarrow, "ADBC": by_adbc}
    rates: dict[str, list[float]] = {name: [] for name in clients}
    for _ in range(run.rounds):
        for name, client in clients.items():
            with run.keelstore(create_orders(kind)) as server, client(server) as write:
                rates[name].append(ingest(server, workload, write, workload.batches))
                run.check(workload, name, answers(server, workload))
    theirs = statistics.median(rates.pop("HTTP"))
    for name, own in rates.items():
        measure = f"Flight ingest by {name}, {kind}"
        run.report.targets.append(Target(measure, "/s", statistics.median(own), "HTTP", theirs, 1))
