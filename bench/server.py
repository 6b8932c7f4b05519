"""A Keelstore server with default settings, over HTTP."""

import http.client
import json
import os
import re
import shutil
import subprocess
import threading
import time
from pathlib import Path
from typing import Any

import pyarrow as pa
from engine import COLUMNS, Rows
from workload import Kind


def create_orders(kind: Kind, table: str = "orders", **other_types: str) -> str:
    types = COLUMNS | ({"paid": "BIGINT MERGE SUM"} if kind == "partial" else {}) | other_types
    columns = ", ".join(f"{name} {type_}" for name, type_ in types.items())
    return f"CREATE TABLE {table} ({columns}, PRIMARY KEY (id)) WITH (version = 'ts')"


class Connection:
    name = "Keelstore"
    table = "orders"

    def __init__(self, address: str) -> None:
        self.address = address
        self.http = http.client.HTTPConnection(address, timeout=600)

    def post(self, path: str, content_type: str, body: bytes | memoryview) -> Any:
        self.http.request("POST", path, body, {"Content-Type": content_type})
        response = self.http.getresponse()
        answer = json.load(response)
        if response.status != 200:
            raise RuntimeError(answer["error"]["message"])
        return answer

    def write(self, batch: pa.RecordBatch, table: str = "orders") -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        body = memoryview(sink.getvalue())
        self.post(f"/v1/tables/{table}/rows", "application/vnd.apache.arrow.stream", body)

    def write_ndjson(self, file: Path) -> None:
        self.post("/v1/tables/orders/rows", "application/x-ndjson", file.read_bytes())

    def query(self, sql: str) -> Rows:
        body = json.dumps({"sql": sql}).encode()
        rows: Rows = self.post("/v1/sql", "application/json", body)["rows"]
        return rows

    def close(self) -> None:
        self.http.close()


class Keelstore(Connection):
    def __init__(self, folder: Path, binary: Path, flags: list[str], env: dict[str, str]) -> None:
        self.folder, self.env = folder, env
        ports = [f"--{name}=127.0.0.1:0" for name in ("http", "pg", "flight")]
        self.command = [str(binary), "serve", "--data", "data", *ports, *flags]
        # Of memory that no file backs.
        self.peak_bytes = 0
        self.start()

    def start(self) -> None:
        log = self.folder / "log"
        with log.open("w") as stderr:
            self.process = subprocess.Popen(
                self.command, cwd=self.folder, env=self.env, stderr=stderr
            )
        deadline = time.monotonic() + 30
        listening = r"listening on http://([\d.:]+),.*:(\d+),.* on ([\d.:]+),"
        while not (found := re.search(listening, log.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"the server did not start: {log.read_text()}")
            time.sleep(0.002)
        super().__init__(found[1])
        self.pg_port, self.flight_address = int(found[2]), found[3]
        self.stopping = threading.Event()
        self.watcher = threading.Thread(target=self.watch_memory, daemon=True)
        self.watcher.start()

    def watch_memory(self) -> None:
        status = Path(f"/proc/{self.process.pid}/status")
        while found := re.search(r"RssAnon:\s+(\d+)", status.read_text()):
            self.peak_bytes = max(self.peak_bytes, int(found[1]) << 10)
            if self.stopping.wait(0.05):
                return

    def processor_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rsplit(")")[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def fetches(self) -> tuple[float, float]:
        """The requests that its cache has made to the store, and their bytes."""
        self.http.request("GET", "/metrics")
        metrics = dict(re.findall(r"(?m)^(\w+) (\S+)$", self.http.getresponse().read().decode()))
        requests, size = "keelstore_cache_fetches_total", "keelstore_cache_fetched_bytes_total"
        return float(metrics[requests]), float(metrics[size])

    def empty_cache(self) -> None:
        shutil.rmtree(self.folder / "data" / "cache")

    def close(self) -> None:
        """With `kill -9`."""
        super().close()
        self.stopping.set()
        self.watcher.join()
        self.process.kill()
        self.process.wait()
