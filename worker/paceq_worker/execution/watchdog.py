"""The thread that watches running jobs: their timeouts, those that will not stop, and their progress.

It looks at every active attempt ten times a second, and sleeps while there are none. A job is stopped in stages:

1. It is interrupted, here for a timeout or by `Slots` for a cancel or a shutdown.
2. After `_OWN_CLEAN_UP`, the programs that it started are ended, since it may be blocked waiting for one.
3. After `_GRACE`, it is abandoned. It gets its ending, but keeps its slot until its function really ends, so that no
   limit on concurrency is exceeded.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

from dramatiq.middleware import Shutdown, TimeLimitExceeded

from paceq_worker.execution import steps
from paceq_worker.execution.attempt import Attempt

log = logging.getLogger("paceq.worker")

SETUP_TIMEOUT = 600.0  # The least seconds that a setup gets. A job of one second may need minutes to load its model.
_TICK = 0.1  # Seconds between looks.
_OWN_CLEAN_UP = 0.2  # Seconds for a job that was told to stop to end its programs in its own way.
_GRACE = 1.0  # Seconds for a job that was told to stop to end.

Progress = dict[str, tuple[float, float | None]]  # The done and total that jobs reported, by job id.


class Watchdog(threading.Thread):
    def __init__(self, host: steps.Host, on_progress: Callable[[], None]) -> None:
        super().__init__(name="paceq-watchdog", daemon=True)
        self.on_stuck: Callable[[], None] = lambda: None  # It is called after a job has been abandoned.
        self.abandoned: WeakSet[Attempt] = WeakSet()  # Those that it has abandoned. Some may have stopped since.
        self._host = host
        self._on_progress = on_progress  # It is called when `take_progress` has something.
        self._busy = threading.Event()  # It is set when there may be attempts to look at.
        self._stopped = False
        self._ending: WeakSet[threading.Thread] = WeakSet()  # Each of these is ending the programs of a job.
        self._lock = threading.Lock()  # It guards `_ending`.
        self._progress: Progress = {}
        self._blocker: object = None  # The task that this look found to be blocking the loop, if any.

    def wake(self) -> None:
        if not self._busy.is_set():
            self._busy.set()

    def stop(self) -> None:
        """Stop watching, and end the programs of stopped jobs now, since the process may be about to exit."""
        self._stopped = True
        self._busy.set()
        for attempt in [*self._host.active, *self.abandoned]:
            if attempt.runs:
                self._end_programs(attempt)
        with self._lock:
            ending = list(self._ending)
        for thread in ending:
            thread.join(2 * _GRACE)

    def take_progress(self) -> Progress | None:
        """Return what jobs have reported since the last call. It pops entry by entry, as more may be arriving."""
        if not self._progress:
            return None
        return dict(self._progress.popitem() for _ in range(len(self._progress)))

    def run(self) -> None:
        while self._busy.wait() and not self._stopped:
            self._busy.clear()
            time.sleep(_TICK)
            now, self._blocker = time.monotonic(), None
            for attempt in list(self._host.active):
                self.wake()
                try:
                    self._look_at(attempt, now)
                except Exception:  # Every other job's timeout depends on this thread.
                    log.exception("Job %s could not be watched.", attempt.id)
            if self._progress:
                self._on_progress()

    def _look_at(self, attempt: Attempt, now: float) -> None:
        if attempt.progress and not attempt.plan.header:
            self._progress[attempt.entry.id], attempt.progress = attempt.progress, None
        if not attempt.inside:
            return
        overdue = _is_overdue(attempt, now)
        if not attempt.stopping:
            if overdue:
                attempt.interrupt(TimeLimitExceeded)
            return
        if attempt.stopping is Shutdown and attempt.plan.stops_at_shutdown and not overdue:
            return  # A job that asked to hear of a shutdown has the whole of the shutdown's time to clean up.
        if now > attempt.stopping_since + _OWN_CLEAN_UP:
            self._end_programs(attempt)
        if now > attempt.stopping_since + _GRACE:
            self.abandon(attempt)

    def _end_programs(self, attempt: Attempt) -> None:
        with self._lock:
            if attempt.offspring and (thread := attempt.offspring.end_doomed()):
                self._ending.add(thread)

    def abandon(self, attempt: Attempt) -> None:
        """Give a job that ignores its interrupt its ending now, unless it has just ended by itself."""
        task, variables = attempt.inside, attempt.variables
        if not (task and variables is not None and self._host.active.pop(attempt, False)):
            return
        self.abandoned.add(attempt)
        if attempt.stopping is TimeLimitExceeded and isinstance(task, asyncio.Task) and self._is_held_up(task):
            attempt.stopping = Shutdown  # Another job is to blame, so this one goes back with no attempt used.
        steps.abandon(attempt, self._host, variables)
        self.on_stuck()

    def _is_held_up(self, task: asyncio.Task[None]) -> bool:
        """Whether another task blocks the loop. It must be seen running twice, or it may just be taking its turn."""
        other = asyncio.current_task(task.get_loop())
        if other in (None, task):
            return False
        if other is not self._blocker:
            time.sleep(0.01)
            self._blocker = other if asyncio.current_task(task.get_loop()) is other else None
        return other is self._blocker


def _is_overdue(attempt: Attempt, now: float) -> bool:
    state, timeout = attempt.state, attempt.plan.timeout
    if state == "setting up":
        return now > attempt.setup_since + max(timeout, SETUP_TIMEOUT)
    return state == "running" and now > attempt.started + timeout
