"""What a history costs ingest, and how fast the past is read."""

import time
from statistics import median

from context import Run
from engine import answers, expect_equal, ingest, time_query
from report import Target
from server import create_orders
from views import median_ms
from workload import Kind


def main(run: Run, kind: Kind) -> None:
    workload = run.workload(kind)
    batches = list(workload.batches)

    def rate(history: str) -> float:
        """The log moves to the history after a flush, so the time includes a last one."""
        create = create_orders(kind).replace("WITH (", f"WITH (history = '{history}', ")
        with run.keelstore(create) as server:
            started = time.perf_counter()
            ingest(server, workload, server.write, batches)
            server.query("FLUSH TABLE orders")
            took = time.perf_counter() - started
            run.check(workload, f"with a history of {history}", answers(server, workload))
        return workload.events / took

    def reads() -> tuple[float, float, float, float]:
        """The moment is before the first flush, so the replay starts from the empty table."""
        early, query = max(1, len(batches) // 10), workload.queries("orders")["group"]
        with run.keelstore(create_orders(kind)) as server:
            started = time.perf_counter()
            ingest(server, workload, server.write, batches[:early])
            expected = server.query(query)
            ingested = 1000 * (time.perf_counter() - started)
            present = median_ms(server, query)
            [[position]] = server.query("SELECT position FROM system.tables")
            ingest(server, workload, server.write, batches[early:])
            server.query("COMPACT TABLE orders")
            past = query.replace(
                "FROM orders", f"FROM orders FOR SYSTEM_TIME AS OF POSITION {position}"
            )
            first, again = time_query(server, past), median_ms(server, past)
            expect_equal("the past", server.query(past), expected)
        return first, ingested, again, present

    rounds = [(rate("1 day"), rate("0s"), *reads()) for _ in range(run.rounds)]
    kept, none, first, ingested, again, present = map(median, zip(*rounds, strict=True))
    run.report.targets += [
        Target(f"Ingest with a history, {kind}", "/s", kept, "none", none, 0.9),
        Target(f"A first read of the past, {kind}", " ms", first, "ingesting its log", ingested, 2),
        Target(f"The same read again, {kind}", " ms", again, "the present", present, 1),
    ]
