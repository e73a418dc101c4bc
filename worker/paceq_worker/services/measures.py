"""Adding up a process's attempts in memory, and reporting the sums with its vitals every few seconds."""

import logging
import resource
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from pathlib import Path

import msgspec
from dramatiq.asyncio import get_event_loop_thread

from paceq.errors import StoreError
from paceq.inspection import history
from paceq.options.declared_limit import named_limits
from paceq.store import Store, views
from paceq.store.lease import Claim
from paceq.store.records import Route
from paceq.store.views import Aborted, Interval, Series, Vitals
from paceq_worker.execution.attempt import Attempt

log = logging.getLogger("paceq.worker")

_FOLD = 2000  # times kept before they are binned; sorting more at once would hold the GIL for too long
_SERIES_A_CALL = 10
_UNSENT = 300  # calls kept while the store is away
_PACE_FLUSHES, _PACE_BATCHES = 15, 100
_COUNTED = {"succeeded": "succeeded", "failed": "failed", "cancelled": "cancelled", "retry": "retries"}
_COUNTED["throttled"] = "refusals"

_Share = tuple[Interval, str, dict[str, float]]  # sums, their job, and for each of its limits the cost beyond 1 a start


def resident_memory() -> int:
    if sys.platform == "linux":
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # the peak, in bytes on macOS


def _share_of(aborted: Aborted) -> _Share:
    timeouts = aborted.count if aborted.error == "TimeLimitExceeded" else 0
    cell = Interval(failed=aborted.count, errors=aborted.count, timeouts=timeouts)
    return cell, aborted.actor, dict.fromkeys(named_limits(aborted.limits, aborted.actor), 0)


def _series(shares: list[_Share]) -> list[Series]:
    jobs, limits = defaultdict(list), defaultdict(list)
    for cell, actor, extra_costs in shares:
        jobs[actor].append(cell)
        for name, extra in extra_costs.items():
            limits[name].append(msgspec.structs.replace(cell, cost=cell.cost + extra))
    series = [Series(history.FLEET, history.added(cell for cell, _, _ in shares))] if shares else []
    series += [history.series_of(history.added(cells), job=name) for name, cells in jobs.items()]
    return series + [history.series_of(history.added(cells), limit=name) for name, cells in limits.items()]


class _Sums:
    """The attempts of one group and batch since the last flush."""

    def __init__(self, route: Route) -> None:
        self.route, self.cell = route, Interval()
        self.runs: list[float] = []
        self.waits: list[float] = []
        self.irregular = 0  # how many of `runs` were counted one by one; the rest are plain successes
        self.extra_costs: defaultdict[str, float] = defaultdict(float)  # beyond 1 a start, by limit

    def add(self, attempt: Attempt) -> None:
        """Anything but a plain success at the first attempt."""
        cell, entry = self.cell, attempt.entry
        if counted := _COUNTED.get(attempt.ending.kind):
            setattr(cell, counted, getattr(cell, counted) + 1)
        cell.errors += attempt.ending.error_type is not None
        cell.timeouts += attempt.ending.error_type == "TimeLimitExceeded"
        if not attempt.started:
            return
        self.irregular += 1
        self.runs.append(attempt.ended - attempt.started)
        if not (entry.attempts or entry.refused):
            self.waits.append(max(0, attempt.started + attempt.claim.time - attempt.claim.received - entry.since))
        for spec, cost in zip(self.route.limits, entry.costs, strict=False):
            self.extra_costs[spec.name] += (attempt.settled or {}).get(spec.name, cost) - 1

    def fold(self) -> None:
        cell, ran = self.cell, sum(self.runs)
        cell.succeeded += len(self.runs) - self.irregular
        cell.cost += len(self.runs)
        cell.run_seconds, cell.busy = cell.run_seconds + ran, cell.busy + ran
        history.count_into(cell.ran, self.runs)
        history.count_into(cell.waited, self.waits)
        # A producer's clock may be ahead of the store's, and a total must never shrink.
        cell.wait_seconds += max(0, sum(self.waits))
        self.runs, self.waits, self.irregular = [], [], 0


