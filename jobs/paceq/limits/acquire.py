"""`Limit.acquire`: code that is not a job waits in the same lanes as jobs do, with a ticket that only its own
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

from paceq.context import INTERRUPTIBLE, running
from paceq.errors import InvalidInput, PaceqError
from paceq.forks import per_process
from paceq.limits.limit import Limit, check_cost
from paceq.store import PAGE, Store, pack
from paceq.store.lease import RENEWAL, Claim, Lease, describe
from paceq.store.outgoing import Outgoing
from paceq.store.records import Ended, Entry, Report, Result, Route, Send, Tickets
from paceq.store.waits import Wait

held: ContextVar[dict[str, Acquisition]] = ContextVar("paceq.held", default={})  # noqa: B039 (never changed in place)

# Told of each lease, and whether it is open, so that a supervisor can keep and release it.
on_lease: list[Callable[[Store, str, bool], None]] = []

_DONE = pack(Result("succeeded", 1))
_EVENTS_PER_EXCHANGE = 250  # so that no exchange holds Redis for long
_FIRST = -1e9  # a priority: a job that waits here already holds a slot


@dataclass(eq=False)
class _Ticket:
    send: Send
    entry: Entry
    granted: Future[None] = field(default_factory=Future)
    claim: Claim | None = None
    place: int = 0
    used: bool = False
    true_cost: float | None = None


class _Desk:
    """A process's tickets for one store. All that happens to them goes to the store inside its lease's exchanges.

    Callers post ("ask" | "again" | "leave", ticket) to the lease, and the desk adds ("dropped", ticket). Each exchange
    takes a bounded number of these, so no crowd of callers can make the lease late.
    """

    def __init__(self, store: Store) -> None:
        self.store, self.queue = store, f"acquire:{secrets.token_hex(8)}"
        self._events: deque[tuple[str, _Ticket]] = deque()
        self._waiting: dict[str, _Ticket] = {}
        # The store does not announce that it has ended a ticket, so the desk asks about all of them now and then.
        self._to_check: list[str] = []
        self._check_after = 0.0
        info = describe(0, [self.queue], ["acquire"], [])
        info.private = True
        self.lease = Lease(store, info, self)
        self.lease.start()
        for tell in on_lease:
            tell(store, self.lease.id, True)

    def outgoing(self, events: list[tuple[str, _Ticket]]) -> Outgoing:
        outgoing, tickets = Outgoing(on_ended=self._on_ended), Tickets()
        asked: dict[str, _Ticket] = {}
        self._events += events
        for _ in range(min(len(self._events), _EVENTS_PER_EXCHANGE)):
            event, ticket = self._events.popleft()
            id = ticket.entry.id
            if event in ("again", "leave"):
                self._give_back(ticket, event == "leave", outgoing)
            if event in ("ask", "again"):
                self._waiting[id] = ticket
            if event in ("ask", "dropped") and id in self._waiting:
                asked[id] = ticket
            if event == "leave" and id in self._waiting:
                del self._waiting[id]
                asked.pop(id, None)
                tickets.withdrawn.append(id)
        tickets.asked = [ticket.send for ticket in asked.values()]
        tickets.watched = list(dict.fromkeys([*asked, *self._next_to_check()]))
        outgoing.blobs += [pack(ticket.entry) for ticket in asked.values()]
        outgoing.tickets, outgoing.free = tickets, len(self._waiting)
        if self._events or self._to_check:
            self.lease.post(None)
        return outgoing

    def _give_back(self, ticket: _Ticket, for_good: bool, outgoing: Outgoing) -> None:
        """Free the ticket's slot, if it has one. Unless that is `for_good`, it goes back to the front of the line."""
        claim, ticket.claim = ticket.claim, None
        if not claim or claim.term != self.lease.term:
            return
        report = Report(claim.grant.lane, [ticket.entry.id], "returned", permit=claim.permit(ticket.place))
        report.unused = not ticket.used
        if for_good:
            report.verdict, report.keep, report.blobs = "succeeded", 0, 1
            outgoing.blobs.append(_DONE)
        if ticket.true_cost is not None:
            report.settled = {ticket.send.route.limits[0].name: ticket.true_cost}
        outgoing.reports.append(report)

    def _next_to_check(self) -> list[str]:
        if not self._to_check and time.monotonic() > self._check_after:
            self._to_check, self._check_after = list(self._waiting), time.monotonic() + RENEWAL
        ids, self._to_check = self._to_check[:PAGE], self._to_check[PAGE:]
        return [id for id in ids if id in self._waiting]

    def _on_ended(self, ended: list[Ended]) -> None:
        for each in ended:
            if not (ticket := self._waiting.get(each.id)):  # The desk was closed meanwhile.
                continue
            if each.error:
                # To a caller, a service that was given up on is one more limit that did not admit it.
                kind = TimeoutError if each.error.type == "Throttled" else InvalidInput
                self._refuse(ticket, kind(each.error.message))
            else:
                self.lease.post(("dropped", ticket))

    def _refuse(self, ticket: _Ticket, error: Exception) -> None:
        if self._waiting.pop(ticket.entry.id, None):
            ticket.granted.set_exception(error)

    def incoming(self, claims: list[Claim], cancels: list[str]) -> None:
        for claim in claims:
            for place, entry in enumerate(claim.entries):
                ticket = self._waiting.pop(entry.id, None)
                if ticket is None:  # It is left over from a lease that the store gave up.
                    ticket = _Ticket(Send(claim.route), entry)
                    self.lease.post(("leave", ticket))
                ticket.claim, ticket.place = claim, place
                ticket.granted.set_result(None)

    def lose(self) -> None:
        self._to_check, self._check_after = [], 0

    def close(self) -> None:
        self.lease.stop()
        self.lease.release()
        for tell in on_lease:
            tell(self.store, self.lease.id, False)
        for ticket in list(self._waiting.values()):
            self._refuse(ticket, PaceqError("the broker was closed while this caller waited for a limit"))


