"""Keeps worker processes running: starts, replaces, reloads and stops them. It imports no code of the user's."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from math import inf
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from paceq_worker.supervisor.channel import Settings
from paceq_worker.supervisor.process import Address, Process

if TYPE_CHECKING:
    from paceq_worker.supervisor.lease_renewer import LeaseRenewer

__all__ = ["Settings", "Supervisor"]

log = logging.getLogger("paceq.worker")

_TICK = 0.25
_SETTLE = 0.2  # saving a file, or checking out a branch, asks for many reloads
_TRIES = 3  # failed starts in a row, after which only a daemon goes on


class Supervisor:
    """Its methods may be called from any thread, and `reload` and `request_stop` from a signal handler too."""

    def __init__(self, settings: Settings, on_sent: Callable[..., None] = lambda **_: None) -> None:
        self.settings = settings
        self._on_sent = on_sent  # It hears of the jobs that a run's processes queue.
        self.error: Exception | None = None  # why it stopped by itself
        self._children: list[Process] = []  # replaced, never changed, as other threads read it
        self._renewers: dict[Address, LeaseRenewer] = {}
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="paceq-supervisor", daemon=True)
        self._spawned, self._finished = threading.Event(), threading.Event()
        self._has_served = self._stopping = False
        self._reloads = 0
        self._forks: list[str] = []  # to start once this generation of processes is ready
        self._forked = False
        self._failures, self._last_failure = 0, ""
        self._spawn_at, self._reload_at, self._looked = 0.0, inf, time.monotonic()

    def start(self) -> None:
        """Start the processes, and return without waiting for them to boot."""
        self._thread.start()
        self._spawned.wait()

    def reload(self) -> None:
        """Start processes with the code as it is now. The old ones serve until those have booted."""
        self._tasks.put(lambda: setattr(self, "_reload_at", time.monotonic() + _SETTLE))

    def request_stop(self, timeout: float | None = None, *, kill: bool = False) -> None:
        self._tasks.put(partial(self._stop, self.settings.shutdown_timeout if timeout is None else timeout, kill))

    def stop(self, timeout: float | None = None) -> None:
        """Let running jobs finish for `timeout` seconds, or the shutdown timeout, then hand back the rest."""
        self.request_stop(timeout)
        self.wait()

    def kill(self) -> None:
        """Stop at once, and hand back every running job with no attempt used."""
        self.request_stop(kill=True)
        self.wait()

    def wait(self, timeout: float | None = None) -> bool:
        """Return whether every process is gone for good."""
        return self._thread.ident is None or self._finished.wait(timeout)

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children if not child.fork]

    @property
    def is_live(self) -> bool:
        return time.monotonic() - self._looked < 30

    @property
    def is_ready(self) -> bool:
        """Whether some process takes jobs, and its store answers."""
        serving = [child for child in self._children if child.serving and not child.frozen]
        renewers = [self._renewers.get(child.leases[child.lease]) for child in serving]
        return any(each and each.in_touch for each in renewers)

    # The rest runs on the supervisor's thread.

    def _run(self) -> None:
        try:
            while self._children or not self._stopping:
                if not self._stopping:
                    self._replenish()
                self._spawned.set()
                try:
                    task = self._tasks.get(timeout=_TICK)
                except Empty:
                    pass
                else:
                    task()
                if time.monotonic() >= self._looked + _TICK:
                    self._look()
        except Exception as error:
            self.error = error
            self._stop(0, kill=True)
        finally:
            for renewer in self._renewers.values():
                renewer.close(1.5)
            self._spawned.set()
            self._finished.set()

    def _stop(self, timeout: float, kill: bool = False) -> None:
        if not self._stopping and self._has_served and not kill:
            log.info("Stopping; running jobs have %g s to finish", timeout)
        self._stopping = True
        for child in self._children:
            if kill:
                child.kill("stopped")
            else:
                child.stop(timeout)

    def _look(self) -> None:
        self._looked = now = time.monotonic()
        for child in self._children:
            if child.is_overdue():
                log.warning("Killing process %d: a job holds the GIL past its timeout", child.pid)
                child.kill("overdue")
            elif now > child.kill_at:
                child.kill("stopped")
        if now > self._reload_at and not self._stopping:
            log.info("Reloading")
            self._reloads += 1
            self._reload_at, self._spawn_at, self._last_failure, self._forked = inf, 0, "", False
            for child in self._workers():
                child.outdated = True
                if not child.serving:
                    child.retire()

    def _workers(self, outdated: bool = False) -> list[Process]:
        return [each for each in self._children if not (each.fork or each.leaving) and each.outdated == outdated]

    def _replenish(self) -> None:
        wanted = self.settings.processes
        while len(self._workers()) < wanted and time.monotonic() >= self._spawn_at and not self._stopping:
            self._spawn()
        if sum(child.serving for child in self._workers()) < wanted:
            return
        # Two reloads in a row, of which the second failed, leave too many.
        for child in self._workers(outdated=True) + self._workers()[wanted:]:
            child.retire()
        if self.settings.daemon and not self._forked and not self._stopping:
            self._replace_forks()

    def _replace_forks(self) -> None:
        """One may listen on a port, so the old ones go before the new ones start."""
        if old := [child for child in self._children if child.fork]:
            for child in old:
                if not child.leaving:
                    child.stop(0)
        else:
            self._forked = True
            for fork in self._forks:
                self._spawn(fork)

    def _spawn(self, fork: str | None = None) -> None:
        try:
            child = Process(self.settings, lambda *message: self._tasks.put(partial(self._hear, *message)), fork)
        except OSError as error:
            self._fail(_error("PaceqError", f"cannot start a worker process: {error}"))
        else:
            self._children = [*self._children, child]

    def _hear(self, child: Process, word: str, details: dict[str, Any]) -> None:
        match word:
            case "lease":
                self._vouch(child, details["id"], tuple(details["store"] or ()) or self._reloads)
            case "lease ended":
                child.leases = {lease: store for lease, store in child.leases.items() if lease != details["id"]}
            case "ready":
                child.ready_at, self._has_served, self._forks = time.monotonic(), True, details["forks"]
            case "failed":
                child.failure = _error(**details)
            case "sent":
                self._on_sent(**details)
            case "leaving":
                child.leaving = True
            case "closing":
                child.leaving, child.cause = True, "stopped" if child.cause == "died" else child.cause
                child.kill_at = min(child.kill_at, time.monotonic() + self.settings.shutdown_timeout + 10)
            case "gone":
                self._bury(child)

    def _vouch(self, child: Process, lease: str, address: Address) -> None:
        from paceq_worker.supervisor.lease_renewer import LeaseRenewer

        def alive() -> list[str]:
            awake = [each for each in self._children if not each.frozen]
            return [held for each in awake for held, store in each.leases.items() if store == address]

        child.leases = {**child.leases, lease: address}
        if address not in self._renewers:
            self._renewers[address] = LeaseRenewer(address, self.settings, alive)
            self._renewers[address].start()

    def _bury(self, child: Process) -> None:
        self._children = [each for each in self._children if each is not child]
        for lease, address in reversed(child.leases.items()):  # its jobs last, as they may need what the others hold
            self._renewers[address].release(lease, child.cause if lease == child.lease else "stopped")
        in_use = {self._reloads, *(address for each in self._children for address in each.leases.values())}
        for address in self._renewers.keys() - in_use:
            if isinstance(address, int) and not self._stopping:  # a deputy with the code from before a reload
                self._renewers.pop(address).close(0)
        if child.has_worked or (child.ready_at and time.monotonic() > child.ready_at + 5):
            self._failures, self._last_failure, self._spawn_at = 0, "", 0
        if child.leaving and (child.cause != "died" or not child.ready_at):
            return
        if child.fork:
            log.warning("The middleware's process %s %s", child.fork, child.failure or child.ending)
        elif not child.ready_at:
            self._fail(child.failure or _error("InvalidInput", f"a worker process {child.ending} as it started"))
        else:
            log.warning("Worker process %d %s; its jobs go back to the queue", child.pid, child.ending)
            if not child.has_worked:
                self._back_off(30)

    def _fail(self, error: Exception) -> None:
        """A process could not boot."""
        from paceq.errors import StoreError, StoreUnavailable

        is_outage = isinstance(error, StoreError)
        # A reload waits for a store that is away, which is no fault of the new code.
        if (old := self._workers(outdated=True)) and not isinstance(error, StoreUnavailable):
            log.error("The reload failed, so the old code goes on running:\n%s", error)
            self._forked = self._forked or any(child.fork and not child.leaving for child in self._children)
            for child in self._workers():
                child.retire()
            for child in old:
                child.outdated = False
        elif self._has_served and (self.settings.daemon or is_outage or self._failures < _TRIES):
            if str(error) != self._last_failure:
                log.error("A worker process cannot start; it will be tried again:\n%s", error)
            self._last_failure = str(error)
            self._back_off(2 if is_outage else 30)
        elif not self._stopping:
            self.error = error
            self._stop(self.settings.shutdown_timeout)

    def _back_off(self, longest: float) -> None:
        self._spawn_at = time.monotonic() + min(2 ** min(self._failures, 10) - 1, longest)
        self._failures += 1


def _error(kind: str, message: str) -> Exception:
    from paceq import errors
    from paceq_worker.targets import ImportFailed

    error: Exception = getattr(errors, kind, ImportFailed)(message)
    return error
