"""Keeps the leases of a supervisor's children, and releases them when a child exits.

A child renews its own lease with each exchange, but cannot while one of its jobs holds the GIL. The job would then be
given to another worker while it still runs. So the supervisor also renews the lease of every child that is alive. When
a child exits, the supervisor releases its leases, so that its jobs need not wait for them to expire.

There is one `LeaseRenewer` per store, on its own thread, so that an outage does not hold up the supervisor. It usually
connects by the URL that the child reported. If the user's code made the Redis client, there is no such URL. The renewer
then starts a *relay*: a child that imports that code, runs no jobs, and makes the calls for it.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from paceq.errors import StoreError
from paceq.store import Store
from paceq.store.constants import RENEWAL
from paceq.store.records import Cause
from paceq_worker.supervisor.channel import Settings
from paceq_worker.supervisor.messages import Done, Failed, Gone, Message, ReleaseLease, RenewLeases
from paceq_worker.supervisor.process import Address, Process

log = logging.getLogger("paceq.worker")


class LeaseRenewer(threading.Thread):
    """The thread that renews the leases that `alive` returns, and releases those given to `release`."""

    def __init__(self, address: Address, settings: Settings, alive: Callable[[], list[str]]) -> None:
        super().__init__(name="paceq-renewer", daemon=True)
        self._store = _Relay(settings) if isinstance(address, int) else Store(*address)
        self._alive = alive
        self._ended: deque[tuple[str, Cause]] = deque()  # The leases that are still to be released.
        self._wake = threading.Event()
        self._closing = False
        self._heard = time.monotonic()  # When the store last answered. It has just answered a child.

    @property
    def in_touch(self) -> bool:
        """Whether the store has answered lately."""
        return time.monotonic() - self._heard < 3 * RENEWAL

    def release(self, lease: str, cause: Cause) -> None:
        self._ended.append((lease, cause))
        self._wake.set()

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the last releases. A lease that cannot be released expires by itself."""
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
                    self._store.open("serve")  # This keeps a local store up while children come and go.
                # Renewals come first, so that a release that keeps failing costs no living child its lease.
                if leases := self._alive():
                    self._store.renew(leases)
                    self._heard = time.monotonic()
                while self._ended:
                    self._store.release(*self._ended[0])
                    self._ended.popleft()
            except (StoreError, OSError) as error:
                log.debug("%s", error)  # The children already warn of an outage.
            self._wake.wait(0 if closing else 0.2 if self._ended else RENEWAL)
        self._store.close()


class _Relay:
    """Acts as a `Store` that only the user's code can reach, by passing each call to a relay child."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process: Process | None = None
        self._replies: SimpleQueue[Message] = SimpleQueue()
        self._start_at = 0.0  # The monotonic time before which no new relay is started.

    def renew(self, leases: list[str]) -> None:
        self._ask(RenewLeases(leases))

    def release(self, lease: str, cause: Cause) -> None:
        self._ask(ReleaseLease(lease, cause))

    def close(self) -> None:
        if self._process:
            self._process.kill("stopped")

    def _ask(self, request: RenewLeases | ReleaseLease) -> None:
        """Send a request and wait for its answer, first starting a relay if there is none."""
        if not self._process and time.monotonic() > self._start_at:
            self._process = Process(self._settings, lambda _, reply: self._replies.put(reply), is_relay=True)
            # The code on disk may be broken, so a relay that never answers is not replaced at once.
            self._start_at = time.monotonic() + 30
        if self._process:
            self._process.channel.send(request)
        while self._process:
            match self._replies.get():
                case Gone():
                    log.warning("The process that keeps the leases %s", self._process.how_it_ended)
                    self._process = None
                case Failed(_, message):
                    log.error("The process that keeps the leases cannot start:\n%s", message)
                case Done(error):
                    self._start_at = 0
                    if error:
                        raise StoreError(error)
                    return
        raise StoreError("no process keeps the leases")
