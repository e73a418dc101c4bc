"""A process's lease on jobs and slots, and the thread that keeps it by exchanges with the store."""

import atexit
import logging
import os
import queue
import secrets
import socket
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec

from paceq.errors import EncodeError, StoreError
from paceq.forks import stop_in_fork
from paceq.store import PAGE, Store
from paceq.store.connection.patience import BRIEF, Patience
from paceq.store.constants import LEASE_TERM, RENEWAL
from paceq.store.outgoing import Outgoing
from paceq.store.records import Entry, Grant, Header, LimitSpec, Permit, Route, WorkerInfo

log = logging.getLogger("paceq.worker")

_WARN_EVERY = 60.0  # seconds, while the store is full
# A job starts within this many seconds of its claim, while its lease is surely live, or goes back.
_FRESH = LEASE_TERM / 2


@dataclass(slots=True)
class Claim:
    """Jobs of one lane that one exchange took. `time` is the store's; `sent` and `received` are monotonic."""

    grant: Grant
    route: Route
    header: Header | None
    entries: list[Entry]
    term: int
    time: float
    sent: float
    received: float

    def window(self, place: int) -> tuple[float, float]:
        """Between which monotonic times a job may start.

        The store's moment lies between `sent` and `received`, so these bounds hold whichever it was.
        """
        if self.grant.starts is None:
            return 0, self.sent + _FRESH
        offset = self.grant.starts[place]
        return self.received + offset, self.sent + offset + min(self.grant.allowance, _FRESH)

    def permit(self, place: int) -> Permit:
        return Permit(self.time + (self.grant.starts[place] if self.grant.starts else 0), self.grant.allowance)


class Holder(Protocol):
    """Who runs what a lease claims. The lease's thread makes every call."""

    def outgoing(self, events: list[Any]) -> Outgoing:
        """Turn what was given to `Lease.post` into reports, leaving out jobs of an earlier `Lease.term`."""

    def incoming(self, claims: list[Claim], cancels: list[str]) -> None: ...

    def lose(self) -> None:
        """The store gave this lease's jobs to others. A new term begins."""


def describe(slots: int, queues: list[str], actors: list[str], limits: list[LimitSpec]) -> WorkerInfo:
    return WorkerInfo(socket.gethostname(), os.getpid(), slots, queues, actors, limits)


