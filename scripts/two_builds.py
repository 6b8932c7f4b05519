"""Runs the last release and a new build against each other. `scripts/upgrade-test` starts it."""

import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from cluster import settle
from server import Connection, Keelstore
from services import postgresql, s3

TABLES = [
    "CREATE TABLE t (id BIGINT PRIMARY KEY, ts BIGINT, name TEXT, price DECIMAL(12,2),"
    " n BIGINT MERGE SUM, seen TIMESTAMPTZ, tags TEXT[], doc JSON)"
    " WITH (version = 'ts', shards = 4)",
    "CREATE TABLE log (at BIGINT, line TEXT)",
    "CREATE TABLE lowered (id BIGINT PRIMARY KEY, name TEXT)",
    "CREATE VIEW dear AS SELECT id, upper(name) AS name FROM t WHERE price > 100",
    "CREATE SOURCE s INTO lowered FROM FILES (id BIGINT, name TEXT) WITH (url = 'in/')"
    " AS SELECT id, lower(name) AS name",
]
ALL_OF_T = "SELECT * FROM t ORDER BY id"
QUERIES = [ALL_OF_T, "SELECT * FROM log ORDER BY at", "SELECT * FROM dear ORDER BY id"]
# Queries of the table `steady`, with their answers. In a mixed cluster they cross releases.
STEADY_QUERIES: list[tuple[str, Any]] = [
    ("SELECT count(*) FROM steady WHERE id >= 300 AND name = 'name 0'", [[100]]),
    ("SELECT count(*) FROM steady WHERE name LIKE '%1' OR price < 3.5", [[202]]),
    ("SELECT name FROM steady WHERE id = 7", [["name 1"]]),
    ("SELECT id FROM steady WHERE id IN (1, 2, 599, 600) ORDER BY id DESC", [[599], [2], [1]]),
    ("SELECT name, count(*) FROM steady GROUP BY name ORDER BY 1 LIMIT 1", [["name 0", 200]]),
    ("SELECT count(*) FROM steady a JOIN steady b ON a.id = b.id + 1", [[599]]),
    ("SELECT count(*) FROM changes('steady', 0)", [[600]]),
    ("UPDATE steady SET name = name WHERE id % 100 = 0", None),
]
# The system calls by which SQLite changes its files.
WRITING_CALLS = ["pwrite64", "fsync", "fdatasync", "ftruncate", "unlink"]


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise SystemExit(f"{what}: found {str(found)[:500]}, and wanted {str(wanted)[:500]}")


