"""The shape of the stored measures, which workers write and inspections read."""

import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

from paceq.inspection.model import History, Level, Measures, Times
from paceq.store import Store, views
from paceq.store.views import Interval, Resolution, Series

FLUSH = 2  # seconds between a worker's reports; it divides every step below
RESOLUTIONS = (
    Resolution(10, 91),
    Resolution(120, 91),
    Resolution(900, 97),
)  # 15 minutes, 3 hours and a day, each with the interval under way
FLEET = "fleet"

_POOLS = {"job": 200, "limit": 200, "batch": 20}
_SUMS = ("succeeded", "failed", "cancelled", "errors", "retries", "timeouts", "refusals", "cost", "busy")
_LEVELS = [f"level:{number}" for number in range(64)]
# Bin n holds times up to _EDGES[n]: four to a doubling, from a microsecond to a year. None is numbered 0 or 1,
# since Lua would pack bins 1, 2, 3... as an array.
_EDGES = [-math.inf, -math.inf, *(1e-6 * 2 ** (n / 4) for n in range(180)), math.inf]


def is_of_one_batch(name: str) -> bool:
    """Whether this limit or queue was made for one batch or run, and goes with it."""
    return re.fullmatch(r"batch:.*|run-[0-9a-f]{12,16}", name) is not None


def series_of(cell: Interval, *, job: str | None = None, limit: str | None = None) -> Series:
    """Batches' own limits come and go, so they have a small pool apart, and cannot crowd out the others."""
    pool = "job" if limit is None else "batch" if is_of_one_batch(limit) else "limit"
    return Series(name_of(job, limit), cell, pool, _POOLS[pool], limit)


def name_of(job: str | None = None, limit: str | None = None) -> str:
    return f"limit:{limit}" if limit is not None else FLEET if job is None else f"job:{job}"


def count_into(bins: dict[int, int], times: list[float]) -> None:
    """Sorts `times`, so that the work in Python is by the bin and not by the job."""
    times.sort()
    done = 0
    while done < len(times):
        number = bisect_left(_EDGES, times[done])
        end = bisect_left(times, math.nextafter(_EDGES[number], math.inf), done + 1)
        bins[number] = bins.get(number, 0) + end - done
        done = end


def added(cells: Iterable[Interval]) -> Interval:
    total, ran, waited = Interval(), Counter[int](), Counter[int]()
    for cell in cells:
        for name in (*_SUMS, "run_seconds", "wait_seconds"):
            setattr(total, name, getattr(total, name) + getattr(cell, name))
        ran.update(cell.ran)
        waited.update(cell.waited)
        total.concurrency, total.rate = cell.concurrency, cell.rate
    total.ran, total.waited = dict(ran), dict(waited)
    return total


def _times(bins: dict[int, int], seconds: float = 0) -> Times:
    if not bins:
        return Times()
    numbers = sorted(bins)
    below = list(accumulate(bins[number] for number in numbers))
    chosen = (numbers[bisect_left(below, share * below[-1])] for share in (0.5, 0.95, 0.99))
    return Times(below[-1], seconds, *(1e-6 * 2 ** ((number - 2.5) / 4) for number in chosen))


def _measures(cell: Interval, start: float, end: float) -> Measures:
    seconds = max(end - start, FLUSH)
    return Measures(
        start=start,
        seconds=seconds,
        **{name: getattr(cell, name) for name in _SUMS if name not in ("cost", "busy")},
        throughput=cell.succeeded / seconds,
        running=max(0, cell.busy) / seconds,
        spent=cell.cost / seconds,
        waited=_times(cell.waited, cell.wait_seconds),
        ran=_times(cell.ran, cell.run_seconds),
        concurrency_bound=cell.concurrency,
        rate_bound=cell.rate,
    )


class _Window:
    """The intervals of the finest ring that covers the last `seconds`."""

    def __init__(self, now: float, seconds: float) -> None:
        ring = next((each for each in RESOLUTIONS if each.step * (each.size - 1) >= seconds), RESOLUTIONS[-1])
        last = int(now // ring.step)
        numbers = range(last - min(math.ceil(seconds / ring.step), ring.size - 1), last + 1)
        self.step, self.starts = ring.step, [number * ring.step for number in numbers]
        self.fields = ["total", *(f"{ring.step}:{number % ring.size}" for number in numbers)]
        self.end = now - now % FLUSH  # nothing later has been reported yet

    def cells(self, row: list[Interval | None]) -> dict[int, Interval]:
        """Leaves out what an earlier lap of the ring wrote."""
        pairs = zip(self.starts, row[1:], strict=False)
        return {start: cell for start, cell in pairs if cell and cell.start == start}

    def summary(self, row: list[Interval | None]) -> Measures:
        total = added(self.cells(row).values())
        # A young series goes by its age, unless it has too few jobs: one in its first second is not 60 a minute.
        began = row[0].start - FLUSH / 2 if row[0] and total.succeeded >= 10 else 0
        return _measures(total, max(self.starts[0], began), self.end)


def recent(store: Store, now: float, names: Sequence[str]) -> dict[str, Measures]:
    window = _Window(now, 60)
    return {name: window.summary(row) for name, row in views.cells(store, names, window.fields).items()}


def history(store: Store, name: str, seconds: float) -> History:
    now = views.measured(store).now
    window = _Window(now, seconds)
    row = views.cells(store, [name], window.fields + _LEVELS)[name]
    cells = window.cells(row)
    points = [
        _measures(cells.get(start) or Interval(), start, min(start + window.step, window.end))
        for start in window.starts
        if start < window.end or start in cells
    ]
    levels = [
        Level(cell.busy / cell.seconds, cell.succeeded / cell.seconds, ran.p50, ran.p95, cell.seconds)
        for cell in row[len(window.fields) :]
        if cell and cell.start > now - 86400 and (ran := _times(cell.ran))
    ]
    return History(window.step, points, window.summary(row), levels)


def totals(store: Store, pool: str) -> dict[str, Measures]:
    listed = views.measured(store, pool)
    rows = views.cells(store, sorted(listed.names), ["total"])
    return {name.partition(":")[2]: _measures(cell, cell.start, listed.now) for name, (cell,) in rows.items() if cell}
