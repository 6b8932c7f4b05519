"""Real Kafka, Debezium, PostgreSQL and S3 servers, on loopback and in temporary folders."""

import http.client
import json
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer


def free_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


@contextmanager
def running(
    command: list[str],
    folder: str,
    stop: int,
    user: str | None = None,
    env: dict[str, str] | None = None,
) -> Iterator[None]:
    log = Path(folder) / "log"
    with log.open("w") as out:
        process = subprocess.Popen(command, cwd=folder, stdout=out, stderr=out, user=user, env=env)
    try:
        yield
    except Exception:
        print(log.read_text()[-2000:])
        raise
    finally:
        process.send_signal(stop)
        process.wait()


@contextmanager
def kafka() -> Iterator[str]:
    """Gives the broker's address. Its clients wait for it to come up."""
    address, controller = (f"127.0.0.1:{port}" for port in free_ports(2))
    java = ["java", "-Xmx1g", "-cp", f"{os.environ['KEELSTORE_TOOLS']}/kafka/lib/*"]
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "properties").write_text(
            "process.roles=broker,controller\nnode.id=1\nlog.dirs=data\n"
            f"listeners=PLAINTEXT://{address},CONTROLLER://{controller}\n"
            f"controller.listener.names=CONTROLLER\ncontroller.quorum.voters=1@{controller}\n"
            "offsets.topic.replication.factor=1\noffsets.topic.num.partitions=1\n"
            "transaction.state.log.replication.factor=1\ntransaction.state.log.min.isr=1\n"
            "transaction.state.log.num.partitions=1\n"
        )
        format_ = ["kafka.tools.StorageTool", "format", "-t", "a2VlbHN0b3JlLWJlbmNoAA"]
        command = [*java, *format_, "-c", "properties"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        with running([*java, "kafka.Kafka", "properties"], folder, signal.SIGKILL):
            yield address


@contextmanager
def registry(schema: str) -> Iterator[str]:
    """Gives the URL of a stand-in for a schema registry, which has this one schema."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"schema": schema}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def delayed(url: str, seconds: float) -> Iterator[str]:
    """Gives the URL of a proxy to a loopback server, whose answers begin this much later."""

    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            address = ("127.0.0.1", int(url.rsplit(":", 1)[1]))
            with socket.create_connection(address) as server, suppress(OSError):
                peers, is_asked = {self.request: server, server: self.request}, False
                for each in peers:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while data := (ready := select.select(peers, [], [])[0][0]).recv(1 << 20):
                    if is_asked and ready is server:
                        time.sleep(seconds)
                    is_asked = ready is not server
                    peers[ready].sendall(data)

    class Proxy(ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 256

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


class PostgreSQL:
    def __init__(self, programs: Path, port: int, options: str = "") -> None:
        self.programs, self.port, self.options = programs, port, options
        self.url = f"postgres://bench@127.0.0.1:{port}/postgres"
        self.flags = ["-h", "127.0.0.1", "-p", str(port), "-U", "bench"]

    def run(self, program: str, *arguments: str) -> str:
        command = [str(self.programs / program), *self.flags, *arguments, "postgres"]
        return subprocess.check_output(
            command, text=True, env=os.environ | {"PGOPTIONS": self.options}
        )

    def query(self, sql: str) -> str:
        return self.run("psql", "-XAtc", sql).strip()

    def rate(self, lines: list[str], mode: str, seconds: float) -> float:
        """How many times a second `pgbench` runs this script, on eight connections."""
        with tempfile.NamedTemporaryFile("w") as script:
            print(*lines, sep="\n", file=script, flush=True)
            flags = ["-n", "-M", mode, "-c", "8", "-f", script.name]
            flags += ["-T", str(round(seconds))] if seconds >= 1 else ["-t", "20"]
            [rate] = re.findall(r"tps = ([\d.]+)", self.run("pgbench", *flags))
            return float(rate)


@contextmanager
def postgresql(*settings: str) -> Iterator[PostgreSQL]:
    """It syncs each commit, as it does by default."""
    programs = Path(os.environ["POSTGRESQL_BIN"])
    # It refuses to run as root.
    user = "nobody" if os.getuid() == 0 else None
    [port] = free_ports(1)
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        create = [str(programs / "initdb"), "-A", "trust", "-U", "bench", "--no-sync", "data"]
        subprocess.run(create, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)
        command = [str(programs / "postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(port)]
        command += ["-k", "", "-c", "shared_buffers=1GB", "-c", "max_wal_size=8GB"]
        command += [f"--{setting}" for setting in settings]
        with running(command, folder, signal.SIGINT, user):
            server = PostgreSQL(programs, port)
            deadline = time.monotonic() + 30
            while subprocess.call([str(programs / "pg_isready"), "-q", *server.flags]):
                if time.monotonic() > deadline:
                    raise RuntimeError("PostgreSQL did not start")
                time.sleep(0.1)
            yield server


@contextmanager
def debezium(brokers: str, source: PostgreSQL) -> Iterator[None]:
    """Sends the slot `debezium` to Kafka, in large batches of JSON without schemas."""
    [port] = free_ports(1)
    worker = [f"bootstrap.servers={brokers}", f"listeners=http://127.0.0.1:{port}"]
    worker += ["plugin.discovery=service_load", "offset.storage.file.filename=offsets"]
    worker += ["producer.batch.size=1000000", "producer.linger.ms=10"]
    for part in ("key", "value"):
        worker += [f"{part}.converter=org.apache.kafka.connect.json.JsonConverter"]
        worker += [f"{part}.converter.schemas.enable=false"]
    connector = ["name=shop", "topic.prefix=shop", "snapshot.mode=no_data", "plugin.name=pgoutput"]
    connector += ["connector.class=io.debezium.connector.postgresql.PostgresConnector"]
    connector += ["database.hostname=127.0.0.1", f"database.port={source.port}"]
    connector += ["database.user=bench", "database.dbname=postgres", "publication.name=debezium"]
    connector += ["max.batch.size=16384", "max.queue.size=65536", "poll.interval.ms=10"]
    java = ["java", "-Xmx2g", "-cp", f"{os.environ['KEELSTORE_TOOLS']}/debezium/lib/*"]
    java += ["org.apache.kafka.connect.cli.ConnectStandalone", "worker", "connector"]
    with tempfile.TemporaryDirectory() as folder:
        for name, lines in (("worker", worker), ("connector", connector)):
            (Path(folder) / name).write_text("\n".join(lines))
        with running(java, folder, signal.SIGKILL):
            yield


class S3:
    """It has one bucket, `bench`."""

    def __init__(self, port: int, metrics_port: int) -> None:
        self.metrics_port = metrics_port
        self.env = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{port}",
            "AWS_ALLOW_HTTP": "true",
            "AWS_ACCESS_KEY_ID": "bench",
            "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
        }

    def takes_a_put(self) -> bool:
        """The first one makes the bucket, and the first large one can stall for 15 seconds."""
        command = ["curl", "-fs", "--noproxy", "*", "--aws-sigv4", "aws:amz:us-east-1:s3"]
        command += ["-u", "{AWS_ACCESS_KEY_ID}:{AWS_SECRET_ACCESS_KEY}".format(**self.env)]
        command += ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-X", "PUT"]
        command += ["--data-binary", "@-", f"{self.env['AWS_ENDPOINT']}/bench/first"]
        return subprocess.run(command, input=os.urandom(4 << 20), check=False).returncode == 0

    def requests(self) -> Counter[str]:
        """How many it has served, by its own count."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.metrics_port)) as connection:
            connection.request("GET", "/metrics")
            metrics = connection.getresponse().read().decode()
        counts = Counter[str]()
        for kind, count in re.findall(r's3_request_total{.*type="(\w+)"} (\S+)', metrics):
            counts[kind] += int(float(count))
        return counts


@contextmanager
def s3() -> Iterator[S3]:
    """SeaweedFS, which does not sync what it stores."""
    parts, (metrics, *ports) = ["s3", "master", "volume", "filer"], free_ports(9)
    command = [f"{os.environ['KEELSTORE_TOOLS']}/s3/bin/weed", "server", "-dir=.", "-s3"]
    command += ["-ip=127.0.0.1", "-metricsIp=127.0.0.1", f"-metricsPort={metrics}"]
    command += ["-s3.port.iceberg=0", "-master.peers=none", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=100", "-volume.minFreeSpace=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    for part, port, grpc in zip(parts, ports[:4], ports[4:], strict=True):
        command += [f"-{part}.port={port}", f"-{part}.port.grpc={grpc}"]
    server = S3(ports[0], metrics)
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            running(command, folder, signal.SIGKILL, env=server.env),
        ):
            deadline = time.monotonic() + 90
            while not (server.takes_a_put() and server.takes_a_put()):
                if time.monotonic() > deadline:
                    raise RuntimeError("the S3 server did not start")
                time.sleep(0.2)
            yield server
    finally:
        # No flag moves these.
        for part, grpc in zip(parts, ports[4:], strict=True):
            Path(f"/tmp/seaweedfs-{part}-grpc-{grpc}.sock").unlink(missing_ok=True)