def eventually(what: str, holds: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit(f"waited in vain until {what}")
        time.sleep(0.1)


def expect_refusal(words: str, action: Callable[[], object]) -> None:
    try:
        action()
    except RuntimeError as error:
        expect(f"whether {str(error)!r} has {words!r}", words in str(error), True)
    else:
        raise SystemExit(f"nothing was refused with {words!r}")


def write(server: Connection, version: int) -> None:
    """Inserts, updates and deletes some rows."""
    rows = ", ".join(
        f"({key}, {version}, 'name {key % 7}', {key}.25, {version}, '2024-03-10 07:30:00+00',"
        f" ARRAY['a', 'b{version}'], '{{\"v\": {version}}}')"
        for key in range(version * 100, version * 100 + 300)
    )
    server.query(f"INSERT INTO t VALUES {rows}")
    server.query(f"DELETE FROM t WHERE id % 50 = {version}")


def answers(server: Connection) -> list[Any]:
    return [server.query(query) for query in QUERIES]


def digests(server: Connection) -> list[tuple[int, str]]:
    """Checks every replica of `t`, and returns each shard's digest."""
    checked = server.query("CHECK TABLE t")
    expect("the replicas that are not ok", [row for row in checked if row[5] is not True], [])
    return sorted({(row[0], row[4]) for row in checked})


@contextmanager
def single(folder: Path, binary: Path) -> Iterator[Keelstore]:
    """A server on one machine, which ends with `kill -9`."""
    (folder / "files/in").mkdir(parents=True, exist_ok=True)
    with closing(Keelstore(folder, binary, ["--files", "files", "--memory", "1GiB"], {})) as server:
        yield server


def is_killed_while_starting(folder: Path, binary: Path, call: str, nth: int) -> bool:
    """Starts a server that is killed when one of its threads makes this call for the nth time."""
    command = ["strace", "-f", "-o", "/dev/null", f"--inject={call}:signal=KILL:when={nth}"]
    command += [f"--trace={call}", str(binary), "serve", "--data", "data", "--files", "files"]
    command += [f"--{port}=127.0.0.1:0" for port in ("http", "pg", "flight")]
    with subprocess.Popen(
        command, cwd=folder, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as tracer:
        if any("listening on" in line for line in tracer.stderr or []):
            os.killpg(tracer.pid, signal.SIGKILL)
            return False
    expect("how the traced server ended", tracer.returncode, -signal.SIGKILL)
    return True


def data_folder(root: Path, old: Path, new: Path) -> str:
    original, copy = root / "original", root / "copy"
    with single(original, old) as server:
        for statement in TABLES:
            server.query(statement)
        for version in range(6):
            write(server, version)
            server.query(f"INSERT INTO log VALUES ({version}, 'line')")
            if version == 2:
                server.query("FLUSH TABLE t")
            if version in (1, 5):
                server.query("BACKUP TABLE t TO 'backup'")
        wanted = answers(server), digests(server)

    def open_whole(server: Keelstore) -> None:
        expect("the rows and the digests", (answers(server), digests(server)), wanted)

    kills = 0
    for call in WRITING_CALLS:
        for nth in count(1):
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(original, copy)
            if not is_killed_while_starting(copy, new, call, nth):
                break
            kills += 1
            with single(copy, new) as server:
                open_whole(server)
    expect("whether any start was killed", kills > 0, True)

    with single(original, new) as server:
        open_whole(server)
        server.query("RESTORE TABLE restored FROM 'backup'")
        expect("the backup", server.query("SELECT * FROM restored ORDER BY id"), wanted[0][0])
        # The new build adds to the old build's backup.
        write(server, 6)
        server.query("BACKUP TABLE t TO 'backup'")
        server.query("RESTORE TABLE again FROM 'backup'")
        restored = server.query("SELECT * FROM again ORDER BY id")
        expect("the continued backup", restored, server.query(ALL_OF_T))
        (original / "files/in/a.csv").write_text("id,name\n1,ADA\n")
        eventually(
            "the stored transform runs",
            lambda: server.query("SELECT * FROM lowered") == [[1, "ada"]],
        )
    expect_refusal("format", lambda: single(original, old).__enter__())
    return f"opens whole, also after a kill at each of {kills} writes of the first start"


def replication(root: Path, old: Path, new: Path) -> str:
    for name, first, second in [("forward", old, new), ("backward", new, old)]:
        with single(root / f"{name}-a", first) as a, single(root / f"{name}-b", second) as b:
            replicate(a, b)
    with single(root / "newer", new) as upstream, single(root / "older", old) as follower:
        upstream.query("CREATE TABLE j (id INT PRIMARY KEY, doc JSONB)")
        statement = f"CREATE REPLICATION r INTO j FROM 'http://{upstream.address}'"
        expect_refusal("JSONB", lambda: follower.query(statement))
    return "works in both directions, and refuses a JSONB column to the old build by name"


def replicate(upstream: Keelstore, follower: Keelstore) -> None:
    upstream.query(TABLES[0])
    write(upstream, 0)
    follower.query(f"CREATE REPLICATION r INTO t FROM 'http://{upstream.address}'")
    for version in (1, 2):
        write(upstream, version)
        eventually(
            "the replica table is equal",
            lambda: follower.query(ALL_OF_T) == upstream.query(ALL_OF_T),
        )
    # A digest covers log positions, so those of two deployments cannot be compared.
    expect("the follower's sound shards", len(digests(follower)), 4)


class Load:
    """A client that adds 1 to each of 50 rows with each write, and retries on any node."""

    ROWS = 50

    def __init__(self, nodes: dict[str, Keelstore]) -> None:
        self.nodes, self.stopping = nodes, threading.Event()
        self.writes = self.retries = 0
        self.turns = count()

    def post(self, path: str, headers: dict[str, str], body: str) -> Any:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            node = list(self.nodes.values())[next(self.turns) % len(self.nodes)]
            try:
                with closing(http.client.HTTPConnection(node.address, timeout=30)) as connection:
                    connection.request("POST", path, body, headers)
                    response = connection.getresponse()
                    answer = json.load(response)
                if response.status == 200:
                    return answer
                expect(f"whether {answer} can be retried", response.status in (429, 503), True)
            except (OSError, http.client.HTTPException):
                pass
            self.retries += 1
            time.sleep(0.05)
        raise SystemExit(f"{path} failed for a minute")

    def query(self, sql: str) -> Any:
        headers = {"Content-Type": "application/json"}
        return self.post("/v1/sql", headers, json.dumps({"sql": sql}))["rows"]

    def run(self) -> None:
        while not self.stopping.is_set():
            # Every tenth write is too large for the catalog, and goes to the store.
            name = os.urandom(4000 if self.writes % 10 == 0 else 4).hex()
            rows = (
                {"id": self.writes % 7 * 30 + row, "ts": self.writes, "n": 1, "name": name}
                for row in range(self.ROWS)
            )
            headers = {"Content-Type": "application/x-ndjson", "Idempotency-Key": str(self.writes)}
            self.post("/v1/tables/t/rows", headers, "\n".join(map(json.dumps, rows)))
            self.writes += 1
            total = self.query("SELECT sum(n) FROM t")
            expect("the sum of all writes", total, [[self.writes * self.ROWS]])
            query, wanted = STEADY_QUERIES[self.writes % len(STEADY_QUERIES)]
            rows_found = self.query(query)
            if wanted is not None:
                expect(query, rows_found, wanted)


def rolling_upgrade(root: Path, old: Path, new: Path) -> str:
    with postgresql() as catalog, s3() as store, ExitStack() as stack:
        nodes: dict[str, Keelstore] = {}

        def start(name: str, binary: Path) -> Keelstore:
            (root / name).mkdir(exist_ok=True)
            flags = ["--catalog", catalog.url, "--store", "s3://bench/cluster", "--node", name]
            flags += ["--peer", "127.0.0.1:0", "--memory", "1GiB"]
            env = store.env | {"KEELSTORE_CLUSTER_SECRET": "the upgrade test's own"}
            return stack.enter_context(closing(Keelstore(root / name, binary, flags, env)))

        def restart(name: str, binary: Path) -> None:
            nodes[name].close()
            nodes[name] = start(name, binary)
            settle(nodes[name])
            target = load.writes + 30
            eventually("the writes go on", lambda: load.writes >= target or running.done())
            nodes[name].query("FLUSH TABLE t")
            for node in nodes.values():
                node.http.close()
                expect("the number of distinct digests", len(digests(node)), 4)

        for name in "abc":
            nodes[name] = start(name, old)
        nodes["a"].query(TABLES[0].replace("shards = 4", "shards = 4, replicas = 2"))
        nodes["a"].query(
            "CREATE TABLE steady (id BIGINT PRIMARY KEY, name TEXT, price DECIMAL(9,2))"
            " WITH (shards = 4, replicas = 2)"
        )
        settle(nodes["a"])
        rows = ", ".join(f"({key}, 'name {key % 3}', {key}.75)" for key in range(600))
        nodes["a"].query(f"INSERT INTO steady VALUES {rows}")
        load, jsonb = Load(nodes), "CREATE TABLE j (id INT PRIMARY KEY, doc JSONB)"
        running = stack.enter_context(ThreadPoolExecutor()).submit(load.run)
        stack.callback(load.stopping.set)

        for name, binary in [("a", new), ("b", new), ("a", old), ("a", new)]:
            restart(name, binary)
        expect_refusal('"c"', lambda: nodes["a"].query("ALTER CLUSTER UPGRADE"))
        # A node can go back even after all three have run the new build.
        for binary in (new, old, new):
            restart("c", binary)
        expect_refusal("ALTER CLUSTER UPGRADE", lambda: nodes["a"].query(jsonb))
        nodes["a"].query("ALTER CLUSTER UPGRADE")
        nodes["b"].query(jsonb)
        expect_refusal("format", lambda: start("d", old))
        for name in "abc":
            restart(name, new)
        load.stopping.set()
        running.result()
        return f"{load.writes} writes and as many queries, {load.retries} retries and no failure"


if __name__ == "__main__":
    old_build, new_build = map(Path, sys.argv[1:])
    for check in (data_folder, replication, rolling_upgrade):
        with tempfile.TemporaryDirectory() as temporary:
            print(f"{check.__name__}: {check(Path(temporary), old_build, new_build)}", flush=True)
