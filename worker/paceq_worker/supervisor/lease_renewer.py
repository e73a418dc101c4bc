"""The supervisor's dealings with a store, on a thread of their own so that an outage holds up nothing else."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from paceq.errors import StoreError
from paceq.store import Store
from paceq.store.lease import RENEWAL
from paceq.store.records import Cause
from paceq_worker.supervisor.channel import DEPUTY, Settings
from paceq_worker.supervisor.process import Address, Process

log = logging.getLogger("paceq.worker")


class LeaseRenewer(threading.Thread):
    """Renews the leases that `alive` lists, whose holders cannot while a job holds the GIL, and releases others."""

    def __init__(self, address: Address, settings: Settings, alive: Callable[[], list[str]]) -> None:
        super().__init__(name="paceq-renewer", daemon=True)
        self._store = _Deputy(settings) if isinstance(address, int) else Store(*address)
        self._alive = alive
        self._ended: deque[tuple[str, Cause]] = deque()
        self._wake = threading.Event()
        self._closing = False
        self._heard = time.monotonic()  # a child has just been there

    @property
    def in_touch(self) -> bool:
        return time.monotonic() - self._heard < 3 * RENEWAL

    def release(self, lease: str, cause: Cause) -> None:
        self._ended.append((lease, cause))
        self._wake.set()

    def close(self, timeout: float) -> None:
        """Wait for the releases. What cannot be released expires."""
        self._closing = True
        self._wake.set()
        self.join(timeout)

    def run(self) -> None:
        closing = False
        while not closing:
            self._wake.clear()
            closing = self._closing
            try:
                if isinstance(self._store, Store):
                    self._store.open("serve")  # a local store stays up while children come and go
                # First, so that a release that keeps failing costs no living process its lease.
                if leases := self._alive():
                    self._store.renew(leases)
                    self._heard = time.monotonic()
                while self._ended:
                    self._store.release(*self._ended[0])
                    self._ended.popleft()
            except (StoreError, OSError) as error:
                log.debug("%s", error)  # the children report it
            self._wake.wait(0 if closing else 0.2 if self._ended else RENEWAL)
        self._store.close()


class _Deputy:
    """Stands for a store that only the user's code can reach, by way of a child that imports it and runs no job."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process: Process | None = None
        self._replies: SimpleQueue[tuple[str, dict[str, Any]]] = SimpleQueue()
        self._start_at = 0.0

    def renew(self, leases: list[str]) -> None:
        self._ask("renew", leases=leases)

    def release(self, lease: str, cause: Cause) -> None:
        self._ask("release", lease=lease, cause=cause)

    def close(self) -> None:
        if self._process:
            self._process.kill("stopped")

    def _ask(self, word: str, **details: Any) -> None:
        if not self._process and time.monotonic() > self._start_at:
            self._process = Process(self._settings, lambda _, *reply: self._replies.put(reply), DEPUTY)
            self._start_at = time.monotonic() + 30  # unless it answers: the code on disk may be broken
        if self._process:
            self._process.channel.send(word, **details)
        while self._process:
            answer, reply = self._replies.get()
            if answer == "gone":
                log.warning("The process that keeps the leases %s", self._process.ending)
                self._process = None
            elif answer == "failed":
                log.error("The process that keeps the leases cannot start:\n%s", reply["message"])
            elif answer == "done":
                self._start_at = 0
                if reply["error"]:
                    raise StoreError(reply["error"])
                return
        raise StoreError("no process keeps the leases")
