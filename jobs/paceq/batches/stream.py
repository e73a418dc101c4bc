"""A batch that is fed and collected at once, with only a window of it in memory anywhere."""

import contextvars
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from itertools import islice
from typing import Any, Self

from dramatiq import Actor

from paceq.batches.feed import BatchOptions, Feed
from paceq.batches.inputs import check_items, explain, is_tied_to_caller
from paceq.context import refuse_to_wait_in_job
from paceq.errors import JobFailed, NotFound, PaceqError, StoreError
from paceq.results import outcome_of, value_of
from paceq.store import PAGE
from paceq.store.connection.patience import FOREVER
from paceq.store.records import Finished, Progress
from paceq.units import parse_count

WINDOW = 10_000
ORPHANED = 60  # how long a `map` outlives its client
_PAGE_BYTES = 4 << 20


def let_gather(just_read: int, outstanding: int) -> None:
    """While the workers have plenty to do, let outcomes gather, or a collector would make a call for each of theirs."""
    if 0 < just_read < PAGE // 2 and outstanding > max(100, 4 * just_read):
        time.sleep(0.01)


class Stream:
    """Reads `items` (each with its index) into a streamed `feed`, at most `window` ahead of what was `release`d.

    Once the batch is stopped, by a cancel or by failures, no more input is read unless `read_on` is set, in which
    case every further item comes back cancelled. Leaving the `with` block leaves the batch in the store.

    The input has a thread of its own, so that a slow one holds back no outcome. If it is `tied`, `take` reads it.
    """

    patience = FOREVER

    def __init__(
        self, feed: Feed, items: Iterable[tuple[int, Any]], window: int, read_on: bool = False, tied: bool = False
    ) -> None:
        self.feed = feed
        self.window = parse_count(window, "window")
        self.read = self.released = 0
        self.read_all = False
        self.progress: Progress | None = None
        self._items, self._read_on, self.tied = self._admitted(items), read_on, tied
        self._pending: set[int] = set()
        self._taken: list[str] = []
        self._page = 16
        self._reading = True
        self._input_error: BaseException | None = None
        self._room = threading.Event()

    def __enter__(self) -> Self:
        self.feed.tied = self.tied
        self.feed.open()
        if not self.tied:
            context = contextvars.copy_context()  # where Flask, for one, keeps the application
            threading.Thread(target=context.run, args=[self._read], name="paceq-input", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_reading()
        self.feed.stop()

    @property
    def done(self) -> bool:
        """Whether `take` has returned every outcome that there will be. Raises the input's error, if it had one."""
        done = not self._reading and not self._pending
        if done and self._input_error:
            raise self._input_error
        return done

    def take(self, timeout: float | None = None) -> list[Finished]:
        """Wait for outcomes, and return each once, in any order. The next call frees them in the store."""
        if self.tied and self._reading and not self.feed.waits_for_store:
            self._read(self.window - (self.read - self.released))
        if timeout != 0:
            let_gather(len(self._taken), len(self._pending))
        return self.feed.store.inbox.wait(self.feed.name, self._look, timeout) or []

    def release(self, count: int) -> None:
        """Move the window on, past so many outcomes that the caller no longer holds."""
        self.released += count
        self._room.set()

    def delete(self) -> None:
        """Drop the batch. If the store is away, the batch expires by itself."""
        with suppress(PaceqError):
            self.feed.store.control_batch("delete", self.feed.name)

    def _look(self, address: str) -> list[Finished] | None:
        stored, name = self.feed.stored, self.feed.name
        try:
            page, found = self.feed.store.take_outcomes(name, self._taken, self._page, address, self.patience)
            if page.progress.total < stored:
                raise NotFound
        except NotFound:
            raise StoreError(f"batch {name} was deleted, or the store lost it in a restart or failover") from None
        self.progress = page.progress
        if page.progress.stopped and not self._read_on:
            self._stop_reading()
        self._taken = [finished.entry.id for finished in found]
        if not found:
            if self.feed.error:
                raise self.feed.error
            return None if self._reading or self._pending else []

        size = max(finished.entry_size + len(finished.result.value or b"") for finished in found)
        self._page = max(1, min(PAGE, _PAGE_BYTES // size))
        # A store that went back in time can give an outcome twice.
        fresh = [finished for finished in found if int(finished.entry.id) in self._pending]
        self._pending.difference_update(map(int, self._taken))
        return fresh

    def _stop_reading(self) -> None:
        self._reading = False
        self._room.set()

    def _admit(self, index: int) -> bool:
        """Count an item as pending, unless reading has stopped. In this order, `done` cannot miss it."""
        self._pending.add(index)
        if not self._reading:
            self._pending.discard(index)
            self.feed.store.inbox.wake(self.feed.name)
            return False
        self.read += 1
        return True

    def _admitted(self, items: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        for pair in items:
            if not self._admit(pair[0]):
                return
            yield pair
            while self.read - self.released >= self.window and self._reading:
                self._room.wait()
                self._room.clear()
        self.read_all = True

    def _read(self, most: int | None = None) -> None:
        _stdin = sys.stdin  # kept alive: Python aborts if, at exit, it closes one on whose buffer this thread waits
        try:
            self.feed.extend(islice(self._items, most))
            if self._reading and not self.read_all:
                return
            self.feed.seal()
        except BaseException as error:
            if self.tied and not isinstance(error, Exception):
                raise
            self._input_error = explain(error)  # raised once the items before it have had their outcomes
        self._reading = False
        self.feed.store.inbox.wake(self.feed.name)


class InOrder:
    """Turns the outcomes of a stream, whose indexes count from 0, into what `map` and `amap` yield."""

    def __init__(self, stream: Stream, return_exceptions: bool) -> None:
        self._stream, self._return_exceptions = stream, return_exceptions
        self._early: dict[int, Finished] = {}
        self._failure: JobFailed | None = None

    def add(self, found: list[Finished]) -> Iterator[Any]:
        """Yield the values that are now next, and move the window past them."""
        stream, early = self._stream, self._early
        signature, index = stream.feed.policy.signature, stream.released
        early.update((int(finished.entry.id), finished) for finished in found)
        while finished := early.pop(index, None):
            index += 1
            if finished.result.error is None:
                yield value_of(finished.result, signature)
                continue
            self._failure = JobFailed(outcome_of(finished, signature))
            if not self._return_exceptions:
                raise self._failure
            yield self._failure
        stream.release(index - stream.released)

    def end(self) -> None:
        if not self._stream.read_all:
            # Ending quietly would pass for the end of the input.
            raise self._failure or PaceqError(f"batch {self._stream.feed.name} was cancelled")


def map_values(
    actor: Actor[Any, Any], items: Iterable[Any], window: int, return_exceptions: bool, options: BatchOptions
) -> Iterator[Any]:
    refuse_to_wait_in_job()
    check_items(items)
    feed = Feed(actor, options, streamed=True, keep=ORPHANED)
    stream = Stream(feed, enumerate(items), window, read_on=isinstance(items, Sized))
    return _values(stream, items, InOrder(stream, return_exceptions))


def _values(stream: Stream, items: object, order: InOrder) -> Iterator[Any]:
    stream.tied = is_tied_to_caller(items)  # only now: a transaction may have begun since the call of `map`
    # If the caller never closes this, it happens at exit, before the stream's threads are frozen with their locks.
    discard = weakref.finalize(stream, _discard, stream, os.getpid())
    try:
        stream.__enter__()
        while not stream.done:
            yield from order.add(stream.take())
    finally:
        discard()
    order.end()


def _discard(stream: Stream, owner: int) -> None:
    if os.getpid() == owner:  # a fork that ends leaves its parent's batch alone
        stream.__exit__()
        stream.delete()