class Lease:
    def __init__(self, store: Store, info: WorkerInfo, holder: Holder, id: str | None = None) -> None:
        self.id = id or secrets.token_hex(8)
        self.term = 0
        self.lags: deque[float] = deque(maxlen=15)  # from a permit's time to its job's start; holders add to it
        self._store, self._info, self._holder = store, info, holder
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.post = self._events.put  # any thread may; None only asks for an exchange
        self._number = 0
        self._told: WorkerInfo | None = None  # what the store knows of this lease; None until it is open
        self._pid = os.getpid()
        self._patience = Patience()  # It has no end until `stop` gives it one.
        self._round_trips: deque[float] = deque([0], maxlen=15)
        self._headers: dict[str, Header] = {}
        self._cancels: list[str] = []  # heard of, but not yet passed on to the holder
        self._warn_after = 0.0
        self._listening = ExitStack()
        self._thread = threading.Thread(target=self._keep, name="paceq-lease", daemon=True)

    def start(self) -> None:
        """Open the lease, or raise `StoreError`."""
        self._address = self._listening.enter_context(self._store.inbox.listen(self.id, lambda: self.post(None)))
        try:
            self._exchange(Outgoing(), BRIEF)
        except BaseException:
            self._listening.close()
            raise
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the one that holds the lease."""
        return self._pid != os.getpid()

    def update(self, info: WorkerInfo) -> None:
        self._info = info
        self.post(None)

    def stop(self, timeout: float = 5) -> None:
        """Commit what was posted, trying for `timeout` seconds. The lease stays until `release` or its expiry."""
        self._patience.deadline = time.monotonic() + timeout
        self.post(None)
        self._thread.join(timeout + 1)
        self._listening.close()

    def release(self) -> None:
        """Give back every job and slot, with no attempt used. Nothing must still run under them."""
        if not self.is_inherited:
            with suppress(StoreError):  # then it expires
                self._store.release(self.id, "stopped")

    def release_after(self, in_use: Callable[[], bool]) -> None:
        """After `stop`: keep the slots, in the background, while they are `in_use` and this process lives."""

        def hold() -> None:
            renewed = time.monotonic()
            while in_use():
                time.sleep(0.05)
                if time.monotonic() > renewed + RENEWAL:
                    renewed = time.monotonic()
                    with suppress(StoreError):
                        self._store.renew([self.id])
            self.release()
            atexit.unregister(self.release)

        atexit.register(self.release)
        threading.Thread(target=hold, name="paceq-lease", daemon=True).start()

    def _keep(self) -> None:
        wait, events, last = 0.0, self._events, False
        while not last:
            try:
                posted = [events.get(timeout=wait)]
            except queue.Empty:
                posted = []
            stop_in_fork(self._pid)
            last = self._patience.deadline != float("inf")
            posted += [events.get() for _ in range(events.qsize())]
            try:
                outgoing = self._holder.outgoing([event for event in posted if event is not None])
                if last:
                    outgoing.free = 0
                wait = self._commit(outgoing)
            except StoreError as error:
                log.error("%s; any job that this process still held will run again", error)
                return
            except Exception:
                # Ending here would strand the jobs, under a lease that a supervisor goes on renewing.
                log.exception("this process lost track of its jobs, and is giving them back")
                self._lose()
                time.sleep(RENEWAL)  # for them to stop
                with suppress(StoreError):
                    self._store.release(self.id, "died")
                self._number += 1  # if that failed, the gap has the same effect
                wait = 0

    def _lose(self) -> None:
        self._told = None
        self.term += 1
        self._holder.lose()

    def _commit(self, outgoing: Outgoing) -> float:
        """Make one exchange, or several if the server caps a request. Returns how long until the next is due."""
        parts, wait = [outgoing], 0.0
        while parts:
            part = parts.pop(0)
            try:
                wait = self._exchange(part, self._patience, more=bool(parts))
            except EncodeError as error:
                self._number -= 1  # The server never ran it.
                parts[:0] = part.smaller(error)
        return wait

    def _exchange(self, outgoing: Outgoing, patience: Patience, more: bool = False) -> float:
        """Returns how long until the next is due. With `more` parts to come, the holder hears nothing yet."""
        self._number += 1
        info = self._info
        arguments = {
            "lease": self.id,
            "number": self._number,
            "address": self._address,
            "worker": None if self._told else info,
            "update": info if self._told and self._told is not info else None,
            "reports": outgoing.reports,
            "progress": outgoing.progress,
            "requests": outgoing.requests,
            "free": min(outgoing.free, PAGE),
            "allowance": 1.5 * max(_median(self._round_trips), _median(self.lags)) + 0.005,
            "known_batches": list(self._headers),
        }
        sent = time.monotonic()  # of the first try: a repeat gets the permits of the first
        while True:
            try:
                reply, attached = self._store.exchange(arguments, outgoing.blobs, patience)
                break
            except StoreError as error:
                if patience is BRIEF or not patience.lasts():
                    raise
                log.error("%s; trying again", error)
                time.sleep(RENEWAL)
        received = time.monotonic()
        self._round_trips.append(received - sent)

        if reply.lost:
            log.warning("this process lost its lease, and the jobs that it held went to others; taking a new one")
            self._lose()
            return 0
        self._told = info
        self._cancels += reply.cancels
        if more:
            return 0
        if reply.held_back and received > self._warn_after:
            self._warn_after = received + _WARN_EVERY
            log.warning(
                "the store at %s is out of memory, so jobs wait for room; "
                "collect or delete finished batches, or raise maxmemory",
                self._store.location,
            )
        if outgoing.on_ended:
            outgoing.on_ended(reply.ended)
        for batch in reversed(reply.headers):
            self._headers[batch] = msgspec.msgpack.decode(attached.pop(), type=Header)  # type: ignore[arg-type]
        claims, taken = [], 0
        for grant in reply.grants:
            entries: Any = attached[taken : taken + grant.count]
            header = self._headers[grant.batch] if grant.batch else None
            claims.append(
                Claim(grant, reply.groups[grant.group], header, entries, self.term, reply.time, sent, received)
            )
            taken += grant.count
        while len(self._headers) > 16:
            del self._headers[next(iter(self._headers))]
        cancels, self._cancels = self._cancels, []
        self._holder.incoming(claims, cancels)
        if taken == PAGE:
            return 0
        return max(0, min(reply.look_again - (time.monotonic() - sent), RENEWAL))


def _median(samples: deque[float]) -> float:
    """Not the mean or the worst: an allowance that followed single stalls would waste the limit."""
    return statistics.median_low(samples.copy()) if samples else 0
