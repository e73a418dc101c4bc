"""`Limit.acquire`: code that is not a job waits in the same lanes as jobs do, with a request that only its own
process can claim. Its slot belongs to that process's lease, so it comes back if the process dies."""

from __future__ import annotations

import asyncio
import atexit
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from paceq.broker import on_close
from paceq.context import INTERRUPTIBLE, running
from paceq.errors import InvalidInput, PaceqError
from paceq.forks import per_process
from paceq.options.declared_limit import check_cost
from paceq.store import PAGE, Store, pack
from paceq.store.lease import RENEWAL, Claim, Lease, describe
from paceq.store.outgoing import Outgoing
from paceq.store.records import Ended, Entry, LimitSpec, Report, Requests, Result, Route, Send
from paceq.store.waits import Wait

held: ContextVar[dict[str, Acquisition]] = ContextVar("paceq.held", default={})  # noqa: B039 (never changed in place)

# Told of each lease, and whether it is open, so that a supervisor can keep and release it.
on_lease: list[Callable[[Store, str, bool], None]] = []

_DONE = pack(Result("succeeded", 1))
_EVENTS_PER_EXCHANGE = 250  # so that no exchange holds Redis for long
_FIRST = -1e9  # a priority: a job that waits here already holds a slot


@dataclass(eq=False)
class _Request:
    send: Send
    entry: Entry
    granted: Future[None] = field(default_factory=Future)
    claim: Claim | None = None
    place: int = 0
    used: bool = False
    true_cost: float | None = None


class _Acquirer:
    """A process's requests for one store. All that happens to them goes to the store inside its lease's exchanges.

    Callers post ("ask" | "again" | "leave", request) to the lease, and the acquirer adds ("dropped", request). Each
    exchange takes a bounded number of these, so no crowd of callers can make the lease late.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.queue = store, f"acquire:{secrets.token_hex(8)}"
        self._events: deque[tuple[str, _Request]] = deque()
        self._waiting: dict[str, _Request] = {}
        # The store does not announce that it has ended a request, so the acquirer asks about all of them now and then.
        self._to_check: list[str] = []
        self._check_after = 0.0
        info = describe(0, [self.queue], ["acquire"], [])
        info.private = True
        self.lease = Lease(store, info, self)
        self.lease.start()
        for tell in on_lease:
            tell(store, self.lease.id, True)

    def outgoing(self, events: list[tuple[str, _Request]]) -> Outgoing:
        outgoing, requests = Outgoing(on_ended=self._on_ended), Requests()
        asked: dict[str, _Request] = {}
        self._events += events
        for _ in range(min(len(self._events), _EVENTS_PER_EXCHANGE)):
            event, request = self._events.popleft()
            id = request.entry.id
            if event in ("again", "leave"):
                self._give_back(request, event == "leave", outgoing)
            if event in ("ask", "again"):
                self._waiting[id] = request
            if event in ("ask", "dropped") and id in self._waiting:
                asked[id] = request
            if event == "leave" and id in self._waiting:
                del self._waiting[id]
                asked.pop(id, None)
                requests.withdrawn.append(id)
        requests.asked = [request.send for request in asked.values()]
        requests.watched = list(dict.fromkeys([*asked, *self._next_to_check()]))
        outgoing.blobs += [pack(request.entry) for request in asked.values()]
        outgoing.requests, outgoing.free = requests, len(self._waiting)
        if self._events or self._to_check:
            self.lease.post(None)
        return outgoing

    def _give_back(self, request: _Request, for_good: bool, outgoing: Outgoing) -> None:
        """Free the request's slot, if it has one. Unless that is `for_good`, it goes back to the front of the line."""
        claim, request.claim = request.claim, None
        if not claim or claim.term != self.lease.term:
            return
        report = Report(claim.grant.lane, [request.entry.id], "returned", permit=claim.permit(request.place))
        report.unused = not request.used
        if for_good:
            report.ending, report.keep, report.blobs = "succeeded", 0, 1
            outgoing.blobs.append(_DONE)
        if request.true_cost is not None:
            report.settled = {request.send.route.limits[0].name: request.true_cost}
        outgoing.reports.append(report)

    def _next_to_check(self) -> list[str]:
        if not self._to_check and time.monotonic() > self._check_after:
            self._to_check, self._check_after = list(self._waiting), time.monotonic() + RENEWAL
        ids, self._to_check = self._to_check[:PAGE], self._to_check[PAGE:]
        return [id for id in ids if id in self._waiting]

    def _on_ended(self, ended: list[Ended]) -> None:
        for each in ended:
            if not (request := self._waiting.get(each.id)):  # The acquirer was closed meanwhile.
                continue
            if each.error:
                # To a caller, a service that was given up on is one more limit that did not admit it.
                kind = TimeoutError if each.error.type == "Throttled" else InvalidInput
                self._refuse(request, kind(each.error.message))
            else:
                self.lease.post(("dropped", request))

    def _refuse(self, request: _Request, error: Exception) -> None:
        if self._waiting.pop(request.entry.id, None):
            request.granted.set_exception(error)

    def incoming(self, claims: list[Claim], cancels: list[str]) -> None:
        for claim in claims:
            for place, entry in enumerate(claim.entries):
                request = self._waiting.pop(entry.id, None)
                if request is None:  # It is left over from a lease that the store gave up.
                    request = _Request(Send(claim.route), entry)
                    self.lease.post(("leave", request))
                request.claim, request.place = claim, place
                request.granted.set_result(None)

    def lose(self) -> None:
        self._to_check, self._check_after = [], 0

    def close(self) -> None:
        self.lease.stop()
        self.lease.release()
        for tell in on_lease:
            tell(self.store, self.lease.id, False)
        for request in list(self._waiting.values()):
            self._refuse(request, PaceqError("the broker was closed while this caller waited for a limit"))


