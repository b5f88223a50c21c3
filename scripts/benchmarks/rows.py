"""Figures, their ratios and goals, and the table. The JSON extends that of `thawbox bench`."""

from dataclasses import dataclass, replace
from typing import Any, Self

MIB = 1 << 20


@dataclass(frozen=True)
class Figure:
    name: str
    values: list[float]

    def nearest_rank(self, percent: int) -> float:
        return sorted(self.values)[(len(self.values) * percent - 1) // 100]

    @property
    def p50(self) -> float:
        return self.nearest_rank(50)

    def to_json(self) -> dict[str, Any]:
        ranks = {"p50": self.p50, "p95": self.nearest_rank(95)}
        return {"name": self.name, **ranks, "samples": len(self.values), "values": self.values}


@dataclass(frozen=True)
class Row:
    id: str
    unit: str
    # `at_most` bounds the measure over the baseline, `at_least` its inverse, `limit` the measure.
    goal: dict[str, float]
    workload: str | None = None
    measure: Figure | None = None
    baseline: Figure | None = None
    note: str | None = None
    # False for figures to which the goal does not apply.
    judged: bool = True
    # Measured inside an emulator that offers KVM.
    nested: bool = False

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> Self:
        ours, theirs = (
            row[side] and Figure(row[side]["name"], row[side]["values"])
            for side in ("measure", "baseline")
        )
        parsed = cls(
            row["id"], row["unit"], row["goal"], row["workload"], ours, theirs, row["note"]
        )
        return replace(parsed, judged=parsed.reached is None or row["reached"] is not None)

    def to_json(self) -> dict[str, Any]:
        figures = {
            "measure": self.measure and self.measure.to_json(),
            "baseline": self.baseline and self.baseline.to_json(),
        }
        return {
            "id": self.id,
            "workload": self.workload,
            "unit": self.unit,
            "goal": self.goal,
            **figures,
            "ratio": self.ratio,
            "reached": self.reached,
            "note": self.note,
            "nested": self.nested,
        }

    def measured(self, ours: Figure, theirs: Figure | None = None, note: str | None = None) -> Self:
        return replace(self, measure=ours, baseline=theirs, note=note)

    @property
    def label(self) -> str:
        label = f"{self.id}/{self.workload}" if self.workload else self.id
        return f"{label} (nested)" if self.nested else label

    @property
    def ratio(self) -> float | None:
        if not (self.measure and self.baseline):
            return None
        ours, theirs = self.measure.p50, self.baseline.p50
        return theirs / ours if "at_least" in self.goal else ours / theirs

    @property
    def reached(self) -> bool | None:
        if not (self.measure and self.judged):
            return None
        if "limit" in self.goal:
            return self.measure.p50 <= self.goal["limit"]
        if self.ratio is None:
            return None
        if "at_least" in self.goal:
            return self.ratio >= self.goal["at_least"]
        return self.ratio <= self.goal["at_most"]


def show(value: float, unit: str) -> str:
    if unit == "bytes":
        return f"{value / MIB:.2f} MiB" if value >= MIB else f"{value / 1024:.1f} KiB"
    return f"{value:.1f} ms" if unit == "ms" else f"{value:g}"


def lines(row: Row) -> list[list[str]]:
    def cells(figure: Figure) -> list[str]:
        ranks = [show(figure.nearest_rank(percent), row.unit) for percent in (50, 95)]
        return [row.label, figure.name, *ranks, str(len(figure.values))]

    [(kind, bound)] = row.goal.items()
    goal = {
        "at_most": f"at most {bound:g}x",
        "at_least": f"at least {bound:g}x as good",
        "limit": f"at most {show(bound, row.unit)}",
    }[kind]
    if not row.measure:
        return [[row.label, "NOT MEASURED", "", "", "", "", goal]]
    goal += {True: ": reached", False: ": MISSED", None: ": not judged"}[row.reached]
    ours = [*cells(row.measure), "" if row.ratio is None else f"{row.ratio:.3g}x", goal]
    return [ours, [*cells(row.baseline), "baseline", ""]] if row.baseline else [ours]


def table(rows: list[Row]) -> str:
    grid = [["ROW", "MEASURE", "P50", "P95", "SAMPLES", "RATIO", "GOAL"]]
    grid += [line for row in rows for line in lines(row)]
    widths = [max(map(len, column)) for column in zip(*grid)]
    text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in grid]
    return "\n".join([*text, "", *(f"{row.label}: {row.note}" for row in rows if row.note)])
