"""paceq from asyncio. Calls go to the one sync store on a few threads; waiting takes neither thread nor connection."""

from __future__ import annotations

import asyncio
import contextvars
import math
import queue
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar, overload
from weakref import WeakKeyDictionary, WeakValueDictionary

from dramatiq import Message

from paceq.broker import Broker, Full, current_broker
from paceq.context import running
from paceq.errors import StoreUnavailable
from paceq.forks import per_process
from paceq.inspection.model import JobStatus
from paceq.inspection.single import status
from paceq.results import Awaited
from paceq.store import Store
from paceq.store.connection.patience import FOREVER, ONCE, Patience
from paceq.store.inbox import SLOW_LOOK
from paceq.store.waits import Wait

T = TypeVar("T")

THREADS = 8

_outages: WeakKeyDictionary[Store, tuple[float, str]] = WeakKeyDictionary()  # when each was last found away, and why
_lines: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


class _Pool:
    """The threads that make a process's calls to the store."""

    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []

    def hire(self) -> None:
        while len(self.threads) < THREADS:
            self.threads.append(thread := threading.Thread(target=self._serve, name="paceq-aio", daemon=True))
            thread.start()

    def _serve(self) -> None:
        while threading.current_thread() in self.threads:
            self.calls.get().run()


_pool = per_process(_Pool)


class _Call:
    """A function that uses `store`, and the `future` of its result. Make it on the loop; `start` it from anywhere.

    An executor would do, but its second future and its locks cost as much as the call to the store.
    """

    def __init__(self, store: Store, function: Callable[..., Any], *args: Any) -> None:
        self._store, self._function, self._args = store, function, args
        self._context = contextvars.copy_context()
        self.future = asyncio.get_running_loop().create_future()
        self._pool = _pool()
        self._pool.hire()

    def start(self) -> None:
        self._queued = time.monotonic()
        self._pool.calls.put(self)

    def run(self) -> None:
        value = error = None
        outage = _outages.get(self._store)
        if outage and outage[0] > self._queued:
            # Or each of a thousand callers would spend seconds, in turn, to learn the same thing.
            error = StoreUnavailable(outage[1])
        elif not self.future.cancelled():
            try:
                value = self._context.run(self._function, *self._args)
            except BaseException as raised:
                error = raised  # type: ignore[assignment]
                if isinstance(error, StoreUnavailable):
                    _outages[self._store] = time.monotonic(), str(error)
        with suppress(RuntimeError):  # the loop was closed with the caller still waiting
            self.future.get_loop().call_soon_threadsafe(self._settle, value, error)

    def _settle(self, value: Any, error: BaseException | None) -> None:
        if self.future.cancelled():
            return
        if error is None:
            self.future.set_result(value)
        else:  # a future refuses to carry StopIteration
            self.future.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)


def step_aside() -> None:
    """For a call that is about to wait long: another thread serves the rest, and this one ends with the call."""
    with suppress(ValueError):  # it has already
        _pool().threads.remove(threading.current_thread())
        _pool().hire()


async def call(store: Store, function: Callable[..., T], *args: Any) -> T:
    """Run a function that uses `store`, off the loop."""
    work = _Call(store, function, *args)
    work.start()
    value: T = await work.future
    return value


async def keep_trying(attempt: Callable[[], Awaitable[T]], patience: Patience) -> T:
    """Try again while the store is unavailable and `patience` lasts, with no thread held between tries."""
    began = time.monotonic()
    while True:
        try:
            return await attempt()
        except StoreUnavailable:
            if not patience.lasts(time.monotonic() - began):
                raise
        await asyncio.sleep(0.5)


async def wait(
    store: Store, topic: str, look: Callable[[str], T | None], timeout: float | None, patience: Patience = ONCE
) -> T | None:
    """As `Inbox.wait`. After the first look, it waits for a store that is away for as long as `patience` lasts."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + (math.inf if timeout is None else timeout)
    ready: list[_Call] = []  # the next look, which a wake-up starts without a trip through the loop
    missed = False

    def wake() -> None:
        nonlocal missed
        missed = True  # set first, and read below after the look is ready: one of the two sees the other
        with suppress(IndexError):
            work = ready.pop()
            missed = False
            work.start()

    with store.inbox.listen(topic, wake) as address:
        found = await call(store, look, address)
        while found is None and (left := deadline - loop.time()) > 0:
            ready.append(work := _Call(store, look, address))
            timer = loop.call_later(0 if missed else min(left, SLOW_LOOK), wake)
            try:
                found = await work.future
            except StoreUnavailable:
                if not patience.lasts() or loop.time() >= deadline:
                    raise
            finally:
                timer.cancel()
    return found


async def send(broker: Broker, make: Callable[[], tuple[Message[T], int | None]]) -> Message[T]:
    """Enqueue what `make` returns: a message and its delay."""
    store = broker.store
    full = await call(store, lambda: broker.offer(*make()))
    if not isinstance(full, Full):
        return full
    # Only the first in line asks the store, so that one free place does not cost a call for each who waits. Each job
    # has a line of its own, since one that stood behind others would not hear that it is deadlocked.
    loop = asyncio.get_running_loop()
    line = _lines.setdefault((loop, store, full.topic, running.get()), asyncio.Lock())
    began = loop.time()
    try:
        async with asyncio.timeout(full.timeout):
            await line.acquire()
    except TimeoutError:
        raise full.error from None
    try:
        # Not under that timeout: a send that was interrupted might be stored all the same.
        left = None if full.timeout is None else full.timeout - (loop.time() - began)
        with Wait(store, "room", full.topic) as waiting:
            if sent := await wait(store, full.topic, waiting.guard(full.look), left):
                return sent
    finally:
        line.release()
    raise full.error


@overload
async def aresult(id: Message[T], timeout: float | str | None = None, *, broker: Broker | None = None) -> T: ...
@overload
async def aresult(id: str, timeout: float | str | None = None, *, broker: Broker | None = None) -> Any: ...
async def aresult(id: str | Message[Any], timeout: float | str | None = None, *, broker: Broker | None = None) -> Any:
    """`paceq.result` for asyncio. Cancelling the wait leaves the job alone.

    >>> message = await lookup.asend("Kyiv")
    >>> point = await paceq.aresult(message.message_id, timeout=10)
    """
    awaited = Awaited(id, timeout, broker or current_broker())
    store = awaited.broker.store
    with Wait(store, "outcome", awaited.id) as waiting:
        return awaited.value(await wait(store, awaited.id, waiting.guard(awaited.look), awaited.timeout, FOREVER))


async def astatus(id: str, broker: Broker | None = None) -> JobStatus:
    """`paceq.status` for asyncio."""
    broker = broker or current_broker()
    return await call(broker.store, status, id, broker)