_acquirers = per_process(dict[Store, _Acquirer])
_lock = per_process(lambda: threading.Lock())


def _acquirer_of(store: Store) -> _Acquirer:
    with _lock():
        acquirers = _acquirers()
        if store not in acquirers:
            acquirers[store] = _Acquirer(store)
        return acquirers[store]


@atexit.register
def close_acquirers(store: Store | None = None) -> None:
    for each in [store] if store else list(_acquirers()):
        if acquirer := _acquirers().pop(each, None):
            acquirer.close()


on_close.append(close_acquirers)


class Acquisition:
    """One use of a limit, as a sync or async context manager. The slot is held until the block ends."""

    def __init__(self, limit: LimitSpec, store: Store, timeout: float | None, key: str | None, cost: float) -> None:
        self._limit, self._timeout, self._key, self._cost = limit, timeout, key, cost
        self._store = store
        self._in_use = threading.Lock()

    def settle(self, cost: float) -> None:
        """Replace the estimated cost by the true one."""
        self._request.true_cost = check_cost(cost, self._limit.name)

    def __enter__(self) -> Self:
        self._prepare(_acquirer_of(self._store))
        try:
            self._acquirer.lease.post(("ask", self._request))
            with self._as_wait():
                while not self._request.used:
                    while not self._request.granted.done() and (left := self._time_left()) != 0:
                        step = min(left or INTERRUPTIBLE, INTERRUPTIBLE) if running.get() else left
                        wait([self._request.granted], step)
                    time.sleep(self._until_permit())
                    self._start()
        except BaseException:
            self._leave()
            raise
        return self

    async def __aenter__(self) -> Self:
        self._prepare(_acquirers().get(self._store) or await asyncio.to_thread(_acquirer_of, self._store))
        try:
            self._acquirer.lease.post(("ask", self._request))
            with self._as_wait():
                while not self._request.used:
                    granted = asyncio.wrap_future(self._request.granted)
                    granted.add_done_callback(lambda done: done.exception())  # it is raised from the request instead
                    await asyncio.wait([granted], timeout=self._time_left())
                    while (delay := self._until_permit()) > 0:  # the loop's timers may fire early
                        await asyncio.sleep(delay)
                    self._start()
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(self, *_: Any) -> None:
        self._leave()
        held.set(self._outer)

    async def __aexit__(self, *_: Any) -> None:
        self.__exit__()

    def _leave(self) -> None:
        self._acquirer.lease.post(("leave", self._request))
        self._in_use.release()

    def _prepare(self, acquirer: _Acquirer) -> None:
        if not self._in_use.acquire(blocking=False):
            raise InvalidInput(f"this use of limit {self._limit.name!r} has not ended; call acquire() for each `with`")
        job = running.get()
        spec = msgspec.structs.replace(self._limit, keyed=self._key is not None, weighted=self._cost != 1)
        spec.slotless = job is not None and job.holds(spec.name, self._key)
        route = Route(acquirer.queue, "acquire", _FIRST if job else 0, 60, [spec])
        entry = Entry(secrets.token_hex(12), 0, 0, time.time(), 0, [self._cost] if spec.weighted else [], b"")
        self._acquirer, self._request = (
            acquirer,
            _Request(Send(route, None if self._key is None else [self._key]), entry),
        )
        # Even a limit that is free takes a round trip to say so.
        self._deadline = None if self._timeout is None else time.monotonic() + max(self._timeout, 0.1)

    def _as_wait(self) -> Wait:
        """Shows that a job is held up here, so that a holder of the limit which waits for that job can be refused."""
        return Wait(self._store, "outcome", self._request.entry.id)

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def _until_permit(self) -> float:
        request = self._request
        if not request.granted.done():
            raise TimeoutError(f"limit {self._limit.name!r} did not admit the caller within {self._timeout} s")
        request.granted.result()
        assert request.claim
        return max(0, request.claim.window(request.place)[0] - time.monotonic())

    def _start(self) -> None:
        request, now = self._request, time.monotonic()
        assert request.claim
        earliest, latest = request.claim.window(request.place)
        if earliest:
            self._acquirer.lease.lags.append(now - earliest + request.claim.received - request.claim.sent)
        if now <= latest:
            request.used = True
            self._outer = held.get()
            held.set({**self._outer, self._limit.name: self})
        else:
            request.granted = Future()
            self._acquirer.lease.post(("again", request))