_desks = per_process(dict[Store, _Desk])
_lock = per_process(lambda: threading.Lock())


def _desk_of(store: Store) -> _Desk:
    with _lock():
        desks = _desks()
        if store not in desks:
            desks[store] = _Desk(store)
        return desks[store]


@atexit.register
def close_desks(store: Store | None = None) -> None:
    for each in [store] if store else list(_desks()):
        if desk := _desks().pop(each, None):
            desk.close()


class Acquisition:
    """One use of a limit, as a sync or async context manager. The slot is held until the block ends."""

    def __init__(self, limit: Limit, timeout: float | None, key: str | None, cost: float) -> None:
        self._limit, self._timeout, self._key, self._cost = limit, timeout, key, cost
        self._store = limit.broker.store
        self._in_use = threading.Lock()

    def settle(self, cost: float) -> None:
        """Replace the estimated cost by the true one."""
        self._ticket.true_cost = check_cost(cost, self._limit.name)

    def __enter__(self) -> Self:
        self._prepare(_desk_of(self._store))
        try:
            self._desk.lease.post(("ask", self._ticket))
            with self._as_wait():
                while not self._ticket.used:
                    while not self._ticket.granted.done() and (left := self._time_left()) != 0:
                        step = min(left or INTERRUPTIBLE, INTERRUPTIBLE) if running.get() else left
                        wait([self._ticket.granted], step)
                    time.sleep(self._until_permit())
                    self._start()
        except BaseException:
            self._leave()
            raise
        return self

    async def __aenter__(self) -> Self:
        self._prepare(_desks().get(self._store) or await asyncio.to_thread(_desk_of, self._store))
        try:
            self._desk.lease.post(("ask", self._ticket))
            with self._as_wait():
                while not self._ticket.used:
                    granted = asyncio.wrap_future(self._ticket.granted)
                    granted.add_done_callback(lambda done: done.exception())  # it is raised from the ticket instead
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
        self._desk.lease.post(("leave", self._ticket))
        self._in_use.release()

    def _prepare(self, desk: _Desk) -> None:
        if not self._in_use.acquire(blocking=False):
            raise InvalidInput(f"this use of limit {self._limit.name!r} has not ended; call acquire() for each `with`")
        job = running.get()
        spec = msgspec.structs.replace(self._limit.spec, keyed=self._key is not None, weighted=self._cost != 1)
        spec.slotless = job is not None and job.holds(spec.name, self._key)
        route = Route(desk.queue, "acquire", _FIRST if job else 0, 60, [spec])
        entry = Entry(secrets.token_hex(12), 0, 0, time.time(), 0, [self._cost] if spec.weighted else [], b"")
        self._desk, self._ticket = desk, _Ticket(Send(route, None if self._key is None else [self._key]), entry)
        # Even a limit that is free takes a round trip to say so.
        self._deadline = None if self._timeout is None else time.monotonic() + max(self._timeout, 0.1)

    def _as_wait(self) -> Wait:
        """Shows that a job is held up here, so that a holder of the limit which waits for that job can be refused."""
        return Wait(self._store, "outcome", self._ticket.entry.id)

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(0, self._deadline - time.monotonic())

    def _until_permit(self) -> float:
        ticket = self._ticket
        if not ticket.granted.done():
            raise TimeoutError(f"limit {self._limit.name!r} did not admit the caller within {self._timeout} s")
        ticket.granted.result()
        assert ticket.claim
        return max(0, ticket.claim.window(ticket.place)[0] - time.monotonic())

    def _start(self) -> None:
        ticket, now = self._ticket, time.monotonic()
        assert ticket.claim
        earliest, latest = ticket.claim.window(ticket.place)
        if earliest:
            self._desk.lease.lags.append(now - earliest + ticket.claim.received - ticket.claim.sent)
        if now <= latest:
            ticket.used = True
            self._outer = held.get()
            held.set({**self._outer, self._limit.name: self})
        else:
            ticket.granted = Future()
            self._desk.lease.post(("again", ticket))
