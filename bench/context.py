"""What every part of the benchmark works with: its sizes, its programs and its report."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from engine import Engine, Rows, expect_equal
from report import Report
from server import Keelstore
from workload import Kind, Workload, generate

AnyEngine = TypeVar("AnyEngine", bound=Engine)


@contextmanager
def started(start: Callable[[Path], AnyEngine]) -> Iterator[tuple[AnyEngine, Path]]:
    with tempfile.TemporaryDirectory() as folder, closing(start(Path(folder))) as engine:
        print(f"  {engine.name}", file=sys.stderr)
        yield engine, Path(folder)


@dataclass
class Run:
    programs: Path
    events: int
    keys: int
    batch: int
    seconds: float
    report: Report = field(default_factory=Report)
    # Keelstore's events a second, for each kind of workload that has been run.
    top_rates: dict[Kind, float] = field(default_factory=dict)
    first_answers: dict[Kind, list[Rows]] = field(default_factory=dict)

    @property
    def rounds(self) -> int:
        """How many times the engines take turns. A figure is the median of its rounds."""
        return 3 if self.seconds >= 1 else 1

    def workload(self, kind: Kind) -> Workload:
        return generate(kind, range(self.events), self.keys, self.batch)

    @contextmanager
    def server(self, flags: list[str], env: dict[str, str]) -> Iterator[Keelstore]:
        """It gets no variables but these."""
        binary = self.programs / "keelstore"
        with started(lambda folder: Keelstore(folder, binary, flags, env)) as (server, _):
            yield server

    @contextmanager
    def keelstore(self, create: str, *flags: str) -> Iterator[Keelstore]:
        with self.server(list(flags), {}) as server:
            server.query(create)
            yield server

    def load(self, *arguments: object) -> list[str]:
        return [str(self.programs / "keelstore-load"), *map(str, arguments)]

    def seconds_of_load(self, *arguments: object) -> float:
        return float(subprocess.check_output(self.load(*arguments)))

    def check(self, workload: Workload, what: str, answers: list[Rows]) -> None:
        """However the workload arrives, and wherever, it must give the same answers."""
        what = f"{workload.kind}, {what}"
        if workload.kind not in self.first_answers:
            expect_equal(what, answers[0], workload.total())
        first = self.first_answers.setdefault(workload.kind, answers)
        for found, expected in zip(answers, first, strict=True):
            expect_equal(what, found, expected)
