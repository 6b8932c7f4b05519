"""What a policy and the logs cost serving, and how a limit shields one role from another."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from context import Run
from engine import expect_equal
from report import Target
from server import Keelstore
from services import PostgreSQL
from serving import CREATE, INDEXES, fill

SELLER = 1
# A user without a policy has to say `{own}` itself.
QUERIES = {
    "A seller's totals by day": "SELECT date_trunc('day', placed), count(*), sum(paid)"
    " FROM orders WHERE {own} GROUP BY 1 ORDER BY 1",
    "A seller's newest 20 rows": "SELECT * FROM orders WHERE {own} ORDER BY placed DESC LIMIT 20",
    "One row by its key": "SELECT * FROM orders WHERE {own} AND id = {id}",
}
HEAVY = "SELECT status, count(DISTINCT paid) FROM orders GROUP BY 1"
ROLES = [
    "CREATE ROLE seller; CREATE ROLE shop BYPASSRLS; CREATE ROLE analyst BYPASSRLS",
    "GRANT SELECT ON orders TO seller, shop, analyst",
    "ALTER TABLE orders ENABLE ROW LEVEL SECURITY",
    "CREATE POLICY own ON orders USING (seller = current_setting('app.seller_id')::int)",
]
# The differences are small, so the sides take many short turns.
TURNS = 9


def client(server: Keelstore, role: str) -> PostgreSQL:
    options = f"-c role={role} -c app.seller_id={SELLER}"
    return PostgreSQL(Path(os.environ["POSTGRESQL_BIN"]), server.pg_port, options)


def compare(run: Run, label: str, sides: list[tuple[PostgreSQL, str]]) -> list[float]:
    expect_equal(label, *(each.query(sql) for each, sql in sides))
    turns = [
        [each.rate([sql], "prepared", run.seconds / 6) for each, sql in sides]
        for _ in range(TURNS if run.rounds > 1 else 1)
    ]
    return [statistics.median(each) for each in zip(*turns, strict=True)]


def beside_analysts(run: Run, server: Keelstore, sql: str) -> float:
    """The rate of a query while eight connections of another role scan the table."""
    with ThreadPoolExecutor(1) as pool:
        scans = pool.submit(client(server, "analyst").rate, [HEAVY], "prepared", run.seconds)
        own = client(server, "seller").rate([sql], "prepared", run.seconds)
        scans.result()
    return own


def main(run: Run) -> None:
    targets = run.report.targets
    with ExitStack() as stack:
        server = stack.enter_context(run.keelstore(CREATE))
        no_logs = ["--query-log-keep=0s", "--audit-log-keep=0s"]
        silent = stack.enter_context(run.keelstore(CREATE, *no_logs))
        for each in (server, silent):
            for sql in [*INDEXES, *fill(run), "COMPACT TABLE orders", *ROLES]:
                client(each, "none").query(sql)
        seller, shop = client(server, "seller"), client(server, "shop")
        key = seller.query("SELECT min(id) FROM orders")
        for label, text in QUERIES.items():
            bare, full = (text.format(own=own, id=key) for own in ("true", f"seller = {SELLER}"))
            own, plain = compare(run, label, [(seller, bare), (shop, full)])
            targets.append(Target(f"{label}, by a policy", "/s", own, "by WHERE", plain, 0.9))
            own, plain = compare(run, label, [(shop, full), (client(silent, "shop"), full)])
            targets.append(Target(f"{label}, with the logs", "/s", own, "without", plain, 0.95))

        sql = QUERIES["A seller's totals by day"].format(own="true")
        figures: dict[str, float | None] = {"Alone": seller.rate([sql], "prepared", run.seconds)}
        figures["Beside scans"] = beside_analysts(run, server, sql)
        server.query("ALTER ROLE analyst SET max_statements = 1")
        figures["Beside one scan at a time"] = beside_analysts(run, server, sql)
        run.report.add_row("Queries a second", "A seller's totals by day", figures)
