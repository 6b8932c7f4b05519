"""Single-row upserts from 64 connections, beside PostgreSQL. Each adds 1 to `paid`."""

import re
import tempfile

from context import Run
from engine import COLUMNS, CREATE_PLAIN_ORDERS, expect_equal
from report import Target
from server import create_orders
from services import postgresql

CONNECTIONS = 64
TOTAL = "SELECT sum(paid) FROM orders"


def upsert(keys: int) -> str:
    merged = {name: f"excluded.{name}" for name in list(COLUMNS)[1:]} | {"paid": "orders.paid + 1"}
    return (
        f"\\set id random(0, {keys - 1})\n\\set n random(0, 49999)\n"
        "INSERT INTO orders VALUES (:id, now(), CAST(:n AS INT), CAST(:n AS INT), 'region-07',"
        " 'shipped', 3, 12.5, 1, 'order: 0123456789abcdef') ON CONFLICT (id) DO UPDATE SET "
        + ", ".join(f"{name} = {value}" for name, value in merged.items())
    )


def main(run: Run) -> None:
    each = max(1, run.events // 50 // CONNECTIONS)
    writes = each * CONNECTIONS
    with run.keelstore(create_orders("partial")) as server:
        ours = writes / run.seconds_of_load("rows", server.address, CONNECTIONS, each, run.keys)
        expect_equal("single rows", server.query(TOTAL), [[writes]])
    with postgresql() as peer, tempfile.NamedTemporaryFile("w") as script:
        peer.query(CREATE_PLAIN_ORDERS)
        print(upsert(run.keys), file=script, flush=True)
        flags = ["-n", "-M", "prepared", "-c", str(CONNECTIONS), "-t", str(each), "-f", script.name]
        [theirs] = re.findall(r"tps = ([\d.]+)", peer.run("pgbench", *flags))
        expect_equal("single rows, PostgreSQL", int(peer.query(TOTAL)), writes)
    run.report.targets.append(Target("Single rows", "/s", ours, "PostgreSQL", float(theirs), 1))
