"""Batches from asyncio: tasks take the place of the threads that `Feed` and `Stream` would start."""

import asyncio
import contextvars
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Iterable,
    MappingView,
    Sized,
)
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeVar

from dramatiq import Actor, Message

from paceq.aio import call, keep_trying, step_aside, wait
from paceq.batches.feed import CHUNK_BYTES, HEARTBEAT, BatchOptions, Feed
from paceq.batches.handle import Batch, batch_of, note_what_runs
from paceq.batches.inputs import check_items, explain
from paceq.batches.stream import ORPHANED, InOrder, Stream
from paceq.context import refuse_to_wait_in_job
from paceq.errors import PaceqError
from paceq.store import PAGE
from paceq.store.connection.patience import BRIEF, FOREVER, ONCE, Patience

T = TypeVar("T")
Items = Iterable[Any] | AsyncIterable[Any]

_END = object()


class DrivenFeed(Feed):
    """A feed with no thread: `extend` only encodes, and its owner calls `flush`."""

    def open(self) -> None:
        self._opened = self.store.open_batch(self._batch, self._blobs)

    @property
    def full(self) -> bool:
        return len(self._buffer) >= PAGE or self._buffered_bytes - self._sent_bytes > CHUNK_BYTES

    def _tell(self, news: str) -> None:
        self.flush(news)

    def _wait_for_room(self) -> None:
        pass

    def _patience(self) -> Patience:
        return Patience(unless=self._is_stopped) if self._batch.streamed else BRIEF

    def _is_stopped(self) -> bool:
        """A chunk whose reply was lost must be sent again just as it was, so its thread waits for the store."""
        step_aside()
        return self._stopped


async def _each(items: Items) -> AsyncGenerator[Any]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    elif isinstance(items, list | tuple | range | set | frozenset | dict | MappingView):
        for item in items:
            yield item
    else:
        # It may block, and may need always the same thread, as a database cursor does.
        thread = ThreadPoolExecutor(1, "paceq-input")
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()
        try:
            iterator = await loop.run_in_executor(thread, context.run, partial(iter, items))
            step = partial(next, iterator, _END)
            while (item := await loop.run_in_executor(thread, context.run, step)) is not _END:
                yield item
        finally:
            thread.shutdown(wait=False)


async def _fill(feed: DrivenFeed, items: AsyncGenerator[Any], patience: Patience = ONCE) -> BaseException | None:
    """Store items as they come, and seal the batch. Returns the input's error, if that ended it instead."""
    work, room = asyncio.Event(), asyncio.Event()

    async def read() -> None:
        index = 0
        async with aclosing(items):
            async for item in items:
                feed.extend([(index, item)])
                index += 1
                work.set()
                while feed.full:
                    room.clear()
                    await room.wait()

    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: work.set())
    try:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT):
                    await work.wait()
            work.clear()
            ended = reader.done()
            error = reader.exception() if ended else None
            flush = partial(call, feed.store, feed.flush, "sealed" if ended and not error else "alive")
            await keep_trying(flush, patience)
            if ended:
                return error and explain(error)
            room.set()
    finally:
        reader.cancel()


async def submit(
    actor: Actor[Any, Any], items: Items, name: str | None, on_done: Message[Any] | None, options: BatchOptions
) -> Batch:
    check_items(items)
    feed = DrivenFeed(actor, options, name=name, on_done=on_done)
    await call(feed.store, feed.open)
    # If this is cancelled, collectors give the silent producer up by themselves.
    if error := await _fill(feed, _each(items)):
        await call(feed.store, feed.abandon)
        note_what_runs(error, feed)
        raise error
    return batch_of(feed, actor)


class _Stream(Stream):
    feed: DrivenFeed
    patience = BRIEF

    def __init__(self, feed: DrivenFeed, items: Items, window: int) -> None:
        super().__init__(feed, (), window, read_on=isinstance(items, Sized))
        self._input, self._moved = items, asyncio.Event()

    def release(self, count: int) -> None:
        super().release(count)
        self._moved.set()

    async def _within_window(self) -> AsyncGenerator[Any]:
        async with aclosing(_each(self._input)) as items:
            async for item in items:
                if not self._admit(self.read):
                    return
                yield item
                while self.read - self.released >= self.window:
                    self._moved.clear()
                    await self._moved.wait()
        self.read_all = True

    async def _keep_fed(self) -> None:
        feed = self.feed
        try:
            self._input_error = await _fill(feed, self._within_window(), FOREVER)
            self._reading = False
            if not self._pending:
                feed.store.inbox.wake(feed.name)
            while True:
                await asyncio.sleep(HEARTBEAT)
                with suppress(PaceqError):  # the collector finds out for itself
                    await call(feed.store, feed.flush, "alive" if self._input_error else "sealed")
        except Exception as error:
            feed.error = error
            feed.store.inbox.wake(feed.name)

    async def values(self, return_exceptions: bool) -> AsyncIterator[Any]:
        store, order = self.feed.store, InOrder(self, return_exceptions)
        await call(store, self.feed.open)
        feeder = asyncio.create_task(self._keep_fed())
        try:
            while not self.done:
                found = await keep_trying(lambda: wait(store, self.feed.name, self._look, None), FOREVER)
                for value in order.add(found or []):
                    yield value
        finally:
            feeder.cancel()
            self.feed.stop()
            with suppress(PaceqError):
                await asyncio.shield(call(store, self.delete))
        order.end()


def map_values(
    actor: Actor[Any, Any], items: Items, window: int, return_exceptions: bool, options: BatchOptions
) -> AsyncIterator[Any]:
    refuse_to_wait_in_job()
    check_items(items)
    feed = DrivenFeed(actor, options, streamed=True, keep=ORPHANED)
    return _Stream(feed, items, window).values(return_exceptions)
