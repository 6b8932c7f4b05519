"""The figures, as the tables and the chart of the docs."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import matplotlib.pyplot as plt


def shown(number: float) -> str:
    """With three digits that count."""
    return f"{float(f'{number:.3g}'):,.10g}"


@dataclass(frozen=True)
class Target:
    measure: str
    unit: str
    ours: float
    beside: str
    theirs: float
    # Of ours to theirs: the least for a rate, and otherwise the most.
    goal: float

    @property
    def is_rate(self) -> bool:
        return self.unit == "/s"

    @property
    def margin(self) -> float:
        """1 or more if it is met."""
        ratio = self.ours / self.theirs / self.goal
        return ratio if self.is_rate else 1 / ratio

    def cells(self) -> dict[str, str]:
        return {
            "Measure": self.measure,
            "Keelstore": f"{shown(self.ours)}{self.unit}",
            "Beside": f"{self.beside}, {shown(self.theirs)}{self.unit}",
            "Ratio": f"{self.ours / self.theirs:.{2 if self.goal >= 0.1 else 3}f}",
            "Target": f"{'≥' if self.is_rate else '≤'} {self.goal:g}",
            "Met": "yes" if self.margin >= 1 else "**no**",
        }


class Report:
    def __init__(self) -> None:
        self.targets: list[Target] = []
        self.tables: dict[str, list[dict[str, str]]] = defaultdict(list)

    def add_row(self, table: str, label: str, figures: dict[str, float | None]) -> None:
        cells = {name: "" if value is None else shown(value) for name, value in figures.items()}
        self.tables[table].append({table: label} | cells)

    def print(self) -> None:
        for rows in filter(None, [[t.cells() for t in self.targets], *self.tables.values()]):
            print()
            rule = ["---", *["---:"] * (len(rows[0]) - 1)]
            for cells in [rows[0], rule, *(row.values() for row in rows)]:
                print(f"| {' | '.join(cells)} |")

    def draw(self, path: Path) -> None:
        """Each comparison with a peer, as how many times faster Keelstore is."""
        peers = ("ClickHouse", "DuckDB", "PostgreSQL")
        targets = sorted((t for t in self.targets if t.beside in peers), key=lambda t: t.beside)
        goals = [t.goal if t.is_rate else 1 / t.goal for t in targets]
        speeds = [t.margin * goal for t, goal in zip(targets, goals, strict=True)]
        labels = [f"{t.measure} ({t.beside})" for t in targets]
        plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "keelstore"}
        figure, axes = plt.subplots(figsize=(8, 1 + 0.28 * len(targets)), layout="constrained")
        axes.bar_label(axes.barh(labels, speeds, color="#8fb8de"), fmt="%.1f×", label_type="center")
        axes.scatter(goals, labels, marker="|", s=200, color="black", label="target", zorder=3)
        axes.invert_yaxis()
        axes.margins(x=0.1, y=0.02)
        axes.set_xlabel("Keelstore's speed, as a multiple of the peer's")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(frameon=False, loc="outside lower left")
        figure.savefig(path, metadata={"Date": None, "Creator": None})
