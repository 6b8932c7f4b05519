"""A real Kafka broker on loopback. It starts in the background, while other tests run."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer

# The tests' Python is installed beside the other tools.
LIBRARIES = Path(sys.prefix).parent / "kafka/lib/*"
START = """java() { exec java -Xmx512m -XX:TieredStopAtLevel=1 -cp "$0" "$@"; }
    (java kafka.tools.StorageTool format -t a2VlbHN0b3JlLXRlc3RzAA -c server.properties)
    java kafka.Kafka server.properties"""


class Broker:
    def __init__(self, folder: Path):
        with socket.socket() as clients, socket.socket() as controllers:
            for reserved in [clients, controllers]:
                reserved.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{clients.getsockname()[1]}"
            controller = f"127.0.0.1:{controllers.getsockname()[1]}"
        (folder / "server.properties").write_text(f"""
            process.roles=broker,controller
            node.id=1
            log.dirs=data
            num.partitions=2
            listeners=PLAINTEXT://{self.address},CONTROLLER://{controller}
            controller.listener.names=CONTROLLER
            controller.quorum.voters=1@{controller}""")
        self._log = folder / "log"
        with self._log.open("w") as log:
            command = ["sh", "-ec", START, LIBRARIES]
            self._process = subprocess.Popen(
                command, cwd=folder, stdout=log, stderr=log, start_new_session=True
            )

    def produce(self, topic: str, partition: int, *values: str) -> None:
        producer = Producer({"bootstrap.servers": self.address, "log_level": 0})
        for value in values:
            producer.produce(topic, value.encode(), partition=partition)
        assert producer.flush(120) == 0, self._log.read_text()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
