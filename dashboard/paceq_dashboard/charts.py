"""The geometry of a chart, in a box of 100 by 100 that the page stretches to fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from paceq.units import format_duration

Point = tuple[float, float | None]  # An x and a y. A y of None leaves a gap in the curve.


class Curve(NamedTuple):
    """One line of a chart."""

    label: str
    colour: str  # The name of a colour in style.css.
    points: Sequence[Point]
    filled: bool = False  # Whether the area under it is shaded.
    dashed: bool = False


@dataclass
class Chart:
    """Curves on shared axes. The y axis runs from 0 to `top`."""

    title: str
    series: list[Curve]
    span: tuple[float, float]  # The x at the left edge and at the right.
    ends: tuple[str, str]  # The labels under those two edges.
    show: Callable[[float], str]  # It formats a y for a label.

    def __post_init__(self) -> None:
        peak = max((y for each in self.series for _, y in each.points if y), default=1)
        unit = 1 if self.show is not format_duration or peak < 120 else 60 if peak < 7200 else 3600
        self.top = unit * _round_up(max(peak / unit, 0.001))  # Below 0.001, the labels would round to 0.

    @property
    def description(self) -> str:
        """What a screen reader says."""
        peaks = (f"{s.label} up to {self.show(max((y or 0 for _, y in s.points), default=0))}" for s in self.series)
        return f"{self.title}: {', '.join(peaks)}"

    def line(self, series: Curve) -> str:
        """Return a curve as an SVG path."""
        # A lone point becomes a short dash, or nobody would see it.
        runs = self._runs(series)
        return "".join(f"M{' '.join(f'{x},{y}' for x, y in run)}{'' if run[1:] else 'm-.5,0h1'}" for run in runs)

    def area(self, series: Curve) -> str:
        """Return the area under a curve as an SVG path."""
        return "".join(f"M{run[0][0]},100 {' '.join(f'{x},{y}' for x, y in run)}V100z" for run in self._runs(series))

    def _runs(self, series: Curve) -> list[list[tuple[float, float]]]:
        """Return each unbroken stretch of a curve, in the box's coordinates."""
        first, width = self.span[0], self.span[1] - self.span[0] or 1
        return [
            [(round(100 * (x - first) / width, 2), round(100 - 100 * (y or 0) / self.top, 1)) for x, y in run]
            for gap, run in groupby(series.points, lambda point: point[1] is None)
            if not gap
        ]


def _round_up(peak: float) -> float:
    """The top of an axis: a number that is round, as is its half."""
    unit = 10.0 ** math.floor(math.log10(peak))
    return next(step * unit for step in (2, 4, 6, 8, 10, 20) if step * unit >= peak)