class Measurer:
    """`observe` is called on the lease's thread; all else happens on a thread of its own."""

    def __init__(self, store: Store, lease_id: str, active: dict[Attempt, bool]) -> None:
        self._store, self._lease_id, self._active = store, lease_id, active
        self._tallies: dict[tuple[str, str | None], _Sums] = {}
        self._lock, self._stopping = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="paceq-meter", daemon=True)
        self._unsent: deque[tuple[Vitals, float, list[Series]]] = deque(maxlen=_UNSENT)
        self._number = 0
        self._skew = 0.0  # the store's clock less ours
        self._flushed, self._cpu = time.monotonic(), time.process_time()
        self._outcomes: deque[tuple[float, Counter[str]]] = deque(maxlen=_PACE_FLUSHES)
        self._lag: float | None = None
        self._probed = 0.0  # when the loop was asked, until it answers

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(1)

    def observe(self, attempts: list[Attempt]) -> None:
        with self._lock:
            claim = None
            for attempt in attempts:
                if attempt.claim is not claim:
                    claim = attempt.claim
                    tally = self._tally(claim)
                    if len(tally.runs) > _FOLD:
                        tally.fold()
                    runs, waits, to_store = tally.runs, tally.waits, claim.time - claim.received
                entry, started = attempt.entry, attempt.started
                if not attempt.ending.is_plain or entry.attempts or entry.costs or entry.refused:
                    tally.add(attempt)
                else:
                    runs.append(attempt.ended - started)
                    waits.append(started + to_store - entry.since)

    def _tally(self, claim: Claim) -> _Sums:
        key = claim.grant.group, claim.grant.batch
        return self._tallies.get(key) or self._tallies.setdefault(key, _Sums(claim.route))

    def _keep(self) -> None:
        self._queue_calls(self._vitals(), time.time(), [])
        stopping = False
        while True:
            self._send()
            if stopping:
                return
            # All workers flush at the same moments of the store's clock, so that an interval gets whole shares.
            stopping = self._stopping.wait(history.FLUSH - (time.time() + self._skew) % history.FLUSH)
            self._flush()

    def _flush(self) -> None:
        now = time.monotonic()
        with self._lock:
            # A long job is counted as busy while it runs, and that is taken off what it adds when it ends.
            running = [(each.claim, now - each.started) for each in list(self._active) if 0 < each.started < now]
            for claim, seconds in running:
                self._tally(claim).cell.busy += seconds
            tallies, self._tallies = self._tallies, {}
            for claim, seconds in running:
                self._tally(claim).cell.busy -= seconds

        shares: list[_Share] = []
        outcomes = Counter[str]()
        for (_, batch), tally in tallies.items():
            tally.fold()
            names = named_limits([spec.name for spec in tally.route.limits], tally.route.actor)
            extra_costs = {name: tally.extra_costs[name] for name in names}
            shares.append((tally.cell, tally.route.actor, extra_costs))
            if batch:
                outcomes[batch] += tally.cell.succeeded + tally.cell.failed
        self._outcomes.append((now - self._flushed, outcomes))
        at = time.time() + self._skew - min(now - self._flushed, history.FLUSH) / 2
        self._queue_calls(self._vitals(), at, shares)

    def _queue_calls(self, vitals: Vitals, at: float, shares: list[_Share]) -> None:
        series = _series(shares)
        for start in range(0, len(series) or 1, _SERIES_A_CALL):
            self._number += 1
            numbered = msgspec.structs.replace(vitals, number=self._number)
            self._unsent.append((numbered, at, series[start : start + _SERIES_A_CALL]))

    def _send(self) -> None:
        try:
            while self._unsent:
                vitals, at, series = self._unsent[0]
                now, aborted = views.add_measures(self._store, self._lease_id, vitals, at, history.RESOLUTIONS, series)
                self._skew = now - time.time()
                self._unsent.popleft()
                if aborted:
                    self._queue_calls(vitals, now, [*map(_share_of, aborted)])
        except StoreError as error:
            log.debug("measures are kept for later: %s", error)  # the lease says it louder

    def _vitals(self) -> Vitals:
        now, cpu = time.monotonic(), time.process_time()
        share = (cpu - self._cpu) / max(now - self._flushed, history.FLUSH / 2)
        self._flushed, self._cpu = now, cpu
        span = sum(seconds for seconds, _ in self._outcomes)
        outcomes = sum((counts for _, counts in self._outcomes if counts), Counter[str]())
        paces = {batch: count / span for batch, count in outcomes.most_common(_PACE_BATCHES)}
        return Vitals(0, resident_memory(), share, self._loop_lag(now), paces)

    def _loop_lag(self, now: float) -> float | None:
        """How long the loop took to answer the last probe, or has taken so far."""
        thread, probed = get_event_loop_thread(), self._probed
        if thread is None or not thread.loop.is_running():
            return None
        if probed:
            return now - probed
        lag, self._probed = self._lag, now
        with suppress(RuntimeError):  # it was closed just now
            thread.loop.call_soon_threadsafe(self._answer)
        return lag

    def _answer(self) -> None:
        self._lag, self._probed = time.monotonic() - self._probed, 0
