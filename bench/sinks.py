"""What an Iceberg sink costs a round and ingest, and how fast a Kafka sink delivers."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import pyarrow as pa
import pyarrow.compute as pc
from context import Run
from engine import expect_equal, ingest, time_query
from report import Target
from server import Keelstore, create_orders
from services import kafka
from workload import Kind, generate

ICEBERG = "CREATE SINK s FROM orders INTO ICEBERG WITH (url = 'orders')"
UPDATES = 1000


@contextmanager
def with_files(run: Run, kind: Kind) -> Iterator[Keelstore]:
    with (
        tempfile.TemporaryDirectory() as files,
        run.keelstore(create_orders(kind), "--files", files) as server,
    ):
        yield server


def later(batch: pa.RecordBatch, micros: int) -> pa.RecordBatch:
    times = pc.add(batch["ts"], pa.scalar(micros, pa.duration("us")))
    return batch.set_column(batch.schema.get_field_index("ts"), "ts", times)


def cost_to_ingest(run: Run, kind: Kind) -> None:
    """The workload repeats with later versions for a sink's interval, and one round follows."""
    workload, interval = run.workload(kind), 60 if run.rounds > 1 else 0

    def rate(has_sink: bool) -> float:
        with with_files(run, kind) as server:
            if has_sink:
                server.query(ICEBERG)
            started, events = time.perf_counter(), 0
            while not events or time.perf_counter() < started + interval:
                for batch in workload.batches:
                    server.write(later(batch, events))
                events += workload.events
            server.query("FLUSH SINK s" if has_sink else "FLUSH TABLE orders")
            return events / (time.perf_counter() - started)

    label = f"Ingest with an Iceberg sink, {kind}"
    run.report.targets.append(Target(label, "/s", rate(True), "none", rate(False), 0.8))


def round_ms(run: Run, keys: int) -> float:
    with with_files(run, "full") as server:
        for start in range(0, keys, run.keys):
            for batch in generate("full", range(start, start + run.keys), keys, run.batch).batches:
                server.write(batch)
        server.query("COMPACT TABLE orders")
        server.query(ICEBERG)
        server.query("FLUSH SINK s")
        times = []
        for first in range(keys, keys + (3 * run.rounds) * UPDATES, UPDATES):
            server.write(generate("full", range(first, first + UPDATES), keys, UPDATES).batches[0])
            times.append(time_query(server, "FLUSH SINK s"))
        [[location]] = server.query("SELECT metadata_location FROM system.sinks")
        snapshots = json.loads(Path(location.removeprefix("file://")).read_text())["snapshots"]
        totals = snapshots[-1]["summary"]
        rows = int(totals["total-records"]) - int(totals["total-position-deletes"])
        expect_equal("the Iceberg table", [[rows]], [[keys]])
    return median(times)


def rounds(run: Run) -> None:
    small, large = round_ms(run, run.keys), round_ms(run, 10 * run.keys)
    label = "An Iceberg round after 1,000 updates, ten times the rows"
    run.report.targets.append(Target(label, " ms", large, "once", small, 2))


def to_kafka(run: Run) -> None:
    """The bare producer sends the very records that the sink has sent, from memory."""
    workload = generate("full", range(run.keys), run.keys, run.batch)
    with kafka() as brokers, run.keelstore(create_orders("full")) as server:
        ingest(server, workload, server.write, workload.batches)
        server.query("FLUSH TABLE orders")
        ours, bare = [], []
        # The first pair also warms the broker up.
        for nth in range(run.rounds + (run.rounds > 1)):
            own, other = f"sink{nth}", f"bare{nth}"
            for topic in (own, other):
                run.seconds_of_load("create", brokers, topic)
            options = f"brokers = '{brokers}', topic = '{own}'"
            started = time.perf_counter()
            server.query(f"CREATE SINK {own} FROM orders INTO KAFKA WITH ({options})")
            server.query(f"FLUSH SINK {own}")
            ours.append(run.keys / (time.perf_counter() - started))
            server.query(f"DROP SINK {own}")
            bare.append(run.keys / run.seconds_of_load("resend", brokers, own, other, run.keys))
    rates = median(ours[-run.rounds :]), median(bare[-run.rounds :])
    run.report.targets.append(Target("A Kafka sink", "/s", rates[0], "a producer", rates[1], 0.5))
