"""The thread that watches running jobs: their timeouts, those that will not stop, and their progress."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from weakref import WeakSet

from dramatiq.middleware import Shutdown, TimeLimitExceeded

from paceq.store.lease import Lease
from paceq_worker.execution.attempt import Attempt
from paceq_worker.execution.runner import Runner

log = logging.getLogger("paceq.worker")

SETUP_TIMEOUT = 600.0  # at least: jobs that take a second may need minutes to load their model
_TICK = 0.1
_HEAD_START = 0.2  # for a job that was told to stop to end its programs in its own way
_GRACE = 1.0  # for a job that was told to stop to clean up

Progress = dict[str, tuple[float, float | None]]


class Watchdog(threading.Thread):
    def __init__(self, runner: Runner, lease: Lease) -> None:
        super().__init__(name="paceq-watchdog", daemon=True)
        self.on_stuck: Callable[[], None] = lambda: None  # only the end of the process will stop some job
        self.abandoned: WeakSet[Attempt] = WeakSet()
        self._runner, self._lease = runner, lease
        self._busy = threading.Event()
        self._stopped = False
        self._ending: WeakSet[threading.Thread] = WeakSet()  # each is ending the programs of a job
        self._lock = threading.Lock()
        self._progress: Progress = {}
        self._blocker: object = None  # the task found to be blocking the loop, in this round

    def wake(self) -> None:
        if not self._busy.is_set():
            self._busy.set()

    def stop(self) -> None:
        self._stopped = True
        self._busy.set()
        for attempt in [*self._runner.active, *self.abandoned]:
            if attempt.runs:
                self._end_programs(attempt)
        with self._lock:
            ending = list(self._ending)
        for thread in ending:  # the process may be about to exit
            thread.join(2 * _GRACE)

    def take_progress(self) -> Progress | None:
        if not self._progress:
            return None
        return dict(self._progress.popitem() for _ in range(len(self._progress)))

    def run(self) -> None:
        while self._busy.wait() and not self._stopped:
            self._busy.clear()
            time.sleep(_TICK)
            now, self._blocker = time.monotonic(), None
            for attempt in list(self._runner.active):
                self.wake()
                try:
                    self._look_at(attempt, now)
                except Exception:  # every other job's timeout depends on this thread
                    log.exception("Job %s could not be watched.", attempt.id)
            if self._progress:
                self._lease.post(None)

    def _look_at(self, attempt: Attempt, now: float) -> None:
        if attempt.progress and not attempt.plan.header:
            self._progress[attempt.entry.id], attempt.progress = attempt.progress, None
        if not attempt.inside:
            return
        overdue = attempt.started and now > attempt.started + attempt.plan.timeout
        if since := attempt.setup_since:
            overdue = now > since + max(attempt.plan.timeout, SETUP_TIMEOUT)
        if attempt.stopping:
            # A job that asked to hear of a shutdown has the whole of the shutdown's time to clean up.
            patient = attempt.stopping is Shutdown and attempt.plan.stops_at_shutdown and not overdue
            if now > attempt.stopping_since + _HEAD_START and not patient:
                self._end_programs(attempt)
            if now > attempt.stopping_since + _GRACE and not patient:
                self.abandon(attempt)
        elif overdue:
            self._runner.interrupt(attempt, TimeLimitExceeded)

    def _end_programs(self, attempt: Attempt) -> None:
        with self._lock:
            if attempt.offspring and (thread := attempt.offspring.end_doomed()):
                self._ending.add(thread)

    def abandon(self, attempt: Attempt) -> None:
        """Give a job that ignores its interrupt its outcome now. It keeps its slot until it stops."""
        task, variables = attempt.inside, attempt.variables
        if not (task and variables is not None and self._runner.active.pop(attempt, False)):
            return
        attempt.abandoned = True
        self.abandoned.add(attempt)
        if attempt.stopping is TimeLimitExceeded and isinstance(task, asyncio.Task) and self._is_held_up(task):
            attempt.stopping = Shutdown  # so it is not to blame
        assert attempt.stopping
        # A copy, because the job is still inside the context itself.
        variables.copy().run(self._runner.decide, attempt, None, attempt.stopping())
        self.on_stuck()

    def _is_held_up(self, task: asyncio.Task[None]) -> bool:
        """Whether another task blocks the loop: one that still runs a moment later, and so is not just passing."""
        other = asyncio.current_task(task.get_loop())
        if other in (None, task):
            return False
        if other is not self._blocker:
            time.sleep(0.01)
            self._blocker = other if asyncio.current_task(task.get_loop()) is other else None
        return other is self._blocker
